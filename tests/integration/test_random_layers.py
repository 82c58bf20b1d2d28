"""A sample of `fuzz_layers.py`, and a check that its comparison can fail."""

import pytest
import torch
from support import DEVICE
from support.layer_generator import generate
from support.layer_source import compare, preview


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_is_as_accurate_as_eager(seed):
    compare(generate(seed), DEVICE)


@pytest.mark.parametrize("seed", range(6))
def test_a_large_random_network_compiles(seed):
    assert preview(generate(seed, is_large=True))


def test_a_wrong_result_is_found():
    def backend(module, examples):
        return lambda *inputs: [y * 1.1 if torch.is_tensor(y) else y for y in module(*inputs)]

    with pytest.raises(AssertionError, match="eager"):
        compare(generate(0), DEVICE, backend)
