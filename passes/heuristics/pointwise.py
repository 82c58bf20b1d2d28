"""Kernels without reductions: each thread takes a few packs, and the grid takes the rest."""

from __future__ import annotations

from fuser.dialects.sched.card import WARP
from fuser.passes.heuristics.problem import Packing, Problem
from fuser.passes.heuristics.tiling import Side, Tiling, power_of_two_below, powers_of_two

_THREADS = 256
# With every thread resident, this much in flight for each covers the latency of memory.
_BYTES_IN_FLIGHT = 32
_MAX_UNROLL = 8


def pointwise(problem: Problem) -> Tiling:
    axes, card = list(problem.axes), problem.card
    threads = min(_THREADS, card.block_threads)
    if len(axes) > 1:
        # A long odd row is peeled by itself, so that operands which repeat along it stay packed.
        packing = problem.packing(axes[-1:], peel_from=4 * WARP)
        if packing.phase is not None:
            packs = problem.extent(axes[-1:]) // packing.width
            unroll = _unroll(problem, packing)
            lanes = (
                problem.facts.bucket(packs // (8 * unroll), powers_of_two(threads)[5:]) or threads
            )
            inner = Side(axes[-1:], packing, lanes, unroll)
            return Tiling("pointwise", Side(axes[:-1], threads=threads // lanes), inner)
    packing = problem.packing(axes, peel_from=2)
    return Tiling("pointwise", Side(), Side(axes, packing, threads, _unroll(problem, packing)))


def _unroll(problem: Problem, packing: Packing) -> int:
    unroll = min(power_of_two_below(_BYTES_IN_FLIGHT // problem.loaded_bytes(packing)), _MAX_UNROLL)
    resident = problem.card.sms * problem.card.sm_threads * packing.width
    return (
        unroll
        if unroll > 1 and problem.at_least(problem.extent(list(problem.axes)), resident)
        else 1
    )
