"""What scans and sorts require of a schedule. A reduction may take its row in any order, but these
must know where in the row each thread's elements lie."""

from __future__ import annotations

from fuser.dialects.common.base import require
from fuser.dialects.common.integers import next_power_of_two
from fuser.dialects.sched.dataflow import Dataflow
from fuser.dialects.sched.nest import Loop, LoopNest, position
from fuser.dialects.sched.schedule import Binding


def verify_order(flow: Dataflow, nest: LoopNest) -> None:
    (axis,) = flow.reduced
    require(not nest.peeled_axes, "a kernel that scans or sorts cannot peel")
    (piece,) = nest.pieces()
    digits = piece.digits(axis)
    if flow.scans:
        _verify_scans(flow, digits)
    if flow.needs_row_in_block:
        require(
            all(k.binding in (Binding.THREAD, Binding.UNROLL, Binding.VECTOR) for k in digits),
            f"a {'sorted' if flow.sorts else 'binned'} row must fit a block: "
            "bind its loops to thread, unroll or vector",
        )
    if flow.sorts:
        for loop in (*digits, *nest.bound_to(Binding.THREAD)):
            require(
                loop.count == next_power_of_two(loop.count),
                f"to sort, loop {loop.name} needs an extent that is a power of two",
            )
        once = {loop.name: 0 * loop.variable for loop in piece.loops if loop.extent == 1}
        require(
            piece.index[axis].substitute(once) == position(digits),
            "to sort, only the outermost loop of the row may reach past its end",
        )


def _verify_scans(flow: Dataflow, digits: list[Loop]) -> None:
    bindings = [loop.binding for loop in digits]
    require(Binding.CLUSTER not in bindings, "a scan cannot span a cluster")
    require(bindings.count(Binding.THREAD) <= 1, "a scanned axis can have only one thread loop")
    outside = [binding for binding in (Binding.GRID, Binding.SERIAL) if binding in bindings]
    require(
        bindings[: len(outside)] == outside and set(outside).isdisjoint(bindings[len(outside) :]),
        "a scanned axis can have one grid loop and within it one serial loop, outside all others",
    )
    require(
        Binding.SERIAL not in bindings or not flow.scans_both_ways,
        "a serial loop cannot serve scans in both directions",
    )
    require(
        Binding.GRID not in bindings or (len(flow.scans) == 1 and not flow.scans[0].by),
        "only a kernel with one scan, which has no combiner, can spread it over the grid",
    )
