"""Which axes each value of a kernel varies along, and in which stage it becomes known."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping

from xdsl.ir import Block, Operation, OpResult, SSAValue

from fuser.dialects.common.base import exprs_of, require
from fuser.dialects.common.expr import Expr
from fuser.dialects.sched.body import ContractOp, LoadOp, ReduceOp, StoreOp, SubscriptOp
from fuser.dialects.sched.schedule import ScheduleOp

Axes = frozenset[str]


class Dataflow:
    """A stage is one walk along a row. A reduction's result is known one stage later.

    Raises `VerifyException` if no order of stages can compute the body.
    """

    def __init__(self, axes: Mapping[str, Expr], body: Block) -> None:
        self.space: Axes = frozenset(axes)
        self.ops = [op for op in body.ops if not isinstance(op, ScheduleOp)]
        self.reductions = [op for op in self.ops if isinstance(op, ReduceOp)]
        self.contractions = [op for op in self.ops if isinstance(op, ContractOp)]
        self.sinks = [op for op in self.ops if isinstance(op, ReduceOp | StoreOp)]
        self.reduced = _shared_axes([op for op in self.reductions if not op.carried])
        self.carried = _shared_axes([op for op in self.reductions if op.carried])
        require(self.reduced | self.carried <= self.space, "only the kernel's axes can be reduced")
        require(self.reduced or not self.carried, "a carried reduction needs a plain one beside it")
        self.swept: Axes = self.reduced or self.space
        """The axes of a row."""

        self.producers: dict[Operation, list[Operation]] = {}
        self.domain: dict[Operation, Axes] = {}
        """The axes that an op runs along. For a reduction, these include the reduced ones."""
        self.stage: dict[Operation, int] = {}
        self.epilogue: dict[Operation, None] = {}
        """The ops that wait for a carried reduction."""
        subscripts: dict[str, Operation] = {}
        for op in self.ops:
            self._add(op, subscripts)
        self._delay_overwrites()

    def _add(self, op: Operation, subscripts: dict[str, Operation]) -> None:
        names = sorted({name for expr in exprs_of(op) for name in expr.names})
        producers: list[Operation] = [v.op for v in op.operands if isinstance(v, OpResult)]
        producers += [subscripts[name] for name in names if name in subscripts]
        self.producers[op] = producers
        own = op.axes if isinstance(op, ReduceOp) else self.space.intersection(names)
        self.domain[op] = own.union(*map(self.axes, producers))
        self.stage[op] = max(map(self.ready, producers), default=0)
        if isinstance(op, SubscriptOp):
            subscripts[op.named.data] = op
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
        loads = [op for op in self.ops if isinstance(op, LoadOp)] if self.reductions else []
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
        return self.domain[op] - op.axes if isinstance(op, ReduceOp) else self.domain[op]

    def ready(self, op: Operation) -> int:
        """The first stage that can use an op's results."""
        if isinstance(op, ReduceOp):
            return 0 if op.carried else self.stage[op] + 1
        return self.stage[op]

    @property
    def row_sinks(self) -> list[Operation]:
        """The stores and reductions that walk along the row."""
        return [op for op in self.sinks if op not in self.epilogue and self.domain[op] & self.swept]

    @property
    def row_stages(self) -> list[int]:
        return sorted({self.stage[op] for op in self.row_sinks})

    def needed_for(
        self, roots: Iterable[Operation], known: Container[Operation] = ()
    ) -> list[Operation]:
        """`roots` and their producers, in order. The search stops at reductions and `known` ops."""
        needed = set(roots)
        for op in reversed(self.ops):
            if op in needed:
                producers = self.producers[op]
                needed.update(p for p in producers if not (isinstance(p, ReduceOp) or p in known))
        return [op for op in self.ops if op in needed]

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


def _shared_axes(reductions: list[ReduceOp]) -> Axes:
    axes = {op.axes for op in reductions}
    require(len(axes) <= 1, "reductions over different axes cannot share a kernel")
    return next(iter(axes), frozenset())
