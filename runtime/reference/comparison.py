"""Compares results with references, to a tolerance that follows from the graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.expr import product
from fuser.dialects.fusion.ops import GraphOp, SumOp
from fuser.runtime.common.torch_types import TORCH_DTYPES
from fuser.runtime.reference.error_bounds import Estimate, distance

# Chains of f32 or f64 ops drift by some ulp. A narrow type is rounded once, from f32.
_WIDE_ULPS, _NARROW_ULPS = 64, 2


def check_estimates(results: Sequence[Tensor], estimates: Sequence[Estimate]) -> None:
    """Raises `AssertionError` unless each element is within its bound."""
    _check_count(results, estimates)
    for position, (result, (value, radius)) in enumerate(zip(results, estimates)):
        _check_alike(position, result, value)
        _check_close(position, result, value, 0.0 if radius is None else radius)


def compare(
    module: ModuleOp,
    symbols: Mapping[str, int],
    results: Sequence[Tensor],
    references: Sequence[Tensor],
    estimates: Sequence[Estimate] = (),
) -> None:
    """Compares with references that were computed in some other way. Their own errors are unknown,
    so the results get `tolerances` plus twice the bounds of `estimates`."""
    _check_count(results, references)
    for position, (atol, rtol) in enumerate(tolerances(module, symbols, references)):
        result = results[position]
        reference = references[position].detach().to(result.device)
        _check_alike(position, result, reference)
        allowed = atol + rtol * _finite_sizes(reference)
        if estimates and (radius := estimates[position].radius) is not None:
            allowed += 2 * radius
        _check_close(position, result, reference, allowed)


def tolerances(
    module: ModuleOp, symbols: Mapping[str, int], references: Sequence[Tensor]
) -> list[tuple[float, float]]:
    """`(atol, rtol)` for each output; zeros for integers and booleans.

    The relative tolerance is that of the coarsest type of 16 bits or more that the graph computes.
    The absolute one adds the rounding of the longest sum, which grows with the root of its length.
    """
    ops = [
        op for op in module.walk() if isinstance(op, GraphOp) and op.type.dtype.component.is_float
    ]
    computed = {TORCH_DTYPES[op.type.dtype] for op in ops if op.type.dtype.itemsize > 1}
    drift = max((_drift(op, symbols) for op in ops if isinstance(op, SumOp)), default=0.0)
    pairs = []
    for reference in references:
        rtol = typical = 0.0
        if reference.is_floating_point() or reference.is_complex():
            rtol = max(map(_precision, {reference.dtype, *computed}))
            typical = float(_finite_sizes(reference).median()) if reference.numel() else 0.0
        pairs.append((rtol * typical + drift * min(typical, 1.0), rtol))
    return pairs


def _precision(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (_WIDE_ULPS if dtype.itemsize >= 4 else _NARROW_ULPS)


def _drift(op: SumOp, symbols: Mapping[str, int]) -> float:
    length = product(op.source.shape[dim] for dim in op.dims.data).evaluate(symbols)
    return 8 * torch.finfo(TORCH_DTYPES[op.type.dtype.widened]).eps * math.sqrt(length)


def _finite_sizes(x: Tensor) -> Tensor:
    return (x.abs() if x.is_complex() else x).detach().double().abs().nan_to_num(0, 0)


def _check_count(results: Sequence[Tensor], references: Sequence[object]) -> None:
    if len(results) != len(references):
        raise AssertionError(f"expected {len(references)} outputs, got {len(results)}")


def _check_alike(position: int, result: Tensor, reference: Tensor) -> None:
    got, wanted = (f"{x.dtype} {list(x.shape)}" for x in (result, reference))
    if got != wanted:
        raise AssertionError(f"output {position} differs: expected {wanted}, got {got}")


def _check_close(position: int, result: Tensor, reference: Tensor, allowed: Tensor | float) -> None:
    result = result.detach().to(reference.device)
    gaps = distance(result, reference)
    if (wrong := gaps > allowed).any():
        first = tuple(wrong.nonzero()[0].tolist())
        limit = float(allowed.expand(gaps.shape)[first]) if isinstance(allowed, Tensor) else allowed
        raise AssertionError(
            f"output {position} differs in {int(wrong.sum())} of {wrong.numel()} elements; "
            f"at {list(first)} expected {reference[first].item()} to within {limit:.3g}, "
            f"got {result[first].item()}"
        )
