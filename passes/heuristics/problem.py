"""An unscheduled kernel, as the heuristics see it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from xdsl.ir import Operation

from fuser.dialects.common.expr import ZERO, Expr, at_most, maximum, product
from fuser.dialects.common.integers import ceil_div
from fuser.dialects.common.tensor import ALIGNMENT, tensor
from fuser.dialects.fusion.ops import ElementwiseOp
from fuser.dialects.sched.body import LoadOp, MaskedOp, ReduceOp, StoreOp
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.partners import PartnerOp
from fuser.dialects.sched.runs import Rows, Run
from fuser.passes.analysis.facts import Facts
from fuser.passes.heuristics.taps import widest_under_taps

REGISTER_BYTES = 4

# A thread that takes more than a 32-byte sector at once spreads each access of its warp too thin.
_MAX_VECTOR_BYTES = 32
# Peeled columns pay for their extra blocks from this many rows, of this many vectors each.
_MIN_PEELED_ROWS = 128
_MIN_PEELED_VECTORS = 32
# This many points for each thread that the device holds take a few microseconds to move.
_LAUNCH_BOUND_POINTS = 20
# With fewer rows than this for each SM, the SMs cannot hide the latency of one behind the others.
_FEW_ROWS_PER_SM = 4
# An SM moves this much in about 65 microseconds, beside which the gap between kernels is small.
_DEPENDENT_LAUNCH_BYTES = 1_500_000
_DEPENDENT_LAUNCH_MIN_ROW = 1024
_MAX_CODES = 256


@dataclass(frozen=True)
class MemoryAccess:
    op: LoadOp | StoreOp
    axes: frozenset[str]

    @property
    def itemsize(self) -> int:
        return tensor(self.op.buffer).dtype.itemsize

    @property
    def address(self) -> Expr:
        return self.op.at.data

    @property
    def is_store(self) -> bool:
        return isinstance(self.op, StoreOp)

    def runs_along(self, axis: str) -> bool:
        return self.address.slope(axis) == 1


@dataclass(frozen=True)
class Vectorization:
    """How many neighbouring elements a thread takes at once.

    The *phase* of a row is the place of its first element within an aligned vector. A row that is
    out of phase is *peeled*: its ends are taken one element at a time, and the rest as vectors.
    """

    width: int = 1
    phase: Expr | None = None
    """If rows are peeled, the address of a row's first element in the access that is aligned."""

    @property
    def is_peeled(self) -> bool:
        return self.phase is not None

    def phase_period(self, axes: Sequence[str]) -> int:
        """After how many steps along `axes` the phase repeats."""
        return self.width if self.phase and not self.phase.names.isdisjoint(axes) else 1


SCALAR = Vectorization()


class Problem:
    def __init__(self, kernel: KernelOp, facts: Facts) -> None:
        self.facts = facts
        self.device = _share_of_device(kernel, facts)
        self._kernel = kernel
        self.axes = kernel.axes
        self.settled = kernel.settled_arguments
        self.follows_a_kernel = kernel.settled is not None
        self.flow = kernel.dataflow()
        self.reduced = [axis for axis in self.axes if axis in self.flow.reduced]
        self.kept = [axis for axis in self.axes if axis not in self.flow.reduced]
        self.paired = list(dict.fromkeys(op.axis for op in kernel.ops_of(PartnerOp)))
        """The axes along which a point needs the sum of another."""
        memory_ops = (op for op in self.flow.ops if isinstance(op, LoadOp | StoreOp))
        self.accesses = [MemoryAccess(op, self.flow.domain[op]) for op in memory_ops]
        self.sharing_rows = 1
        """How many rows of a product a thread computes from each bulk load."""

    def sharing_loads(self, axes: Container[str], rows: int) -> Problem:
        """What remains to be tiled once each thread unrolls `axes`, which the bulk loads lack."""
        rest = copy(self)
        rest.kept = [axis for axis in self.kept if axis not in axes]
        rest.reduced = [axis for axis in self.reduced if axis not in axes]
        rest.sharing_rows = rows
        return rest

    @property
    def is_pointwise(self) -> bool:
        return not (self.reduced or self.flow.range_reductions)

    @property
    def innermost(self) -> str:
        return next(reversed(self.axes))

    @cached_property
    def bulk_accesses(self) -> list[MemoryAccess]:
        """The accesses that move most of the bytes: those that span the most of the space."""
        sizes = [self.facts.estimate(self.extent(list(access.axes))) for access in self.accesses]
        widest = [access for access, size in zip(self.accesses, sizes) if size == max(sizes)]
        return [access for access in widest if not self._reads_a_codebook(access)] or widest

    def _reads_a_codebook(self, access: MemoryAccess) -> bool:
        """Whether it looks a product's weights up in a table, which stays in the L1 cache."""
        if access.is_store or self.flow.is_plain_load(access.op):
            return False
        is_short = (tensor(access.op.buffer).numel.constant or _MAX_CODES + 1) <= _MAX_CODES
        return is_short and any(op.is_product for op in self.flow.reductions)

    @property
    def bulk_loads(self) -> list[MemoryAccess]:
        return [access for access in self.bulk_accesses if not access.is_store]

    @property
    def has_bulk_stores(self) -> bool:
        return any(access.is_store for access in self.bulk_accesses)

    @property
    def itemsize(self) -> int:
        """The size of the widest element among the bulk accesses."""
        return max(access.itemsize for access in self.bulk_accesses)

    @property
    def state_bytes(self) -> int:
        """The size of one accumulator for each reduction, and for each row that shares a load."""
        return state_bytes_of(self.flow.reductions) * self.sharing_rows

    @property
    def column_bytes(self) -> int:
        """What a thread holds for each of its columns, where the reductions run across rows."""
        loads = (a for a in self.accesses if not a.is_store and a.axes == set(self.kept))
        return self.state_bytes + sum(max(access.itemsize, REGISTER_BYTES) for access in loads)

    def runs(self, rows: Sequence[str]) -> list[Run]:
        """The bulk accesses that could be buffered by blocks which share out the axes `rows`."""
        if not rows or list(rows) != list(self.axes)[: len(rows)]:
            return []
        flow = self.flow
        scans_across_rows = flow.scans and flow.reduced.intersection(rows)
        if flow.needs_row_in_block or flow.range_reductions or scans_across_rows:
            return []
        view = Rows(self._kernel, rows, self.facts.known)
        arguments = dict.fromkeys(access.op.buffer for access in self.bulk_accesses)
        runs = filter(None, map(view.run_of, arguments))
        # A longer row is not worth buffering, since the kernel uses only a slice of it.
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
        return not (self.walks_rows_again or self.paired) and not any(
            op.resumes or flow.stage[op] for op in flow.reductions
        )

    @property
    def points(self) -> Expr:
        """The size of the iteration space."""
        return self.extent(list(self.axes))

    def extent(self, axes: Sequence[str]) -> Expr:
        return self.facts.known.simplify(product(self.axes[axis] for axis in axes))

    def vectors(self, axes: Sequence[str], vectorization: Vectorization) -> Expr:
        """How many whole vectors lie along `axes`."""
        return self.facts.known.simplify(self.extent(axes) // vectorization.width)

    def at_least(self, expr: Expr, limit: int) -> bool:
        """For speed only: where `expr` varies, the answer may be wrong for some of its values."""
        return self.facts.reaches(expr, limit)

    def at_least_one(self, count: Expr) -> Expr:
        """`count`, which `at_least` has found positive, in a form that is so for all values."""
        may_be_zero = self.facts.varies(count) or self.facts.batches.varies(count)
        return maximum(count, 1) if may_be_zero else count

    def bucket(self, expr: Expr, limits: Sequence[int]) -> int | None:
        return self.facts.bucket(expr, limits)

    def bound(self, expr: Expr) -> int:
        return self.facts.bound(expr)

    def divides(self, factor: int, expr: Expr) -> bool:
        return self.facts.keeps_dividing(factor, expr)

    def is_launch_bound(self) -> bool:
        """Whether the kernel takes about as long as its launch."""
        if any(op.resumes for op in self.flow.reductions):
            return True
        # The heuristic for rows has asked this already, so the answer needs no further guard.
        if self.reduced and self.innermost in self.reduced and not self.has_few_rows():
            return False
        threads = self.device.sms * self.device.sm_threads
        return not self.at_least(self.points, threads * _LAUNCH_BOUND_POINTS)

    def gains_from_dependent_launch(self) -> bool:
        """Whether the gap after the previous kernel, which a programmatic dependent launch
        closes, would be several percent of this kernel's time."""
        if self.is_launch_bound():
            return True
        # After a wait for the previous kernel, the CUDA compiler moves no load above a store. A
        # loop over short rows is fast only if it does.
        row_length = self.extent(self.reduced)
        if self.flow.carried and not self.at_least(row_length, _DEPENDENT_LAUNCH_MIN_ROW):
            return False
        if self._kernel.sym_name.data in self.facts.batches.by_callee:
            return True  # Pointers from a table are never `__restrict__`, so a wait costs nothing.
        stored = sum(access.itemsize for access in self.bulk_accesses if access.is_store)
        traffic = self.points * (self.loaded_bytes(SCALAR) + stored)
        return not self.at_least(traffic, self.device.sms * _DEPENDENT_LAUNCH_BYTES)

    def has_few_rows(self) -> bool:
        """Whether latency counts for more than throughput."""
        return not self.at_least(self.extent(self.kept), _FEW_ROWS_PER_SM * self.device.sms)

    def loaded_bytes(self, vectorization: Vectorization) -> int:
        """What a thread's bulk loads read for one vector. The parts of a cat count once."""
        loads = self.bulk_loads
        plain = sum(access.itemsize for access in loads if not access.op.conditions)
        masked = max((access.itemsize for access in loads if access.op.conditions), default=0)
        return max(plain + masked, 1) * vectorization.width

    def vectorization(self, axes: Sequence[str], peel_from: int | None = None) -> Vectorization:
        """The widest vectors along `axes`, merged. Rows that do not fit them are peeled if they
        have at least `peel_from` vectors, and otherwise get narrower vectors."""
        along = [access for access in self.bulk_accesses if axes and access.runs_along(axes[-1])]
        if not along:
            return SCALAR
        inner = axes[-1]
        sizes = [access.itemsize for access in along]
        width = min(ALIGNMENT // min(sizes), _MAX_VECTOR_BYTES // max(sizes))
        # With two stores for each vector, a warp would write half of each sector at a time. The
        # threads of a sort do that anyway.
        if not self.flow.sorts:
            width = min([width, *(ALIGNMENT // k.itemsize for k in along if k.is_store)])
        loads = (access.op for access in self.bulk_accesses if isinstance(access.op, LoadOp))
        if (most := widest_under_taps(loads, inner, self.axes[inner], self.facts)) and most < width:
            width, peel_from = most, None
        # Loads can be shifted into phase and stores cannot, so vectors are aligned with a store.
        anchor = max(along, key=lambda access: access.is_store)
        start = anchor.address.substitute({inner: ZERO})
        fits = self.divides(width, self.axes[inner]) and self.is_multiple(start, width)
        phase = anchor.address.substitute(dict.fromkeys(axes, ZERO))
        depends_on_data = not phase.names <= self.axes.keys() | self.facts.hints.keys()
        can_peel = not fits and not depends_on_data and self._is_dense(anchor, axes)
        if can_peel and peel_from and self.at_least(self.extent(axes), peel_from * width):
            if len(axes) > 1:
                self.at_least(self.axes[inner], width)
            return Vectorization(width, phase)
        while not self.divides(width, self.axes[inner]):
            width //= 2
        self._learn_alignments(inner, width)
        return Vectorization(width)

    def column_vectorization(
        self, columns: Sequence[str], rows: Sequence[str], peel_below: int = REGISTER_BYTES
    ) -> Vectorization:
        """The vectors of threads that own columns. Peeling then takes a block for each phase, so
        it pays only for many long rows whose vectors would else be under `peel_below` bytes."""
        plain = self.vectorization(columns)
        bulk = self.bulk_accesses
        is_narrow = all(access.itemsize * plain.width < peel_below for access in bulk)
        can_peel = len(rows) == 1 and not any(access.op.conditions for access in bulk)
        if is_narrow and can_peel and self.at_least(self.extent(rows), _MIN_PEELED_ROWS):
            return self.vectorization(columns, _MIN_PEELED_VECTORS)
        return plain

    def _is_dense(self, access: MemoryAccess, axes: Sequence[str]) -> bool:
        for outer, inner in pairwise(axes):
            outer_stride, inner_stride = access.address.slope(outer), access.address.slope(inner)
            if outer_stride is None or inner_stride is None:
                return False
            if not self.facts.known.same(outer_stride, inner_stride * self.axes[inner]):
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
        conditions = dict.fromkeys(condition for mask in masks for condition in mask)
        return [
            condition.expr.substitute({axis: ZERO}) + int(slope == -1)
            for condition in conditions
            if (slope := condition.expr.slope(axis)) in (1, -1)
        ]

    def is_multiple(self, expr: Expr, factor: int) -> bool:
        """Whether `factor` divides `expr` at every point of the space."""
        symbols = self.facts.hints.keys()
        for monomial, coefficient in expr.terms.items():
            invariant = tuple(atom for atom in monomial if atom.names <= symbols)
            if not self.divides(factor, Expr({invariant: coefficient})):
                return False
        return True

    @cached_property
    def row_loads(self) -> list[Operation]:
        """The bulk loads that a later stage needs."""
        flow = self.flow
        along = (access for access in self.bulk_accesses if access.axes & flow.reduced)
        return self._needed_later([access.op for access in along if flow.is_plain_load(access.op)])

    @cached_property
    def row_values(self) -> list[Operation]:
        """The values to hold for later stages: `row_loads`, or values computed from them where
        those take no more bytes."""
        flow = self.flow
        best = self.row_loads
        first = min(flow.row_stages, default=0)
        early = set(flow.needed_for(op for op in flow.sinks if flow.stage[op] == first))
        for op in flow.needed_for(self._later_sinks):
            is_candidate = op in early and len(op.results) == 1 and not isinstance(op, ReduceOp)
            if is_candidate and op not in best and flow.axes(op) == flow.space:
                other = self._needed_later([*best, op])
                if op in other and bytes_of(other) <= bytes_of(best):
                    best = other
        return best

    @cached_property
    def scanned_values(self) -> Sequence[Operation]:
        """The last value that a reduction and a scan both compute, such as a softmax's exponential.
        Holding it is free, since the prefixes take over its registers."""
        flow, held = self.flow, set(self.row_values)
        scanned, reduced = (flow.needed_for(ops, held) for ops in (flow.scans, flow.reductions))
        shared = (op for op in scanned if op in reduced and isinstance(op, ElementwiseOp))
        return [op for op in shared if flow.axes(op) == flow.space and op not in held][-1:]

    @cached_property
    def late_loads(self) -> list[Operation]:
        """The other loads along the row that later stages need, such as a norm's weights."""
        flow = self.flow
        needed = flow.needed_for(self._later_sinks, set(self.row_values))
        return [op for op in needed if flow.is_plain_load(op) and flow.axes(op) & flow.reduced]

    @cached_property
    def weights(self) -> list[Operation]:
        """The loads that are alike for every row."""
        flow = self.flow
        return [op for op in flow.ops if flow.is_plain_load(op) and flow.axes(op) == flow.reduced]

    @cached_property
    def _later_sinks(self) -> list[Operation]:
        first = min(self.flow.row_stages, default=0)
        return [op for op in self.flow.row_sinks if self.flow.stage[op] > first]

    def _needed_later(self, held: list[Operation]) -> list[Operation]:
        needed = self.flow.needed_for(self._later_sinks, known=set(held))
        used = {source for op in needed for source in self.flow.producers[op]}
        return [op for op in held if op in used]


def _share_of_device(kernel: KernelOp, facts: Facts) -> DeviceSpec:
    """The entries of a batch run side by side, so the largest has to fill only its part."""
    device, shares = facts.device, []
    for batch in facts.batches.by_callee.get(kernel.sym_name.data, ()):
        points = product(kernel.axes.values())
        sizes = [facts.estimate(entry.substitute(points)) for entry in batch.data]
        shares.append(ceil_div(device.sms * max(sizes), max(sum(sizes), 1)))
    if not shares:
        return device
    return replace(device, sms=max(*shares, min(device.cluster_blocks, device.sms)))


def bytes_of(ops: Sequence[Operation]) -> int:
    """The size of one element of each op's result."""
    return sum(tensor(op.results[0]).dtype.itemsize for op in ops)


def state_bytes_of(reductions: Iterable[ReduceOp]) -> int:
    return sum(op.state_bytes for op in reductions)
