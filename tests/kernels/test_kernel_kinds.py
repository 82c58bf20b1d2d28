"""The kernels that compute-sanitizer is given are still of the kinds that they stand for."""

import pytest
from sanitize import KINDS, run
from support import DEVICE
from support.products import needs_wgmma

PRODUCTS = [name for name, kind in KINDS.items() if kind.scheduler == "matmul"]


@pytest.mark.slow
@needs_wgmma
@pytest.mark.parametrize("name", PRODUCTS)
def test_product_is_reached_and_right(name):
    run(KINDS[name], DEVICE)


@pytest.mark.parametrize("name", [name for name in KINDS if name not in PRODUCTS])
@pytest.mark.sweep
def test_kind_is_reached_and_right(name):
    run(KINDS[name], DEVICE)
