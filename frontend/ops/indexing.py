"""Ops that pick, pad or join elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from fuser.dialects.expr import ZERO
from fuser.dialects.fusion.ops import BroadcastOp, CatOp, GatherOp, PadOp
from fuser.frontend.handles import Operand, TensorView, wrap_dim
from fuser.frontend.ops.views import ShapeLike, ViewOps


class IndexingOps(ViewOps):
    def pad(
        self, arg: TensorView, pad_widths: ShapeLike, value: Operand | None = None
    ) -> TensorView:
        graph = self._graph
        source, widths = (graph.tensor_operand(arg, "pad")._type, graph.sizes(pad_widths, "pad"))
        if len(widths) % 2 or len(widths) > 2 * source.rank:
            raise RuntimeError(
                f"pad: expected pairs of widths for at most {source.rank} dimensions, "
                f"got {len(widths)} widths"
            )
        fill = graph.constant(0, source.dtype) if value is None else graph.handle(value, "pad")
        if fill._type.dtype.category is not source.dtype.category:
            raise RuntimeError(f"pad: cannot fill {arg.dtype()!r} with a {fill.dtype()!r}; cast it")
        widths += [ZERO] * (2 * source.rank - len(widths))
        low, high = widths[::2][::-1], widths[1::2][::-1]
        shape = [graph.require_size(a + n + b, "pad") for a, n, b in zip(low, source.shape, high)]
        fill_value = graph.cast(fill, source.dtype)
        return graph.tensor(graph.add(PadOp.get(arg._value, fill_value, low, shape)))

    def cat(self, tensors: Sequence[TensorView], dim: int = 0) -> TensorView:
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
        return graph.tensor(graph.add(CatOp.get([part._value for part in parts], dim)))

    def gather(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        graph = self._graph
        dim = wrap_dim(dim, graph.tensor_operand(arg, "gather").ndim, "gather")
        positions = graph.tensor_operand(index, "gather")._value
        return graph.tensor(graph.add(GatherOp.get(arg._value, positions, dim)))

    def take_along_axis(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        graph, op = self._graph, "take_along_axis"
        pair = [graph.tensor_operand(operand, op) for operand in (arg, index)]
        dim = wrap_dim(dim, arg.ndim, op)
        if index.ndim != arg.ndim:
            raise RuntimeError(f"{op}: expected an index of rank {arg.ndim}, got {index.ndim}")
        common = [reduce(self._common_size, sizes) for sizes in zip(*(h._type.shape for h in pair))]
        values = []
        for handle in pair:
            shape = [size if d == dim else common[d] for d, size in enumerate(handle._type.shape)]
            values.append(graph.add(BroadcastOp.get(handle._value, shape, range(arg.ndim)), op))
        return graph.tensor(graph.add(GatherOp.get(values[0], values[1], dim), op))
