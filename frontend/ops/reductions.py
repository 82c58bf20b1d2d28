"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import DType
from fuser.dialects.expr import maximum, product
from fuser.dialects.fusion.ops import CopyOp, MaxOp, MinOp, ProdOp, ReductionOp, SumOp, WelfordOp
from fuser.frontend.data_type import DataType, to_dtype
from fuser.frontend.handles import TensorView, Val, wrap_dim
from fuser.frontend.ops.views import ViewOps

Dims = int | Sequence[int] | DataType | None
"""A `DataType` here is the form `sum(arg, dtype)`."""


class _Reduction:
    """`sum`, `prod`, `max` or `min`, in all three of their signatures."""

    def __init__(self, ops: ReductionOps, kind: type[ReductionOp]) -> None:
        self._ops, self._kind = ops, kind

    def __call__(
        self,
        arg: TensorView,
        dims: Dims = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: int | None = None,
    ) -> TensorView:
        graph, name = self._ops._graph, self._kind.KIND
        element = graph.tensor_operand(arg, name)._type.dtype
        if isinstance(dims, DataType):
            dtype, dims = dims, None
        if dims is not None and dim is not None:
            raise TypeError(f"{name}: give either dim or dims")
        if dtype is not DataType.Null:
            if name in ("max", "min"):
                raise RuntimeError(f"{name}: dtype must be DataType.Null; cast the result instead")
            element = to_dtype(dtype)
        elif name in ("sum", "prod") and element.category < DType.f32.category:
            element = DType.i64
        dims = dim if dims is None else dims
        return self._ops._reduce(self._kind, arg, element, dims, keepdim, name)[0]


class ReductionOps(ViewOps):
    @property
    def sum(self) -> _Reduction:
        return _Reduction(self, SumOp)

    @property
    def prod(self) -> _Reduction:
        return _Reduction(self, ProdOp)

    @property
    def max(self) -> _Reduction:
        return _Reduction(self, MaxOp)

    @property
    def min(self) -> _Reduction:
        return _Reduction(self, MinOp)

    def var_mean(
        self, arg: TensorView, dims: Sequence[int], correction: int = 1, keepdim: bool = False
    ) -> tuple[Val, TensorView]:
        graph = self._graph
        source = graph.tensor_operand(arg, "var_mean")._type
        if not isinstance(correction, int):
            raise TypeError(f"var_mean: correction must be an int, got {correction!r}")
        if correction < 0:
            raise RuntimeError(f"var_mean: correction cannot be negative, got {correction}")
        dtype = source.dtype.widened if source.dtype.is_float else DType.f64
        mean, m2 = self._reduce(WelfordOp, arg, dtype, dims, keepdim, "var_mean")
        count = product(source.shape[dim] for dim in self._dims(arg, dims, "var_mean"))
        divisor = graph.size(graph.known.simplify(maximum(count - correction, 0)))
        return self._apply("div", m2, divisor), mean

    def _dims(self, arg: TensorView, dims: int | Sequence[int] | None, op: str) -> list[int]:
        if dims is None:
            return list(range(arg.ndim))
        listed = list(dims) if isinstance(dims, Sequence) else [dims]
        if not listed:
            raise RuntimeError(f"{op}: expected at least one dimension to reduce")
        wrapped = [wrap_dim(dim, arg.ndim or 1, op) for dim in listed]
        if len(set(wrapped)) != len(wrapped):
            raise RuntimeError(f"{op}: a dimension is repeated in {listed}")
        return sorted(wrapped) if arg.ndim else []

    def _reduce(
        self,
        kind: type[ReductionOp],
        arg: TensorView,
        dtype: DType,
        dims: int | Sequence[int] | None,
        keepdim: bool,
        op: str,
    ) -> list[TensorView]:
        graph, reduced = self._graph, self._dims(arg, dims, op)
        value = graph.cast(arg, dtype)
        results: Sequence[SSAValue]
        if not reduced and kind is not WelfordOp:
            results = [graph.add(CopyOp.get(value))]
        else:
            if not reduced:
                value = self.reshape(graph.tensor(value), [1])._value
            graph.add(reduction := kind.get(value, reduced or [0]), op)
            results = reduction.results
        handles = [graph.tensor(result) for result in results]
        if keepdim and reduced:
            return [self.broadcast(h, [dim in reduced for dim in range(arg.ndim)]) for h in handles]
        for handle in handles:
            handle._was_reduced = bool(reduced)
        return handles
