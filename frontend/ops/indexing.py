"""Ops that pick, pad or join elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, at_most, less
from fuser.dialects.fusion.elementwise import Promotion
from fuser.dialects.fusion.ops import BroadcastOp, CatOp, GatherOp, PadOp, ReshapeOp, SliceOp
from fuser.frontend.graph.handles import Operand, Val, type_of, value_of, wrap_dim
from fuser.frontend.ops.reductions import ReductionOps
from fuser.frontend.ops.views import ShapeLike
from fuser.frontend.scheduling.handles import TensorView
from fuser.runtime.common.facade import state_of

_RENORM_GUARD = 1e-7  # torch adds this to the norm that it divides by


class IndexingOps(ReductionOps):
    def pad(
        self, arg: TensorView, pad_widths: ShapeLike, value: Operand | None = None
    ) -> TensorView:
        graph = self._graph
        source, widths = graph.operand_type(arg, "pad"), graph.sizes(pad_widths, "pad")
        if len(widths) % 2 or len(widths) > 2 * source.rank:
            raise RuntimeError(
                f"pad: expected pairs of widths for at most {source.rank} dimensions, "
                f"got {len(widths)} widths"
            )
        fill = graph.constant(0, source.dtype) if value is None else self._single(value, "pad")
        if type_of(fill).dtype.category is not source.dtype.category:
            raise RuntimeError(f"pad: cannot fill {arg.dtype()!r} with a {fill.dtype()!r}; cast it")
        widths += [ZERO] * (2 * source.rank - len(widths))
        # The widths come in pairs, from the last dimension to the first.
        low, high = widths[::2][::-1], widths[1::2][::-1]
        shape = [graph.require_size(a + n + b, "pad") for a, n, b in zip(low, source.shape, high)]
        fill_value = graph.cast(fill, source.dtype)
        return graph.tensor(graph.add(PadOp.get(value_of(arg), fill_value, low, shape)))

    def cat(
        self, tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False
    ) -> TensorView:
        """With `manual_padding`, each tensor has the full size, and zeros outside its own part."""
        graph = self._graph
        parts = [graph.tensor_operand(part, "cat") for part in tensors]
        if not parts:
            raise RuntimeError("cat: expected at least one tensor")
        for position, part in enumerate(parts):
            if (part.ndim, part.dtype()) != (parts[0].ndim, parts[0].dtype()):
                raise RuntimeError(
                    f"cat: tensor {position} is {part}, unlike the first, {parts[0]}"
                )
        dim = wrap_dim(dim, parts[0].ndim, "cat")
        if not manual_padding or len(parts) == 1:
            return graph.tensor(graph.add(CatOp.get([value_of(part) for part in parts], dim)))
        for part in parts:
            self._require_equal(
                type_of(parts[0]).shape, type_of(part).shape, "cat", "the padded tensors"
            )
        result: Val = parts[0]
        for part in parts[1:]:
            result = self._apply("add", result, part, promotion=Promotion.KEEP)
        return self._as_tensor(result)

    def triu(self, arg: TensorView, diagonal: int = 0) -> TensorView:
        source = self._graph.operand_type(arg, "triu")
        if not isinstance(diagonal, int):
            raise TypeError(f"triu: diagonal must be an int, got {diagonal!r}")
        if source.rank < 2:
            raise RuntimeError(f"triu: expected at least 2 dimensions, got {source.rank}")
        rows, columns = map(self._iota, source.shape[-2:])
        distance = self._apply("sub", columns, self.broadcast(rows, [False, True]))
        zero = self._graph.constant(0, source.dtype)
        return self._as_tensor(self.where(self._apply("ge", distance, diagonal), arg, zero))

    def gather(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        graph = self._graph
        dim = wrap_dim(dim, graph.tensor_operand(arg, "gather").ndim, "gather")
        positions = value_of(graph.tensor_operand(index, "gather"))
        return graph.tensor(graph.add(GatherOp.get(value_of(arg), positions, dim)))

    def take_along_axis(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        graph, op = self._graph, "take_along_axis"
        pair = [graph.tensor_operand(operand, op) for operand in (arg, index)]
        dim = wrap_dim(dim, arg.ndim, op)
        if index.ndim != arg.ndim:
            raise RuntimeError(f"{op}: expected an index of rank {arg.ndim}, got {index.ndim}")
        common = self._common_shape([type_of(handle).shape for handle in pair])

        def stretched(handle: TensorView) -> SSAValue:
            shape = [*common[:dim], type_of(handle).shape[dim], *common[dim + 1 :]]
            return self._stretch_to(value_of(handle), shape, op)

        source, positions = map(stretched, pair)
        return graph.tensor(graph.add(GatherOp.get(source, positions, dim), op))

    def index_select(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        graph, op = self._graph, "index_select"
        dim = wrap_dim(dim, graph.tensor_operand(arg, op).ndim, op)
        if graph.tensor_operand(index, op).ndim > 1:
            raise RuntimeError(f"{op}: expected an index of rank 0 or 1, got {index.ndim}")
        return self._pick(arg, index, dim, op)

    def select(self, arg: TensorView, index: Operand, dim: int) -> TensorView:
        """A negative index counts from the end."""
        graph, op = self._graph, "select"
        shape = graph.operand_type(arg, op).shape
        dim, scalar = wrap_dim(dim, arg.ndim, op), self._single(index, op)
        if not type_of(scalar).dtype.is_integer:
            raise RuntimeError(f"{op}: the index must be an integer, got {scalar.dtype()!r}")
        size, position = shape[dim], state_of(scalar).size
        if position is None:
            scalar = self._cast(scalar, DType.i64)
            from_end = self._apply("add", scalar, graph.size(size))
            wrapped = self.where(self._apply("lt", scalar, 0), from_end, scalar)
            value = value_of(self._pick(arg, wrapped, dim, op))
        else:
            for condition in (at_most(-size, position), less(position, size)):
                graph.require(condition, f"{op}: index {position} is outside size {size}")
            start, kept = [ZERO] * arg.ndim, list(shape)
            start[dim], kept[dim] = self._from_end(position, size), ONE
            value = graph.add(SliceOp.get(value_of(arg), start, kept, [1] * arg.ndim), op)
        return graph.tensor(graph.add(ReshapeOp.get(value, shape[:dim] + shape[dim + 1 :]), op))

    def embedding_fwd(
        self,
        input: TensorView,
        weight: TensorView,
        padding_idx: Operand | None = None,
        max_norm: Operand | None = None,
        norm_type: Operand | None = None,
        scale_grad_by_freq: Operand | None = None,
        sparse: Operand | None = None,
    ) -> TensorView:
        """`padding_idx` and the last two bear only on gradients. `weight` is never changed."""
        graph, op = self._graph, "embedding_fwd"
        index, table = (graph.operand_type(operand, op) for operand in (input, weight))
        if index.rank < 1 or table.rank != 2:
            raise RuntimeError(
                f"{op}: expected an input with dimensions and a weight of rank 2, "
                f"got ranks {index.rank} and {table.rank}"
            )
        last, shape = index.rank, [*index.shape, table.shape[1]]
        places = [*index.shape[:-1], *table.shape]
        source = graph.add(BroadcastOp.get(value_of(weight), places, [last - 1, last]), op)
        positions = graph.add(BroadcastOp.get(value_of(input), shape, range(last)), op)
        rows = graph.tensor(graph.add(GatherOp.get(source, positions, last - 1), op))
        if max_norm is None:
            return rows
        power = self._single(2.0 if norm_type is None else norm_type, op)
        return self._limit_norm(rows, self._single(max_norm, op), power)

    def _limit_norm(self, rows: TensorView, limit: Val, power: Val) -> TensorView:
        op, dtype = self._apply, type_of(rows).dtype
        sizes = self._as_tensor(op("abs", self._cast(rows, dtype.widened)))
        total = self.sum(self._as_tensor(op("pow", sizes, power)), -1, keepdim=True)
        norm = op("pow", total, op("reciprocal", power))
        if state_of(power).number in (None, math.inf):
            norm = self.where(op("isposinf", power), self.max(sizes, -1, keepdim=True), norm)
        scale = self.where(
            op("gt", norm, limit), op("div", limit, op("add", norm, _RENORM_GUARD)), 1
        )
        return self._as_tensor(self._cast(op("mul", rows, scale), dtype))

    def _pick(self, arg: TensorView, index: Val, dim: int, op: str) -> TensorView:
        """The slices of `arg` at an index of rank 0 or 1."""
        graph, shape = self._graph, list(type_of(arg).shape)
        shape[dim] = type_of(index).numel
        positions = graph.add(
            BroadcastOp.get(value_of(index), shape, [dim] * type_of(index).rank), op
        )
        return graph.tensor(graph.add(GatherOp.get(value_of(arg), positions, dim), op))
