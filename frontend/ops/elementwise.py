"""Elementwise ops: promotion, implicit broadcasting, and the ops that are made of others."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.elementwise import ELEMENTWISE, Promotion
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS, BoundaryOp, CopyOp, WhereOp
from fuser.dialects.fusion.registered import FORMULAS
from fuser.frontend.graph.data_type import DataType, to_dtype
from fuser.frontend.graph.handles import Operand, Val, real_value_of, type_of, value_of
from fuser.frontend.graph.reals import real_of
from fuser.frontend.ops.base import OpsBase
from fuser.frontend.ops.promotion import promote
from fuser.frontend.ops.sizes import size_of
from fuser.runtime.common.facade import state_of

_FROM_TABLE = ELEMENTWISE.keys() - FORMULAS.keys() - {"philox"}


class ElementwiseOps(OpsBase):
    """The rows of `ELEMENTWISE` are functions here, beside those written out below."""

    def __getattr__(self, name: str) -> Any:
        if name in _FROM_TABLE:
            return self._function(name)
        registered = [each for each in FORMULAS if each.startswith(f"{name}.")]
        if not registered:
            raise AttributeError(f"fd.ops has no op {name!r}")
        return SimpleNamespace(**{op.partition(".")[2]: self._function(op) for op in registered})

    def _function(self, name: str) -> Callable[..., Val]:
        def function(*operands: Operand) -> Val:
            return self._apply(name, *operands)

        function.__name__ = function.__qualname__ = name
        return function

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *_FROM_TABLE})

    def _apply(self, name: str, /, *operands: Operand, promotion: Promotion | None = None) -> Val:
        graph, row = self._graph, ELEMENTWISE[name]
        if len(operands) != row.arity:
            raise TypeError(f"{name}: expected {row.arity} operands, got {len(operands)}")
        handles = [graph.handle(operand, name) for operand in operands]
        dtype = promote(handles, promotion or row.promotion)
        if not row.takes(dtype):
            return self._without_meaning(name, handles, dtype)
        values = self._broadcast([graph.cast(handle, dtype) for handle in handles], name)
        result = self._like(handles, graph.add(ELEMENTWISE_OPS[name].get(*values)))
        sizes = [size for handle in handles if (size := state_of(handle).size) is not None]
        if len(sizes) == len(handles) and dtype in (DType.i1, DType.i32, DType.i64):
            state_of(result).size = size_of(name, sizes, dtype is DType.i1, graph.known)
        elif dtype in (DType.f32, DType.f64) and not result.is_tensor():
            reals = [real for handle in handles if (real := real_value_of(handle)) is not None]
            if len(reals) == len(handles):
                state_of(result).real = real_of(name, reals, graph.known)
        return result

    def _without_meaning(self, name: str, handles: Sequence[Val], dtype: DType) -> Val:
        """As in nvFuser, a real function of complex numbers has a type, and fails only if run."""
        row, message = ELEMENTWISE[name], f"{name}: {DataType(dtype.name)!r} is not supported"
        if not (dtype.is_complex and row.takes(DType.f16)):
            raise RuntimeError(f"{message}; cast the operands first")
        shape = self._common_shape([type_of(handle).shape for handle in handles])
        type_ = Tensor(row.result_for(dtype), tuple(shape))
        (result,) = self._call("refuse", [], [type_], message=f"{message}; take abs or real first")
        return self._like(handles, value_of(result))

    def cast(self, arg: Operand, dtype: DataType) -> Val:
        handle, target = self._graph.handle(arg, "cast"), to_dtype(dtype)
        if type_of(handle).dtype.is_complex and not target.is_complex and target is not DType.i1:
            warnings.warn(f"cast: {dtype!r} drops the imaginary part", stacklevel=2)
        return self._cast(handle, target)

    def where(self, condition: Operand, a: Operand, b: Operand, /) -> Val:
        graph = self._graph
        handles = [graph.handle(operand, "where") for operand in (condition, a, b)]
        dtype = promote(handles[1:], Promotion.KEEP)
        values = [value_of(handles[0]), *(graph.cast(handle, dtype) for handle in handles[1:])]
        result = self._like(handles, graph.add(WhereOp.get(*self._broadcast(values, "where"))))
        flag, if_true, if_false = (state_of(handle).size for handle in handles)
        if flag is not None and if_true is not None and if_false is not None:
            state_of(result).size = if_false + flag * (if_true - if_false)
        return result

    def set(self, x: Operand, /) -> Val:
        graph, handle = self._graph, self._graph.handle(x, "set")
        return (
            graph.tensor(graph.add(CopyOp.get(value_of(handle)))) if handle.is_tensor() else handle
        )

    def segment_set(self, x: Operand, /) -> Val:
        handle = self._graph.handle(x, "segment_set")
        return self._like([handle], self._graph.add(BoundaryOp.get(value_of(handle))))

    def truediv(self, a: Operand, b: Operand, /) -> Val:
        return self._apply("div", a, b, promotion=Promotion.FLOAT)

    def mod(self, a: Operand, b: Operand, /) -> Val:
        return self._apply("fmod", a, b)

    def logical_not(self, x: Operand, /) -> Val:
        return self._logical("not", x)

    def logical_and(self, a: Operand, b: Operand, /) -> Val:
        return self._logical("and", a, b)

    def logical_or(self, a: Operand, b: Operand, /) -> Val:
        return self._logical("or", a, b)

    def _logical(self, name: str, *operands: Operand) -> Val:
        handles = [self._graph.handle(operand, f"logical_{name}") for operand in operands]
        return self._apply(f"bitwise_{name}", *(self._cast(each, DType.i1) for each in handles))

    def isreal(self, x: Operand, /) -> Val:
        if type_of(self._graph.handle(x, "isreal")).dtype.is_complex:
            return self._apply("eq", self._apply("imag", x), 0)
        return self.logical_or(x, True)

    def real(self, x: Operand, /) -> Val:
        is_complex = type_of(self._graph.handle(x, "real")).dtype.is_complex
        return self._apply("real", x) if is_complex else self.set(x)

    def complex(self, re: Operand, im: Operand, /) -> Val:
        a, b = (self._graph.handle(part, "complex") for part in (re, im))
        if a.dtype() is not b.dtype():
            raise RuntimeError(f"complex: the parts are {a.dtype()!r} and {b.dtype()!r}; cast them")
        return self._apply("complex", a, b)

    def _promoted(self, operands: Sequence[Operand], op: str) -> list[Val]:
        handles = [self._graph.handle(operand, op) for operand in operands]
        dtype = promote(handles, Promotion.ARITH)
        return [self._cast(handle, dtype) for handle in handles]

    def _scalar_like(self, operand: Operand, other: Val, op: str) -> Val:
        handle = self._graph.handle(operand, op)
        if handle.is_tensor():
            raise TypeError(f"{op}: expected a scalar or a number, got a tensor")
        return self._cast(handle, type_of(other).dtype)

    def lerp(self, start: Operand, end: Operand, weight: Operand, /) -> Val:
        """Measures from the nearer end, so that weights of 0 and 1 are exact."""
        op = self._apply
        a, b, w = self._promoted((start, end, weight), "lerp")
        gap, one = op("sub", b, a), self._scalar_like(1, w, "lerp")
        from_end = op("sub", b, op("mul", gap, op("sub", one, w)))
        return self.where(op("lt", op("abs", w), 0.5), op("add", a, op("mul", w, gap)), from_end)

    def addcmul(self, a: Operand, b: Operand, c: Operand, alpha: Operand, /) -> Val:
        op = self._apply
        x, y, z = self._promoted((a, b, c), "addcmul")
        return op("add", x, op("mul", y, op("mul", z, self._scalar_like(alpha, z, "addcmul"))))

    def add_alpha(self, a: Operand, b: Operand, alpha: Operand, /) -> Val:
        return self._with_alpha("add", a, b, alpha)

    def sub_alpha(self, a: Operand, b: Operand, alpha: Operand, /) -> Val:
        return self._with_alpha("sub", a, b, alpha)

    def _with_alpha(self, op: str, a: Operand, b: Operand, alpha: Operand) -> Val:
        name = f"{op}_alpha"
        x, y = self._promoted((a, b), name)
        return self._apply(op, x, self._apply("mul", y, self._scalar_like(alpha, y, name)))

    def clamp(self, x: Operand, lo: Operand | None = None, hi: Operand | None = None, /) -> Val:
        result = self._graph.handle(x, "clamp")
        for name, bound in (("maximum", lo), ("minimum", hi)):
            if bound is not None:
                limit = self._scalar_like(
                    self._within(bound, type_of(result).dtype), result, "clamp"
                )
                result = self._apply(name, result, limit, promotion=Promotion.KEEP)
        return self.set(result) if result is x else result

    def _within(self, bound: Operand, dtype: DType) -> Operand:
        """A bound that a small integer type cannot hold must not wrap."""
        if not dtype.is_integer or dtype.itemsize == 8:
            return bound
        low, high = dtype.limits
        return self._apply("minimum", self._apply("maximum", bound, low), high)

    def threshold(self, x: Operand, limit: Operand, value: Operand, /) -> Val:
        handle = self._graph.handle(x, "threshold")
        bound, fill = (self._scalar_like(each, handle, "threshold") for each in (limit, value))
        return self.where(self._apply("le", handle, bound), fill, handle)
