"""An unscheduled kernel, as the heuristics see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from xdsl.ir import Operation

from fuser.dialects.common.expr import ZERO, Expr, at_most, product
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.sched.body import LoadOp, MaskedOp, ReduceOp, StoreOp
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.runs import Rows, Run
from fuser.passes.analysis.facts import Facts

# A thread that takes more than a 32-byte sector at once spreads each access of its warp too thin.
_MAX_PACK_BYTES = 32
_PEELED_ROWS, _PEELED_PACKS = 128, 32
_BRIEF_POINTS = 20  # for each thread that the device holds: a few microseconds of memory traffic
_EARLY_BYTES = 1_500_000  # for each SM: about 65 microseconds
_EARLY_ROW = 1024


@dataclass(frozen=True)
class Access:
    op: LoadOp | StoreOp
    axes: frozenset[str]

    @property
    def itemsize(self) -> int:
        return tensor(self.op.buffer).dtype.itemsize

    @property
    def address(self) -> Expr:
        return self.op.at.data

    def runs_along(self, axis: str) -> bool:
        return self.address.slope(axis) == 1


@dataclass(frozen=True)
class Packing:
    """How many neighbouring elements a thread takes at once."""

    width: int = 1
    phase: Expr | None = None
    """If the ends are peeled, the address at which the anchor access starts."""

    def phases_along(self, axes: Sequence[str]) -> int:
        """After how many steps along `axes` the phase repeats."""
        return self.width if self.phase and not self.phase.names.isdisjoint(axes) else 1


class Problem:
    def __init__(self, kernel: KernelOp, facts: Facts) -> None:
        self.facts, self.device = facts, facts.device
        self._kernel, self.axes = kernel, kernel.axes
        self.flow = kernel.dataflow()
        self.reduced = [axis for axis in self.axes if axis in self.flow.reduced]
        self.kept = [axis for axis in self.axes if axis not in self.flow.reduced]
        memory_ops = (op for op in self.flow.ops if isinstance(op, LoadOp | StoreOp))
        self.accesses = [Access(op, self.flow.domain[op]) for op in memory_ops]

    @property
    def innermost(self) -> str:
        return next(reversed(self.axes))

    @cached_property
    def streams(self) -> list[Access]:
        """The accesses that move the bulk of the bytes: those that span the most of the space."""
        sizes = [self.facts.estimate(self.extent(list(access.axes))) for access in self.accesses]
        return [access for access, size in zip(self.accesses, sizes) if size == max(sizes)]

    @property
    def streamed_loads(self) -> list[Access]:
        return [access for access in self.streams if isinstance(access.op, LoadOp)]

    @property
    def itemsize(self) -> int:
        """That of the widest stream."""
        return max(access.itemsize for access in self.streams)

    @property
    def state_bytes(self) -> int:
        """Of one accumulator for each reduction."""
        return sum(op.state_size * op.dtype.itemsize for op in self.flow.reductions)

    @property
    def column_bytes(self) -> int:
        """What a thread holds for each of its columns, where the reductions run across rows."""
        loads = (a for a in self.accesses if isinstance(a.op, LoadOp) and a.axes == {*self.kept})
        return self.state_bytes + sum(max(access.itemsize, 4) for access in loads)

    @property
    def writes_streams(self) -> bool:
        return len(self.streams) > len(self.streamed_loads)

    def runs(self, rows: Sequence[str]) -> list[Run]:
        """The streams that could be buffered by blocks which share out the axes `rows`."""
        if not rows or list(rows) != list(self.axes)[: len(rows)]:
            return []
        view = Rows(self._kernel, rows, self.facts.known)
        arguments = dict.fromkeys(access.op.buffer for access in self.streams)
        runs = filter(None, map(view.run_of, arguments))
        # Of a longer row, the kernel would use only a slice.
        return [
            run for run in runs if self.facts.known.proves(at_most(run.row_length, view.length))
        ]

    @property
    def walks_rows_again(self) -> bool:
        return len(self.flow.row_stages) > 1

    @property
    def may_use_grid(self) -> bool:
        """A reduction across the grid needs a finishing kernel, which must not need another."""
        flow = self.flow
        return not self.walks_rows_again and not any(
            op.resumes or flow.stage[op] for op in flow.reductions
        )

    def extent(self, axes: Sequence[str]) -> Expr:
        return self.facts.known.simplify(product(self.axes[axis] for axis in axes))

    def packs(self, axes: Sequence[str], packing: Packing) -> Expr:
        return self.facts.known.simplify(self.extent(axes) // packing.width)

    def is_brief(self) -> bool:
        """Whether the kernel takes about as long as its launch."""
        if any(op.resumes for op in self.flow.reductions):
            return True
        if self.reduced and self.innermost in self.reduced and not self.has_few_rows():
            return False  # one guard then serves both questions
        threads = self.device.sms * self.device.sm_threads
        return not self.at_least(self.extent(list(self.axes)), threads * _BRIEF_POINTS)

    def gains_from_early_start(self) -> bool:
        """Whether the gap after the previous kernel would be several percent of this one's time."""
        if self.is_brief():
            return True
        # Its loads could then not pass its stores, and a loop over short rows depends on that.
        if self.flow.carried and not self.at_least(self.extent(self.reduced), _EARLY_ROW):
            return False
        loads = self.loaded_bytes(Packing())
        stores = sum(access.itemsize for access in self.streams if isinstance(access.op, StoreOp))
        traffic = self.extent(list(self.axes)) * (loads + stores)
        return not self.at_least(traffic, self.device.sms * _EARLY_BYTES)

    def has_few_rows(self) -> bool:
        """Then latency counts for more than throughput."""
        return not self.at_least(self.extent(self.kept), 4 * self.device.sms)

    def at_least(self, expr: Expr, limit: int) -> bool:
        return self.facts.holds(at_most(limit, expr))

    def loaded_bytes(self, packing: Packing) -> int:
        """What a thread reads from the streams for one pack, where parts of a cat count once."""
        loads = self.streamed_loads
        plain = sum(access.itemsize for access in loads if not access.op.conditions)
        masked = max((access.itemsize for access in loads if access.op.conditions), default=0)
        return max(plain + masked, 1) * packing.width

    def packing(self, axes: Sequence[str], peel_from: int | None = None) -> Packing:
        """The widest packs along `axes`, merged. With at least `peel_from` packs in them, ends that
        do not fit are peeled; otherwise the packs get narrower."""
        along = [a for a in self.streams if axes and a.runs_along(axes[-1])]
        if not along:
            return Packing()
        sizes = [access.itemsize for access in along]
        width = min(ALIGNMENT // min(sizes), _MAX_PACK_BYTES // max(sizes))
        # Loads can be shifted into phase and stores cannot, so a store is the anchor.
        anchor = max(along, key=lambda access: isinstance(access.op, StoreOp))
        inner, start = axes[-1], anchor.address.substitute({axes[-1]: ZERO})
        fits = self.facts.divides(width, self.axes[inner]) and self.is_multiple(start, width)
        phase = anchor.address.substitute(dict.fromkeys(axes, ZERO))
        is_known = phase.names <= self.axes.keys() | self.facts.hints.keys()  # not read from data
        can_peel = not fits and is_known and self._is_dense(anchor, axes)
        if can_peel and peel_from and self.at_least(self.extent(axes), peel_from * width):
            if len(axes) > 1:  # then what is constant along the innermost changes once in a pack
                self.at_least(self.axes[inner], width)
            return Packing(width, phase)
        while not self.facts.divides(width, self.axes[inner]):
            width //= 2
        self._learn_alignments(inner, width)
        return Packing(width)

    def column_packing(
        self, columns: Sequence[str], rows: Sequence[str], peel_below: int = 4
    ) -> Packing:
        """For threads that own columns. Peeling those takes a block for each phase of the rows, so
        it pays only for many long rows whose packs would else be under `peel_below` bytes."""
        packing = self.packing(columns)
        is_narrow = all(access.itemsize * packing.width < peel_below for access in self.streams)
        is_plain = len(rows) == 1 and not any(access.op.conditions for access in self.streams)
        if is_narrow and is_plain and self.at_least(self.extent(rows), _PEELED_ROWS):
            return self.packing(columns, _PEELED_PACKS)
        return packing

    def _is_dense(self, access: Access, axes: Sequence[str]) -> bool:
        for outer, inner in pairwise(axes):
            slopes = access.address.slope(outer), access.address.slope(inner)
            if slopes[0] is None or slopes[1] is None:
                return False
            if not self.facts.known.same(slopes[0], slopes[1] * self.axes[inner]):
                return False
        return True

    def _learn_alignments(self, axis: str, width: int) -> None:
        """Asks what the lowering needs to know to give each access its own width."""
        for access in self.accesses:
            if access.runs_along(axis):
                start = access.address.substitute({axis: ZERO})
                self.is_multiple(start, min(width, ALIGNMENT // access.itemsize))
        for edge in self.edges(axis):
            self.is_multiple(edge, width)

    def edges(self, axis: str) -> list[Expr]:
        """The places along `axis` at which a mask changes, as where the parts of a cat meet."""
        masks = (op.conditions for op in self.flow.ops if isinstance(op, MaskedOp))
        return [
            condition.expr.substitute({axis: ZERO}) + int(slope == -1)
            for mask in masks
            for condition in mask
            if (slope := condition.expr.slope(axis)) in (1, -1)
        ]

    def is_multiple(self, expr: Expr, factor: int) -> bool:
        """Whether `factor` divides `expr` at every point of the space."""
        symbols = self.facts.hints.keys()
        return all(
            self.facts.divides(factor, Expr({tuple(a for a in m if a.names <= symbols): c}))
            for m, c in expr.terms.items()
        )

    @cached_property
    def row_loads(self) -> list[Operation]:
        """The streams that a later stage needs."""
        flow = self.flow
        along = (access for access in self.streams if access.axes & flow.reduced)
        return self._needed_later([access.op for access in along if flow.is_plain_load(access.op)])

    @cached_property
    def row_values(self) -> list[Operation]:
        """What later stages need of the streams, computed as far as takes no more bytes."""
        flow, best = self.flow, self.row_loads
        first = min(flow.row_stages, default=0)
        early = set(flow.needed_for(op for op in flow.sinks if flow.stage[op] == first))
        for op in flow.needed_for(self._later_sinks):
            is_candidate = op in early and len(op.results) == 1 and not isinstance(op, ReduceOp)
            if is_candidate and op not in best and flow.axes(op) == flow.space:
                trial = self._needed_later([*best, op])
                if op in trial and bytes_of(trial) <= bytes_of(best):
                    best = trial
        return best

    @cached_property
    def late_loads(self) -> list[Operation]:
        """The other loads along the row that later stages need, such as a norm's weights."""
        flow, needed = self.flow, self.flow.needed_for(self._later_sinks, set(self.row_values))
        return [op for op in needed if flow.is_plain_load(op) and flow.axes(op) & flow.reduced]

    @cached_property
    def weights(self) -> list[Operation]:
        """The loads that are alike for every row."""
        flow = self.flow
        return [op for op in flow.ops if flow.is_plain_load(op) and flow.axes(op) == flow.reduced]

    @cached_property
    def _later_sinks(self) -> list[Operation]:
        flow, first = self.flow, min(self.flow.row_stages, default=0)
        return [op for op in flow.row_sinks if flow.stage[op] > first]

    def _needed_later(self, held: list[Operation]) -> list[Operation]:
        needed = self.flow.needed_for(self._later_sinks, known=set(held))
        used = {source for op in needed for source in self.flow.producers[op]}
        return [op for op in held if op in used]


def bytes_of(ops: Sequence[Operation]) -> int:
    return sum(tensor(op.results[0]).dtype.itemsize for op in ops)
