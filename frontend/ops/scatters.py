"""Scatters. Those that accumulate give equal bits for equal inputs."""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ZERO, at_most
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.accumulation import COMBINERS, ScatterReduceOp
from fuser.dialects.fusion.ops import BroadcastOp, SliceOp
from fuser.dialects.fusion.writes import ScatterOp
from fuser.frontend.graph.handles import Operand, type_of, value_of, wrap_dim
from fuser.frontend.ops.library import LibraryOps
from fuser.frontend.scheduling.handles import TensorView


class ScatterOps(LibraryOps):
    def scatter(self, arg: TensorView, index: TensorView, src: Operand, dim: int) -> TensorView:
        graph, op = self._graph, "scatter"
        target, places = graph.operand_type(arg, op), self._index(index, op)
        dim, values = wrap_dim(dim, target.rank, op), graph.handle(src, op)
        if not values.is_tensor():
            fill = graph.cast(values, target.dtype)
            values = graph.tensor(self._stretch_to(fill, places.shape, op))
        source = type_of(values)
        if not places.rank == source.rank == target.rank or source.dtype is not target.dtype:
            raise RuntimeError(
                f"{op}: index and src must have the rank of {arg}, and src its dtype; "
                f"got {index} and {values}"
            )
        for d, count in enumerate(places.shape):
            for size in [source.shape[d]] if d == dim else [source.shape[d], target.shape[d]]:
                message = f"{op}: the index has size {count} in dimension {d}, more than {size}"
                graph.require(at_most(count, size), message)
        rank = target.rank
        used = SliceOp.get(value_of(values), [ZERO] * rank, places.shape, [1] * rank)
        update = graph.add(used, op) if source.shape != places.shape else value_of(values)
        scatter = ScatterOp.get(value_of(arg), update, [value_of(index)], [dim])
        return self._as_tensor(graph.tensor(graph.add(scatter, op)))

    def scatter_reduce(
        self, arg: TensorView, index: TensorView, src: TensorView, dim: int, reduce: str = "sum"
    ) -> TensorView:
        """`arg`, with each element of `src` combined into its place along `dim` in `index`."""
        op = "scatter_reduce"
        if reduce not in COMBINERS:
            raise ValueError(f"{op}: reduce must be one of {', '.join(COMBINERS)}, got {reduce!r}")
        (target, source), places = self._factors(op, arg, src), self._index(index, op)
        if not places.rank == source.rank == target.rank:
            raise RuntimeError(f"{op}: index and src must have the rank of {arg}")
        positions = self._stretch_to(value_of(index), source.shape, op)
        return self._combine(reduce, arg, value_of(src), positions, wrap_dim(dim, arg.ndim, op), op)

    def index_add(
        self, arg: TensorView, index: TensorView, src: TensorView, dim: int
    ) -> TensorView:
        """`arg`, with slice `i` of `src` along `dim` added to slice `index[i]`."""
        return self._add_slices(arg, index, src, dim, "index_add")

    def index_put_accumulate(
        self, acc: TensorView, index: TensorView, value: TensorView
    ) -> TensorView:
        """`acc`, with `value[i]` added to row `index[i]`. A negative index counts from the end."""
        op = "index_put_accumulate"
        target, _ = self._factors(op, acc, value)
        self._index(index, op)
        rows = self._cast(index, DType.i64)
        from_end = self._apply("add", rows, self._graph.size(target.shape[0]))
        rows = self.where(self._apply("lt", rows, 0), from_end, rows)
        return self._add_slices(acc, self._as_tensor(rows), value, 0, op)

    def _add_slices(
        self, arg: TensorView, index: TensorView, src: TensorView, dim: int, op: str
    ) -> TensorView:
        (target, source), places = self._factors(op, arg, src), self._index(index, op)
        if places.rank != 1 or source.rank != target.rank:
            raise RuntimeError(
                f"{op}: expected an index of rank 1 and a value of rank {target.rank}, "
                f"got ranks {places.rank} and {source.rank}"
            )
        dim = wrap_dim(dim, target.rank, op)
        shape = (*target.shape[:dim], *places.shape, *target.shape[dim + 1 :])
        self._require_stretch(source.shape, shape, op, "the value and the rows it is added to")
        positions = self._graph.add(BroadcastOp.get(value_of(index), shape, [dim]), op)
        update = self._stretch_to(value_of(src), shape, op)
        return self._combine("sum", arg, update, positions, dim, op)

    def _combine(
        self, kind: str, arg: TensorView, update: SSAValue, index: SSAValue, dim: int, op: str
    ) -> TensorView:
        graph, dtype = self._graph, type_of(arg).dtype
        wide = (graph.cast(each, dtype.widened) for each in (arg, graph.tensor(update)))
        total = graph.add(ScatterReduceOp.get(kind, next(wide), next(wide), index, dim), op)
        return self._as_tensor(self._cast(graph.tensor(total), dtype))

    def _index(self, index: TensorView, op: str) -> Tensor:
        type_ = self._graph.operand_type(index, op)
        if not type_.dtype.is_integer:
            raise RuntimeError(f"{op}: the index must be an integer, got {index.dtype()!r}")
        return type_
