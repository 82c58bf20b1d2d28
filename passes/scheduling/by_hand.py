"""Writes the schedule of a graph into its kernel, and fits it to the sizes.

A graph's schedule is for all sizes, and a kernel's must be more definite: loops of one iteration
vanish, loops that need a constant extent get that of the hints under a guard, and a tensor that is
placed in memory is either kept for a row or copied through shared memory on its way.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from xdsl.ir import Operation, OpResult, SSAValue

from fuser.dialects.common.base import require
from fuser.dialects.common.expr import Expr, at_most
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp
from fuser.dialects.sched.body import LoadOp, ReduceOp
from fuser.dialects.sched.dataflow import Dataflow, producer
from fuser.dialects.sched.kernel import MAX_UNROLLED, KernelOp
from fuser.dialects.sched.nest import Loop, LoopNest
from fuser.dialects.sched.placement import PlaceOp, Places, Scope
from fuser.dialects.sched.schedule import (
    Binding,
    BoundOp,
    DependentLaunchOp,
    LoopsOp,
    Memory,
    MergeOp,
    OccupancyOp,
    ScheduleOp,
    SplitOp,
)
from fuser.passes.analysis.facts import Facts
from fuser.passes.heuristics.problem import Problem
from fuser.passes.scheduling.welford_to_two_passes import two_passes

Order = dict[str, Binding]
_DECISIONS = LoopsOp, PlaceOp, OccupancyOp, DependentLaunchOp


class HandSchedule:
    """Raises `VerifyException` for a schedule that cannot run."""

    def __init__(
        self,
        kernel: KernelOp,
        axes: Mapping[str, str | None],
        values_of: Callable[[SSAValue], Sequence[SSAValue]],
        facts: Facts,
    ) -> None:
        self._kernel = kernel
        self._values_of = values_of
        self._facts = facts
        self._names = dict(axes)
        """The kernel's name for each loop of the graph; None if it has one iteration."""
        self._nest = LoopNest(kernel.axes)
        self._steps: list[Operation] = []
        self._split_from: dict[str, tuple[str, Expr]] = {}
        """For an inner loop, the loop that was split and its extent."""

    def apply(self, steps: Sequence[ScheduleOp]) -> None:
        orders = [step for step in steps if isinstance(step, LoopsOp)]
        require(len(orders) == 1, "expected one sched.loops")
        for step in steps:
            self._transform(step)
        order = self._order(orders[0].order.data)
        asked = Places(steps)
        exchanges, is_plain = asked.exchanges, len(asked.all) == len(asked.rows + asked.exchanges)
        require(is_plain, "a graph places a tensor for a row, or by other loops")
        places = self._places(asked.rows)
        others = [self._order(step.by.data) for step in exchanges if step.by]

        self._adapt(order, keeps_rows=bool(Places(places).rows), exchanges=bool(exchanges))
        for other in others:
            other.update({k: Binding.UNROLL for k in other if other[k] is Binding.SERIAL})
        problem = Problem(self._kernel, self._facts)
        for each in (order, *others):
            self._fit_extents(each)
            self._learn_widths(each, problem)
        places += [
            PlaceOp.exchange(value, list(other.items()))
            for step, other in zip(exchanges, others)
            for value in self._computed(step.value)
        ]
        places += [step.clone() for step in steps if isinstance(step, OccupancyOp)]
        is_asked_for = any(isinstance(step, DependentLaunchOp) for step in steps)
        if is_asked_for or problem.gains_from_dependent_launch():
            places.append(DependentLaunchOp.of())
        self._kernel.block.add_ops([*self._steps, LoopsOp.of(order=list(order.items())), *places])

    def _transform(self, step: ScheduleOp) -> None:
        match step:
            case SplitOp():
                self._split(step)
            case MergeOp():
                loops = [name for name in map(self._name_of, step.loops.data) if name]
                self._names[step.into.data] = next(iter(loops), None)
                if len(loops) > 1:
                    self._add(MergeOp.of(loops=loops, into=self._new_name(step.into.data)))
            case BoundOp():
                if name := self._name_of(step.loop.data):
                    self._add(BoundOp.of(loop=name, to=step.to))
            case _:
                require(isinstance(step, _DECISIONS), f"only a kernel can have a {step.name}")

    def _split(self, step: SplitOp) -> None:
        if name := self._name_of(step.loop.data):
            into = [self._new_name(wish) for wish in step.into.data]
            self._split_from[into[1]] = name, self._nest.extent(name)
            factor = self._facts.known.compact(self._facts.known.simplify(step.by.data))
            self._add(SplitOp.of(loop=name, by=factor, into=into))
        else:
            self._names |= dict.fromkeys(step.into.data)

    def _add(self, step: Operation) -> None:
        self._nest.apply(step)
        self._steps.append(step)

    def _name_of(self, loop: str) -> str | None:
        require(loop in self._names, f"there is no loop {loop}")
        return self._names[loop]

    def _new_name(self, wish: str) -> str:
        taken = self._nest.names.union(filter(None, self._names.values()))
        self._names[wish] = name = self._facts.fresh(wish, taken)
        return name

    def _order(self, given: Sequence[tuple[str, Binding]]) -> Order:
        order: Order = {}
        for loop, binding in given:
            if name := self._name_of(loop):
                require(name not in order, f"loop {loop} is bound twice")
                order[name] = binding
        return order

    def _loops(self, order: Order, binding: Binding) -> list[Loop]:
        return [loop for loop in self._nest.loops if order.get(loop.name) is binding]

    def _places(self, keeps: Sequence[PlaceOp]) -> list[Operation]:
        """The ops that put values where `keeps` want them. A value that only one stage needs is in
        registers anyway, and needs no op to be there."""
        memories: dict[SSAValue, Memory] = {}
        for keep in keeps:
            find = self._computed if keep.memory is Memory.SHARED else self._values_of
            memories |= dict.fromkeys(find(keep.value), keep.memory)
        self._walk_held_rows_twice(list(memories))
        flow = self._kernel.dataflow()
        places: list[Operation] = []
        for value, memory in memories.items():
            if _is_needed_again(value, flow):
                places.append(PlaceOp.get(value, memory, scope=Scope.ROW))
            elif memory is Memory.SHARED:
                places.append(PlaceOp.get(value, memory, scope=Scope.ITERATION))
        return places

    def _computed(self, source: SSAValue) -> list[SSAValue]:
        """The body's values for a tensor, or copies of those that no walk computes."""
        values, block = list(self._values_of(source)), self._kernel.block
        for at, value in enumerate(values):
            if not isinstance(value, OpResult) or isinstance(value.op, ReduceOp):
                copy = CastOp.get(value, tensor(value).dtype)
                value.replace_uses_with_if(copy.result, lambda use: use.operation.parent is block)
                first = value.op.next_op if isinstance(value, OpResult) else block.first_op
                assert first is not None
                block.insert_op_before(copy, first)
                values[at] = copy.result
        return values

    def _walk_held_rows_twice(self, placed: Sequence[SSAValue]) -> None:
        """Replaces Welford's update by two walks, which are cheaper for a row that is held."""
        problem = Problem(self._kernel, self._facts)
        flow = problem.flow
        held = {producer(value) for value in placed if _is_needed_again(value, flow)}
        for op in flow.reductions:
            loads = (each for each in flow.needed_for([op], held) if isinstance(each, LoadOp))
            is_held = held and not any(flow.axes(load) & flow.reduced for load in loads)
            if op.kind.data == "welford" and is_held and not op.carried:
                two_passes(op, self._facts.known.compact(problem.extent(problem.reduced)))

    def _adapt(self, order: Order, keeps_rows: bool, exchanges: bool) -> None:
        """Gives a loop whose binding cannot do its work another that gives the same result."""
        flow, facts = self._kernel.dataflow(), self._facts
        for loop in self._loops(order, Binding.SERIAL):
            if exchanges or (keeps_rows and loop.axes & flow.reduced):
                purpose = "a tensor in registers or shared memory"
            elif flow.carried and not loop.axes <= flow.carried:
                purpose = "the reduction across the rows"
            else:
                continue
            require(
                (count := facts.estimate(loop.extent)) <= MAX_UNROLLED,
                f"each thread would hold {count} elements of {purpose} along serial loop "
                f"{loop.name}, and can hold {MAX_UNROLLED}; spread that loop over threads",
            )
            order[loop.name] = Binding.UNROLL
        across = [loop for loop in self._loops(order, Binding.GRID) if loop.axes <= flow.reduced]
        if across and any(flow.stage[op] for op in (*flow.reductions, *flow.row_sinks)):
            blocks, limit = 1, facts.device.cluster_blocks
            for loop in across:
                order[loop.name] = Binding.CLUSTER
                blocks *= facts.estimate(loop.extent)
            require(
                blocks <= limit,
                f"a reduction whose result is used along its row can span the {limit} blocks of "
                f"a cluster, and this one spans {blocks} blocks of the grid",
            )

    def _fit_extents(self, order: Order) -> None:
        for loop in self._nest.loops:
            binding = order.get(loop.name, Binding.SERIAL)
            if binding.needs_constant_extent and loop.extent.constant is None:
                count = self._facts.estimate(loop.extent)
                self._facts.guard(at_most(count, loop.extent), at_most(loop.extent, count))
                self._add(BoundOp.of(loop=loop.name, to=count))

    def _learn_widths(self, order: Order, problem: Problem) -> None:
        """Asks what the lowering needs to know to leave vectors whole, and accesses wide."""
        for loop in self._loops(order, Binding.VECTOR):
            for axis in reversed(problem.axes):
                if axis in loop.axes:
                    problem.vectorization([axis])
            name = loop.name
            while name in self._split_from:
                name, extent = self._split_from[name]
                self._facts.divides(loop.count, extent)


def _is_needed_again(value: SSAValue, flow: Dataflow) -> bool:
    """Whether it varies along a row, and more than one walk along that needs it."""
    if not isinstance(value, OpResult) or value.op not in flow.domain:
        return False
    op = producer(value)
    stages = {flow.stage[sink] for sink in flow.row_sinks if op in flow.needed_for([sink])}
    return len(stages) > 1 and bool(flow.axes(op) & flow.reduced)
