"""Reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from fuser.dialects.common.dtypes import Category, DType
from fuser.dialects.common.expr import Expr, maximum, product
from fuser.dialects.fusion.ops import CopyOp, MaxOp, MinOp, ProdOp, ReductionOp, SumOp, WelfordOp
from fuser.frontend.graph.data_type import DataType, to_dtype
from fuser.frontend.graph.handles import type_of, value_of, wrap_dim
from fuser.frontend.ops.factories import FactoryOps
from fuser.frontend.scheduling.handles import TensorView
from fuser.runtime.common.facade import state_of

Dims = int | Sequence[int] | DataType | None
"""A `DataType` here is the form `sum(arg, dtype)`."""


def _reduction(op_type: type[ReductionOp]) -> Callable[..., TensorView]:
    """The method `sum`, `prod`, `max` or `min`, in all three of its signatures."""
    name = op_type.KIND

    def method(
        self: ReductionOps,
        arg: TensorView,
        dims: Dims = None,
        keepdim: bool = False,
        dtype: DataType | None = DataType.Null,
        *,
        dim: int | None = None,
    ) -> TensorView:
        element = self._graph.operand_type(arg, name).dtype
        if isinstance(dims, DataType):
            dtype, dims = dims, None
        if dims is not None and dim is not None:
            raise TypeError(f"{name}: give either dim or dims")
        if dtype is not None and dtype is not DataType.Null:
            if op_type in (MaxOp, MinOp):
                raise RuntimeError(f"{name}: dtype must be DataType.Null; cast the result instead")
            element = to_dtype(dtype)
        elif op_type in (SumOp, ProdOp) and element.category < Category.FLOAT:
            element = DType.i64
        return self._reduce(op_type, arg, element, dim if dims is None else dims, keepdim, name)[0]

    method.__name__ = method.__qualname__ = name
    return method


def _check_correction(correction: int, op: str) -> None:
    if not isinstance(correction, int):
        raise TypeError(f"{op}: correction must be an int, got {correction!r}")
    if correction < 0:
        raise RuntimeError(f"{op}: correction cannot be negative, got {correction}")


class ReductionOps(FactoryOps):
    sum = _reduction(SumOp)
    prod = _reduction(ProdOp)
    max = _reduction(MaxOp)
    min = _reduction(MinOp)

    def var(
        self, arg: TensorView, dims: Sequence[int], correction: int = 1, keepdim: bool = False
    ) -> TensorView:
        _check_correction(correction, "var")
        mean, squares, count = self._moments(arg, dims, keepdim, "var")
        variance = self._variance(squares, count, correction)
        # As in nvFuser, the variance of complex numbers has a complex dtype.
        return self._as_tensor(self._cast(variance, type_of(mean).dtype))

    def var_mean(
        self, arg: TensorView, dims: Sequence[int], correction: int = 1, keepdim: bool = False
    ) -> tuple[TensorView, TensorView]:
        _check_correction(correction, "var_mean")
        if self._graph.operand_type(arg, "var_mean").dtype.is_narrow_float:
            raise RuntimeError(f"var_mean: cast {arg.dtype()!r} to DataType.Float first")
        mean, squares, count = self._moments(arg, dims, keepdim, "var_mean")
        return self._variance(squares, count, correction), mean

    def welford(
        self, arg: TensorView, dims: Sequence[int]
    ) -> tuple[TensorView, TensorView, TensorView]:
        """The mean, the sum of squared deviations from it, and the count."""
        mean, squares, count = self._moments(arg, dims, False, "welford")
        return mean, squares, self._full(type_of(mean).shape, self._graph.size(count))

    def _moments(
        self, arg: TensorView, dims: Sequence[int], keepdim: bool, op: str
    ) -> tuple[TensorView, TensorView, Expr]:
        source = self._graph.operand_type(arg, op)
        if source.dtype.is_complex:
            parts = (self._as_tensor(self._apply(part, arg)) for part in ("real", "imag"))
            (re_mean, re_squares, count), (im_mean, im_squares, _) = (
                self._moments(part, dims, keepdim, op) for part in parts
            )
            mean = self._as_tensor(self._apply("complex", re_mean, im_mean))
            return mean, self._as_tensor(self._apply("add", re_squares, im_squares)), count
        dtype = source.dtype.widened if source.dtype.is_float else DType.f64
        mean, squares = self._reduce(WelfordOp, arg, dtype, dims, keepdim, op)
        return mean, squares, product(source.shape[dim] for dim in self._dims(arg, dims, op))

    def _variance(self, squares: TensorView, count: Expr, correction: int) -> TensorView:
        divisor = self._graph.size(self._graph.known.simplify(maximum(count - correction, 0)))
        return self._as_tensor(self._apply("div", squares, divisor))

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
        op_type: type[ReductionOp],
        arg: TensorView,
        dtype: DType,
        dims: int | Sequence[int] | None,
        keepdim: bool,
        op: str,
    ) -> list[TensorView]:
        graph, reduced = self._graph, self._dims(arg, dims, op)
        value = graph.cast(arg, dtype)
        results: Sequence[SSAValue]
        if not reduced and op_type is not WelfordOp:
            results = [graph.add(CopyOp.get(value))]
        else:
            if not reduced:
                value = value_of(self.reshape(graph.tensor(value), [1]))
            graph.add(reduction := op_type.get(value, reduced or [0]), op)
            results = reduction.results
        handles = [graph.tensor(result) for result in results]
        if keepdim and reduced:
            return [self.broadcast(h, [dim in reduced for dim in range(arg.ndim)]) for h in handles]
        for handle in handles:
            state_of(handle).was_reduced = bool(reduced)
        return handles
