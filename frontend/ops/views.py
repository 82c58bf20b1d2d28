"""Ops that rearrange a tensor or ask about its shape."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.common.expr import (
    ONE,
    ZERO,
    Expr,
    at_most,
    equal,
    maximum,
    minimum,
    product,
    total,
)
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import BroadcastOp, CopyOp, PermuteOp, ReshapeOp, SliceOp, WindowOp
from fuser.frontend.graph.handles import Operand, Val, value_of, wrap_dim
from fuser.frontend.graph.layouts import memory_order
from fuser.frontend.ops.elementwise import ElementwiseOps
from fuser.frontend.scheduling.handles import TensorView
from fuser.runtime.common.facade import state_of

ShapeLike = Sequence[Operand]


class ViewOps(ElementwiseOps):
    def shape(self, arg: TensorView, /) -> list[Val]:
        return self._graph.tensor_operand(arg, "shape").shape()

    def size(self, arg: TensorView, dim: int) -> Val:
        return self._graph.tensor_operand(arg, "size").size(dim)

    def tensor_sizes(self, arg: TensorView) -> list[Val]:
        return self._graph.tensor_operand(arg, "tensor_sizes").shape()

    def at(self, arg: Sequence[Val], index: int) -> Val:
        """One element of a vector."""
        if not isinstance(arg, Sequence) or not isinstance(index, int):
            raise TypeError(f"at: expected a vector and an int, got {arg!r} and {index!r}")
        if not -len(arg) <= index < len(arg):
            raise RuntimeError(f"at: index {index} is out of range for a vector of {len(arg)}")
        return arg[index]

    def stride_order(self, arg: TensorView, stride_order: Sequence[int]) -> TensorView:
        """A copy that is laid out densely in this order, if it is returned."""
        graph = self._graph
        source = graph.operand_type(arg, "stride_order")
        if not memory_order(stride_order, source.rank, "stride_order") or not stride_order:
            return self._as_tensor(self.set(arg))
        copy = CopyOp.of([value_of(arg)], [Tensor(source.dtype, source.shape)])
        result = graph.tensor(graph.add(copy))
        state_of(result).stride_order = tuple(stride_order)
        return result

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
        source = graph.operand_type(arg, op)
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
        return graph.tensor(graph.add(BroadcastOp.get(value_of(arg), sizes, dims), op))

    def _size_or(self, size: Expr, default: Expr, op: str) -> Expr:
        """`default` if `size` is -1, which may be known only at run time. Otherwise `size`."""
        graph = self._graph
        graph.require(at_most(-1, size), f"{op}: a size must be -1 or more, got {size}")
        if graph.known.proves(at_most(0, size)):
            return size
        return default if size == -1 else graph.named(maximum(size, -size * default))

    def reshape(self, arg: TensorView, new_shape: ShapeLike) -> TensorView:
        graph, known = self._graph, self._graph.known
        numel = graph.operand_type(arg, "reshape").numel
        sizes = graph.sizes(new_shape, "reshape")
        for size in sizes:
            graph.require(at_most(-1, size), f"reshape: a size must be -1 or more, got {size}")
        open_count = total(known.simplify(maximum(-size, 0)) for size in sizes)
        graph.require(at_most(open_count, 1), "reshape: only one size can be -1")
        if -ONE in sizes:  # then the sizes known at run time cannot be -1
            given = [ONE if size == -1 else size for size in sizes]
            shape = [numel // product(given) if size == -1 else size for size in sizes]
        else:
            given = [s if known.proves(at_most(0, s)) else maximum(s, 1) for s in sizes]
            shape = [self._size_or(size, numel // product(given), "reshape") for size in sizes]
        return graph.tensor(graph.add(ReshapeOp.get(value_of(arg), list(map(graph.named, shape)))))

    def permute(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        graph = self._graph
        rank = graph.tensor_operand(arg, "permute").ndim
        order = [wrap_dim(dim, rank, "permute") for dim in dims]
        if sorted(order) != list(range(rank)):
            raise RuntimeError(
                f"permute: expected each of {rank} dimensions once, got {list(dims)}"
            )
        return graph.tensor(graph.add(PermuteOp.get(value_of(arg), order)))

    def squeeze(
        self, arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False
    ) -> TensorView:
        graph = self._graph
        source, value = graph.operand_type(arg, "squeeze"), value_of(arg)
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
        """`manual_normalization` has no effect: normalising twice does not change a bound."""
        graph, op = self._graph, "slice"
        source = graph.operand_type(arg, op)
        starts, ends = graph.sizes(start_indices, op), graph.sizes(end_indices, op)
        steps = [step.constant or 0 for step in graph.sizes(strides or [1] * source.rank, op)]
        if not len(starts) == len(ends) == len(steps) == source.rank:
            raise RuntimeError(
                f"{op}: expected {source.rank} starts, ends and strides, "
                f"got {len(starts)}, {len(ends)} and {len(steps)}"
            )
        if min(steps, default=1) < 1:
            raise RuntimeError(f"{op}: strides must be positive constants, got {strides}")
        shape = []
        for dim, (start, end, size) in enumerate(zip(starts, ends, source.shape)):
            first, last = start.constant, end.constant
            if first is not None and (first < 0 or (last is not None and last < first)):
                raise RuntimeError(
                    f"{op}: expected 0 <= start <= end in dimension {dim}, got {start} and {end}"
                )
            starts[dim], length = self._span(start, end, size)
            shape.append(graph.named(graph.known.simplify(length.ceil_div(steps[dim]))))
        return graph.tensor(graph.add(SliceOp.get(value_of(arg), starts, shape, steps)))

    def window(
        self,
        arg: TensorView,
        dim: int,
        sizes: ShapeLike,
        steps: ShapeLike,
        start: Operand = 0,
        divisor: Operand = 1,
    ) -> TensorView:
        """Replaces `dim` by dimensions of `sizes`, which walk along it by `steps`."""
        graph, op = self._graph, "window"
        dim = wrap_dim(dim, graph.tensor_operand(arg, op).ndim, op)
        counts, strides = graph.sizes(sizes, op), graph.sizes(steps, op)
        if not counts or len(counts) != len(strides):
            raise RuntimeError(
                f"{op}: expected a step for each of one or more sizes, "
                f"got {len(strides)} for {len(counts)}"
            )
        for count in counts:
            graph.require(at_most(0, count), f"{op}: a size cannot be negative, got {count}")
        first, parts = graph.sizes([start, divisor], op)
        window = WindowOp.get(value_of(arg), dim, counts, first, strides, parts)
        return graph.tensor(graph.add(window, op))

    def _span(self, start: Expr, end: Expr, size: Expr) -> tuple[Expr, Expr]:
        """The first index and the length of a range that is clamped to `size`."""
        known = self._graph.known
        start, end = (known.simplify(maximum(self._from_end(x, size), 0)) for x in (start, end))
        first, last = (known.simplify(minimum(bound, size)) for bound in (start, end))
        # Without a `max`, the lengths of neighbouring slices cancel when a cat adds them.
        is_ordered = last == size or known.proves(at_most(start, end))
        return first, last - first if is_ordered else maximum(last - first, 0)

    def _from_end(self, index: Expr, size: Expr) -> Expr:
        """`index`, plus `size` if it is negative."""
        return index + self._graph.known.simplify(minimum(maximum(-index, 0), 1)) * size
