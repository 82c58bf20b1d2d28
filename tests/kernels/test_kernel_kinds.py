"""The kernels that compute-sanitizer is given are still of the kinds that they stand for."""

import pytest
from sanitize import KINDS, run
from support import DEVICE


@pytest.mark.parametrize("name", KINDS)
def test_kind_is_reached_and_right(name):
    run(KINDS[name], DEVICE)
