import os

import pytest
import torch

# No test reads or fills the user's disk cache. Those that test it turn it on in their own folder.
os.environ["FUSER_CACHE_MB"] = "0"

# Several workers share the cores.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
