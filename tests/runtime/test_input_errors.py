"""A wrong input gets an error that names it, what was expected and what came."""

import pytest
import torch
from support import DEVICE, needs_gpu, randn

from fuser import DataType, FusionDefinition


def scaled_rows():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 8], contiguity=True)
        scale = fd.define_tensor([-1, 8], contiguity=True)
        shift = fd.define_scalar(dtype=DataType.Double)
        fd.add_output(fd.ops.add(fd.ops.mul(x, scale), shift))
    return fd


def shrunk(x, size):
    x.untyped_storage().resize_(size)
    return x


MISTAKES = {
    "freed storage": (
        lambda x, y: [x, shrunk(y.clone(), 0), 1.0],
        "input 1: expected a storage of",
    ),
    "view of freed storage": (
        lambda x, y: [x, shrunk(torch.cat([y, y])[len(y) :], 0), 1.0],
        "input 1: expected a storage of",
    ),
    "too few": (lambda x, y: [x, y], "expected 3 inputs, got 2: input 2 is missing"),
    "too many": (lambda x, y: [x, y, 1.0, x], "expected 3 inputs, got 4"),
    "rank": (lambda x, y: [x, y[0], 1.0], "input 1: expected rank 2, got rank 1"),
    "dtype": (
        lambda x, y: [x, y.half(), 1.0],
        "input 1: expected dtype torch.float32, got torch.float16",
    ),
    "static size": (
        lambda x, y: [x, randn(4, 9), 1.0],
        "input 1: expected the size of dimension 1 to be 8, got 9",
    ),
    "sizes that differ": (
        lambda x, y: [x, randn(5, 8), 1.0],
        "= 4 is the size of dimension 0 of input 0, .* = 5 is the size of dimension 0 of input 1",
    ),
    "gaps": (
        lambda x, y: [randn(4, 16)[:, :8], y, 1.0],
        "input 0: expected the stride of dimension 0 to be 8, got 16",
    ),
    "transposed": (
        lambda x, y: [x, randn(8, 4).T, 1.0],
        "input 1: expected the stride of dimension 0 to be 8, got 1",
    ),
    "expanded": (
        lambda x, y: [x, y[:1].expand(4, 8), 1.0],
        "input 1: expected the stride of dimension 0 to be 8, got 0",
    ),
    "device": (lambda x, y: [x, y.to("meta"), 1.0], "input 1: expected .* got one on meta"),
    "scalar for tensor": (lambda x, y: [x, 2.0, 1.0], r"input 1: expected a tensor, got 2\.0"),
    "none for tensor": (lambda x, y: [None, y, 1.0], "input 0: expected a tensor, got None"),
    "array for tensor": (
        lambda x, y: [x, y.cpu().numpy(), 1.0],
        "input 1: expected a tensor, got ndarray",
    ),
    "tensor for scalar": (lambda x, y: [x, y, y], "input 2: expected a Python scalar .* a tensor"),
    "text for scalar": (lambda x, y: [x, y, "1"], "input 2: expected a Python scalar .* str"),
    "sparse": (lambda x, y: [x, y.to_sparse(), 1.0], "input 1: expected a dense tensor, .*sparse"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_is_named_and_the_definition_still_works(mistake):
    spoil, message = MISTAKES[mistake]
    fd, x, y = scaled_rows(), randn(4, 8), randn(4, 8)
    # The second time round, a compiled kernel stands ready for inputs that look much alike.
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            fd.execute(spoil(x, y))
        torch.testing.assert_close(fd.execute([x, y, 0.5]), [x * y + 0.5])


@needs_gpu
@pytest.mark.parametrize("position", [0, 1])
def test_cpu_tensor_among_cuda_tensors(position):
    fd, good = scaled_rows(), [randn(4, 8), randn(4, 8), 0.5]
    bad = [value.cpu() if p == position else value for p, value in enumerate(good)]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"input {position}: expected .*cuda:0.* on cpu"):
            fd.execute(bad)
        torch.testing.assert_close(fd.execute(good), [good[0] * good[1] + 0.5])


def test_device_that_does_not_exist():
    fd, inputs = scaled_rows(), [randn(4, 8), randn(4, 8), 0.5]
    with pytest.raises(RuntimeError, match="cuda:99"):
        fd.execute(inputs, device="cuda:99")
    assert fd.execute(inputs)[0].device.type == DEVICE


def test_a_storage_that_is_too_short_is_refused():
    with pytest.raises(RuntimeError, match="expected a storage of 96 bytes or more, got one of 64"):
        scaled_rows().execute([shrunk(randn(3, 8), 64), randn(3, 8), 1.0])
