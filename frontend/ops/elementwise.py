"""Elementwise ops: promotion, implicit broadcasting, and the ops that are made of others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import DType
from fuser.dialects.expr import ONE, Expr, at_most, maximum, minimum
from fuser.dialects.fusion.elementwise import ELEMENTWISE, Promotion
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS, BoundaryOp, BroadcastOp, CopyOp, WhereOp
from fuser.dialects.tensor import tensor
from fuser.frontend.data_type import DataType, to_dtype
from fuser.frontend.graph import Graph
from fuser.frontend.handles import Operand, TensorView, Val
from fuser.frontend.promotion import promote


class ElementwiseOps:
    """Each row of `ELEMENTWISE` is a function here, beside those written out below."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __getattr__(self, name: str) -> Callable[..., Val]:
        if name not in ELEMENTWISE:
            raise AttributeError(f"fd.ops has no op {name!r}")
        return partial(self._apply, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *ELEMENTWISE})

    def _apply(self, name: str, /, *operands: Operand, promotion: Promotion | None = None) -> Val:
        graph, row = self._graph, ELEMENTWISE[name]
        if len(operands) != row.arity:
            raise TypeError(f"{name}: expected {row.arity} operands, got {len(operands)}")
        handles = [graph.handle(operand, name) for operand in operands]
        dtype = promote(handles, promotion or row.promotion)
        if name.endswith(("shift", "gcd")) and any(h._type.dtype is DType.i1 for h in handles):
            raise RuntimeError(f"{name}: expected integers, got a Bool operand; cast it first")
        values = self._broadcast([graph.cast(handle, dtype) for handle in handles], name)
        result = self._like(handles, graph.add(ELEMENTWISE_OPS[name].get(*values)))
        sizes = [handle._size for handle in handles if handle._size is not None]
        if len(sizes) == len(handles) and dtype.is_integer:
            result._size = self._size_of(name, sizes)
        return result

    def _like(self, handles: Sequence[Val], value: SSAValue) -> Val:
        """A tensor if any operand is one, and else a scalar."""
        kind = TensorView if any(handle.is_tensor() for handle in handles) else Val
        return kind(self._graph, value)

    def _broadcast(self, values: Sequence[SSAValue], op: str) -> list[SSAValue]:
        """Gives all operands with dimensions one shape, as NumPy would."""
        graph, rank = self._graph, max(tensor(value).rank for value in values)
        shapes = [(ONE,) * (rank - tensor(v).rank) + tensor(v).shape for v in values]
        common = [reduce(self._common_size, sizes) for sizes in zip(*shapes)]
        result = []
        for value, shape in zip(values, shapes):
            own = tensor(value)
            target = tuple(c if graph.may_stretch(s) else s for s, c in zip(shape, common))
            if own.rank and own.shape != target:
                value = graph.add(BroadcastOp.get(value, target, range(rank - own.rank, rank)), op)
            result.append(value)
        return result

    def _common_size(self, a: Expr, b: Expr) -> Expr:
        stretches = self._graph.may_stretch
        if a == b or b == 1 or not stretches(a):
            return a
        if a == 1 or not stretches(b):
            return b
        return maximum(a, b) * minimum(minimum(a, b), 1)  # 1 stretches to 0 too

    def _size_of(self, name: str, sizes: list[Expr]) -> Expr | None:
        """Integer arithmetic on sizes gives sizes."""
        known, a, b = self._graph.known, sizes[0], sizes[-1]

        def magnitude(x: Expr) -> Expr:
            return known.simplify(maximum(x, -x))

        def sign(x: Expr) -> Expr:
            return ONE if known.proves(at_most(0, x)) else maximum(minimum(x, 1), -1)

        formulas: dict[str, Callable[[], Expr]] = {
            "add": lambda: a + b,
            "sub": lambda: a - b,
            "mul": lambda: a * b,
            "neg": lambda: -a,
            "abs": lambda: magnitude(a),
            "minimum": lambda: minimum(a, b),
            "maximum": lambda: maximum(a, b),
            "div": lambda: magnitude(a) // magnitude(b) * sign(a) * sign(b),
            "fmod": lambda: magnitude(a) % magnitude(b) * sign(a),
            "remainder": lambda: a * sign(b) % magnitude(b) * sign(b),
        }
        return formulas[name]() if name in formulas else None

    def cast(self, arg: Operand, dtype: DataType) -> Val:
        handle, target = self._graph.handle(arg, "cast"), to_dtype(dtype)
        result = self._like([handle], self._graph.cast(handle, target))
        result._size = handle._size if target.is_integer and target.itemsize >= 4 else None
        return result

    def where(self, condition: Operand, a: Operand, b: Operand, /) -> Val:
        graph = self._graph
        handles = [graph.handle(operand, "where") for operand in (condition, a, b)]
        dtype = promote(handles[1:], Promotion.KEEP)
        values = [handles[0]._value, *(graph.cast(handle, dtype) for handle in handles[1:])]
        return self._like(handles, graph.add(WhereOp.get(*self._broadcast(values, "where"))))

    def set(self, x: Operand, /) -> Val:
        handle = self._graph.handle(x, "set")
        return (
            self._graph.tensor(self._graph.add(CopyOp.get(handle._value)))
            if handle.is_tensor()
            else handle
        )

    def segment_set(self, x: Operand, /) -> Val:
        handle = self._graph.handle(x, "segment_set")
        return self._like([handle], self._graph.add(BoundaryOp.get(handle._value)))

    def truediv(self, a: Operand, b: Operand, /) -> Val:
        return self._apply("div", a, b, promotion=Promotion.FLOAT)

    def mod(self, a: Operand, b: Operand, /) -> Val:
        return self._apply("fmod", a, b)

    def logical_not(self, x: Operand, /) -> Val:
        return self._apply("bitwise_not", self.cast(x, DataType.Bool))

    def logical_and(self, a: Operand, b: Operand, /) -> Val:
        return self._apply("bitwise_and", self.cast(a, DataType.Bool), self.cast(b, DataType.Bool))

    def logical_or(self, a: Operand, b: Operand, /) -> Val:
        return self._apply("bitwise_or", self.cast(a, DataType.Bool), self.cast(b, DataType.Bool))

    def isreal(self, x: Operand, /) -> Val:
        return self.logical_or(x, True)

    def real(self, x: Operand, /) -> Val:
        return self.set(x)

    def _promoted(self, operands: Sequence[Operand], op: str) -> list[Val]:
        handles = [self._graph.handle(operand, op) for operand in operands]
        dtype = promote(handles, Promotion.ARITH)
        return [self._like([handle], self._graph.cast(handle, dtype)) for handle in handles]

    def _scalar_like(self, operand: Operand, other: Val, op: str) -> Val:
        handle = self._graph.handle(operand, op)
        if handle.is_tensor():
            raise TypeError(f"{op}: expected a scalar or a number, got a tensor")
        return self.cast(handle, other.dtype())

    def lerp(self, start: Operand, end: Operand, weight: Operand, /) -> Val:
        """Measures from the nearer end, so that weights of 0 and 1 are exact."""
        op, (a, b, w) = self._apply, self._promoted((start, end, weight), "lerp")
        gap, one = op("sub", b, a), self._scalar_like(1, w, "lerp")
        from_end = op("sub", b, op("mul", gap, op("sub", one, w)))
        return self.where(op("lt", op("abs", w), 0.5), op("add", a, op("mul", w, gap)), from_end)

    def addcmul(self, a: Operand, b: Operand, c: Operand, alpha: Operand, /) -> Val:
        op, (x, y, z) = self._apply, self._promoted((a, b, c), "addcmul")
        return op("add", x, op("mul", y, op("mul", z, self._scalar_like(alpha, z, "addcmul"))))

    def clamp(self, x: Operand, lo: Operand | None = None, hi: Operand | None = None, /) -> Val:
        result = self._graph.handle(x, "clamp")
        for name, bound in (("maximum", lo), ("minimum", hi)):
            if bound is not None:
                limit = self._scalar_like(bound, result, "clamp")
                result = self._apply(name, result, limit, promotion=Promotion.KEEP)
        return self.set(result) if result is x else result

    def threshold(self, x: Operand, limit: Operand, value: Operand, /) -> Val:
        handle = self._graph.handle(x, "threshold")
        bound, fill = (self._scalar_like(each, handle, "threshold") for each in (limit, value))
        return self.where(self._apply("le", handle, bound), fill, handle)
