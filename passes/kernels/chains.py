"""Writes the body of a kernel with a chain. Its space is that of the chain's results."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from fuser.dialects.common.base import exprs_of
from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.common.expr import ZERO, Expr, delinearize, product, symbol
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion import products
from fuser.dialects.fusion.attention import AttendOp, BlockMaskOp, ScoresOp, WeightedSumOp
from fuser.dialects.fusion.ops import (
    ELEMENTWISE_OPS,
    CastOp,
    ConstantOp,
    ReductionOp,
    SumOp,
    WhereOp,
)
from fuser.dialects.sched.body import ContractOp
from fuser.dialects.sched.chain_ops import ListedOp, SoftmaxOp, TotalOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import Index
from fuser.passes.kernels.body import Answer, BodyBuilder, Mask
from fuser.passes.kernels.segment import Segment, Unfusable
from fuser.passes.kernels.space import Homes, Space

_WALKED, _SLOT = "walked.0", "slot.0"
_F32, _FLAG = Tensor(DType.f32), Tensor(DType.i1)


def needs_chain_body(segment: Segment) -> bool:
    return any(isinstance(op, WeightedSumOp | ScoresOp) for op in segment.ops)


def chain_body(segment: Segment, facts: Facts) -> tuple[dict[str, Expr], Block]:
    """The axes and the body. Scores that no chain takes make a kernel with ordinary products, which
    may add them up over a batch."""
    if any(isinstance(op, products.ContractOp) for op in segment.ops):
        raise Unfusable("a kernel of attention takes in no other product")
    kinds = WeightedSumOp, SumOp, ScoresOp
    first = next(op for kind in kinds for op in segment.ops if isinstance(op, kind))
    if first.type.rank < 2:
        raise Unfusable("it adds up scores along their own sides")
    space = Space(Segment([], {}, [(first.results[0], first.type.logical())]), facts)
    # A tile spans these two, so they must not be split.
    sides = {name: ZERO for each in space.index[-2:] for name in each.names}
    while True:
        known = facts.known.over(space.axes)
        body = _ChainBody(segment, _ChainHomes(segment, space, known), known).block
        exprs = [expr.substitute(sides) for op in body.ops for expr in exprs_of(op)]
        if not space.refine(exprs, known):
            return space.axes, body


class _ChainHomes(Homes):
    """The sums of a kernel are all at home at the same point."""

    def __init__(self, segment: Segment, space: Space, known: Simplifier) -> None:
        super().__init__(segment, space, known)
        self.point = space.index
        for op in segment.ops:
            if isinstance(op, WeightedSumOp):
                if len(op.type.shape) != len(space.shape) or not all(
                    map(known.same, op.type.shape, space.shape)
                ):
                    raise Unfusable("the results of two chains differ in their sizes")
                self._certain.extend(
                    (each, space.index[: tensor(each).rank]) for each in op.results
                )
        self._spread()

    def of_reduction(self, op: ReductionOp) -> tuple[Index, frozenset[str]]:
        """A sum has an axis of its own here, so it folds none of the space."""
        if not isinstance(op, SumOp):
            raise Unfusable("a kernel of attention cannot reduce")
        return self.point, frozenset()


class _ChainBody(BodyBuilder):
    def __init__(self, segment: Segment, homes: _ChainHomes, known: Simplifier) -> None:
        self._point, self._length = homes.point, ZERO
        self._depths: dict[ScoresOp, str] = {}
        super().__init__(segment, homes, known)

    def _answer(self, value: SSAValue, index: Index, mask: Mask) -> Answer:
        op = None if value in self._arguments else value.owner
        if mask and isinstance(op, ScoresOp | WeightedSumOp | BlockMaskOp):
            raise Unfusable("only a part of a chain is needed")
        match op:
            case ScoresOp():
                return (yield from self._scores(op, index))
            case WeightedSumOp():
                if index != self._point[: len(index)]:
                    raise Unfusable("a chain is needed at several places of the iteration space")
                return (yield from self._weighted_sum(op, value))
            case SumOp():
                return (yield from self._total(op, index, mask))
            case BlockMaskOp():
                return (yield from self._block_mask(op, index))
        return (yield from super()._answer(value, index, mask))

    def _apply(self, name: str, *operands: SSAValue) -> SSAValue:
        return self._emit(ELEMENTWISE_OPS[name].get(*operands))

    def _number(self, number: Number) -> SSAValue:
        return self._emit(ConstantOp.get(number, DType.f32))

    def _scores(self, op: ScoresOp, index: Index) -> Answer:
        if op in self._depths:
            raise Unfusable("a product is needed at several places of the iteration space")
        name = self._depths[op] = f"depth.{len(self._depths)}"
        length = self._known.simplify(tensor(op.lhs).shape[-1])
        self._known.declare(name, length)
        *batch, row, column = index
        lhs = yield op.lhs, (*batch, row, symbol(name)), ()
        rhs = yield op.rhs, (*batch, column, symbol(name)), ()
        return self._emit(ContractOp.of([lhs, rhs], [_F32], over=[(name, length)]))

    def _weighted_sum(self, op: WeightedSumOp, wanted: SSAValue) -> Answer:
        length = self._known.simplify(tensor(op.weights).shape[-1])
        if self._length == 0:
            self._length = length
            self._known.declare(_WALKED, length)
        elif not self._known.same(length, self._length):
            raise Unfusable("two chains differ in their lengths")
        (*batch, row, column), over = self._point, [(_WALKED, self._length)]
        place, dtype = (*batch, row, symbol(_WALKED)), op.type.dtype
        weights = yield op.weights, place, ()
        if isinstance(op, AttendOp):
            top = self._emit(SoftmaxOp.of([weights], [_F32, _F32], over=over))
            total = top.owner.results[1]  # type: ignore[union-attr]
            if wanted is not op.result:
                return top if wanted is op.top else total
            weights = self._apply("exp", self._apply("sub", weights, top))
            if op.dropout:
                weights = self._apply("mul", weights, (yield op.dropout, place, ()))
        values = yield op.values, (*batch, symbol(_WALKED), column), ()
        rounded = self._emit(CastOp.get(weights, dtype))
        result = self._emit(ContractOp.of([rounded, values], [_F32], over=over))
        if isinstance(op, AttendOp):
            scale = self._apply("reciprocal", total)
            if op.safe:
                is_empty = self._apply("eq", total, self._number(0))
                scale = self._emit(WhereOp.get(is_empty, self._number(0), scale))
            result = self._apply("mul", result, scale)
        return self._cast(result, dtype)

    def _total(self, op: SumOp, index: Index, mask: Mask) -> Answer:
        is_over_batch = max(op.dims.data) < op.source.rank - 2 and op.type.dtype is DType.f32
        if not is_over_batch or mask or index != self._point or self._length != 0:
            raise Unfusable("scores can be added up only over their batch, and only once")
        sizes = [op.source.shape[dim] for dim in op.dims.data]
        self._length = self._known.simplify(product(sizes))
        self._known.declare(_WALKED, self._length)
        places = dict(zip(op.kept_dims, index))
        places.update(zip(op.dims.data, delinearize(symbol(_WALKED), sizes)))
        term = yield op.input, tuple(places[dim] for dim in sorted(places)), ()
        return self._emit(TotalOp.of([term], [_F32], over=[(_WALKED, self._length)]))

    def _block_mask(self, op: BlockMaskOp, index: Index) -> Answer:
        *batch, own, other = op.oriented(index)
        height, width = reversed(op.block.data) if op.transposed else op.block.data
        slots = self._known.simplify(tensor(op.indices).shape[-1])
        self._known.declare(_SLOT, slots)
        row, lists = (*batch, own // height), []
        for operand, place in zip(op.operands[1:], (row, (*row, symbol(_SLOT))) * 2):
            lists.append((yield operand, place, ()))
        listed = ListedOp.of(lists, [_FLAG, _FLAG], over=[(_SLOT, slots)], block=other // width)
        is_listed = self._emit(listed)
        is_full = is_listed.owner.results[1]  # type: ignore[union-attr]
        is_allowed = self._apply("bitwise_or", is_full, (yield op.mask, index, ()))
        return self._apply("bitwise_and", is_listed, is_allowed)
