"""Writes the ops that one rank runs, above all those that change a value's sharding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.common.expr import ONE, ZERO, Expr, as_expr, total
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.sharding import REPLICATED, Partial, Placement, Sharding, Split
from fuser.dialects.common.tensor import Shape, Tensor, tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.distributed import AllGatherOp, AllReduceOp, AllToAllOp, ReduceScatterOp
from fuser.dialects.fusion.program import AllocOp
from fuser.passes.sharding.mesh import Mesh, as_stored, is_transposition, placed


class LocalWriter:
    def __init__(self, block: Block, mesh: Mesh, coordinates: Sequence[Expr]) -> None:
        self.block, self.mesh, self.coordinates = block, mesh, coordinates
        self.origin: Operation | None = None
        """The op whose location the new ones get."""

    def add(self, op: Operation) -> SSAValue:
        self.block.add_op(inherit(op, self.origin))
        return op.results[0]

    def apply(self, name: str, *args: SSAValue) -> SSAValue:
        return self.add(ops.ELEMENTWISE_OPS[name].get(*args))

    def size(self, expr: Expr | int) -> SSAValue:
        return self.add(ops.SizeOp.get(as_expr(expr)))

    def local_type(self, type_: Tensor) -> Tensor:
        """The strides of a split type give only the order of the dimensions in a dense shard."""
        shape = self._local_shape(type_.shape, type_.sharding)
        if shape == type_.shape:
            return replace(type_, sharding=())
        expanded = frozenset(dim for dim in type_.expanded if shape[dim] != 1)
        local = Tensor(type_.dtype, shape, expanded, offset=type_.offset)
        if type_.strides is None:
            return local
        order = sorted(range(type_.rank), key=lambda d: -self.mesh.facts.estimate(type_.layout[d]))
        return replace(local, strides=local.dense_strides(order))

    def _local_shape(self, shape: Shape, sharding: Sharding) -> Shape:
        return tuple(size // self.mesh.parts(sharding, dim) for dim, size in enumerate(shape))

    def only_if(self, condition: SSAValue, value: SSAValue, reduction: str = "sum") -> SSAValue:
        """`value`, or else what adds nothing to a partial result. `x + -0.0` is `x` for any `x`."""
        dtype = tensor(value).dtype
        zero: Number = complex(-0.0, -0.0) if dtype.is_complex else -0.0
        neutral = self.add(ops.ConstantOp.get(zero if reduction == "sum" else 1, dtype))
        return self.add(ops.WhereOp.get(condition, value, neutral))

    def from_first_rank(
        self, value: SSAValue, axes: Sequence[int], reduction: str = "sum"
    ) -> SSAValue:
        """A replicated value as a partial result."""
        if reduction not in ("sum", "prod"):
            return value
        place = self.size(total(self.coordinates[axis] for axis in axes))
        is_first = self.apply("eq", place, self.add(ops.ConstantOp.get(0, DType.i64)))
        return self.only_if(is_first, value, reduction)

    def reshard(self, value: SSAValue, type_: Tensor, want: Sharding) -> SSAValue:
        """`type_` is the global type of `value`. What is expanded travels only once."""
        if type_.is_empty:
            nothing = self.local_type(replace(type_.logical(), sharding=want))
            return self.add(AllocOp.of((), [nothing]))
        have, target = (
            tuple(as_stored(type_, each) for each in sharding)
            for sharding in (self.mesh.sharding(type_), want)
        )
        if not type_.expanded:
            return _Move(self, value, have).to(target)
        stored = [
            ONE if d in type_.expanded else size for d, size in enumerate(tensor(value).shape)
        ]
        value = self.add(ops.SliceOp.get(value, [ZERO] * type_.rank, stored, [1] * type_.rank))
        value = _Move(self, value, have).to(target)
        shape = self._local_shape(type_.shape, want)
        return self.add(ops.BroadcastOp.get(value, shape, range(type_.rank)))

    def reshape(self, value: SSAValue, shape: Sequence[Expr]) -> SSAValue:
        is_idle = tensor(value).shape == tuple(shape)
        return value if is_idle else self.add(ops.ReshapeOp.get(value, shape))

    def move_dim(self, value: SSAValue, source: int, target: int) -> SSAValue:
        dims = [dim for dim in range(tensor(value).rank) if dim != source]
        dims.insert(target, source)
        return value if source == target else self.add(ops.PermuteOp.get(value, dims))


class _Move:
    """Takes a value to another sharding, an axis at a time, and shrinks it before it grows."""

    def __init__(self, writer: LocalWriter, value: SSAValue, sharding: Sharding) -> None:
        self._writer, self._mesh = writer, writer.mesh
        self._value, self._sharding = value, sharding

    def to(self, want: Sharding) -> SSAValue:
        writer = self._writer
        self._take_shards(want)
        for axis, have in self._unlike(want):
            if isinstance(have, Partial) and (split := self._possible_split(axis, want)):
                stack = self._deal(split, axis)
                scatter = ReduceScatterOp.get(stack, [axis], self._mesh.shape[axis], kind=have.kind)
                self._set(axis, split, writer.add(scatter))
        partial = {axis: have for axis, have in self._unlike(want) if isinstance(have, Partial)}
        if partial:
            (reduction,) = {have.kind for have in partial.values()}
            whole = writer.add(AllReduceOp.get(self._value, list(partial), 1, kind=reduction))
            for axis in partial:
                self._set(axis, REPLICATED, whole)
        for axis, have in reversed(self._unlike(want)):
            if isinstance(have, Split):
                self._exchange(axis, have, self._possible_split(axis, want))
        self._take_shards(want)
        for axis, _ in self._unlike(want):
            target = want[axis]
            assert isinstance(target, Partial)
            self._set(axis, target, writer.from_first_rank(self._value, [axis], target.kind))
        return self._value

    def _unlike(self, want: Sharding) -> list[tuple[int, Placement]]:
        return [(axis, have) for axis, have in enumerate(self._sharding) if have != want[axis]]

    def _set(self, axis: int, placement: Placement, value: SSAValue) -> None:
        self._sharding, self._value = placed(self._sharding, axis, placement), value

    def _possible_split(self, axis: int, want: Sharding) -> Split | None:
        """The wanted placement, if it is a split that goes with those of the other axes now."""
        split = want[axis]
        is_possible = self._mesh.allows(placed(self._sharding, axis, split))
        return split if isinstance(split, Split) and is_possible else None

    def _blocks(self, split: Split, axis: int) -> Shape:
        """The outer size that a view needs in order to show the split, if it needs one."""
        count = self._mesh.local_blocks(split, placed(self._sharding, axis, REPLICATED))
        return () if count == 1 else (count,)

    def _take_shards(self, want: Sharding) -> None:
        writer = self._writer
        for axis, have in self._unlike(want):
            if have == REPLICATED and (split := self._possible_split(axis, want)):
                shape, dim, ranks = tensor(self._value).shape, split.dim, self._mesh.shape[axis]
                blocks = self._blocks(split, axis)
                length = _per_block(shape[dim], blocks)
                value = writer.reshape(self._value, _with(shape, dim, *blocks, length))
                shard = _with(shape, dim, *blocks, length // ranks)
                start = [ZERO] * len(shard)
                start[dim + len(blocks)] = writer.coordinates[axis] * (length // ranks)
                value = writer.add(ops.SliceOp.get(value, start, shard, [1] * len(shard)))
                self._set(
                    axis, split, writer.reshape(value, _with(shape, dim, shape[dim] // ranks))
                )

    def _exchange(self, axis: int, have: Split, want: Split | None) -> None:
        writer, ranks = self._writer, self._mesh.shape[axis]
        if want and is_transposition(have, want):
            stack = writer.add(AllToAllOp.get(self._deal(want, axis), [axis], ranks))
            self._set(axis, want, self._join(stack, have, axis))
        else:
            stack = writer.add(AllGatherOp.get(self._value, [axis], ranks))
            self._set(axis, REPLICATED, self._join(stack, have, axis))

    def _deal(self, split: Split, axis: int) -> SSAValue:
        """The value as a stack of its shards."""
        writer, shape, dim = self._writer, tensor(self._value).shape, split.dim
        ranks, blocks = as_expr(self._mesh.shape[axis]), self._blocks(split, axis)
        length = _per_block(shape[dim], blocks) // ranks
        value = writer.reshape(self._value, _with(shape, dim, *blocks, ranks, length))
        value = writer.move_dim(value, dim + len(blocks), 0)
        return writer.reshape(value, (ranks, *_with(shape, dim, shape[dim] // ranks)))

    def _join(self, stack: SSAValue, split: Split, axis: int) -> SSAValue:
        """The inverse of `_deal`."""
        writer, (ranks, *shape), dim = self._writer, tensor(stack).shape, split.dim
        blocks = self._blocks(split, axis)
        length = _per_block(shape[dim], blocks)
        value = writer.reshape(stack, (ranks, *_with(shape, dim, *blocks, length)))
        value = writer.move_dim(value, 0, dim + len(blocks))
        return writer.reshape(value, _with(shape, dim, shape[dim] * ranks))


def _per_block(size: Expr, blocks: Shape) -> Expr:
    return size // blocks[0] if blocks else size


def _with(shape: Sequence[Expr], dim: int, *sizes: Expr) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])
