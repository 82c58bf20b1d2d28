"""An unscheduled kernel with a chain, as the choice of its tile sees it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property

from xdsl.ir import Operation
from xdsl.utils.exceptions import VerifyException

from fuser.dialects.common.expr import ZERO, Expr, product, symbol
from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import LoadOp, StoreOp
from fuser.dialects.sched.chains import Chain, name_of
from fuser.dialects.sched.dataflow import producer
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.tensor_cores import PANEL, SLAB
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.tensor_maps import NotStrided, strided_view
from fuser.passes.chains.masks import Flag, Span, TileMask, support
from fuser.passes.chains.worth import HEAD_SIZES, OLDEST_ARCH
from fuser.passes.kernels.segment import Unfusable

# The instructions that an op takes, if more than one. Those of the special function unit are slow.
_INSTRUCTIONS = {"exp": 2, "exp2": 2, "tanh": 9, "div": 3, "log": 20, "pow": 30, "philox": 60}


def padded(size: Expr, facts: Facts) -> int:
    """A head size in whole panels. Raises `Unfusable`."""
    if (limit := facts.bucket(size, range(PANEL, HEAD_SIZES[1] + 1, PANEL))) is None:
        raise Unfusable(f"a head has more than {HEAD_SIZES[1]} elements")
    return limit


def block_width(chain: Chain) -> int | None:
    """How much of the walk one entry of the lists stands for."""
    block = chain.listed.block.data if chain.listed else None
    atom = block.atom if block else None
    is_quotient = atom and atom.kind == "div" and atom.args[0].name == chain.axis
    return atom.args[1].constant if atom and is_quotient else None


class ChainProblem:
    """Raises `Unfusable`."""

    def __init__(self, kernel: KernelOp, facts: Facts) -> None:
        self.kernel = kernel
        self.facts, self.device, self.axes = facts, facts.device, kernel.axes
        try:
            self.chain = chain = Chain(kernel.axes, kernel.block)
        except VerifyException as error:
            raise Unfusable(str(error)) from None
        if facts.device.arch < OLDEST_ARCH:
            raise Unfusable(f"mma.sync needs compute capability {OLDEST_ARCH / 10}")
        self.flow = chain.flow
        self.row_axis, self.column_axis = rows, columns = self._sides()
        self.columns = padded(self.axes[columns], facts)
        self.resident: dict[LoadOp, int] = {}
        """The factors that stay for a whole walk. Like the next two, each with its head size."""
        self.keys: dict[LoadOp, int] = {}
        for op in chain.inner:
            stays, moves = chain.sides_of(op)
            self.resident[self._factor(stays, op.axis, rows)] = padded(op.length, facts)
            self.keys[self._factor(moves, op.axis, chain.axis)] = padded(op.length, facts)
        loads = (self._factor(chain.values_of(op), columns, chain.axis) for op in chain.outer)
        self.values = {op: self.columns for op in loads if not chain.twin_of(op, columns)}
        self._require_one_whole()

    def _sides(self) -> tuple[str, str]:
        """The values vary along the columns, and the weights along the rows. Heads that share their
        keys could be the rows too, but are fewer."""
        chain = self.chain
        weights, values = (self.flow.axes(producer(each)) for each in chain.outer[0].factors)
        walked = (self.flow.axes(chain.sides_of(op)[1]) for op in chain.inner)
        columns = [axis for axis in self.axes if axis not in weights]
        rows = [axis for axis in self.axes if axis not in values.union(*walked)]
        if len(columns) != 1 or not rows:
            raise Unfusable("a factor is a vector")
        return max(reversed(rows), key=self.size), columns[0]

    def _factor(self, op: LoadOp, *tile: str) -> LoadOp:
        if self.flow.axes(op) & {self.row_axis, self.column_axis} - set(tile):
            raise Unfusable("the chains lie along different axes")
        try:
            strided_view(op, tile, self.chain.extents, self.facts)
        except NotStrided as error:
            raise Unfusable(f"TMA cannot load a factor: {error}") from None
        return op

    def _require_one_whole(self) -> None:
        chain, flow = self.chain, self.flow
        sources = [set(flow.needed_for([op])) & set(chain.inner) for op in chain.outer]
        if len(sources) > 1 and not set.intersection(*sources):
            raise Unfusable("the chains share no product")
        if any(self.column_axis in flow.axes(producer(each)) for each in chain.weights):
            raise Unfusable("the chains lie along different axes")
        ends = {*chain.outer, chain.softmax}
        if any(ends.isdisjoint(flow.needed_for([store])) for store in flow.sinks):
            raise Unfusable("one of its results has nothing to do with the chain")
        if chain.listed and Flag(chain.listed.is_listed, True) not in support(chain):
            raise Unfusable("the weights are not zero outside the listed blocks")

    def size(self, axis: str) -> int:
        return self.facts.estimate(self.chain.extents[axis])

    @property
    def batch_axes(self) -> list[str]:
        return [axis for axis in self.axes if axis not in (self.row_axis, self.column_axis)]

    def has_one_list(self, rows: int) -> bool:
        """Whether the rows of a tile share their lists of blocks."""
        if not self.chain.listed:
            return True
        known = self.facts.known.over(
            {**self.chain.extents, "tile.0": self.axes[self.row_axis], "row.0": ZERO + rows}
        )
        place = {self.row_axis: symbol("tile.0") * rows + symbol("row.0")}
        loads = (op for op in self.flow.needed_for([self.chain.listed]) if isinstance(op, LoadOp))
        return not any(
            "row.0" in known.simplify(op.at.data.substitute(place)).names for op in loads
        )

    @cached_property
    def is_triangular(self) -> bool:
        """Whether one end of the walk moves with the rows, as far as can be told."""
        points = {axis: Span(symbol(axis), symbol(axis)) for axis in self.axes}
        reach = TileMask(self.chain, points, self.facts.symbols).reach()
        return bool(self.chain.listed) or any(self.row_axis in end.names for end in reach)

    @cached_property
    def instructions(self) -> int:
        """About how many the weights take, for each element."""
        each_point = (op for op in self.chain.middle if self.spans_step(op))
        return sum(_INSTRUCTIONS.get(name_of(op), 1) for op in each_point)

    def spans_step(self, op: Operation) -> bool:
        return self.flow.axes(op) >= {self.row_axis, self.chain.axis}

    @cached_property
    def loads(self) -> list[LoadOp]:
        """Those of each step that are no factors, and whose address depends on no data."""
        plain = filter(self.flow.is_plain_load, self.chain.middle)
        return [op for op in plain if isinstance(op, LoadOp) and self.chain.is_walked(op)]

    @cached_property
    def tile_loads(self) -> list[LoadOp]:
        """Those of them that TMA could do, as of a bias."""
        tile = self.chain.axis, self.row_axis
        return [op for op in self.loads if self.spans_step(op) and self._suits_tma(op, tile)]

    @cached_property
    def tile_stores(self) -> list[StoreOp]:
        stores = (op for op in self.flow.sinks if isinstance(op, StoreOp) and self.device.has_wgmma)
        along = (op for op in stores if op.at.data.slope(self.column_axis) == 1)
        return [op for op in along if self._suits_tma(op, (self.column_axis, self.row_axis))]

    def _suits_tma(self, op: LoadOp | StoreOp, tile: tuple[str, str]) -> bool:
        try:
            strided_view(op, tile, self.chain.extents, self.facts)
        except NotStrided:
            return False
        return tensor(op.buffer).dtype.itemsize == 2

    def guard_sizes(self) -> None:
        """A tile is right for any sizes, but one for few or short rows is slow for others."""
        rows = self.axes[self.row_axis]
        all_rows = product(self.axes[axis] for axis in self.batch_axes) * rows
        self.facts.bucket(all_rows, [SLAB * self.device.sms, 8 * SLAB * self.device.sms])
        for side in (rows, self.chain.length):
            self.facts.bucket(side, [SLAB, 4 * SLAB])


def align_pairs(
    loads: Iterable[LoadOp], axis: str, extents: Mapping[str, Expr], facts: Facts
) -> None:
    """Asks for the facts that let a thread load its two neighbours along `axis` at once."""
    facts.keeps_dividing(2, extents[axis])
    for address in (op.at.data for op in loads if op.at.data.slope(axis) == 1):
        start = address.substitute(dict.fromkeys(extents, ZERO))
        for step in (start, *(address.slope(each) for each in extents if each != axis)):
            if step is not None and step.names <= facts.symbols:
                facts.keeps_dividing(2, step)
