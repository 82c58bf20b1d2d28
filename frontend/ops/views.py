"""Ops that rearrange a tensor or ask about its shape."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.expr import ONE, ZERO, Expr, at_most, equal, maximum, minimum, product, total
from fuser.dialects.fusion.ops import BroadcastOp, PermuteOp, ReshapeOp, SliceOp
from fuser.frontend.handles import Operand, TensorView, Val, wrap_dim
from fuser.frontend.ops.elementwise import ElementwiseOps

ShapeLike = Sequence[Operand]


class ViewOps(ElementwiseOps):
    def shape(self, arg: TensorView, /) -> list[Val]:
        return self._graph.tensor_operand(arg, "shape").shape()

    def size(self, arg: TensorView, dim: int) -> Val:
        return self._graph.tensor_operand(arg, "size").size(dim)

    def broadcast(self, arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
        dims = [dim for dim, is_new in enumerate(is_broadcast_dim) if not is_new]
        return self._stretch(arg, [-1] * len(is_broadcast_dim), dims, "broadcast")

    def expand(self, arg: TensorView, shape: ShapeLike) -> TensorView:
        added = len(shape) - self._graph.tensor_operand(arg, "expand").ndim
        if added < 0:
            raise RuntimeError(f"expand: expected at least {arg.ndim} sizes, got {len(shape)}")
        return self._stretch(arg, shape, range(added, len(shape)), "expand")

    def broadcast_in_dim(
        self, arg: TensorView, shape: ShapeLike, broadcast_dims: Sequence[int]
    ) -> TensorView:
        dims = sorted(wrap_dim(dim, len(shape), "broadcast_in_dim") for dim in broadcast_dims)
        return self._stretch(arg, shape, dims, "broadcast_in_dim")

    def _stretch(
        self, arg: TensorView, shape: ShapeLike, dims: Sequence[int], op: str
    ) -> TensorView:
        graph = self._graph
        source = graph.tensor_operand(arg, op)._type
        if len(set(dims)) != len(dims) or len(dims) != source.rank:
            raise RuntimeError(
                f"{op}: expected {source.rank} distinct places for the operand's dimensions, "
                f"got {list(dims)}"
            )
        sizes, own = graph.sizes(shape, op), dict(zip(dims, source.shape))
        for dim, size in enumerate(sizes):
            current = own.get(dim, ONE)
            sizes[dim] = self._size_or(size, current, op)
            if not graph.may_stretch(current):
                message = f"{op}: size {current} does not stretch to {size} in dimension {dim}"
                graph.require(equal(current, sizes[dim]), message)
        return graph.tensor(graph.add(BroadcastOp.get(arg._value, sizes, dims), op))

    def _size_or(self, size: Expr, default: Expr, op: str) -> Expr:
        """`default` where `size` is -1, be that now or at run time."""
        graph = self._graph
        graph.require(at_most(-1, size), f"{op}: a size must be -1 or more, got {size}")
        is_open = graph.known.simplify(maximum(-size, 0))
        return size + is_open * (default + 1)

    def reshape(self, arg: TensorView, new_shape: ShapeLike) -> TensorView:
        graph = self._graph
        numel = graph.tensor_operand(arg, "reshape")._type.numel
        sizes = graph.sizes(new_shape, "reshape")
        open_count = total(graph.known.simplify(maximum(-size, 0)) for size in sizes)
        shape = [
            self._size_or(size, numel // product(sizes[:dim] + sizes[dim + 1 :]), "reshape")
            if sizes.count(-ONE) == (size == -1)
            else size
            for dim, size in enumerate(sizes)
        ]
        for size in sizes:
            graph.require(at_most(-1, size), f"reshape: a size must be -1 or more, got {size}")
        graph.require(at_most(open_count, 1), "reshape: only one size can be -1")
        return graph.tensor(graph.add(ReshapeOp.get(arg._value, shape)))

    def permute(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        graph = self._graph
        rank = graph.tensor_operand(arg, "permute").ndim
        order = [wrap_dim(dim, rank, "permute") for dim in dims]
        if sorted(order) != list(range(rank)):
            raise RuntimeError(
                f"permute: expected each of {rank} dimensions once, got {list(dims)}"
            )
        return graph.tensor(graph.add(PermuteOp.get(arg._value, order)))

    def squeeze(
        self, arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False
    ) -> TensorView:
        graph = self._graph
        source, value = graph.tensor_operand(arg, "squeeze")._type, arg._value
        gone = {wrap_dim(dim, source.rank, "squeeze") for dim in dims}
        for dim in sorted(gone):
            size = source.shape[dim]
            message = f"squeeze: dimension {dim} has size {size}, and is no broadcast dimension"
            if dim in source.expanded:
                if not squeeze_expanded:
                    raise RuntimeError(
                        f"squeeze: dimension {dim} is expanded; pass squeeze_expanded=True"
                    )
            elif not graph.may_stretch(size):
                raise RuntimeError(message)
            else:
                graph.require(equal(size, 1), message)
        if gone & source.expanded:
            first = [ONE if dim in gone else size for dim, size in enumerate(source.shape)]
            value = graph.add(SliceOp.get(value, [ZERO] * source.rank, first, [1] * source.rank))
        shape = [size for dim, size in enumerate(source.shape) if dim not in gone]
        return graph.tensor(graph.add(ReshapeOp.get(value, shape), "squeeze"))

    def slice(
        self,
        arg: TensorView,
        start_indices: ShapeLike,
        end_indices: ShapeLike,
        strides: Sequence[int] | None = None,
        manual_normalization: bool = False,
    ) -> TensorView:
        graph, known = self._graph, self._graph.known
        source = graph.tensor_operand(arg, "slice")._type
        starts, ends = (graph.sizes(start_indices, "slice"), graph.sizes(end_indices, "slice"))
        steps = [s.constant or 0 for s in graph.sizes(strides or [1] * source.rank, "slice")]
        if not len(starts) == len(ends) == len(steps) == source.rank:
            raise RuntimeError(f"slice: expected {source.rank} starts, ends and strides")
        if min(steps, default=1) < 1:
            raise RuntimeError(f"slice: strides must be positive constants, got {strides}")

        def clamp(bound: Expr, size: Expr) -> Expr:
            wraps = minimum(maximum(-bound, 0), 1)
            return known.simplify(minimum(maximum(bound + wraps * size, 0), size))

        shape = []
        for dim, (start, end, size) in enumerate(zip(starts, ends, source.shape)):
            if (start.constant or 0) < 0 or (
                ((end - start).constant or 0) < 0 and end.constant is not None
            ):
                raise RuntimeError(
                    f"slice: expected 0 <= start <= end in dimension {dim}, got {start} and {end}"
                )
            starts[dim] = clamp(start, size)
            shape.append(
                known.simplify(maximum(clamp(end, size) - starts[dim], 0).ceil_div(steps[dim]))
            )
        return graph.tensor(graph.add(SliceOp.get(arg._value, starts, shape, steps)))
