"""Places a segment's outputs and reductions in one iteration space.

The space comes from a reference: the largest input of a reduction, a scan or a sort, or else the
largest output. From there an index spreads through the graph, backwards and forwards, across every
op that maps elements one to one. The index that a value gets in this way is called its home. Any
index that names each element once would be correct. Spreading finds the one at which the value's
neighbours are computed anyway, so that nothing is computed twice.

The first `k` elements of a sorted row, and what follows from them, are at home in the first `k`
points of its axis. A mask leaves out the others. So it does for a slice of a product (`parts.py`).
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import cast

from xdsl.ir import SSAValue

from fuser.dialects.common.expr import (
    ZERO,
    Condition,
    Expr,
    delinearize,
    less,
    linearize,
    product,
    symbol,
)
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import Shape, Tensor, tensor
from fuser.dialects.fusion.accumulation import ReduceRangesOp
from fuser.dialects.fusion.ops import (
    GatherOp,
    GraphOp,
    PointwiseOp,
    ReductionOp,
    SliceOp,
    ViewOp,
    WindowOp,
)
from fuser.dialects.fusion.products import ContractOp
from fuser.dialects.fusion.rows import LocateOp, ReduceBinsOp, RowOp, ScanOp, SortOp
from fuser.dialects.fusion.writes import InsertSliceOp, ScatterOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import (
    Index,
    normal_index,
    operand_index,
    reshape_index,
    result_index,
)
from fuser.passes.kernels.parts import Part, is_streamed_product, parts_of
from fuser.passes.kernels.segment import Segment, Unfusable

# Reshapes between permutes nest divisions without bound. A cut is cheaper than such an index.
MAX_INDEX_SIZE = 400


class Space:
    """The axes, and the reference's index in them."""

    def __init__(self, segment: Segment, facts: Facts) -> None:
        self.facts = facts
        row_ops = [op for op in segment.ops if isinstance(op, RowOp)]
        reductions = [op for op in segment.ops if isinstance(op, ReductionOp)]
        self._enlargements = {op.divisor.data for op in segment.ops if isinstance(op, WindowOp)}
        """A split by one of these would leave an axis too short for a vector."""
        self.reference: RowOp | ReductionOp | SSAValue
        if row_ops or reductions:
            candidates: list[RowOp | ReductionOp] = [*row_ops, *reductions]
            self.reference = max(candidates, key=lambda op: facts.estimate(op.source.numel))
            self.shape = self.reference.source.shape
        else:
            stored = (_stored(segment, *output) for output in segment.outputs)
            self.reference, self.shape = max(
                stored, key=lambda pair: facts.estimate(product(pair[1]))
            )
        self.axes = {
            f"axis.{dim}": facts.known.simplify(size)
            for dim, size in enumerate(self.shape)
            if size != 1
        }
        names = (f"axis.{dim}" for dim in range(len(self.shape)))
        self.index: Index = tuple(symbol(name) if name in self.axes else ZERO for name in names)
        self.to_join: list[str] = []
        """Axes, from the outermost, that `refine` is to make one and to leave so."""
        self._joined: set[str] = set()

    def refine(self, exprs: list[Expr], known: Simplifier) -> bool:
        """Splits the axes that `exprs` divide evenly, after which those divisions vanish. A row
        whose order matters stays one axis."""
        if self.to_join:
            self._join()
            return True
        is_ordered = isinstance(self.reference, ScanOp | SortOp | ReduceBinsOp)
        row = self.index[cast(RowOp, self.reference).dim.data].name if is_ordered else None
        splits: dict[str, Expr] = {}
        axes = dict(self.axes)
        for atom in dict.fromkeys(atom for expr in exprs for atom in expr.nested_atoms()):
            name = atom.args[0].name if atom.kind in ("div", "mod") else None
            if name in self.axes and name not in (*splits, *self._joined, row):
                inner = atom.args[1]
                outer = known.quotient(self.axes[name], inner)
                if outer is not None and outer != 1 and inner not in self._enlargements:
                    splits[name] = symbol(f"{name}.0") * inner + symbol(f"{name}.1")
                    del axes[name]
                    axes |= {f"{name}.0": outer, f"{name}.1": inner}
        self.axes = dict(sorted(axes.items()))
        self.index = tuple(coordinate.substitute(splits) for coordinate in self.index)
        return bool(splits)

    def _join(self) -> None:
        names, self.to_join = self.to_join, []
        extents = [self.axes.pop(name) for name in names]
        self.axes = dict(sorted({**self.axes, names[-1]: product(extents)}.items()))
        digits = dict(zip(names, delinearize(symbol(names[-1]), extents)))
        self.index = tuple(coordinate.substitute(digits) for coordinate in self.index)
        self._joined.add(names[-1])


def _stored(segment: Segment, output: SSAValue, layout: Tensor) -> tuple[SSAValue, Shape]:
    """The value that the kernel stores for an output, and the shape of the elements it visits."""
    if scatter := segment.scatter_of(output):
        return scatter.update, tensor(scatter.update).shape
    return output, layout.stored_shape


def _operand_in_step(op: GraphOp) -> SSAValue | None:
    """Of an op that reads its other operands elsewhere, the one at the index of the result."""
    if isinstance(op, GatherOp):
        return op.index
    if isinstance(op, ReduceRangesOp):
        return op.initial
    return op.destination if isinstance(op, InsertSliceOp) else None


class Homes:
    def __init__(self, segment: Segment, space: Space, known: Simplifier) -> None:
        self._space, self._known = space, known
        self._users: dict[SSAValue, list[GraphOp]] = {}
        for op in segment.ops:
            for operand in op.operands:
                self._users.setdefault(operand, []).append(op)
        self._inputs = segment.inputs
        self._homes: dict[SSAValue, Index] = {}
        self.facts = space.facts
        self._domains: dict[ReductionOp | RowOp, Index] = {}
        self._prefixes: list[tuple[Expr, Expr]] = []
        """The coordinate of each sorted row of which only some elements are taken, and how many."""
        self._certain: deque[tuple[SSAValue, Index]] = deque()
        self._incomplete: deque[tuple[SSAValue, Index]] = deque()
        if isinstance(space.reference, ReductionOp | RowOp):
            self._place(space.reference, space.index)
        else:
            self._certain.append((space.reference, space.index))
        self._spread()
        sums = (op.results[0] for op in segment.ops if is_streamed_product(op))
        results: dict[SSAValue, Index] = {v: self._homes[v] for v in sums if v in self._homes}
        self._parts = parts_of(segment.ops, results, known) if results else {}

    def of_output(self, value: SSAValue, type_: Tensor) -> Part:
        """An index that names each element in the memory of `type_` once, with its mask."""
        if value in self._parts and not type_.expanded:
            return self._parts[value]
        for index in self._candidates(value, type_.stored_shape):
            index = self._complete(normal_index(index, type_, self._known), type_.stored_shape)
            if self._is_one_to_one(index, type_.stored_shape):
                return Part(index, self.mask(index, type_.stored_shape))
        raise Unfusable("an output does not fit the iteration space")

    def of_product(self, op: ContractOp) -> Index | None:
        """The index of a product that has one element for each point."""
        indices = (
            normal_index(i, op.type, self._known)
            for i in self._candidates(op.result, op.type.shape)
        )
        spanning = (index for index in indices if self._axes_in(index) == self._extents.keys())
        return next((i for i in spanning if self._is_one_to_one(i, op.type.shape)), None)

    def room_in(self, type_: Tensor) -> int:
        """How many elements a tensor has for each point."""
        points = self.facts.estimate(product(self._extents.values()))
        return self.facts.estimate(type_.numel) // max(points, 1)

    def ask_to_join(self, coordinate: Expr) -> bool:
        """Whether `coordinate` counts through several axes. If so, the next space has them as one,
        so that a product's tile can span them."""
        slopes = {axis: coordinate.slope(axis) or ZERO for axis in self._axes_in((coordinate,))}
        names = sorted(slopes, key=lambda axis: -self.facts.estimate(slopes[axis]))
        extents = (self._extents[axis] for axis in names)
        if len(names) < 2 or coordinate != linearize(map(symbol, names), extents):
            return False
        self._space.to_join = names
        return True

    def of_scatter(self, op: ScatterOp) -> Part:
        """An index that names each element of the update once, even if it is expanded."""
        update = tensor(op.update)
        if op.update is self._space.reference and update.shape == self._space.shape:
            return Part(self._space.index)
        return self.of_output(op.update, Tensor(update.dtype, update.shape))

    def of_reduction(self, op: ReductionOp) -> tuple[Index, frozenset[str]]:
        """The index of the reduction's input, and the axes that it folds."""
        index = self._domain(op)
        kept = [index[dim] for dim in op.kept_dims]
        if not self._is_one_to_one(tuple(kept), op.type.shape):
            raise Unfusable("a reduction cuts across an axis of the iteration space")
        return index, self._axes_in(index) - self._axes_in(tuple(kept))

    def of_row_op(self, op: RowOp) -> tuple[Index, frozenset[str]]:
        """The index of the op's input, and the axes along its rows."""
        index, dim = self._domain(op), op.dim.data
        axes = self._axes_in(index[dim : dim + 1])
        is_one_axis = index[dim] == 0 or index[dim].name in axes
        if axes & self._axes_in((*index[:dim], *index[dim + 1 :])) or not (
            is_one_axis or isinstance(op, LocateOp)
        ):
            raise Unfusable("a row whose order matters is not an axis of the iteration space")
        return index, axes

    def spans_space(self, index: Index, shape: Shape) -> bool:
        """Whether `index` names another element of `shape` at each point of the space."""
        names = {name for coordinate in index for name in coordinate.names}
        is_of_axes = names - self.facts.symbols == self._extents.keys()
        return is_of_axes and self._is_one_to_one(index, shape)

    def mask(self, index: Index, shape: Shape) -> tuple[Condition, ...]:
        """Where a home names an element of `shape`."""
        prefix = self._prefix(index, shape)
        return () if prefix is None else (less(index[prefix], shape[prefix]),)

    def _prefix(self, index: Index, shape: Shape) -> int | None:
        """The dimension, if any, that covers only the first points of a sorted row."""
        for coordinate, count in self._prefixes:
            dims = [dim for dim, each in enumerate(index) if coordinate.names & each.names]
            is_plain = len(dims) == 1 and index[dims[0]] == coordinate
            if is_plain and self._known.same(shape[dims[0]], count):
                return dims[0]
        return None

    def _domain(self, op: ReductionOp | RowOp) -> Index:
        shape = op.source.shape
        if op not in self._domains:
            for index in self._candidates(op.input, shape):
                if self._is_one_to_one(index := self._complete(index, shape), shape):
                    self._place(op, index)
                    self._spread()
                    break
            else:
                raise Unfusable("a reduction's input does not fit the iteration space")
        return self._domains[op]

    def _candidates(self, value: SSAValue, shape: Shape) -> Iterator[Index]:
        if value in self._homes:
            yield self._homes[value]
        if self._known.same(product(shape), product(self._space.shape)):
            index = reshape_index(self._space.index, self._space.shape, shape, self._known)
            yield tuple(map(self._known.simplify, index))
        yield (ZERO,) * len(shape)

    def _place(self, op: ReductionOp | RowOp, index: Index) -> None:
        self._domains[op] = index
        self._certain.extend((operand, index) for operand in op.operands)
        if isinstance(op, ReductionOp):
            index = tuple(index[dim] for dim in op.kept_dims)
        elif op.count != 1 and not self._known.same(op.count, op.length):
            self._prefixes.append((index[op.dim.data], op.count))
        self._certain.extend((result, index) for result in op.results)

    def _spread(self) -> None:
        while self._certain or self._incomplete:
            may_guess = not self._certain
            value, index = (self._certain or self._incomplete).popleft()
            if value in self._homes:
                continue
            type_ = tensor(value)
            index = normal_index(index, type_, self._known)
            if any(coordinate.size > MAX_INDEX_SIZE for coordinate in index):
                continue
            if may_guess:
                index = self._complete(index, type_.stored_shape)
            if self._is_one_to_one(index, type_.stored_shape):
                self._homes[value] = index
                self._certain.extend(self._neighbours(value, index))
            elif not may_guess:
                self._incomplete.append((value, index))

    def _neighbours(self, value: SSAValue, index: Index) -> Iterator[tuple[SSAValue, Index]]:
        owner = None if value in self._inputs else value.owner
        is_whole = not tensor(value).expanded
        if isinstance(owner, PointwiseOp):
            yield from ((operand, index) for operand in owner.operands if tensor(operand).rank)
        elif isinstance(owner, InsertSliceOp):
            yield owner.destination, index
        elif isinstance(owner, ReduceRangesOp):
            yield owner.initial, index
        elif isinstance(owner, ViewOp) and not isinstance(owner, SliceOp):
            yield owner.input, operand_index(owner, index, self._known)
        for user in self._users.get(value, ()):
            is_pointwise = isinstance(user, PointwiseOp) and user.type.rank == len(index)
            if is_pointwise or value is _operand_in_step(user):
                yield user.results[0], index
            elif isinstance(user, ScatterOp) and value in user.indices:
                yield user.update, index
            elif isinstance(user, ViewOp):
                if (image := result_index(user, index, self._known)) is not None:
                    yield user.result, image
            elif isinstance(user, ReductionOp | RowOp) and user not in self._domains and is_whole:
                self._place(user, index)

    def _complete(self, index: Index, shape: Shape) -> Index:
        """Fills each open coordinate with an unused dimension of the reference of its size."""
        used = self._axes_in(index)
        free = [
            (coordinate, size)
            for coordinate, size in zip(self._space.index, self._space.shape)
            if size != 1 and used.isdisjoint(coordinate.names)
        ]
        result = list(index)
        for dim in reversed(range(len(shape))):
            if index[dim] == 0 and shape[dim] != 1:
                fits = [pair for pair in free if self._known.same(pair[1], shape[dim])]
                if fits:
                    result[dim] = fits[-1][0]
                    free.remove(fits[-1])
        return tuple(result)

    def _axes_in(self, index: Index) -> frozenset[str]:
        return frozenset(n for coordinate in index for n in coordinate.names if n in self._extents)

    @property
    def _extents(self) -> Mapping[str, Expr]:
        return self._space.axes

    def _is_one_to_one(self, index: Index, shape: Shape) -> bool:
        """Each step of the spreading is injective or surjective, so it is enough to count."""
        if (dim := self._prefix(index, shape)) is not None:
            index, shape = (*index[:dim], *index[dim + 1 :]), (*shape[:dim], *shape[dim + 1 :])
        points = product(self._extents[axis] for axis in self._axes_in(index))
        return self._known.same(points, product(shape))
