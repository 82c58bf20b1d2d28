"""Evaluates a graph in torch, with a bound on how far a correct kernel can be from each element.

Each op passes on the errors of its operands and adds its own rounding. So the bound is wide
only where it must be: where a sum cancels, or where a comparison or a rounding could go either way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from fuser.dialects.common.dtypes import Category
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.accumulation import CombiningOp
from fuser.dialects.fusion.attention import AttendOp, ChainOp, ScoresOp
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.products import ContractOp
from fuser.dialects.fusion.program import entry_of
from fuser.dialects.fusion.rows import ReduceBinsOp, RowOp, ScanOp, SortOp
from fuser.dialects.fusion.writes import ScatterOp
from fuser.runtime.common.devices import allows_tf32
from fuser.runtime.common.torch_types import Input, is_narrow
from fuser.runtime.library.torch_elementwise import convert
from fuser.runtime.reference.accumulation import combine, into_bins
from fuser.runtime.reference.batches import without_batches
from fuser.runtime.reference.reference import MOVING_OPS, Evaluator, evaluation, rows_of, walk
from fuser.runtime.reference.rows import scan, scan_by

# The rounding error of an op, in units of its type's epsilon. CUDA documents up to 4 ulp for most
# functions, and the reference errs too. Those in the last row may be approximated in hardware, or
# have large errors anyway.
_FUNCTION_ERROR = 8
_OWN_ERROR = {
    **dict.fromkeys(("neg", "abs", "sign", "relu", "minimum", "maximum", "nextafter"), 0),
    **dict.fromkeys(("ceil", "floor", "trunc", "round", "frac", "fmod"), 0),
    **dict.fromkeys(("real", "imag", "complex"), 0),
    **dict.fromkeys(("add", "sub", "mul", "remainder"), 1),
    **dict.fromkeys(("div", "reciprocal", "sqrt"), 3),
    **dict.fromkeys(("exp", "tanh", "sigmoid", "silu", "lgamma", "erfcinv"), 64),
}
_COMPLEX_ERROR = {"neg": 0, "real": 0, "imag": 0, "add": 1, "sub": 1, "pow": 128}
_COMPLEX_FUNCTION_ERROR = 32  # each is made of several real ones
# These are exact for a slightly different operand. Near a root or a pole, that is many ulp.
_BACKWARD_STABLE = {("lgamma", Category.FLOAT)} | {
    (name, Category.COMPLEX) for name in ("sigmoid", "silu", "exp2")
}
_SUM_ERROR = 4  # times the sum of the terms' magnitudes
_POLE_OPERANDS = {"div": 1, "reciprocal": 0, "rsqrt": 0}
_PRODUCTS = "matmul", "linear", "grouped_mm"
_GROWING_CALLS = {*_PRODUCTS, "cumsum", "cumprod", "index_put_accumulate"}


class Estimate(NamedTuple):
    value: Tensor
    radius: Tensor | None
    """In float64, and None if `value` is exact. Infinity allows any result."""


Image = Callable[[Estimate], Tensor]


def estimate(module: ModuleOp, inputs: Sequence[Input], device: torch.device) -> list[Estimate]:
    """The inputs and torch's generator stay as they are, and a later run changes no estimate."""
    module = without_batches(module)
    with evaluation(module, inputs, device) as (evaluator, args):
        exact = [Estimate(arg, None) for arg in args]
        results = walk(entry_of(module), exact, partial(propagate, evaluator))
    return [Estimate(value.clone(), radius) for value, radius in results]


def distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero between NaNs and between equal infinities, and infinite from those to anything else."""
    x, y = _wide(a), _wide(b)
    gap = (x - y).abs().nan_to_num(math.inf, math.inf)
    if not (a.is_floating_point() or a.is_complex()):  # float64 cannot tell large integers apart
        return torch.maximum(gap, (a.long() != b.long()).double())
    agree = (x == y) | (x.isnan() & y.isnan())
    if a.is_complex():  # there is one complex infinity, whose parts libraries spell differently
        agree |= ~x.isfinite() & ~y.isfinite()
    return gap.masked_fill(agree, 0)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _magnitude(x: Tensor) -> Tensor:
    """The absolute value, but zero for infinities and NaN, which rounding does not change."""
    return _wide(x).abs().nan_to_num(0, 0)


def radius_of(x: Estimate) -> Tensor:
    return torch.zeros_like(x.value, dtype=torch.float64) if x.radius is None else x.radius


def _epsilon(dtype: torch.dtype) -> float:
    """The epsilon of the type in which arithmetic on `dtype` is done."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return torch.finfo(torch.float32 if is_narrow(dtype) else dtype).eps if is_inexact else 0.0


def _rounding(value: Tensor, steps: float) -> Tensor:
    """The error of some steps of arithmetic, and of one rounding to a narrow type after them."""
    unit = _epsilon(value.dtype)
    if not unit:
        return torch.zeros_like(value, dtype=torch.float64)
    info = torch.finfo(value.dtype)
    size = _magnitude(value).clamp(min=info.tiny)
    return size * (steps * unit + (info.eps if is_narrow(value.dtype) else 0))


def propagate(evaluator: Evaluator, op: Operation, args: list[Estimate]) -> list[Estimate]:
    values = evaluator.run(op, [arg.value for arg in args])
    is_exact = all(arg.radius is None for arg in args)
    radii: Sequence[Tensor | None] = [None] * len(values)
    if isinstance(op, ops.ElementwiseOp):
        radii = [_of_elementwise(evaluator, op, args, values[0])]
    elif isinstance(op, ops.ReductionOp):
        radii = _of_reduction(op, args[0], values)
    elif isinstance(op, ScanOp) and op.kind.data in ("sum", "prod", "logsumexp"):
        radii = [_of_scan(op, args[0], values[0])]
    elif isinstance(op, ScanOp) and op.by:
        radii = _of_custom_scan(evaluator, op.by.data, op, args)
    elif isinstance(op, CombiningOp | ReduceBinsOp):
        radii = [_of_combining(op, args, values[0])]
    elif isinstance(op, RowOp):
        may_swap_ties = isinstance(op, SortOp) and bool(op.unstable)
        if may_swap_ties or not is_exact:
            radii = _of_ordering(args[0], op.dim.data, values, may_swap_ties)
    elif isinstance(op, LibraryOp):
        radii = _of_library(evaluator, op, args, values)
    elif isinstance(op, ScatterOp):
        radii = [_of_scatter(evaluator, op, args, values[0])]
    elif isinstance(op, AttendOp):
        radii = _of_attend(args, values)
    elif isinstance(op, ChainOp):
        rounded = _rounded_weights(args[0].value, radius_of(args[0]), args[1])
        radii = [_of_growing(partial(_call_on, evaluator, op, rounded, None), rounded, values[0])]
    elif isinstance(op, ContractOp | ScoresOp):
        ends = 2 if isinstance(op, ContractOp) and op.ends else None
        radii = [_of_growing(partial(_call_on, evaluator, op, args, ends), args, values[0])]
    elif isinstance(op, ops.CastOp) and not is_exact:
        radii = [_of_cast(args[0], values[0])]
    elif isinstance(op, (*MOVING_OPS, UpdateOp)) and not is_exact:
        radii = [_of_move(evaluator, op, args)]
    return [
        Estimate(value, None if radius is None else radius.nan_to_num(math.inf, math.inf))
        for value, radius in zip(values, radii)
    ]


def _spread(function: Callable[..., Tensor], args: Sequence[Estimate], centre: Tensor) -> Tensor:
    """How far `function` moves when each float operand goes to either end of its range."""

    def ends(x: Estimate) -> list[Tensor]:
        if x.radius is None:
            return [x.value]
        step = x.radius * (1 + 1j) if x.value.is_complex() else x.radius
        return [convert(_wide(x.value) + sign * step, x.value.dtype) for sign in (-1, 1)]

    spread = torch.zeros_like(centre, dtype=torch.float64)
    if any(arg.radius is not None for arg in args):
        for corner in product(*map(ends, args)):
            spread = torch.maximum(spread, distance(function(*corner), centre))
    return spread


def _of_elementwise(
    evaluator: Evaluator, op: ops.ElementwiseOp, args: list[Estimate], value: Tensor
) -> Tensor | None:
    name, dtype = op.ROW.name, tensor(op.operands[0]).dtype
    if dtype.is_complex:
        steps = _COMPLEX_ERROR.get(name, _COMPLEX_FUNCTION_ERROR)
    else:
        steps = _OWN_ERROR.get(name, _FUNCTION_ERROR) if dtype.is_float else 0
    steps = 0 if op.ROW.is_predicate else steps
    if (name, dtype.category) in _BACKWARD_STABLE:
        args = [Estimate(x.value, radius_of(x) + _rounding(x.value, _FUNCTION_ERROR)) for x in args]
    if all(arg.radius is None for arg in args):
        return _rounding(value, steps) if steps else None
    slack = sum(map(radius_of, args[1:]), radius_of(args[0])).expand(value.shape)
    if name in ("eq", "ne"):
        return ((slack > 0) & (distance(args[0].value, args[1].value) <= slack)).double()
    if dtype.category < Category.FLOAT:
        if name in ("add", "sub", "neg", "abs", "minimum", "maximum"):
            return slack
        return slack.masked_fill(slack > 0, 1 if value.dtype is torch.bool else math.inf)
    radius = _spread(lambda *corner: evaluator.run(op, corner)[0], args, value)
    if name in _POLE_OPERANDS and (divisor := args[_POLE_OPERANDS[name]]).radius is not None:
        crosses_zero = _wide(divisor.value).abs() < divisor.radius
        if name == "div":
            crosses_zero = crosses_zero & (args[0].value != 0)
        radius = radius.masked_fill(crosses_zero, math.inf)
    return radius + _rounding(value, steps) if steps else radius


def _of_cast(source: Estimate, value: Tensor) -> Tensor:
    radius = radius_of(source)
    if _epsilon(source.value.dtype):
        spread = _spread(partial(convert, dtype=value.dtype), [source], value)
        # Both ends of the range may round alike, though an approximated function errs a bit more.
        return spread + _rounding(value, 0) * (radius > 0)
    return radius


def _of_move(evaluator: Evaluator, op: Operation, args: list[Estimate]) -> Tensor:
    radii = list(map(radius_of, args))
    if isinstance(op, ops.WhereOp):
        chosen = torch.where(args[0].value, radii[1], radii[2])
        either = distance(args[1].value, args[2].value) + torch.maximum(radii[1], radii[2])
        return torch.where(radii[0] > 0, either, chosen)
    if isinstance(op, ops.GatherOp):
        (picked,) = evaluator.compute(op, [radii[0], args[1].value])
        return picked.masked_fill(radii[1] > 0, math.inf)
    return evaluator.compute(op, radii)[0]


def _of_scatter(
    evaluator: Evaluator, op: ScatterOp, args: list[Estimate], value: Tensor
) -> Tensor | None:
    """Where several elements go to one place, a kernel may keep any of them."""
    destination, update, *indices = args
    if any(radius_of(index).any() for index in indices):
        return torch.full_like(value, math.inf, dtype=torch.float64)
    positions = [index.value for index in indices]
    if op.by:
        if destination.radius is None and update.radius is None:
            return None
        sign = -1 if op.by.data == "min" else 1
        radii = [sign * radius_of(each) for each in (destination, update)]
        return sign * evaluator.compute(op, [*radii, *positions])[0]
    values = [_wide(destination.value), _wide(update.value), *positions]
    memory, places = evaluator.scatter_places(op, values)
    memory[places] = values[1]
    doubt = distance(memory[places], values[1]) + radius_of(update)
    if destination.radius is None and not doubt.any():
        return None
    worst = torch.zeros_like(memory, dtype=torch.float64)
    worst.scatter_reduce_(0, places.flatten(), doubt.flatten(), "amax")
    return evaluator.compute(op, [radius_of(destination), worst[places], *positions])[0]


def _of_combining(
    op: CombiningOp | ReduceBinsOp, args: list[Estimate], value: Tensor
) -> Tensor | None:
    kind, unit = op.kind.data, _epsilon(value.dtype)
    if any(radius_of(places).any() for places in args[1 if isinstance(op, ReduceBinsOp) else 2 :]):
        return torch.full_like(value, math.inf, dtype=torch.float64)
    if all(arg.radius is None for arg in args) and (not unit or kind in ("max", "min")):
        return None

    def combined(image: Image, kind: str) -> Tensor:
        if isinstance(op, ReduceBinsOp):
            return into_bins(op, image(args[0]), args[1].value, value.shape[op.dim.data], kind)
        return combine(op, [*map(image, args[:2]), *(arg.value for arg in args[2:])], kind)

    if kind in ("max", "min"):
        return combined(radius_of, "max").clamp(min=0)
    count = combined(lambda x: torch.ones_like(radius_of(x)), "sum")
    size = combined(lambda x: _magnitude(x.value), kind)
    passed_on = combined(lambda x: _magnitude(x.value) + radius_of(x), kind) - size
    steps = _SUM_ERROR + count.sqrt() if kind == "sum" else 2 * count
    return passed_on.abs() + unit * steps * size + _rounding(value, 1)


def _of_reduction(
    op: ops.ReductionOp, x: Estimate, values: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    unit = _epsilon(x.value.dtype)
    is_rounded = unit and op.KIND not in ("max", "min")
    rows, radii = rows_of(op, _wide(x.value)), rows_of(op, radius_of(x))
    if not (count := rows.shape[-1]) or (x.radius is None and not is_rounded):
        return [None] * len(values)
    sizes, drift = _magnitude(rows), math.sqrt(count)
    if op.KIND in ("max", "min"):
        extreme = partial(torch.amax if op.KIND == "max" else torch.amin, dim=-1)
        return [_spread(extreme, [Estimate(rows, radii)], extreme(rows))]
    if op.KIND == "prod":
        return [(sizes + radii).prod(-1) - sizes.prod(-1) + _rounding(values[0], 2 * count)]
    of_sum = (radii + _SUM_ERROR * unit * sizes).sum(-1)
    if op.KIND == "sum":
        return [of_sum + _rounding(values[0], drift)]
    # Each step of Welford's running mean adds an error in proportion to the mean.
    of_mean = of_sum / count + _rounding(values[0], drift)
    deviations = _magnitude(rows - rows.mean(-1, keepdim=True))
    slack = radii + (_SUM_ERROR * unit * sizes.mean(-1))[..., None]
    of_squares = (slack * (2 * deviations + slack)).sum(-1) + count * of_mean**2
    # A running mean turns an infinity into NaN, here as in torch, and a sum does not.
    of_mean = of_mean.masked_fill(values[0].isinf(), math.inf)
    return [of_mean, of_squares + _rounding(values[1], _SUM_ERROR + drift)]


def _of_scan(op: ScanOp, x: Estimate, value: Tensor) -> Tensor | None:
    kind, unit = op.kind.data, _epsilon(x.value.dtype)
    if not value.numel() or (x.radius is None and not unit):
        return None
    sizes, radii, count = _magnitude(x.value), radius_of(x), value.shape[op.dim.data]
    if kind == "sum":
        # Each prefix is rounded on the way, and may be much larger than a later one.
        largest = scan(op, _rounding(value, math.sqrt(count)), "max")[0]
        return scan(op, radii + _SUM_ERROR * unit * sizes)[0] + largest
    if kind == "prod":
        return scan(op, sizes + radii)[0] - scan(op, sizes)[0] + _rounding(value, 2 * count)
    own = unit * (_FUNCTION_ERROR + math.sqrt(count)) * (1 + _magnitude(value))
    return scan(op, radii, "max")[0] + own + _rounding(value, 0)


def _of_custom_scan(
    evaluator: Evaluator, combiner: str, op: ScanOp, args: list[Estimate]
) -> list[Tensor]:
    """An estimate and no strict bound, since a kernel combines in another order."""

    def with_radius(x: Estimate) -> Estimate:
        return Estimate(x.value, radius_of(x))

    def run(step: Operation, operands: list[Estimate]) -> Estimate:
        return with_radius(propagate(evaluator, step, operands)[0])

    dim, parts = op.dim.data, [*map(with_radius, args)]
    results = scan_by(combiner, parts, dim, run, bool(op.reverse))
    return [radius_of(x) * _SUM_ERROR * math.sqrt(x.value.shape[dim]) for x in results]


def _as_tf32(factor: Estimate) -> Estimate:
    """tf32 has as many digits as float16."""
    error = torch.finfo(torch.float16).eps * _magnitude(factor.value)
    return Estimate(factor.value, radius_of(factor) + error)


def _of_library(
    evaluator: Evaluator, op: LibraryOp, args: list[Estimate], values: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    name = op.function.data
    if name in _PRODUCTS and values[0].dtype is torch.float32 and allows_tf32():
        args = [*map(_as_tf32, args[:2]), *args[2:]]
    is_exact = all(arg.radius is None for arg in args)
    if name.startswith("sdpfa"):
        return [_of_attention(args, value) for value in values]
    if is_exact and not (name in _GROWING_CALLS and _epsilon(values[0].dtype)):
        return [None] * len(values)
    index = {"grouped_mm": 2, "scatter": 1, "index_put_accumulate": 1}.get(name)
    if index is not None and radius_of(args[index]).any():
        return [torch.full_like(values[0], math.inf, dtype=torch.float64)]

    call_on = partial(_call_on, evaluator, op, args, index)
    if name == "scatter":
        return [call_on(radius_of)]
    if name in _GROWING_CALLS:
        return [_of_growing(call_on, args, values[0])]
    return _of_ordering(args[0], op.constants["dim"], values, has_values=name != "argsort")


def _call_on(
    evaluator: Evaluator, op: Operation, args: list[Estimate], index: int | None, image: Image
) -> Tensor:
    """The op's result for the image of each operand but the one at `index`."""
    operands = [arg.value if n == index else image(arg) for n, arg in enumerate(args)]
    return evaluator.compute(op, operands)[0]


def _of_growing(call_on: Callable[[Image], Tensor], args: list[Estimate], value: Tensor) -> Tensor:
    """For an op that grows with the magnitude of each operand."""
    size = call_on(lambda arg: _magnitude(arg.value))
    passed_on = call_on(lambda arg: _magnitude(arg.value) + radius_of(arg)) - size
    own = _epsilon(value.dtype) * _SUM_ERROR * math.sqrt(max(args[0].value.shape))
    return passed_on.abs() + own * size + _rounding(value, 0)


def _rounded_weights(weights: Tensor, radius: Tensor, values: Estimate) -> list[Estimate]:
    """The operands of a chain's last product, which rounds its weights."""
    return [Estimate(weights, radius + _rounding(weights.to(values.value.dtype), 0)), values]


def _of_attend(args: list[Estimate], values: Sequence[Tensor]) -> list[Tensor | None]:
    """If the scores of a row move by `reach`, its weights grow at most `exp(2 * reach)` times."""
    scores, factor, *dropout = args
    own = radius_of(scores) + _rounding(scores.value, _FUNCTION_ERROR) + _epsilon(torch.float32)
    reach = own.masked_fill(scores.value == -math.inf, 0).amax(-1)
    growth = (2 * reach).expm1() + _epsilon(torch.float32) * _SUM_ERROR
    weights = scores.value.double().softmax(-1).nan_to_num(0)
    radius = weights * growth[..., None]
    for each in dropout:
        radius = radius * each.value.abs() + (weights + radius) * radius_of(each)
        weights = weights * each.value
    rounded = _rounded_weights(weights, radius, factor)

    def call_on(image: Image) -> Tensor:
        return image(rounded[0]) @ image(rounded[1])

    return [_of_growing(call_on, rounded, values[0]), reach, growth * values[2]]


def _of_ordering(
    x: Estimate,
    dim: int,
    values: Sequence[Tensor],
    may_swap_ties: bool = False,
    has_values: bool = True,
) -> list[Tensor | None]:
    """A sorted value errs no more than the worst of its row. Close elements may swap places."""
    if not x.value.ndim or not x.value.numel():
        return [None] * len(values)
    reach = radius_of(x).amax(dim, keepdim=True)
    row = _wide(x.value).sort(dim).values.movedim(dim, 0)
    gaps = distance(row[1:], row[:-1]).movedim(0, dim)
    may_swap = ((gaps < 2 * reach) | (may_swap_ties & (gaps == 0))).any(dim, keepdim=True)
    of_indices = torch.zeros_like(reach).masked_fill(may_swap, math.inf)
    radii = [reach, of_indices] if has_values else [of_indices]
    return [radius.expand(value.shape) for radius, value in zip(radii, values)]


def _of_attention(args: list[Estimate], value: Tensor) -> Tensor:
    """An estimate and no strict bound: the operands' relative error times the largest result."""
    if not value.is_floating_point():  # without dropout, torch leaves the generator's state unset
        return torch.full_like(value, math.inf, dtype=torch.float64)

    def peak(x: Tensor) -> float:
        return float(_magnitude(x).max()) if x.numel() else 0.0

    errors = [peak(radius_of(arg)) / (peak(arg.value) or 1) for arg in args]
    relative = _FUNCTION_ERROR * (max(errors) + torch.finfo(args[0].value.dtype).eps)
    return torch.full_like(value, relative * peak(value), dtype=torch.float64)
