"""Kernels in which products feed products.

    %s = sched.contract %q, %k over [d = 64]       // inner: it varies along r
    %top, %total = sched.softmax %s over [r = n]
    %w = fusion.cast (exp(%s - %top)) : bf16       // the weights
    %o = sched.contract %w, %v over [r = n]        // outer

The axis of the outer products is *walked*: a block holds the inner products for one step along it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.attributes import BindingsAttr
from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, symbol
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.attention import CHAIN_DTYPES
from fuser.dialects.fusion.ops import CastOp, ConstantOp, ElementwiseOp
from fuser.dialects.sched.body import ContractOp, LoadOp, RowOp, StoreOp
from fuser.dialects.sched.chain_ops import ListedOp, OwnAxisOp, SoftmaxOp, WalkOp
from fuser.dialects.sched.dataflow import Axes, Dataflow, producer
from fuser.dialects.sched.nest import LoopNest, count
from fuser.dialects.sched.placement import PlaceOp
from fuser.dialects.sched.schedule import Binding
from fuser.dialects.sched.tensor_cores import (
    BlockTile,
    PersistOp,
    TensorizeOp,
    register_budgets,
)


def is_chain(body: Block) -> bool:
    """Whether a kernel has a softmax of its own, or a product along the axis of another, or
    reads the weights of a chain from memory."""
    products = [op for op in body.ops if isinstance(op, ContractOp)]
    summed = {op.axis for op in products}
    loads = ((op, each.owner) for op in products for each in op.factors)
    is_nested = any(
        isinstance(load, LoadOp) and (summed - {op.axis}) & load.at.data.names for op, load in loads
    )
    has_own_ops = any(isinstance(op, SoftmaxOp | ListedOp) for op in body.ops)
    return is_nested or has_own_ops or _rounds_stored_weights(body)


def _rounds_stored_weights(body: Block) -> bool:
    """The prologue of an ordinary product takes no matrix of f32."""
    kernel = body.parent_op()
    over = kernel.properties["over"] if kernel else None
    assert isinstance(over, BindingsAttr)
    outer = (op for op in body.ops if isinstance(op, ContractOp) and _is_outer(op))
    summed = {op.axis for op in outer if tensor(op.factors[0]).dtype.itemsize == 2}
    loads = (op for op in body.ops if isinstance(op, LoadOp))
    places = (op.at.data.names for op in loads if tensor(op.result).dtype is DType.f32)
    return any(names & summed and names & dict(over.data).keys() for names in places)


def _is_outer(op: Operation) -> bool:
    return isinstance(op, ContractOp) and isinstance(op.factors[0].owner, CastOp)


def name_of(op: object) -> str:
    """That of an elementwise op or a cast, and else nothing."""
    return op.ROW.name if isinstance(op, ElementwiseOp) else "cast" * isinstance(op, CastOp)


def number_of(value: SSAValue) -> float | None:
    op = value.owner
    return op.number.real if isinstance(op, ConstantOp) and not op.type.dtype.is_complex else None


class _NestedFlow(Dataflow):
    """Has the axes of the products in its space, so it tells what varies along those."""

    def axes(self, op: Operation) -> Axes:
        own = {op.axis} if isinstance(op, ContractOp | OwnAxisOp) else set()
        return super().axes(op) - own


class Chain:
    """The parts of such a body. Raises `VerifyException` if they do not fit together."""

    def __init__(self, axes: Mapping[str, Expr], body: Block) -> None:
        own = [op for op in body.ops if isinstance(op, ContractOp | OwnAxisOp)]
        self.axes = dict(axes)
        self.extents = self.axes | {op.axis: op.length for op in own}
        require(all(op.axis not in axes for op in own), "a product's axis needs a name of its own")
        require(all(self.extents[op.axis] == op.length for op in own), "an axis has two extents")
        self.flow: Dataflow = _NestedFlow(self.extents, body)
        self.outer = [op for op in self.flow.contractions if _is_outer(op)]
        self.inner = [op for op in self.flow.contractions if not _is_outer(op)]
        require(self.outer, "a chain needs a product of weights that are rounded")
        self.axis, self.length = self.outer[0].axis, self.outer[0].length
        self.weights = [op.factors[0] for op in self.outer]
        self.softmax = next((op for op in own if isinstance(op, SoftmaxOp)), None)
        self.listed = next((op for op in own if isinstance(op, ListedOp)), None)
        others = [
            op for op in own if op not in (*self.flow.contractions, self.softmax, self.listed)
        ]
        require(not others, "a chain has at most one softmax and one list of blocks")
        self._verify_nesting(own)
        self.exponential = self._exponential(self.softmax) if self.softmax else None
        """The op that takes the softmax's maximum into the weights."""

    def is_walked(self, op: Operation) -> bool:
        return self.axis in self.flow.axes(op)

    @property
    def middle(self) -> list[Operation]:
        """The ops that lead from the inner products to the weights."""
        ends = [*self.inner, *filter(None, [self.listed])]
        return self.flow.needed_for(map(producer, self.weights), ends)

    def sides_of(self, op: ContractOp) -> tuple[LoadOp, LoadOp]:
        """For an inner product: the factor that stays for the whole walk, and the other."""
        first, second = (_load(factor) for factor in op.factors)
        return (second, first) if self.is_walked(first) else (first, second)

    def values_of(self, op: ContractOp) -> LoadOp:
        return _load(op.factors[1])

    def twin_of(self, values: LoadOp, column_axis: str) -> LoadOp | None:
        """A factor of an inner product that has the same elements, so that one tile serves both."""
        for op in self.inner:
            walked = self.sides_of(op)[1]
            is_alike = walked.buffer is values.buffer and op.length == self.axes[column_axis]
            if (
                is_alike
                and walked.at.data.substitute({op.axis: symbol(column_axis)}) == values.at.data
            ):
                return walked
        return None

    def _verify_nesting(self, own: Sequence[ContractOp | OwnAxisOp]) -> None:
        flow, space = self.flow, self.axes.keys()
        for op in own:
            is_inner = op in (*self.inner, self.listed)
            is_placed = flow.axes(op) - space == ({self.axis} if is_inner else set())
            require(is_placed and is_inner != (op.axis == self.axis), "a chain walks one axis")
        for op in flow.ops:
            require(not isinstance(op, RowOp), "a chain cannot reduce, scan or sort")
            if isinstance(op, StoreOp):
                require(flow.domain[op] <= space, "a store cannot vary along the axis of a product")
        for op in flow.contractions:
            require(
                tensor(op.factors[0]).dtype in CHAIN_DTYPES, "a chain takes bf16 or f16 factors"
            )
            require(not op.onto, "the products of a chain start from zero")
        for op in self.inner:
            require(not self.is_walked(self.sides_of(op)[0]), "both factors vary along the walk")
        require(set(self.outer).isdisjoint(self.middle), "the weights cannot use an outer product")
        require(all(map(self.values_of, self.outer)), "the values must be loads")
        require(not self.softmax or len(self.outer) == 1, "a softmax serves one product")

    def _exponential(self, softmax: SoftmaxOp) -> Operation:
        """The weights must be `exp(x - top)` times what needs no maximum, so that their sum can be
        rescaled whenever the maximum grows."""
        users = (use.operation for result in softmax.results for use in result.uses)
        path: list[Operation] = list(filter(set(self.middle).__contains__, users))
        is_shift = len(path) == 1 and name_of(path[0]) == "sub"
        require(
            is_shift and path[0].operands[1] is softmax.top and _is_x(path[0].operands[0], softmax),
            "the weights must use the maximum once, as x - top",
        )
        while path[-1].results[0] is not self.weights[0]:
            user = path[-1].results[0].get_user_of_unique_use()
            allowed = ("exp",) if len(path) == 1 else ("mul", "cast")
            require(name_of(user) in allowed, "the weights must be linear in exp(x - top)")
            path += filter(None, [user])
        return path[1]


def _load(factor: SSAValue) -> LoadOp:
    require(isinstance(factor.owner, LoadOp), "a factor is computed, and not loaded")
    assert isinstance(factor.owner, LoadOp)
    return factor.owner


def _is_x(value: SSAValue, softmax: SoftmaxOp) -> bool:
    if softmax.factor == 1:
        return value is softmax.scores
    operands = producer(value).operands
    is_scaled = name_of(value.owner) == "mul" and operands[0] is softmax.scores
    return is_scaled and number_of(operands[1]) == softmax.factor


def verify_chain(axes: Mapping[str, Expr], body: Block, nest: LoopNest) -> None:
    chain = Chain(axes, body)
    tensorize, persist, walks, places = (
        [op for op in body.ops if isinstance(op, each)]
        for each in (TensorizeOp, PersistOp, WalkOp, PlaceOp)
    )
    if not (tensorize or persist or walks or places):
        return
    is_complete = len(tensorize) == len(persist) == len(walks) == 1
    require(is_complete, "expected one sched.tensorize, sched.persist and sched.walk")
    assert isinstance(tensorize[0], TensorizeOp) and isinstance(persist[0], PersistOp)
    assert isinstance(walks[0], WalkOp)
    require(walks[0].axis.data == chain.axis, f"the axis to walk is {chain.axis}")
    block = BlockTile(tensorize[0], nest)
    register_budgets(count(block.warpgroups))
    is_plain = not (block.slabs or nest.bound_to(Binding.CLUSTER)) and persist[0].team_count == 1
    require(is_plain, "a chain takes no slabs, clusters or teams")
    if tensorize[0].mma_sync:
        stores = [op for op in places if isinstance(op, PlaceOp) and op.depth and not op.ring]
        require(not (stores or walks[0].overlap), "mma_sync neither overlaps nor stores tiles")
    in_rings = {op.value.owner for op in places if isinstance(op, PlaceOp) and op.ring}
    values = [chain.values_of(op) for op in chain.outer]
    own = (each for each in values if not chain.twin_of(each, block.column_axis))
    factors = {*own, *(side for op in chain.inner for side in chain.sides_of(op))}
    require(factors <= in_rings, "the factors must be placed in shared")
    walked = {op.result for op in factors if chain.is_walked(op)}
    stages = [op.depth for op in places if isinstance(op, PlaceOp) and op.value in walked]
    if walks[0].overlap or walks[0].turns:  # with one stage, either would wait for ever
        require(all(n and n.data > 1 for n in stages), "overlap and turns need two stages")
