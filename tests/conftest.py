import os
from pathlib import Path

import pytest
import torch

# No test reads or fills the user's disk cache. Those that test it turn it on in their own folder.
os.environ["FUSER_CACHE_MB"] = "0"
# A worker process would not see what a test patches. The workers' own test starts one.
os.environ["FUSER_WORKERS"] = "0"

# Several workers share the cores.
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks integration tests as slow, so that `-m slow` selects all that `make test` omits."""
    integration = Path(__file__).parent / "integration"
    for item in items:
        if item.path.is_relative_to(integration):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
