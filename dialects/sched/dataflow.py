"""Which axes each value of a kernel varies along, and in which stage it becomes known."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping

from xdsl.ir import Block, Operation, OpResult, SSAValue

from fuser.dialects.common.base import exprs_of, require
from fuser.dialects.common.expr import Expr
from fuser.dialects.fusion.ops import WhereOp
from fuser.dialects.fusion.rows import LOCATING_KINDS
from fuser.dialects.sched.body import (
    ContractOp,
    LoadOp,
    ReduceBinsOp,
    ReduceOp,
    RowOp,
    ScanOp,
    SortOp,
    StoreOp,
    SubscriptOp,
)
from fuser.dialects.sched.ranges import RangeOp, ReduceRangeOp, enclosing_range
from fuser.dialects.sched.schedule import ScheduleOp

Axes = frozenset[str]
STAGE_ENDS = (ReduceOp, SortOp, ReduceBinsOp)
"""These need a whole row before they give anything, and their results are held from then on."""


class Dataflow:
    """A stage is one walk along a row. A reduction's result is known one stage later.

    Raises `VerifyException` if no order of stages can compute the body.
    """

    def __init__(self, axes: Mapping[str, Expr], body: Block) -> None:
        self.space: Axes = frozenset(axes)
        self.ops = [op for op in body.ops if not isinstance(op, ScheduleOp)]
        self.reductions = [op for op in self.ops if isinstance(op, ReduceOp)]
        self.contractions = [op for op in self.ops if isinstance(op, ContractOp)]
        self.scans = [op for op in self.ops if isinstance(op, ScanOp)]
        self.sorts = [op for op in self.ops if isinstance(op, SortOp)]
        self.binnings = [op for op in self.ops if isinstance(op, ReduceBinsOp)]
        self.range_reductions = [op for op in self.ops if isinstance(op, ReduceRangeOp)]
        self.sinks = [op for op in self.ops if isinstance(op, (*STAGE_ENDS, StoreOp))]
        plain = (op for op in self.reductions if not (op.carried or op.nested))
        self.reduced = _shared_axes([*plain, *self.scans, *self.sorts, *self.binnings])
        """The axes that are reduced, scanned or sorted."""
        self.carried = _shared_axes([op for op in self.reductions if op.carried])
        self.nested = _shared_axes([op for op in self.reductions if op.nested])
        folded = self.reduced | self.carried | self.nested
        require(folded <= self.space, "only the kernel's axes can be reduced")
        if self.nested:
            is_alone = not (self.carried or self.is_ordered or self.contractions)
            require(
                self.reduced and self.reduced.isdisjoint(self.nested) and is_alone,
                "a nested reduction goes only with plain ones, over other axes",
            )
        require(self.reduced or not self.carried, "a carried reduction needs a plain one beside it")
        require(
            not (self.is_ordered and self.carried), "a scan or a sort allows no carried reduction"
        )
        locates = any(op.kind.data in LOCATING_KINDS for op in self.reductions)
        require(
            not (self.contractions and (self.is_ordered or locates)),
            "a product cannot share a kernel with a scan, a sort or the place of an extreme",
        )
        require(
            not (self.range_reductions and (self.reduced or self.contractions)),
            "a range cannot share a kernel with a product, or with an op along an axis",
        )
        self.swept: Axes = self.reduced or self.space
        """The axes of a row."""

        self.producers: dict[Operation, list[Operation]] = {}
        self.domain: dict[Operation, Axes] = {}
        """The axes that an op runs along. For a reduction, these include the reduced ones."""
        self.stage: dict[Operation, int] = {}
        self.epilogue: dict[Operation, None] = {}
        """The ops that wait for a carried reduction."""
        self.ranges: dict[Operation, RangeOp] = {}
        """For each op that runs at each position of a range, that range."""
        subscripts: dict[str, Operation] = {}
        for op in self.ops:
            self._add(op, subscripts)
        inner = (op for op in self.reductions if op.nested)
        require(
            all(self.domain[op] >= self.reduced for op in inner),
            "a nested reduction varies along the row",
        )
        self._delay_overwrites()

    def _add(self, op: Operation, subscripts: dict[str, Operation]) -> None:
        names = sorted({name for expr in exprs_of(op) for name in expr.names})
        producers: list[Operation] = [v.op for v in op.operands if isinstance(v, OpResult)]
        producers += [subscripts[name] for name in names if name in subscripts]
        self.producers[op] = producers
        own = op.axes if isinstance(op, RowOp) else self.space.intersection(names)
        self.domain[op] = own.union(*map(self.axes, producers))
        self.stage[op] = max(map(self.ready, producers), default=0)
        if isinstance(op, SubscriptOp):
            subscripts[op.named.data] = op
        if around := enclosing_range(op, producers, self.ranges):
            require(op not in self.sinks, f"{op.name} cannot vary along a range")
            self.ranges[op] = around
        if isinstance(op, ScanOp):
            starts = (value.op for value in op.start if isinstance(value, OpResult))
            require(
                not any(self.axes(k) & own for k in starts), "a start cannot vary along the row"
            )
        if isinstance(op, StoreOp) and op.by:
            is_scattered = self.may_collide(op) and not self.contractions
            require(is_scattered, "only a scattered store outside a product can be atomic")
        if isinstance(op, StoreOp) and not self.may_collide(op):
            require(self.domain[op] == own, "a stored value varies along an axis its address lacks")
        if any(p in self.epilogue or (isinstance(p, ReduceOp) and p.carried) for p in producers):
            self.epilogue[op] = None
            require(
                not (self.domain[op] & self.carried or self.stage[op] or isinstance(op, ReduceOp)),
                "a carried reduction is known only after the last row, too late for this use",
            )

    def _delay_overwrites(self) -> None:
        """A later stage may load an element again, so the store over it waits for that stage."""
        stores = [op for op in self.sinks if isinstance(op, StoreOp) and op not in self.epilogue]
        loads = [op for op in self.ops if isinstance(op, LoadOp)] if self.reduced else []
        pairs = [
            (load, store)
            for store in stores
            for load in loads
            if load.buffer is store.buffer and self.domain[load] == self.domain[store]
        ]
        for stage in sorted(set(self.stage.values()), reverse=True) if pairs else ():
            while True:
                needed = set(self.needed_for(op for op in self.sinks if self.stage[op] == stage))
                early = [op for load, op in pairs if load in needed and self.stage[op] < stage]
                if not early:
                    break
                self.stage.update(dict.fromkeys(early, stage))

    def may_collide(self, store: StoreOp) -> bool:
        """Whether the address depends on data, so that several points may share it."""
        return any(isinstance(op, SubscriptOp) for op in self.producers[store])

    def axes(self, op: Operation) -> Axes:
        """The axes that an op's results vary along."""
        if isinstance(op, RowOp) and op.gives_one_value:
            return self.domain[op] - op.axes
        return self.domain[op]

    def ready(self, op: Operation) -> int:
        """The first stage that can use an op's results."""
        if isinstance(op, ReduceOp) and op.carried:
            return 0
        return self.stage[op] + isinstance(op, STAGE_ENDS)

    @property
    def is_ordered(self) -> bool:
        """Whether the order of the points along the row matters."""
        return bool(self.scans) or self.needs_row_in_block

    @property
    def needs_row_in_block(self) -> bool:
        """Whether elements move along the row, so that one block must hold all of it."""
        return bool(self.sorts or self.binnings)

    @property
    def scans_both_ways(self) -> bool:
        return len({op.reverse for op in self.scans}) > 1

    @property
    def row_sinks(self) -> list[Operation]:
        """The stores, reductions and sorts that walk along the row."""
        return [op for op in self.sinks if op not in self.epilogue and self.domain[op] & self.swept]

    @property
    def row_stages(self) -> list[int]:
        return sorted({self.stage[op] for op in self.row_sinks})

    def needed_for(
        self, roots: Iterable[Operation], known: Container[Operation] = ()
    ) -> list[Operation]:
        """`roots` and their producers, in order, as far back as `STAGE_ENDS` and `known` ops."""
        needed = set(roots)
        for op in reversed(self.ops):
            if op in needed:
                producers = self.producers[op]
                needed.update(p for p in producers if not (isinstance(p, STAGE_ENDS) or p in known))
        return [op for op in self.ops if op in needed]

    def reduces_only_where(self, condition: SSAValue) -> bool:
        """Whether the stores need no reduction at the points where `condition` is false."""
        needed: set[Operation] = {op for op in self.sinks if isinstance(op, StoreOp)}
        for op in reversed(self.ops):
            if op in needed and isinstance(op, WhereOp) and op.operands[0] is condition:
                values = op.operands[0], op.operands[2]
                needed.update(value.op for value in values if isinstance(value, OpResult))
            elif op in needed:
                needed.update(self.producers[op])
        return needed.isdisjoint(self.reductions)

    def accumulated_by(self, op: ContractOp) -> ContractOp | None:
        """The earlier product that serves only as the start of `op`, if there is one."""
        if not isinstance(op.onto, OpResult):
            return None
        for earlier in self.contractions[: self.contractions.index(op)]:
            readers: set[Operation] = {earlier}
            for each in self.ops:
                if each is not op and not readers.isdisjoint(self.producers[each]):
                    readers.add(each)
            if op.onto.op in readers and readers.isdisjoint(self.sinks):
                products = [each for each in self.contractions if each in readers]
                if products == [earlier]:
                    return earlier
        return None

    def is_plain_load(self, op: Operation) -> bool:
        """Whether `op` is a load whose address depends on no data."""
        return isinstance(op, LoadOp) and not self.producers[op]


def producer(value: SSAValue) -> Operation:
    require(isinstance(value, OpResult), "expected a computed value, not an argument")
    assert isinstance(value, OpResult)
    return value.op


def _shared_axes(ops: Iterable[RowOp]) -> Axes:
    axes = {op.axes for op in ops}
    require(len(axes) <= 1, "reductions over different axes cannot share a kernel")
    return next(iter(axes), frozenset())
