"""The registry of the programs, and what they share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Case:
    """A program with its inputs, ready to run."""

    step: Callable[[], list[torch.Tensor]]
    """Runs once, and returns the tensors to compare with eager's."""
    floor_bytes: int | None = None
    """For a program that is bound by memory: the bytes that must move."""
    bare_products: Callable[[], object] | None = None
    """For one that is bound by matrix products: runs those alone. Their time is its floor."""


@dataclass(frozen=True)
class Program:
    group: str
    build: Callable[..., Case]
    """Takes a function that compiles, and then the sizes."""
    full: tuple[int, ...]
    tiny: tuple[int, ...] | None
    """Sizes for a test without a GPU, if the program has any."""


PROGRAMS: dict[str, Program] = {}


def program(full, tiny=None):
    """Registers a builder under its name. Its group is the name of its module."""

    def register(build):
        group = build.__module__.rpartition(".")[2]
        PROGRAMS[build.__name__] = Program(group, build, full, tiny)
        return build

    return register


def uncompiled(function):
    """Stands for the compiler in eager mode."""
    return function


def inference(compiler, function, *inputs, floor_bytes=None, bare_products=None):
    """One call. By default, the floor is the bytes of the inputs and the outputs."""
    if floor_bytes is None and bare_products is None:
        floor_bytes = sum(tensor.nbytes for tensor in [*inputs, *_as_list(function(*inputs))])
    compiled = compiler(function)
    return Case(lambda: _as_list(compiled(*inputs)), floor_bytes, bare_products)


def training(compiler, function, *inputs, bare_products=None):
    """Forward and backward. By default, each input, the output and their gradients move once."""
    leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    gradient = torch.randn_like(function(*inputs))
    compiled = compiler(function)

    def step():
        output = compiled(*inputs)
        return [output, *torch.autograd.grad(output, leaves, gradient)]

    if bare_products:
        return Case(step, bare_products=bare_products)
    return Case(step, floor_bytes=2 * sum(tensor.nbytes for tensor in [gradient, *leaves]))


def _as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def randn32(*shape):
    return randn(*shape, dtype=torch.float32)


def randint(high, *shape):
    return torch.randint(high, shape, device=DEVICE)


def weight(outputs, inputs):
    return randn(outputs, inputs, scale=inputs**-0.5)


def rms_norm(x, gain):
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    return (x.float() * scale).to(x.dtype) * gain


def rope(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def swiglu_block(x, gain, gate, up, down):
    normed = rms_norm(x, gain)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def swiglu_weights(width, hidden):
    return randn(width), weight(hidden, width), weight(hidden, width), weight(width, hidden)
