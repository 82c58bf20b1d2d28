"""Compares results with references, to a tolerance that follows from the graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.expr import product
from fuser.dialects.fusion.ops import GraphOp, ReductionOp, SumOp
from fuser.dialects.tensor import tensor
from fuser.runtime.torch_types import TORCH_DTYPES

# Chains of f32 or f64 ops drift by some ulp. A narrow type is rounded once, from f32.
_WIDE_ULPS, _NARROW_ULPS = 64, 2


def _precision(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (_WIDE_ULPS if dtype.itemsize >= 4 else _NARROW_ULPS)


def compare(
    module: ModuleOp,
    symbols: Mapping[str, int],
    results: Sequence[torch.Tensor],
    references: Sequence[torch.Tensor],
) -> None:
    """Raises `AssertionError`, naming the output. Integers and booleans must be equal.

    The relative tolerance is that of the coarsest float type that the graph computes. The absolute
    one adds the rounding of the longest sum, which grows with the root of its length.
    """
    if len(results) != len(references):
        raise AssertionError(f"expected {len(references)} outputs, got {len(results)}")
    ops = [op for op in module.walk() if isinstance(op, GraphOp)]
    computed = {TORCH_DTYPES[op.type.dtype] for op in ops if op.type.dtype.is_float}
    longest = max((_length(op, symbols) for op in ops if isinstance(op, SumOp)), default=1)
    accumulators = {
        TORCH_DTYPES[tensor(op.input).dtype.widened] for op in ops if isinstance(op, SumOp)
    }
    drift = max((torch.finfo(d).eps for d in accumulators if d.is_floating_point), default=0.0)
    for position, (result, reference) in enumerate(zip(results, references)):
        rtol = atol = 0.0
        if result.is_floating_point():
            rtol = max(map(_precision, {result.dtype, *computed}))
            finite = reference.double().nan_to_num(0, 0, 0).abs()
            typical = float(finite.median()) if finite.numel() else 0.0
            atol = rtol * typical + 8 * drift * math.sqrt(longest) * min(typical, 1.0)
        torch.testing.assert_close(
            result,
            reference.to(result.device),
            rtol=rtol,
            atol=atol,
            equal_nan=True,
            msg=lambda text, position=position: f"output {position} differs: {text}",  # type: ignore[misc]
        )


def _length(op: ReductionOp, symbols: Mapping[str, int]) -> int:
    return product(op.source.shape[dim] for dim in op.dims.data).evaluate(symbols)
