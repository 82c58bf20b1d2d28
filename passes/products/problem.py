"""An unscheduled kernel with products, as the choice of a tile sees it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby

from xdsl.ir import Operation, OpResult

from fuser.dialects.common.expr import ZERO, at_most, product, symbol
from fuser.dialects.common.integers import round_up
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import ContractOp, LoadOp, StoreOp
from fuser.dialects.sched.dataflow import Axes, producer
from fuser.dialects.sched.groups import MAX_GROUPS, group_objection, group_of
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.partners import PartnerOp
from fuser.dialects.sched.prologues import prologue_objection, prologue_of, tiles_of
from fuser.dialects.sched.tensor_cores import (
    FACTOR_DTYPES,
    PANEL,
    epilogue_objection,
    moves_as_fragments,
    step_of,
)
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.tensor_maps import NotStrided, stored_view, strided_view
from fuser.passes.products.split import split_sums, workspace_shape

_SAMPLES = 6
_MAX_PARTIALS = 2**26


class Unsuited(Exception):
    """Says why a kernel cannot run on tensor cores."""


class ProductProblem:
    """Raises `Unsuited`. With `whole`, the kernel holds the `parts` of that problem's sums."""

    def __init__(
        self,
        kernel: KernelOp,
        facts: Facts,
        whole: ProductProblem | None = None,
        parts: int = 1,
        is_swapped: bool = False,
    ) -> None:
        self._kernel, self.whole, self.parts = kernel, whole, parts
        self.is_swapped = is_swapped
        self._splits: dict[int, ProductProblem] = {1: self}
        self.facts, self.device, self.flow = facts, facts.device, kernel.dataflow()
        self.axes, self._extents = kernel.axes, kernel.extents
        products = self.flow.contractions
        self.against_epilogue = epilogue_objection(self.flow)
        """Why the rest of the body needs a kernel of its own, as it gets with split K."""
        if any(self.flow.domain[op] != self.flow.space for op in products):
            raise Unsuited(self.against_epilogue)
        self.loops = [list(same) for _, same in groupby(products, lambda op: op.axis)]
        """The products that share each loop along a summed axis."""
        self.steps = {load: step_of(op) for op in products for load in self._loads_of(op)}
        """How far each factor advances at a time."""
        self.factors = list(self.steps)
        self.group = group_of(kernel.block)
        self.row_axis, self.column_axis = self._sides()[:: -1 if is_swapped else 1]
        if reason := group_objection(self.flow, self.row_axis):
            raise Unsuited(reason)
        if self.group and not facts.holds(at_most(self.group.count.data, MAX_GROUPS)):
            raise Unsuited(f"it has over {MAX_GROUPS} groups")
        self.transposed: set[LoadOp] = set()
        """The factors whose elements are neighbours along a side of the tile."""
        self.against_wgmma = self._objection_to_factors(for_tma=True)
        """Why the kernel has to use `mma.sync`, if it has to."""
        if not self.device.has_wgmma:
            self.against_wgmma = "wgmma needs compute capability 9.0"
        self.prologue = list(
            dict.fromkeys(k for op in products for k in prologue_of(op, self.flow))
        )
        self._check_prologues()
        if self.against_wgmma:
            if self.group or any(tensor(op.result).dtype.itemsize != 2 for op in self.factors):
                raise Unsuited(self.against_wgmma)
            if reason := self._objection_to_factors(for_tma=False):
                raise Unsuited(reason)
        self.accumulators = sum(not self.flow.accumulated_by(op) for op in products)
        self.accumulators += max((sum(bool(op.precise) for op in k) for k in self.loops), default=0)
        """How many products a thread holds at once. A precise one has the sums of a step too."""
        accesses = (op for op in self.flow.ops if isinstance(op, LoadOp | StoreOp))
        summed = {op.axis for op in products}
        others = (op for op in accesses if op not in self.factors and not op.at.data.names & summed)
        self.accesses = [op for op in others if not self.flow.stage[op]]
        """Those of the rest of the body."""

    def split(self, parts: int) -> ProductProblem:
        """The kernel that has only the products, each in so many parts. Raises `Unsuited`."""
        if parts not in self._splits:
            if not self.can_split:
                raise Unsuited("it is grouped or swapped, or has a prologue")
            shape = workspace_shape([self.axes[axis] for axis in self.workspace_axes], parts)
            if self.facts.range_of(product(shape)).high > _MAX_PARTIALS:
                raise Unsuited("its partial sums would take too much memory")
            kernel = self._kernel.clone()
            split_sums(kernel, parts, self.workspace_axes, self.facts)
            self._splits[parts] = ProductProblem(kernel, self.facts, self, parts)
        return self._splits[parts]

    @property
    def can_split(self) -> bool:
        return not (self.group or self.prologue or self.is_swapped)

    @cached_property
    def swapped(self) -> ProductProblem | None:
        """The transposed product, whose tiles can be narrow along the other side."""
        if not self.can_split or self.against_wgmma or self.flow.reduced:
            return None
        return ProductProblem(self._kernel, self.facts, is_swapped=True)

    @property
    def workspace_axes(self) -> list[str]:
        return [*self.batch_axes, self.row_axis, self.column_axis]

    def _objection_to_factors(self, for_tma: bool) -> str | None:
        for op in self.flow.contractions:
            for load in self._loads_of(op):
                side = self.row_axis if self.is_along_rows(load) else self.column_axis
                try:
                    view = strided_view(load, (op.axis, side), self._extents, self.facts, for_tma)
                except NotStrided as error:
                    return f"{'TMA' if for_tma else 'a block'} cannot load a factor: {error}"
                if view.axes[0] == side:
                    self.transposed.add(load)
        return None

    def _loads_of(self, op: ContractOp) -> list[LoadOp]:
        if not all(isinstance(value, OpResult) for value in op.factors):
            raise Unsuited("a factor is a number")
        if (dtype := tensor(op.factors[0]).dtype) not in FACTOR_DTYPES:
            raise Unsuited(f"products of {dtype} are not generated")
        return tiles_of(op, self.flow)

    def domains_of(self, op: ContractOp) -> list[Axes]:
        """Those of its factors."""
        return [self.flow.domain[producer(value)] for value in op.factors]

    def _check_prologues(self) -> None:
        for op in (op for op in self.flow.contractions if prologue_of(op, self.flow)):
            if reason := prologue_objection(op, self.flow, self.row_axis) or self.against_wgmma:
                raise Unsuited(reason)
            if not self.facts.divides(2, op.length) or (self.group and self.group.axis == op.axis):
                raise Unsuited("a computed factor needs a sum over whole pairs")

    def _sides(self) -> tuple[str, str]:
        """The columns are the innermost axis that only one factor of each product varies along.
        The rows are the longest of those that only the other factor does."""
        pairs = list(map(self.domains_of, self.flow.contractions))
        own = [axis for axis in self.axes if all((axis in a) != (axis in b) for a, b in pairs)]
        rows = [axis for axis in own if all((axis in a) != (own[-1] in a) for a, _ in pairs)]
        if not rows:
            raise Unsuited("a factor is a vector")
        sides = max(rows, key=self.size), own[-1]
        return sides[::-1] if self._is_better_turned(*sides) else sides

    def _is_better_turned(self, rows: str, columns: str) -> bool:
        """Only the factor along the rows can be computed. And a reduction is cheapest along a
        thread's own columns, which decides if no access cares."""
        flow = self.flow
        factors = (producer(value) for op in flow.contractions for value in op.factors)
        if computed := [op for op in factors if not isinstance(op, LoadOp)]:
            return any(columns in flow.domain[op] for op in computed)
        kinds = LoadOp, StoreOp, PartnerOp
        is_free = not any(
            isinstance(op, kinds) and flow.domain[op] >= {rows, columns} for op in flow.ops
        )
        return is_free and not self.group and rows in flow.reduced and columns not in flow.reduced

    def groups_along(self, axis: str) -> int:
        """How many runs `axis` is cut into."""
        is_cut = self.group and self.group.axis == axis
        return self.facts.estimate(self.group.count.data) if self.group and is_cut else 1

    def size(self, axis: str) -> int:
        return self.facts.estimate(self._extents[axis])

    def is_along_rows(self, op: Operation) -> bool:
        return self.row_axis in self.flow.domain[op]

    def factors_of(self, products: Sequence[ContractOp]) -> list[LoadOp]:
        return list(dict.fromkeys(load for op in products for load in self._loads_of(op)))

    @cached_property
    def batch_axes(self) -> list[str]:
        return [axis for axis in self.axes if axis not in (self.row_axis, self.column_axis)]

    @cached_property
    def samples(self) -> list[dict[str, int]]:
        """Sizes of all the axes, from across the range that `guard_sizes` allows."""
        ranges = {axis: self.facts.range_of(extent) for axis, extent in self._extents.items()}
        if all(low == high for low, _, high in ranges.values()):
            return [{axis: each.low for axis, each in ranges.items()}]
        shares = [step / (_SAMPLES - 1) for step in range(_SAMPLES)]
        return [
            {axis: round(low ** (1 - t) * high**t) for axis, (low, _, high) in ranges.items()}
            for t in shares
        ]

    def guard_sizes(self) -> None:
        """A tile suits only the sizes that it was chosen for: their range if they keep changing,
        and else those that are at most an eighth smaller."""
        for extent in self._extents.values():
            low, _, high = self.facts.range_of(extent)
            low = low if self.facts.varies(extent) else low - low // 8
            self.facts.guard(at_most(low, extent), at_most(extent, round_up(high, PANEL)))

    @cached_property
    def bytes(self) -> int:
        """Those of all the tensors."""
        return self.bytes_of((*self.factors, *self.accesses))

    def bytes_of(self, accesses: Sequence[LoadOp | StoreOp]) -> int:
        buffers = dict.fromkeys(op.buffer for op in accesses)
        return sum(self.facts.estimate(tensor(buffer).stored_bytes) for buffer in buffers)

    def spans_tile(self, op: Operation) -> bool:
        return self.flow.domain[op] >= {self.row_axis, self.column_axis}

    @cached_property
    def by_tma(self) -> list[LoadOp | StoreOp]:
        """The accesses of the rest of the body that TMA could do."""
        if self.against_wgmma:
            return []
        return [op for op in self.accesses if self.spans_tile(op) and self._suits_tma(op)]

    @cached_property
    def by_rows(self) -> dict[StoreOp, int]:
        """The other narrow stores that a warp can do row by row, with the elements of a vector.
        Straight from the accumulators, it would write a few bytes to each of 8 rows."""
        found, sides = {}, (self.column_axis, self.row_axis)
        for op in (each for each in self.accesses if isinstance(each, StoreOp)):
            is_narrow = tensor(op.buffer).dtype.itemsize <= 2
            if is_narrow and self.spans_tile(op) and op not in self.by_tma:
                with suppress(NotStrided):
                    found[op] = stored_view(op, sides, self._extents, self.facts, False)[0].vector
        return found

    def is_paired(self, op: LoadOp | StoreOp) -> bool:
        """Whether the two columns that a thread holds side by side are neighbours in memory."""
        even = 2 * symbol(self.column_axis)
        first, second = (op.at.data.substitute({self.column_axis: even + k}) for k in (0, 1))
        return self.facts.known.same(second, first + 1)

    def _suits_tma(self, op: LoadOp | StoreOp) -> bool:
        if not moves_as_fragments(op):
            return False
        try:
            sides = self.column_axis, self.row_axis
            strided_view(op, sides, self._extents, self.facts, may_wrap=True)
        except NotStrided:
            return False
        return True

    def align_pairs(self) -> None:
        """Asks for the facts that let a thread load and store its two neighbours at once."""
        self.facts.keeps_dividing(2, self.axes[self.column_axis])
        for op in self.accesses:
            if op.at.data.slope(self.column_axis) == 1:
                others = (axis for axis in self.axes if axis != self.column_axis)
                start = op.at.data.substitute(dict.fromkeys(self.axes, ZERO))
                for step in (start, *(op.at.data.slope(axis) for axis in others)):
                    if step is not None and step.names <= self.facts.symbols:
                        self.facts.keeps_dividing(2, step)
