"""Seeded shapes for the workloads, other than those that they are known by."""

import math
import random

import torch
from workloads import WORKLOADS, as_list

DTYPES = torch.bfloat16, torch.float16, torch.float32
SHORTEST_ROW, LONGEST_ROW = 7, 262144
# These differ from another workload only in their shape.
_REPEATS = "layernorm_odd", "softmax_short", "softmax_wide"


def _log_uniform(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _length(rng, low, high):
    """A third are odd, a third are multiples of 8, and a third are as they come."""
    length = _log_uniform(rng, low, high)
    return rng.choice([min(length | 1, high - 1), -(-length // 8) * 8, length])


def _shape(rng, name, elements, band):
    if name == "rope":
        heads, size = rng.choice([8, 12, 32, 40]), rng.choice([64, 80, 96, 128, 256])
        positions = _length(rng, 100, 8192)
        return -(-elements // (heads * positions * size)), heads, positions, size
    if len(WORKLOADS[name].shape) == 4:
        channels, side = 32 * _log_uniform(rng, 1, 32), rng.choice([7, 14, 16, 28, 32, 55, 56, 112])
        return -(-elements // (channels * side * side)), channels, side, side
    low, high = (SHORTEST_ROW * (LONGEST_ROW / SHORTEST_ROW) ** edge for edge in band)
    length = _length(rng, low, round(high))
    return -(-elements // length), length


def _scaled(name, shape, dtype, traffic):
    """With as many rows or images as make the inputs and outputs at least `traffic` bytes."""
    workload = WORKLOADS[name]

    def size(count):
        inputs = workload.make_inputs("meta", (count, *shape[1:]), dtype)
        return sum(tensor.nbytes for tensor in (*inputs, *as_list(workload.eager(*inputs))))

    step = size(3) - size(2)
    return (2 + max(math.ceil((traffic - size(2)) / step), 0), *shape[1:])


def sweep_points(seed, each, traffic=None):
    """`each` points for each workload, with row lengths spread over the whole range. The first
    input alone has 100 to 300 MB, unless `traffic` gives the bytes of all inputs and outputs."""
    rng = random.Random(seed)
    for name in (name for name in WORKLOADS if name not in _REPEATS):
        for part in range(each):
            dtype = rng.choice(DTYPES)
            elements = _log_uniform(rng, 100e6, 300e6) // dtype.itemsize
            shape = _shape(rng, name, elements, (part / each, (part + 1) / each))
            yield name, _scaled(name, shape, dtype, traffic) if traffic else shape, dtype


def decoding_points():
    """A few rows of a hidden size, as when a language model makes one token at a time."""
    names = "bias_gelu", "silu_mul", "rmsnorm", "add_rmsnorm", "layernorm", "softmax"
    shapes = (1, 768), (1, 4096), (8, 8192), (32, 2048), (128, 5120), (512, 768), (512, 8192)
    # Each workload gets every other shape, which halves the time that the peers compile for.
    points = [(name, shape, torch.bfloat16) for name in names for shape in shapes]
    return points[::2]
