import os
from collections import defaultdict
from itertools import count
from pathlib import Path

import pytest
import torch

# No test reads or fills the user's disk cache. Those that test it turn it on in their own folder.
os.environ["FUSER_CACHE_MB"] = "0"
# A worker process would not see what a test patches. The workers' own test starts one.
os.environ["FUSER_WORKERS"] = "0"

# Several workers share the cores.
torch.set_num_threads(1)

QUICK_CASE_EVERY = 7  # a prime, so that the quick cases of a grid differ in each parameter


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks integration tests and most cases of a sweep as slow, so that `-m slow` selects all that
    `make test` omits."""
    integration, cases = Path(__file__).parent / "integration", defaultdict(count)
    for item in items:
        is_sweep = item.get_closest_marker("sweep") and not item.get_closest_marker("slow")
        is_left_out = is_sweep and next(cases[item.function]) % QUICK_CASE_EVERY
        if is_left_out or item.path.is_relative_to(integration):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def restoring_precision():
    before = torch.get_float32_matmul_precision()
    yield
    torch.set_float32_matmul_precision(before)
