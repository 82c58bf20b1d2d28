"""Ops that make a tensor from scalars."""

from __future__ import annotations

import cmath
from collections.abc import Sequence

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import BroadcastOp, CopyOp, IotaOp
from fuser.frontend.graph.data_type import DataType, to_dtype
from fuser.frontend.graph.handles import Operand, Val, type_of, value_of
from fuser.frontend.ops.views import ShapeLike, ViewOps
from fuser.frontend.scheduling.handles import TensorView
from fuser.runtime.common.facade import state_of


class FactoryOps(ViewOps):
    def full(self, shape: ShapeLike, fill_value: Operand, dtype: DataType) -> TensorView:
        fill = self._cast(self._single(fill_value, "full"), to_dtype(dtype))
        return self._full(self._extents(shape, "full"), fill)

    def iota(
        self,
        length: Operand,
        start: Operand | None = None,
        step: Operand | None = None,
        dtype: DataType = DataType.Int,
    ) -> TensorView:
        element = to_dtype(dtype)
        result = self._cast(self._iota(*self._extents([length], "iota")), element.widened)
        for name, term, operand in (("step", "mul", step), ("start", "add", start)):
            if operand is None:
                continue
            scalar = self._single(operand, "iota")
            if type_of(scalar).dtype.category is not element.category:
                raise RuntimeError(f"iota: the {name} of {dtype!r} cannot be {scalar.dtype()!r}")
            number = state_of(scalar).number
            if number is not None and not cmath.isfinite(number):
                raise RuntimeError(f"iota: the {name} must be finite, got {number}")
            if name == "step" and number == 0:
                raise RuntimeError("iota: the step cannot be zero")
            result = self._apply(term, result, self._cast(scalar, element.widened))
        return self._as_tensor(self._cast(result, element))

    def _extents(self, shape: ShapeLike, op: str) -> list[Expr]:
        return [self._graph.require_size(size, op) for size in self._graph.sizes(shape, op)]

    def _full(self, shape: Sequence[Expr], fill: Val) -> TensorView:
        """Its type calls no dimension expanded, so it is dense when returned."""
        type_ = Tensor(type_of(fill).dtype, tuple(shape))
        op = (
            BroadcastOp.of([value_of(fill)], [type_], dims=())
            if shape
            else CopyOp.get(value_of(fill))
        )
        return self._graph.tensor(self._graph.add(op))

    def _iota(self, length: Expr) -> TensorView:
        return self._graph.tensor(self._graph.add(IotaOp.of((), [Tensor(DType.i64, (length,))])))
