"""Scans, sorts and the places of extremes."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.common.expr import at_most
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.accumulation import COMBINERS
from fuser.dialects.fusion.elementwise import Promotion
from fuser.dialects.fusion.rows import LocateOp, RowOp, ScanOp, SortOp
from fuser.frontend.graph.handles import Operand, Val, value_of, wrap_dim
from fuser.frontend.ops.factories import FactoryOps
from fuser.frontend.scheduling.handles import TensorView


class RowOps(FactoryOps):
    def cumsum(self, arg: TensorView, dim: int, init: Operand | None = None) -> TensorView:
        return self._scan("cumsum", "sum", arg, dim, init)

    def cumprod(self, arg: TensorView, dim: int, init: Operand | None = None) -> TensorView:
        return self._scan("cumprod", "prod", arg, dim, init)

    def cummin(self, arg: TensorView, dim: int, init: Operand | None = None) -> TensorView:
        self._ordered(arg, "cummin")
        return self._scan("cummin", "min", arg, dim, init)

    def cummax(self, arg: TensorView, dim: int, init: Operand | None = None) -> TensorView:
        self._ordered(arg, "cummax")
        return self._scan("cummax", "max", arg, dim, init)

    def logcumsumexp(self, arg: TensorView, dim: int) -> TensorView:
        if not self._graph.operand_type(arg, "logcumsumexp").dtype.is_float:
            raise RuntimeError(f"logcumsumexp: expected a float tensor, got {arg.dtype()!r}")
        return self._scan("logcumsumexp", "logsumexp", arg, dim, None)

    def _scan(
        self, op: str, kind: str, arg: TensorView, dim: int, init: Operand | None
    ) -> TensorView:
        source = self._graph.operand_type(arg, op)
        dim = wrap_dim(dim, source.rank, op)
        if dim in source.expanded:
            raise RuntimeError(f"{op}: dimension {dim} is expanded; scan a dense tensor")
        # Narrow floats are rounded once, after `init` has joined them.
        dtype = source.dtype.widened if source.dtype.is_float else source.dtype
        result: Val = self._along_rows(ScanOp.get(kind, self._graph.cast(arg, dtype), dim), op)[0]
        if init is not None:
            first = self._cast(self._single(init, op), dtype)
            result = self._apply(COMBINERS[kind], first, result, promotion=Promotion.KEEP)
        return self._as_tensor(self._cast(result, source.dtype))

    def associative_scan(
        self, args: Sequence[TensorView], dim: int, combine: str, reverse: bool = False
    ) -> list[TensorView]:
        """`combine` has a formula for each of `args`, as in `"a0 * b0, a1 * b0 + b1"`."""
        graph, op = self._graph, "associative_scan"
        if not isinstance(combine, str):
            raise TypeError(f"{op}: combine must be a string of formulas, got {combine!r}")
        if not (types := [graph.operand_type(arg, op) for arg in args]):
            raise RuntimeError(f"{op}: expected at least one tensor")
        parts = [graph.cast(arg, type_.dtype.widened) for arg, type_ in zip(args, types)]
        scan = ScanOp.get_custom(combine, parts, wrap_dim(dim, types[0].rank, op), bool(reverse))
        results = zip(self._along_rows(scan, op), types)
        return [self._as_tensor(self._cast(result, type_.dtype)) for result, type_ in results]

    def argmax(self, arg: TensorView, dim: int, keepdim: bool = False) -> TensorView:
        return self._locate("argmax", arg, dim, keepdim)

    def argmin(self, arg: TensorView, dim: int, keepdim: bool = False) -> TensorView:
        return self._locate("argmin", arg, dim, keepdim)

    def _locate(self, op: str, arg: TensorView, dim: int, keepdim: bool) -> TensorView:
        source = self._ordered(arg, op)
        dim = wrap_dim(dim, source.rank, op)
        self._graph.require(at_most(1, source.shape[dim]), f"{op}: dimension {dim} is empty")
        _, indices = self._along_rows(LocateOp.get(op, value_of(arg), dim), op)
        return indices if keepdim else self.squeeze(indices, [dim])

    def sort(
        self, arg: TensorView, dim: int = -1, descending: bool = False
    ) -> tuple[TensorView, TensorView]:
        return self._sort("sort", arg, dim, descending)

    def argsort(
        self, arg: TensorView, dim: int, descending: bool = False, stable: bool = False
    ) -> TensorView:
        return self._sort("argsort", arg, dim, descending)[1]

    def _sort(
        self, op: str, arg: TensorView, dim: int, descending: bool
    ) -> tuple[TensorView, TensorView]:
        source = self._ordered(arg, op)
        dim = wrap_dim(dim, source.rank or 1, op)
        if not source.rank:
            values, indices = self._sort(op, self.reshape(arg, [1]), dim, descending)
            return self.reshape(values, []), self.reshape(indices, [])
        values, indices = self._along_rows(SortOp.get(value_of(arg), dim, bool(descending)), op)
        return values, indices

    def topk(
        self, arg: TensorView, k: Operand, dim: int = -1, largest: bool = True, sorted: bool = False
    ) -> tuple[TensorView, TensorView]:
        source = self._ordered(arg, "topk")
        dim, (count,) = wrap_dim(dim, source.rank, "topk"), self._extents([k], "topk")
        size = source.shape[dim]
        self._graph.require(at_most(count, size), f"topk: k is {count}, more than the size {size}")
        first = SortOp.get(value_of(arg), dim, bool(largest), count, unstable=True)
        values, indices = self._along_rows(first, "topk")
        return values, indices

    def _ordered(self, arg: TensorView, op: str) -> Tensor:
        source = self._graph.operand_type(arg, op)
        if source.dtype.is_complex:
            raise RuntimeError(f"{op}: complex numbers have no order; take abs or real first")
        return source

    def _along_rows(self, op: RowOp, name: str) -> list[TensorView]:
        self._graph.add(op, name)
        return [self._graph.tensor(result) for result in op.results]
