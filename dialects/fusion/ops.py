"""The pure ops of a tensor graph.

An op's verifier rejects sizes that can never agree. Sizes that may agree, like `m` and `n`, give
a requirement, which becomes a `fusion.check` before any pass rewrites the op.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple, Self

from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from fuser.dialects.common.attributes import CountAttr, CountsAttr, ExprAttr, ExprsAttr, NumberAttr
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.dtypes import Category, DType, Number
from fuser.dialects.common.expr import Condition, Expr, at_most, equal, less, minimum, total
from fuser.dialects.common.tensor import OBJECT, Shape, Tensor, TensorType, tensor
from fuser.dialects.fusion.elementwise import ELEMENTWISE, Elementwise


class Requirement(NamedTuple):
    condition: Condition
    reason: str


class GraphOp(ClauseOp):
    traits = traits_def(Pure())

    @property
    def type(self) -> Tensor:
        """The type of the first result."""
        return tensor(self.results[0])

    def requirements(self) -> Iterator[Requirement]:
        return iter(())

    def verify_types(self) -> None:
        """Checks ranks, dtypes and clauses, after which `requirements` is safe to call."""

    def uniform_dims(self) -> frozenset[int]:
        """The dimensions of the result that its type may call expanded."""
        return frozenset()

    def verify_(self) -> None:
        require(OBJECT not in map(tensor, self.operands), "only an opaque call can read an object")
        self.verify_types()
        for condition, reason in self.requirements():
            require(condition.truth is not False, reason)
        if self.type.expanded and not self.type.expanded <= self.uniform_dims():
            raise VerifyException(
                f"the result {self.type} calls a dimension expanded whose elements may differ"
            )

    def _expect(self, dtype: DType, rank: int) -> None:
        for result in map(tensor, self.results):
            if result.dtype is not dtype or result.rank != rank:
                wanted = f"rank {rank}" if result.dtype is dtype else f"dtype {dtype}"
                raise VerifyException(f"expected a result of {wanted}, got {result}")


def same_sizes(a: Sequence[Expr], b: Sequence[Expr], what: str) -> Iterator[Requirement]:
    for dim, (x, y) in enumerate(zip(a, b)):
        if x != y:
            yield Requirement(equal(x, y), f"{what} differ in dimension {dim}: {x} and {y}")


def verify_dims(dims: Sequence[int], rank: int) -> None:
    require(all(dim < rank for dim in dims), f"dims {list(dims)} are not all below rank {rank}")
    require(list(dims) == sorted(set(dims)), f"dims {list(dims)} must ascend without repeats")


def _uniform(source: Tensor) -> frozenset[int]:
    return source.expanded | {dim for dim, size in enumerate(source.shape) if size == 1}


@irdl_op_definition
class ConstantOp(GraphOp):
    """A number, rounded to its dtype where it is used."""

    name = "fusion.constant"
    LEADING: ClassVar = "value"
    value = prop_def(NumberAttr)
    result = result_def(TensorType)

    @classmethod
    def get(cls, value: Number, dtype: DType) -> Self:
        return cls.of((), [Tensor(dtype)], value=NumberAttr.of(dtype.coerce(value)))

    @property
    def number(self) -> Number:
        return self.type.dtype.coerce(self.value.value)

    def verify_types(self) -> None:
        dtype, value = self.type.dtype, self.value.value
        self._expect(dtype, 0)
        if isinstance(value, int) and dtype.category < Category.FLOAT:
            fits = dtype.coerce(value) == value
        else:
            fits = dtype.is_complex or (dtype.is_float and not isinstance(value, complex))
        require(fits, f"{self.value.data} is not a value of {dtype}")


@irdl_op_definition
class SizeOp(GraphOp):
    """The value of a size expression."""

    name = "fusion.size"
    LEADING: ClassVar = "value"
    value = prop_def(ExprAttr)
    result = result_def(TensorType)

    @classmethod
    def get(cls, value: Expr) -> Self:
        return cls.of((), [Tensor(DType.i64)], value=value)

    def verify_types(self) -> None:
        self._expect(DType.i64, 0)


@irdl_op_definition
class IotaOp(GraphOp):
    """0, 1, 2 and so on."""

    name = "fusion.iota"
    result = result_def(TensorType)

    def verify_types(self) -> None:
        self._expect(DType.i64, 1)


class PointwiseOp(GraphOp):
    """Computes each element from those at the same index. An operand of rank 0 is broadcast."""

    @staticmethod
    def result_for(operands: Sequence[SSAValue], dtype: DType) -> Tensor:
        shaped = [source for source in map(tensor, operands) if source.rank]
        if not shaped:
            return Tensor(dtype)
        return Tensor(dtype, shaped[0].shape, frozenset.intersection(*(s.expanded for s in shaped)))

    def requirements(self) -> Iterator[Requirement]:
        for operand in self.operands:
            yield from same_sizes(self.type.shape, tensor(operand).shape, "sizes")

    def uniform_dims(self) -> frozenset[int]:
        dims = frozenset(range(self.type.rank))
        return dims.intersection(*(_uniform(s) for s in map(tensor, self.operands) if s.rank))

    def _expect_pointwise(self, dtype: DType) -> None:
        ranks = {tensor(operand).rank for operand in self.operands}
        require(len(ranks - {0}) <= 1, f"operands have ranks {sorted(ranks)}; broadcast them first")
        self._expect(dtype, max(ranks))


class ElementwiseOp(PointwiseOp):
    """The base of the ops in the table `ELEMENTWISE`."""

    ROW: ClassVar[Elementwise]
    args = var_operand_def(TensorType)
    result = result_def(TensorType)

    @classmethod
    def get(cls, *args: SSAValue) -> Self:
        dtype = cls.ROW.result_for(tensor(args[0]).dtype)
        return cls.of(args, [cls.result_for(args, dtype)])

    def verify_types(self) -> None:
        row, dtypes = self.ROW, [tensor(arg).dtype for arg in self.operands]
        require(len(dtypes) == row.arity, f"expected {row.arity} operands, got {len(dtypes)}")
        require(
            len(set(dtypes)) == 1, f"operands are {dtypes[0]} and {dtypes[-1]}; cast them first"
        )
        require(row.takes(dtypes[0]), f"{dtypes[0]} operands are not supported")
        self._expect_pointwise(row.result_for(dtypes[0]))


def define_elementwise(row: Elementwise, name: str) -> type[ElementwiseOp]:
    class_name = row.name.title().replace("_", "").replace(".", "") + "Op"
    fields: dict[str, object] = {"name": name, "ROW": row, "__module__": __name__}
    fields["__annotations__"] = {"ROW": ClassVar[Elementwise]}
    return irdl_op_definition(type(class_name, (ElementwiseOp,), fields))


ELEMENTWISE_OPS = {
    name: define_elementwise(row, f"fusion.{name}") for name, row in ELEMENTWISE.items()
}


@irdl_op_definition
class CastOp(PointwiseOp):
    name = "fusion.cast"
    input = operand_def(TensorType)
    result = result_def(TensorType)

    @classmethod
    def get(cls, value: SSAValue, dtype: DType) -> Self:
        return cls.of([value], [tensor(value).logical(dtype)])

    def verify_types(self) -> None:
        self._expect_pointwise(self.type.dtype)


@irdl_op_definition
class WhereOp(PointwiseOp):
    name = "fusion.where"
    condition = operand_def(TensorType)
    if_true = operand_def(TensorType)
    if_false = operand_def(TensorType)
    result = result_def(TensorType)

    @classmethod
    def get(cls, *args: SSAValue) -> Self:
        return cls.of(args, [cls.result_for(args, tensor(args[1]).dtype)])

    def verify_types(self) -> None:
        condition, a, b = (tensor(operand).dtype for operand in self.operands)
        require(condition is DType.i1, f"the condition must be i1, got {condition}")
        require(a is b, f"the branches are {a} and {b}; cast them first")
        self._expect_pointwise(a)


class IdentityOp(PointwiseOp):
    input = operand_def(TensorType)
    result = result_def(TensorType)

    @classmethod
    def get(cls, value: SSAValue) -> Self:
        return cls.of([value], [tensor(value).logical()])

    def verify_types(self) -> None:
        self._expect_pointwise(tensor(self.input).dtype)


@irdl_op_definition
class CopyOp(IdentityOp):
    """Gives its operand. If it is returned, it has memory of its own."""

    name = "fusion.copy"


@irdl_op_definition
class BoundaryOp(IdentityOp):
    """Gives its operand through memory, so the ops before and after it go in different kernels."""

    name = "fusion.boundary"


class ViewOp(GraphOp):
    """Rearranges elements without computing. Its first operand is `input`."""

    input = operand_def(TensorType)
    result = result_def(TensorType)

    @property
    def source(self) -> Tensor:
        return tensor(self.input)


@irdl_op_definition
class BroadcastOp(ViewOp):
    """Puts the operand's dimensions at `dims` of the result, stretching those of size 1."""

    name = "fusion.broadcast"
    dims = prop_def(CountsAttr)

    @classmethod
    def get(cls, value: SSAValue, shape: Sequence[Expr], dims: Sequence[int]) -> Self:
        source = tensor(value)
        varying = {dim for d, dim in enumerate(dims) if d not in _uniform(source)}
        expanded = frozenset(d for d, size in enumerate(shape) if d not in varying and size != 1)
        return cls.of([value], [Tensor(source.dtype, tuple(shape), expanded)], dims=tuple(dims))

    def verify_types(self) -> None:
        count, rank = len(self.dims.data), self.source.rank
        require(count == rank, f"expected {rank} dims, one for each of the operand's, got {count}")
        verify_dims(self.dims.data, self.type.rank)
        self._expect(self.source.dtype, self.type.rank)

    def requirements(self) -> Iterator[Requirement]:
        for size, dim in zip(self.source.shape, self.dims.data):
            target = self.type.shape[dim]
            if size != 1 and size != target:
                may_be_one = size - 1 if size.constant is None else 1
                reason = f"size {size} does not stretch to {target} in dimension {dim}"
                yield Requirement(equal((size - target) * may_be_one, 0), reason)

    def uniform_dims(self) -> frozenset[int]:
        varying = {dim for d, dim in enumerate(self.dims.data) if d not in _uniform(self.source)}
        return frozenset(range(self.type.rank)) - varying


@irdl_op_definition
class ReshapeOp(ViewOp):
    """The same elements in the same row-major order. A squeeze is a reshape too."""

    name = "fusion.reshape"

    @classmethod
    def get(cls, value: SSAValue, shape: Sequence[Expr]) -> Self:
        source, shape = tensor(value), tuple(shape)
        expanded = frozenset(d for d in _carried_over(source, shape) if shape[d] != 1)
        return cls.of([value], [Tensor(source.dtype, shape, expanded)])

    def verify_types(self) -> None:
        self._expect(self.source.dtype, self.type.rank)

    def requirements(self) -> Iterator[Requirement]:
        before, after = self.source, self.type
        if before.numel != after.numel:
            reason = f"cannot reshape {list(before.shape)} to {list(after.shape)}"
            yield Requirement(equal(before.numel, after.numel), reason)

    def uniform_dims(self) -> frozenset[int]:
        return _carried_over(self.source, self.type.shape)


def _carried_over(source: Tensor, shape: Shape) -> frozenset[int]:
    """The expanded dimensions that survive a reshape which only adds or drops sizes of 1."""
    before = [d for d, size in enumerate(source.shape) if size != 1]
    after = [d for d, size in enumerate(shape) if size != 1]
    if [source.shape[d] for d in before] != [shape[d] for d in after]:
        return frozenset()
    return frozenset(new for old, new in zip(before, after) if old in source.expanded)


@irdl_op_definition
class PermuteOp(ViewOp):
    """Dimension `d` of the result is dimension `dims[d]` of the operand."""

    name = "fusion.permute"
    dims = prop_def(CountsAttr)

    @classmethod
    def get(cls, value: SSAValue, dims: Sequence[int]) -> Self:
        source = tensor(value)
        expanded = frozenset(d for d, dim in enumerate(dims) if dim in source.expanded)
        result = Tensor(source.dtype, tuple(source.shape[dim] for dim in dims), expanded)
        return cls.of([value], [result], dims=tuple(dims))

    def verify_types(self) -> None:
        dims, rank = list(self.dims.data), self.source.rank
        require(sorted(dims) == list(range(rank)), f"{dims} is no permutation of {rank} dimensions")
        self._expect(self.source.dtype, rank)

    def requirements(self) -> Iterator[Requirement]:
        permuted = [self.source.shape[dim] for dim in self.dims.data]
        return same_sizes(permuted, self.type.shape, "the permuted and the declared sizes")

    def uniform_dims(self) -> frozenset[int]:
        return frozenset(d for d, dim in enumerate(self.dims.data) if dim in _uniform(self.source))


@irdl_op_definition
class SliceOp(ViewOp):
    """Element `i` of the result is element `start + i * step` of the operand."""

    name = "fusion.slice"
    start = prop_def(ExprsAttr)
    step = prop_def(CountsAttr)

    @classmethod
    def get(
        cls, value: SSAValue, start: Sequence[Expr], shape: Sequence[Expr], step: Sequence[int]
    ) -> Self:
        source = tensor(value)
        expanded = frozenset(dim for dim in source.expanded if shape[dim] != 1)
        result = Tensor(source.dtype, tuple(shape), expanded)
        return cls.of([value], [result], start=tuple(start), step=tuple(step))

    def verify_types(self) -> None:
        rank = self.source.rank
        require(len(self.start.data) == len(self.step.data) == rank, f"expected {rank} bounds")
        require(all(self.step.data), "steps must be positive")
        self._expect(self.source.dtype, rank)

    def requirements(self) -> Iterator[Requirement]:
        bounds = zip(self.start.data, self.step.data, self.type.shape, self.source.shape)
        for dim, (start, step, count, size) in enumerate(bounds):
            if start != 0 or step != 1 or count != size:
                reason = f"the slice leaves dimension {dim} of size {size}"
                yield Requirement(at_most(0, start), reason)
                yield Requirement(less(start + (count - 1) * step, size), reason)

    def uniform_dims(self) -> frozenset[int]:
        return _uniform(self.source)


@irdl_op_definition
class PadOp(GraphOp):
    """Element `i` of the result is element `i - low` of the operand, or `fill` outside it."""

    name = "fusion.pad"
    input = operand_def(TensorType)
    fill = operand_def(TensorType)
    low = prop_def(ExprsAttr)
    result = result_def(TensorType)

    @classmethod
    def get(
        cls, value: SSAValue, fill: SSAValue, low: Sequence[Expr], shape: Sequence[Expr]
    ) -> Self:
        return cls.of([value, fill], [Tensor(tensor(value).dtype, tuple(shape))], low=tuple(low))

    def verify_types(self) -> None:
        source, fill = tensor(self.input), tensor(self.fill)
        require(len(self.low.data) == source.rank, f"expected {source.rank} low widths")
        require(
            fill.rank == 0 and fill.dtype is source.dtype,
            f"the fill must be {source.dtype} of rank 0, got {fill}",
        )
        self._expect(source.dtype, source.rank)


@irdl_op_definition
class WindowOp(GraphOp):
    """Replaces `dim` by one dimension for each of `steps`. With two, element `(i, k)` is element
    `(start + i*steps[0] + k*steps[1]) / divisor` of the operand, or the nearest one that exists.

    It is no `ViewOp`, since it may skip some elements and repeat others.
    """

    name = "fusion.window"
    input = operand_def(TensorType)
    dim = prop_def(CountAttr)
    start = prop_def(ExprAttr)
    steps = prop_def(ExprsAttr)
    divisor = prop_def(ExprAttr)
    result = result_def(TensorType)

    @classmethod
    def get(
        cls,
        value: SSAValue,
        dim: int,
        sizes: Sequence[Expr],
        start: Expr,
        steps: Sequence[Expr],
        divisor: Expr,
    ) -> Self:
        source = tensor(value)
        result = Tensor(source.dtype, (*source.shape[:dim], *sizes, *source.shape[dim + 1 :]))
        return cls.of([value], [result], dim=dim, start=start, steps=tuple(steps), divisor=divisor)

    @property
    def source(self) -> Tensor:
        return tensor(self.input)

    @property
    def new_dims(self) -> range:
        return range(self.dim.data, self.dim.data + len(self.steps.data))

    @property
    def kept_dims(self) -> dict[int, int]:
        """For each of the operand's other dimensions, its place in the result."""
        dim, added = self.dim.data, len(self.steps.data) - 1
        return {d: d + added * (d > dim) for d in range(self.source.rank) if d != dim}

    @property
    def reach(self) -> list[Expr]:
        """Bounds on the numbers that arise on the way to an index."""
        terms = [step * self.type.shape[d] for step, d in zip(self.steps.data, self.new_dims)]
        terms += self.start.data, self.start.data + total(terms), self.divisor.data
        return [sign * term for term in terms for sign in (1, -1)]

    def verify_types(self) -> None:
        verify_dims([self.dim.data], self.source.rank)
        require(self.steps.data, "expected at least one step")
        self._expect(self.source.dtype, self.source.rank + len(self.steps.data) - 1)

    def requirements(self) -> Iterator[Requirement]:
        dim, shape = self.dim.data, self.source.shape
        made = (self.type.shape[d] for d in self.new_dims)
        yield from same_sizes((*shape[:dim], *made, *shape[dim + 1 :]), self.type.shape, "sizes")
        yield Requirement(at_most(1, self.divisor.data), "the divisor must be positive")
        reason = f"the empty dimension {dim} has no nearest element"
        yield Requirement(at_most(minimum(self.type.numel, 1), shape[dim]), reason)


@irdl_op_definition
class CatOp(GraphOp):
    name = "fusion.cat"
    parts = var_operand_def(TensorType)
    dim = prop_def(CountAttr)
    result = result_def(TensorType)

    @classmethod
    def get(cls, parts: Sequence[SSAValue], dim: int) -> Self:
        first = tensor(parts[0])
        length = total(tensor(part).shape[dim] for part in parts)
        shape = (*first.shape[:dim], length, *first.shape[dim + 1 :])
        return cls.of(parts, [Tensor(first.dtype, shape)], dim=dim)

    def verify_types(self) -> None:
        require(self.operands, "expected at least one operand")
        verify_dims([self.dim.data], self.type.rank)
        for part in map(tensor, self.operands):
            self._expect(part.dtype, part.rank)

    def requirements(self) -> Iterator[Requirement]:
        dim, shape = self.dim.data, self.type.shape
        parts = [tensor(part).shape for part in self.operands]
        length = total(part[dim] for part in parts)
        for part in dict.fromkeys((*part[:dim], length, *part[dim + 1 :]) for part in parts):
            yield from same_sizes(shape, part, "sizes")


@irdl_op_definition
class GatherOp(GraphOp):
    """`input` at the same index, but at `index` along `dim`. An index out of range is an error."""

    name = "fusion.gather"
    input = operand_def(TensorType)
    index = operand_def(TensorType)
    dim = prop_def(CountAttr)
    result = result_def(TensorType)

    @classmethod
    def get(cls, value: SSAValue, index: SSAValue, dim: int) -> Self:
        return cls.of([value, index], [Tensor(tensor(value).dtype, tensor(index).shape)], dim=dim)

    def verify_types(self) -> None:
        source, index = tensor(self.input), tensor(self.index)
        require(index.dtype.is_integer, f"the index must be an integer, got {index.dtype}")
        require(index.rank == source.rank, f"the index must have rank {source.rank}, got {index}")
        verify_dims([self.dim.data], source.rank)
        self._expect(source.dtype, source.rank)

    def requirements(self) -> Iterator[Requirement]:
        index = tensor(self.index)
        yield from same_sizes(index.shape, self.type.shape, "the index and the result")
        for dim, (count, size) in enumerate(zip(index.shape, tensor(self.input).shape)):
            if dim == self.dim.data:
                reason = f"no index is in range of the empty dimension {dim}"
                yield Requirement(at_most(minimum(index.numel, 1), size), reason)
            elif count != size:
                reason = f"the index is larger than the input in dimension {dim}"
                yield Requirement(at_most(count, size), reason)


class ReductionOp(GraphOp):
    """Removes `dims`. Narrow floats accumulate in f32."""

    KIND: ClassVar[str]
    RESULTS: ClassVar[int] = 1
    input = operand_def(TensorType)
    dims = prop_def(CountsAttr)
    outputs = var_result_def(TensorType)

    @classmethod
    def get(cls, value: SSAValue, dims: Sequence[int]) -> Self:
        source = tensor(value)
        shape = tuple(size for dim, size in enumerate(source.shape) if dim not in dims)
        return cls.of([value], [Tensor(source.dtype, shape)] * cls.RESULTS, dims=tuple(dims))

    @property
    def source(self) -> Tensor:
        return tensor(self.input)

    @property
    def kept_dims(self) -> list[int]:
        return [dim for dim in range(self.source.rank) if dim not in self.dims.data]

    def verify_types(self) -> None:
        require(len(self.results) == self.RESULTS, f"expected {self.RESULTS} results")
        require(self.dims.data, "expected at least one dimension to reduce")
        verify_dims(self.dims.data, self.source.rank)
        self._expect(self.source.dtype, len(self.kept_dims))
        require(self.RESULTS == 1 or self.source.dtype.is_float, "expected a float operand")
        is_unordered = self.KIND in ("max", "min") and self.source.dtype.is_complex
        require(not is_unordered, "complex numbers have no order; take abs or real first")

    def requirements(self) -> Iterator[Requirement]:
        kept = [self.source.shape[dim] for dim in self.kept_dims]
        for result in self.results:
            yield from same_sizes(kept, tensor(result).shape, "the kept and the declared sizes")


@irdl_op_definition
class SumOp(ReductionOp):
    name = "fusion.sum"
    KIND: ClassVar = "sum"


@irdl_op_definition
class ProdOp(ReductionOp):
    name = "fusion.prod"
    KIND: ClassVar = "prod"


@irdl_op_definition
class MaxOp(ReductionOp):
    name = "fusion.max"
    KIND: ClassVar = "max"


@irdl_op_definition
class MinOp(ReductionOp):
    name = "fusion.min"
    KIND: ClassVar = "min"


@irdl_op_definition
class WelfordOp(ReductionOp):
    """The mean, and the sum of squared deviations from it."""

    name = "fusion.welford"
    KIND: ClassVar = "welford"
    RESULTS: ClassVar = 2


def reduction_identity(kind: str, dtype: DType) -> Number:
    """What a sum, product, maximum or minimum of no elements is."""
    low, high = dtype.limits
    return dtype.coerce({"sum": 0, "prod": 1, "max": low, "min": high}[kind])
