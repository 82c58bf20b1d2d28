"""Kernels without reductions: each thread takes a few packs, and the grid takes the rest."""

from __future__ import annotations

from fuser.dialects.common.tensor import ALIGNMENT
from fuser.dialects.sched.device import WARP
from fuser.passes.heuristics.problem import Packing, Problem
from fuser.passes.heuristics.tiling import Side, Tiling, power_of_two_below, powers_of_two

_THREADS = 256
# With every thread resident, this much in flight for each covers the latency of memory.
_BYTES_IN_FLIGHT = 32
_MAX_UNROLL = 8
_LONG_ROW = 4 * WARP  # packs


def pointwise(problem: Problem) -> Tiling:
    axes, device = list(problem.axes), problem.device
    threads = min(_THREADS, device.block_threads)
    if len(axes) > 1:
        # A long odd row is peeled by itself, so that operands which repeat along it stay packed.
        packing = problem.packing(axes[-1:], peel_from=_LONG_ROW)
        if packing.phase is not None:
            packs = problem.extent(axes[-1:]) // packing.width
            unroll = _unroll(problem, packing)
            lanes = (
                problem.facts.bucket(packs // (8 * unroll), powers_of_two(threads)[5:]) or threads
            )
            inner = Side(axes[-1:], packing, lanes, unroll)
            return Tiling("pointwise", Side(axes[:-1], threads=threads // lanes), inner)
        if narrow := _between_edges(problem, packing):
            inner = Side(axes, narrow, threads, _unroll(problem, narrow))
            return Tiling("pointwise", Side(), inner, is_unswitched=inner.unroll > 2)
    packing = problem.packing(axes, peel_from=2)
    return Tiling("pointwise", Side(), Side(axes, packing, threads, _unroll(problem, packing)))


def _between_edges(problem: Problem, packing: Packing) -> Packing | None:
    """In short rows that are made of parts, narrow packs beat those that straddle two parts or two
    rows, as each element of those needs its own tests and addresses."""
    axis = problem.innermost
    edges, itemsize = problem.edges(axis), problem.itemsize
    if not edges or itemsize >= 4 or problem.is_brief():  # wider elements leave time for that
        return None
    if problem.at_least(problem.axes[axis], _LONG_ROW * ALIGNMENT // itemsize):
        return None
    width = packing.width
    while width * itemsize > 4 and not all(problem.is_multiple(edge, width) for edge in edges):
        width //= 2
    return Packing(width)


def _unroll(problem: Problem, packing: Packing) -> int:
    unroll = min(power_of_two_below(_BYTES_IN_FLIGHT // problem.loaded_bytes(packing)), _MAX_UNROLL)
    resident = problem.device.sms * problem.device.sm_threads * packing.width
    return (
        unroll
        if unroll > 1 and problem.at_least(problem.extent(list(problem.axes)), resident)
        else 1
    )
