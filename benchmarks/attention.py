"""Causal attention, written out and compiled by fuser, beside cuDNN's kernels for it.

python benchmarks/attention.py [speed] [errors] [memory]
"""

import math
import sys

import torch
import torch.nn.functional as F
from timing import device_seconds
from torch.nn.attention import SDPBackend, sdpa_kernel


def written_out(q, k, v):
    position = torch.arange(q.shape[-2], device=q.device)
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(position[:, None] < position, -math.inf)
    return scores.softmax(-1) @ v


def cudnn(q, k, v):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


OURS = torch.compile(written_out, backend="fuser", dynamic=False, options={"strict": True})


def draw(*shape):
    """The queries, the keys, the values, and the gradient of the result."""
    *inputs, grad = (torch.randn(shape, device="cuda").bfloat16() for _ in range(4))
    return [x.requires_grad_() for x in inputs], grad


def step(function, inputs, grad):
    result = function(*inputs)
    return result, *torch.autograd.grad(result, inputs, grad)


def times_of(function, inputs, grad):
    result = function(*inputs)
    backward = device_seconds(lambda: torch.autograd.grad(result, inputs, grad, retain_graph=True))
    return device_seconds(lambda: function(*inputs)), backward


def speed():
    print("us, at [4, 16, 4096, size]    fuser   cuDNN   of cuDNN's speed")
    for size in (128, 64):
        inputs, grad = draw(4, 16, 4096, size)
        times = (times_of(function, inputs, grad) for function in (OURS, cudnn))
        for name, ours, theirs in zip(("forward", "backward"), *times):
            line = f"{name:9} head size {size:3}     {ours * 1e6:7.0f} {theirs * 1e6:7.0f}"
            print(f"{line}   {theirs / ours:.0%}", flush=True)


def errors():
    print("Errors against float64 at [1, 4, 4096, 128], as multiples of cuDNN's")
    inputs, grad = draw(1, 4, 4096, 128)
    exact = step(written_out, [x.double() for x in inputs], grad.double())
    results = (step(function, inputs, grad) for function in (OURS, cudnn))
    for name, truth, *both in zip(("result", "dq", "dk", "dv"), exact, *results):
        ours, theirs = ((x - truth).abs() for x in both)
        mean, worst = ours.mean() / theirs.mean(), ours.max() / theirs.max()
        print(f"{name:7} mean {mean:.2f}  worst {worst:.2f}")


def memory():
    print("MB that a training step adds to its inputs, at [1, 16, length, 128]")
    for length in (8192, 32768):
        inputs, grad = draw(1, 16, length, 128)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        first = step(OURS, inputs, grad)
        peak = torch.cuda.max_memory_allocated() - before
        is_equal = all(map(torch.equal, first, step(OURS, inputs, grad)))
        print(f"length {length:5}: {peak / 1e6:.0f} MB; equal bits in a second run: {is_equal}")
        del first


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, errors, memory)}
    for name in sys.argv[1:] or parts:
        parts[name]()
