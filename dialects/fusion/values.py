"""`fusion` values with Python's operators, so that a rule reads like its formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.common.expr import ONE, ZERO, Expr, product
from fuser.dialects.common.tensor import Shape, Tensor, tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.elementwise import ELEMENTWISE
from fuser.dialects.fusion.rows import RowOp


def compute_type(dtype: DType) -> DType:
    return DType.f32 if dtype.is_narrow_float else dtype


class Body:
    """The block under construction."""

    def __init__(self) -> None:
        self.block = Block()
        self.location: LocationAttr = UNKNOWN_LOC
        self._constants: dict[tuple[str, DType], Value] = {}

    def add(self, op: ops.GraphOp) -> Value:
        op.location = self.location
        self.block.add_op(op)
        return Value(self, op.results[0], op.type.dtype)

    def value(self, operand: Operand, dtype: DType) -> Value:
        if isinstance(operand, Value):
            return operand.to(dtype)
        if isinstance(operand, Expr):
            if operand.constant is None:
                return self.add(ops.SizeOp.get(operand)).to(dtype)
            operand = operand.constant
        key = repr(operand), dtype  # `repr` tells -0.0 from 0.0
        if key not in self._constants:
            self._constants[key] = self.add(ops.ConstantOp.get(operand, dtype))
        return self._constants[key]

    def iota(self, length: Expr, dim: int = 0, rank: int = 1) -> Value:
        """Positions along `dim`. The other dimensions have size 1."""
        positions = self.add(ops.IotaOp.of((), [Tensor(DType.i64, (length,))]))
        return positions.placed([dim], rank)


def _operator(name: str, is_reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda a, b: apply(name, b, a) if is_reflected else apply(name, a, b)


@dataclass(frozen=True, eq=False)
class Value:
    """Each row of `ELEMENTWISE` is a method: `x.exp()`, `x.maximum(0)`."""

    body: Body
    ssa: SSAValue
    dtype: DType
    """The dtype that torch sees. Until a narrow float is rounded, `ssa` is an f32."""
    is_scalar: bool = False
    """The value is a Python number that is known only at run time."""

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__, __xor__ = map(_operator, ("bitwise_and", "bitwise_or", "bitwise_xor"))

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return apply("bitwise_not", self)

    def __bool__(self) -> bool:
        if self.dtype is DType.i1:
            raise TypeError("only the kernel knows this condition; use `where` in place of `if`")
        return True

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name not in ELEMENTWISE:
            raise AttributeError(name)
        return partial(apply, name, self)

    @property
    def shape(self) -> Shape:
        return tensor(self.ssa).shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def number(self) -> Number | None:
        return self.ssa.owner.number if isinstance(self.ssa.owner, ops.ConstantOp) else None

    def dim(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def with_size(self, dim: int, size: Expr) -> Shape:
        return (*self.shape[:dim], size, *self.shape[dim + 1 :])

    def held_as(self, dtype: DType) -> SSAValue:
        """`ssa`, cast to `dtype` without first rounding it to the dtype that torch sees."""
        if tensor(self.ssa).dtype is dtype:
            return self.ssa
        return self.body.add(ops.CastOp.get(self.ssa, dtype)).ssa

    def rounded(self) -> Value:
        return Value(self.body, self.held_as(self.dtype), self.dtype)

    def to(self, dtype: DType) -> Value:
        if dtype is self.dtype and not self.is_scalar:
            return self
        source = self if dtype is compute_type(self.dtype) else self.rounded()
        return Value(self.body, source.held_as(dtype), dtype)

    def wide(self) -> Value:
        return self.to(compute_type(self.dtype))

    def _moved(self, op: ops.GraphOp) -> Value:
        """Adds an op that only moves elements, and so keeps the dtype that torch sees."""
        return replace(self.body.add(op), dtype=self.dtype)

    def broadcast(self, shape: Sequence[Expr], dims: Sequence[int]) -> Value:
        if tuple(shape) == self.shape:
            return self
        return self._moved(ops.BroadcastOp.get(self.ssa, shape, dims))

    def expand(self, shape: Sequence[Expr]) -> Value:
        return self.broadcast(shape, range(len(shape) - self.rank, len(shape)))

    def placed(self, dims: Sequence[int], rank: int) -> Value:
        """Puts the dimensions at the positions `dims`, and adds ones of size 1 up to `rank`."""
        sizes = dict(zip(dims, self.shape))
        return self.broadcast([sizes.get(dim, ONE) for dim in range(rank)], dims)

    def unsqueeze(self, dim: int) -> Value:
        return self.placed([d for d in range(self.rank + 1) if d != dim], self.rank + 1)

    def reshape(self, shape: Sequence[Expr]) -> Value:
        if tuple(shape) == self.shape:
            return self
        return self._moved(ops.ReshapeOp.get(self.ssa, shape))

    def permute(self, dims: Sequence[int]) -> Value:
        if list(dims) == list(range(self.rank)):
            return self
        return self._moved(ops.PermuteOp.get(self.ssa, dims))

    def narrow(self, dim: int, start: Expr, length: Expr, step: int = 1) -> Value:
        if (start, length, step) == (ZERO, self.shape[dim], 1):
            return self
        starts, steps = [ZERO] * self.rank, [1] * self.rank
        starts[dim], steps[dim] = start, step
        return self._moved(ops.SliceOp.get(self.ssa, starts, self.with_size(dim, length), steps))

    def unexpanded(self, keep: int) -> Value:
        """With size 1 in each expanded dimension but `keep`."""
        value, op = self, cast(Operation, self.ssa.owner)
        is_stretch = isinstance(op, ops.BroadcastOp) and op.source.rank == self.rank
        if is_stretch and tensor(source := op.operands[0]).shape[keep] == self.shape[keep]:
            return replace(self, ssa=source).unexpanded(keep)
        for dim in sorted(tensor(self.ssa).expanded - {keep}):
            value = value.narrow(dim, ZERO, ONE)
        return value

    def stored(self) -> Value:
        """What reads the result is in a later kernel."""
        return self._moved(ops.BoundaryOp.get(self.ssa))

    def pad(self, low: Sequence[Expr], shape: Sequence[Expr], fill: Operand) -> Value:
        filler = self.body.value(fill, self.dtype).held_as(tensor(self.ssa).dtype)
        return self._moved(ops.PadOp.get(self.ssa, filler, low, shape))

    def gather(self, dim: int, index: Value) -> Value:
        return self._moved(ops.GatherOp.get(self.ssa, index.ssa, dim))

    def positions(self, dim: int) -> Value:
        return self.body.iota(self.shape[dim], dim, self.rank)

    def count(self, dims: Sequence[int]) -> Expr:
        return product(self.shape[dim] for dim in dims)

    def sum(self, dims: Sequence[int], keepdim: bool = True) -> Value:
        if not dims:  # a sum starts from 0.0, which turns -0.0 into 0.0
            return self.wide() + 0
        return self.wide().reduce(ops.SumOp, dims, keepdim)

    def mean(self, dims: Sequence[int], keepdim: bool = True) -> Value:
        return self.sum(dims, keepdim) / self.count(dims)

    def reduce(self, reduction: type[ops.ReductionOp], dims: Sequence[int], keepdim: bool) -> Value:
        return self._reduce(reduction, dims, keepdim)[0] if dims else self

    def moments(self, dims: Sequence[int], keepdim: bool = True) -> list[Value]:
        """The mean, and the sum of squared deviations from it."""
        if not dims:
            return self.unsqueeze(0).moments([0], keepdim=False)
        return self.wide()._reduce(ops.WelfordOp, dims, keepdim)

    def along_rows(self, op: RowOp) -> list[Value]:
        """Adds a scan or a selection, and gives all its results."""
        self.body.add(op)
        return [Value(self.body, result, tensor(result).dtype) for result in op.results]

    def _reduce(
        self, reduction: type[ops.ReductionOp], dims: Sequence[int], keepdim: bool
    ) -> list[Value]:
        self.body.add(op := reduction.get(self.ssa, dims))
        results = [Value(self.body, result, self.dtype) for result in op.results]
        return [each.placed(op.kept_dims, self.rank) for each in results] if keepdim else results


Operand = Value | Expr | Number


def apply(name: str, *operands: Operand) -> Value:
    """An elementwise op in the dtype of the first tensor. Narrow floats give an f32."""
    first = _first_tensor(operands)
    values = [first.body.value(operand, compute_type(first.dtype)) for operand in operands]
    if name == "mul" and values[1].number == 1 and not first.dtype.is_complex:
        return values[0]
    return first.body.add(ops.ELEMENTWISE_OPS[name].get(*(v.ssa for v in _broadcast(values))))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """The result has the dtype of `a`, or of `b` if only that is a tensor."""
    dtype, body = _first_tensor([a, b]).dtype, condition.body
    flags, *branches = _broadcast([condition, body.value(a, dtype), body.value(b, dtype)])
    return branches[0]._moved(ops.WhereOp.get(flags.ssa, *_held_alike(branches)))


def cat(parts: Sequence[Value], dim: int) -> Value:
    return parts[0]._moved(ops.CatOp.get(_held_alike(parts), dim))


def _first_tensor(operands: Sequence[Operand]) -> Value:
    return min((x for x in operands if isinstance(x, Value)), key=lambda x: x.is_scalar)


def _held_alike(values: Sequence[Value]) -> list[SSAValue]:
    dtype = max((tensor(value.ssa).dtype for value in values), key=lambda d: d.itemsize)
    return [value.held_as(dtype) for value in values]


def _broadcast(values: Sequence[Value]) -> list[Value]:
    shape = common_shape([value.shape for value in values])
    return [value.expand(shape) if value.rank else value for value in values]


def common_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(ONE,) * (rank - len(shape)) + shape for shape in shapes]
    # A symbolic size may yet be 1, so a constant is the safer choice.
    return tuple(
        min(sizes, key=lambda size: (size == 1, size.constant is None)) for sizes in zip(*padded)
    )
