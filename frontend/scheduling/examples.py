"""Inputs to compile for when the user shows none."""

from __future__ import annotations

import torch

from fuser.dialects.common.tensor import Passing, Tensor
from fuser.dialects.fusion.program import entry_of
from fuser.passes.graph.unify_extents import UnifyExtentsPass
from fuser.runtime.common.torch_types import TORCH_DTYPES, Input
from fuser.runtime.compile.compiler import run_passes
from fuser.runtime.program import Program

EXAMPLE_SIZE = 32
"""The size of a warp, so that any two axes of this size can be bound to threads."""


def example_inputs(program: Program) -> list[Input]:
    """Dense meta tensors. A size that the definition leaves open is `EXAMPLE_SIZE`."""
    module = run_passes(program.module.clone(), [UnifyExtentsPass()], program.options)
    return [_example(declared) for declared in entry_of(module).inputs]


def _example(declared: Tensor) -> Input:
    if declared.passing is Passing.SCALAR:
        return declared.dtype.coerce(EXAMPLE_SIZE)
    dtype = TORCH_DTYPES[declared.dtype]
    if declared.passing is Passing.HOST:
        return torch.zeros((), dtype=dtype)
    values = {name: EXAMPLE_SIZE for size in declared.shape for name in size.names}
    shape = [size.evaluate(values) for size in declared.shape]
    dense = 1
    for dim in reversed(range(declared.rank)):  # an arbitrary stride is a symbol of its own
        values |= dict.fromkeys(declared.layout[dim].names - values.keys(), dense)
        dense = max(dense, declared.layout[dim].evaluate(values) * shape[dim])
    strides = [stride.evaluate(values) for stride in declared.layout]
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
