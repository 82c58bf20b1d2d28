"""The host's calls that are matrix products, and the graph that each stands for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, Expr, product
from fuser.dialects.common.tensor import Passing, Tensor, tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.arguments import Arguments, Leaf, Operand, leaves_of, parse_arguments
from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.products import ContractOp, can_multiply

Add = Callable[[Operation], SSAValue]
"""Appends an op to a graph, and gives its result."""

_OPERATORS = "aten.mm", "aten.bmm", "aten.addmm", "aten.baddbmm", "aten.convolution"
# The parameters of each operator that follow its two factors.
_SCALED = {
    "aten._scaled_mm": "scale_a scale_b bias scale_result out_dtype use_fast_accum",
    "aten._scaled_mm_v2": "scale_a recipe_a swizzle_a scale_b recipe_b swizzle_b bias out_dtype "
    "contraction_dim use_fast_accum",
}
_BY_TENSOR_OR_ROW = 0, 1
# The library clamps results of these types to their largest finite value.
_SATURATED = {DType.f8e4m3: 448.0, DType.f8e5m2: 57344.0}


@dataclass(frozen=True)
class LibraryProduct:
    """`lhs @ rhs`, times each of `scales`, plus `addend`. Those and the batches broadcast."""

    op: Operation
    lhs: SSAValue
    rhs: SSAValue
    addend: SSAValue | None = None
    is_linear: bool = False
    """If so, `rhs` is a weight `[n, k]`."""
    is_convolution: bool = False
    """If so, the window is one pixel, and dimension 1 holds the channels."""
    scales: Sequence[SSAValue] = ()
    is_precise: bool = False
    ends: SSAValue | None = None
    """Those of its groups, if it is grouped."""

    @property
    def dtype(self) -> DType:
        """That of the factors."""
        return tensor(self.lhs).dtype

    @property
    def result(self) -> SSAValue:
        return self.op.results[0]

    @property
    def depth(self) -> Expr:
        return tensor(self.lhs).shape[1 if self.is_convolution else -1]

    @property
    def flops(self) -> Expr:
        shape = tensor(self.result).shape
        return 2 * product(shape[-2:] if self.ends else shape) * self.depth

    def write(self, add: Add, inside: Mapping[SSAValue, SSAValue]) -> SSAValue:
        """Writes the product before its rounding. `inside` gives the graph's values."""
        lhs, rhs, shape = inside[self.lhs], inside[self.rhs], tensor(self.result).shape
        if self.ends:
            return add(ContractOp.get(lhs, rhs, inside[self.ends]))
        if self.is_convolution:
            channels_last = [0, *range(2, len(shape)), 1]
            shape = tuple(shape[dim] for dim in channels_last)
            lhs = add(ops.PermuteOp.get(lhs, channels_last))
            rhs = add(ops.ReshapeOp.get(rhs, tensor(rhs).shape[:2]))
        if self.is_linear or self.is_convolution:
            rhs = add(ops.PermuteOp.get(rhs, [1, 0]))
        lhs, rhs = (_stretch(add, x, (*shape[:-2], *tensor(x).shape[-2:])) for x in (lhs, rhs))
        value = add(ContractOp.get(lhs, rhs, precise=self.is_precise))
        for scale in self.scales:
            value = add(ops.ELEMENTWISE_OPS["mul"].get(value, _stretch(add, inside[scale], shape)))
        if self.addend:
            addend = add(ops.CastOp.get(inside[self.addend], DType.f32))
            value = add(ops.ELEMENTWISE_OPS["add"].get(value, _stretch(add, addend, shape)))
        if most := _SATURATED.get(tensor(self.result).dtype):
            for name, limit in (("maximum", -most), ("minimum", most)):
                bound = add(ops.ConstantOp.get(limit, DType.f32))
                value = add(ops.ELEMENTWISE_OPS[name].get(value, _stretch(add, bound, shape)))
        if self.is_convolution:
            value = add(ops.PermuteOp.get(value, [0, len(shape) - 1, *range(1, len(shape) - 1)]))
        return value


def _stretch(add: Add, value: SSAValue, shape: Sequence[Expr]) -> SSAValue:
    if tensor(value).shape == tuple(shape):
        return value
    dims = range(len(shape) - tensor(value).rank, len(shape))
    return add(ops.BroadcastOp.get(value, shape, dims))


def as_product(op: Operation) -> LibraryProduct | None:
    if not isinstance(op, LibraryOp | OpaqueOp) or len(op.results) != 1:
        return None
    found = _of_library(op) if isinstance(op, LibraryOp) else _of_operator(op)
    types: list[Tensor] = [tensor(value) for value in (*op.operands, *op.results)]
    if not found or any(t.passing is not Passing.MEMORY or t.is_empty for t in types):
        return None
    has_matrices = tensor(found.lhs).rank >= 2 and tensor(found.rhs).rank >= 2
    is_plain = len({type_.dtype for type_ in types}) == 1 and found.dtype.itemsize > 1
    return found if has_matrices and (is_plain or found.scales) else None


def as_any_product(op: Operation) -> LibraryProduct | None:
    """Like `as_product`, but it may be grouped."""
    return as_product(op) or _as_grouped(op)


def has_f32_products(module: ModuleOp) -> bool:
    return any(each and each.dtype is DType.f32 for each in map(as_any_product, module.walk()))


def _as_grouped(op: Operation) -> LibraryProduct | None:
    if isinstance(op, OpaqueOp) and _is_pure(op) and _name_of(op) == "aten._grouped_mm":
        arguments = parse_arguments(op.arguments.data)
        given = [*arguments.positional, *(value for _, value in arguments.named)]
        if [each for each in given if each is not None] != [*map(Operand, range(3))]:
            return None
    elif not isinstance(op, LibraryOp) or op.function.data != "grouped_mm":
        return None
    lhs, rhs, ends, result = types = [*map(tensor, (*op.operands, *op.results))]
    if any(type_.passing is not Passing.MEMORY or type_.is_empty for type_ in types):
        return None
    is_plain = lhs.dtype is rhs.dtype is result.dtype and ends.dtype is DType.i32 and lhs.rank == 2
    return LibraryProduct(op, op.args[0], op.args[1], ends=op.args[2]) if is_plain else None


def _name_of(op: OpaqueOp) -> str:
    return op.operator.data.removesuffix(".default")


def _is_pure(op: OpaqueOp) -> bool:
    return not (op.unpacks or op.into or op.shares or op.fence)


def _of_library(op: LibraryOp) -> LibraryProduct | None:
    name = op.function.data
    if name not in ("matmul", "linear"):
        return None
    lhs, rhs, *bias = op.args
    return LibraryProduct(op, lhs, rhs, next(iter(bias), None), is_linear=name == "linear")


def _of_operator(op: OpaqueOp) -> LibraryProduct | None:
    name = _name_of(op)
    if name not in (*_OPERATORS, *_SCALED) or not _is_pure(op):
        return None
    arguments = parse_arguments(op.arguments.data)
    if name in _SCALED:
        return _of_scaled(op, arguments)
    if arguments.named:
        return None
    values = [op.args[a.position] if isinstance(a, Operand) else a for a in arguments.positional]
    match name, values:
        case "aten.mm" | "aten.bmm", [SSAValue() as lhs, SSAValue() as rhs]:
            return LibraryProduct(op, lhs, rhs)
        case "aten.addmm" | "aten.baddbmm", [SSAValue() as c, SSAValue() as lhs, SSAValue() as rhs]:
            return LibraryProduct(op, lhs, rhs, c)
        case "aten.convolution", [SSAValue() as x, SSAValue() as w, SSAValue() | None as bias, *_]:
            stride, padding, _, is_transposed, _, groups = arguments.positional[3:]
            is_plain = set(leaves_of(stride)) == {1} and set(leaves_of(padding)) == {0}
            is_pixel = tensor(x).rank == tensor(w).rank and product(tensor(w).shape[2:]) == 1
            if is_plain and is_pixel and not is_transposed and groups == 1:
                return LibraryProduct(op, x, w, bias, is_convolution=True)
    return None


def _of_scaled(op: OpaqueOp, arguments: Arguments) -> LibraryProduct | None:
    names = ["lhs", "rhs", *_SCALED[_name_of(op)].split()]
    given = dict((*zip(names, arguments.positional), *arguments.named))

    def leaves(*names: str) -> list[Leaf]:
        return [leaf for name in names for leaf in leaves_of(given.get(name)) if leaf is not None]

    if not all(recipe in _BY_TENSOR_OR_ROW for recipe in leaves("recipe_a", "recipe_b")):
        return None
    if any(leaves("swizzle_a", "swizzle_b")) or leaves("scale_result", "contraction_dim"):
        return None
    values = leaves("lhs", "rhs", "scale_a", "scale_b")
    match [op.args[a.position] if isinstance(a, Operand) else a for a in values]:
        case [SSAValue() as lhs, SSAValue() as rhs, SSAValue() as a, SSAValue() as b]:
            bias = op.args[c.position] if isinstance(c := given.get("bias"), Operand) else c
        case _:
            return None
    result = tensor(op.results[0])
    for scale, side in ((a, (result.shape[0], ONE)), (b, (ONE, result.shape[-1]))):
        type_ = tensor(scale)
        is_single = type_.numel == 1 and type_.rank <= 2
        if type_.dtype is not DType.f32 or not (is_single or type_.shape == side):
            return None
    if bias is not None and not (isinstance(bias, SSAValue) and tensor(bias).rank == 1):
        return None
    if not can_multiply(tensor(lhs).dtype, tensor(rhs).dtype):
        return None
    is_fast = given.get("use_fast_accum")
    return LibraryProduct(op, lhs, rhs, bias, scales=(a, b), is_precise=not is_fast)
