"""Chooses how results lie in memory: in the order of the inputs they come from.

    (%x: f32[m, n] strides [1, m]) -> (f32[m, n])   ->   ... -> (f32[m, n] strides [1, m])

A kernel then reads and writes along the same axis. A computed value whose type has strides is
stored with them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.base import retype
from fuser.dialects.common.expr import at_most
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Passing, Tensor, tensor
from fuser.dialects.fusion.attention import TensorCoreOp
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.ops import (
    BroadcastOp,
    CopyOp,
    GatherOp,
    GraphOp,
    PermuteOp,
    PointwiseOp,
    ReductionOp,
    ReshapeOp,
    WindowOp,
)
from fuser.dialects.fusion.program import FuncOp, TensorsAttr
from fuser.dialects.fusion.rows import ScanOp, SortOp
from fuser.dialects.fusion.writes import ScatterOp, WriteOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import reshape_groups, with_other_dims
from fuser.passes.graph.graph_pass import GraphPass, is_seen
from fuser.passes.graph.written_memory import first_version, separate_written_memory

Order = tuple[int, ...]
"""Dimensions from the outermost in memory to the innermost. One left out may go anywhere."""


@dataclass(frozen=True)
class PropagateLayoutsPass(GraphPass):
    """Give each result the strides it was declared with, or else the order of its inputs."""

    name = "propagate-layouts"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        lay_out_results(func, facts)


def is_in_memory(value: SSAValue) -> bool:
    """Whether the host holds `value` as a tensor already, without a kernel for it."""
    return not isinstance(value.owner, GraphOp) and tensor(value).passing is Passing.MEMORY


class Layouts:
    def __init__(self, func: FuncOp, facts: Facts) -> None:
        self._facts = facts
        self._orders: dict[SSAValue, Order] = {}
        self._storage: dict[SSAValue, Tensor] = {}
        for op in func.block.ops:
            if isinstance(op, GraphOp):
                order = tuple(dim for dim in self._propagate(op) if op.type.shape[dim] != 1)
                for result in op.results:  # the statistics of attention lack the last dimension
                    self._orders[result] = tuple(dim for dim in order if dim < tensor(result).rank)
        self._lay_out_tables(func)
        for op in reversed(func.block.ops):
            if isinstance(op, UpdateOp) and isinstance((first := first_version(op)).owner, GraphOp):
                self._orders[first] = self._order(op.target)
            elif isinstance(op, ScatterOp) and (op.type.strides or op.result in self._storage):
                # A scatter's result is its destination's memory, so they need the same layout.
                self._storage[op.destination] = self._storage.get(op.result, op.type)

    def storage(self, value: SSAValue) -> Tensor:
        """The type of `value` once it is in memory."""
        type_ = tensor(value)
        if not isinstance(value.owner, GraphOp) or type_.strides is not None:
            return type_
        if isinstance(value.owner, ScatterOp) and type_.offset == 0:
            return self.storage(value.owner.destination)
        if value not in self._storage:
            dims = self.dims_in_memory(value)
            self._storage[value] = replace(type_, strides=type_.dense_strides(dims) or None)
        return self._storage[value]

    def dims_in_memory(self, value: SSAValue) -> list[int]:
        """All the dimensions of `value`, from the outermost to the innermost."""
        return with_other_dims(self._order(value), tensor(value).rank)

    def _lay_out_tables(self, func: FuncOp) -> None:
        """A value that is broadcast into larger work takes the order of that work, so that only the
        small kernel transposes. A result keeps the order that the caller expects."""
        wanted: dict[SSAValue, Order] = {}
        for op in (op for op in reversed(func.block.ops) if isinstance(op, GraphOp)):
            result = op.results[0]
            order = wanted.get(result)
            if order is not None and not is_seen(result):
                self._orders[result] = order
            if isinstance(op, BroadcastOp) and order is not None:
                dims, sizes = op.dims.data, op.source.shape
                kept = (dims.index(dim) for dim in order if dim in dims)
                wanted.setdefault(op.input, tuple(dim for dim in kept if sizes[dim] != 1))
            elif isinstance(op, PointwiseOp):
                for operand in op.operands:
                    type_ = tensor(operand)
                    if type_.expanded or (type_.rank and order is not None):
                        wanted.setdefault(operand, self._orders[result])

    def _order(self, value: SSAValue) -> Order:
        if value not in self._orders:
            type_, estimate = tensor(value), self._facts.estimate
            dims = [
                d for d, size in enumerate(type_.stored_shape) if size != 1 and type_.layout[d] != 0
            ]
            if type_.strides is not None:
                dims.sort(key=lambda dim: -estimate(type_.layout[dim]))
                self._guard_order(type_, dims)
            self._orders[value] = tuple(dims)
        return self._orders[value]

    def _guard_order(self, type_: Tensor, dims: list[int]) -> None:
        """The outputs' strides follow this order, so inputs in another order need another plan."""
        for outer, inner in pairwise(dims):
            self._facts.holds(at_most(type_.layout[inner], type_.layout[outer]))

    def _propagate(self, op: GraphOp) -> Order:
        rank = op.type.rank
        orders = [self._order(operand) for operand in op.operands]
        match op:
            case PermuteOp():
                return tuple(op.dims.data.index(dim) for dim in orders[0])
            case BroadcastOp():
                return tuple(op.dims.data[dim] for dim in orders[0])
            case ReductionOp():
                return tuple(op.kept_dims.index(dim) for dim in orders[0] if dim in op.kept_dims)
            case ReshapeOp():
                return self._through_reshape(op, orders[0])
            case WindowOp():
                places = {old: [new] for old, new in op.kept_dims.items()}
                return tuple(new for old in orders[0] for new in places.get(old, op.new_dims))
            case GatherOp() | ScanOp() | SortOp() | TensorCoreOp():
                return tuple(range(rank))
            case WriteOp() if orders[0] or isinstance(op, ScatterOp):
                return orders[0]
        return max(orders, key=len, default=())

    def _through_reshape(self, op: ReshapeOp, order: Order) -> Order:
        groups = reshape_groups(op.source.shape, op.type.shape, self._facts.known)
        result: list[int] = []
        for dim in order:
            before, after = next(group for group in groups if dim in group[0])
            start = order.index(dim)
            if dim == before[0] and list(order[start : start + len(before)]) == before:
                result += after
            elif not set(after) <= set(result):  # dimensions that are apart in memory are merged
                return tuple(range(op.type.rank))
        return tuple(result)


def lay_out_results(func: FuncOp, facts: Facts) -> None:
    separate_written_memory(func, facts)
    layouts = Layouts(func, facts)
    end: Operation = func.terminator
    for position, declared in enumerate(func.outputs.data):
        value = end.operands[position]
        if value.owner is func.block and tensor(value).passing is Passing.HOST:
            continue  # A CPU tensor that is returned as it is stays on the CPU.
        has_layout = not isinstance(value.owner, GraphOp) or tensor(value).strides is not None
        type_ = layouts.storage(value)
        if declared.strides is not None and not has_layout:
            type_ = replace(type_, strides=declared.strides)
        if not satisfies(type_, declared, facts):
            wanted = Tensor(declared.dtype, declared.shape, strides=declared.layout or None)
            copy = inherit(CopyOp.of([value], [wanted]), value.owner)
            func.block.insert_op_before(copy, end)
            end.operands[position] = copy.result
        elif not has_layout:
            retype(value, type_)
    func.outputs = TensorsAttr(tuple(tensor(value) for value in end.operands))


def satisfies(type_: Tensor, declared: Tensor, facts: Facts) -> bool:
    """Whether a tensor laid out as `type_` may be returned as a result that is `declared`."""
    if type_.passing is Passing.OBJECT:
        return True
    if type_.passing is not Passing.MEMORY or not type_.expanded <= declared.expanded:
        return False
    pairs = zip(type_.shape, type_.layout, declared.strides or ())
    return type_.is_empty or all(size == 1 or facts.known.same(a, b) for size, a, b in pairs)
