"""The elementwise ops and casts in torch, also for the dtypes that torch only stores."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fuser.dialects.common.dtypes import DType
from fuser.dialects.fusion.elementwise import ELEMENTWISE, Promotion
from fuser.runtime.common.torch_types import TORCH_DTYPES, Input, is_narrow
from fuser.runtime.library.philox import philox

_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_SIGN_BIT = -(2**63)
_EXACT_TYPES = {bool: torch.bool, float: torch.float64, complex: torch.complex128}


def as_tensor(value: Input, dtype: DType) -> Tensor:
    """A number becomes a CPU tensor, rounded as a kernel would round it."""
    if not isinstance(value, Tensor):
        number, target = dtype.coerce(value), TORCH_DTYPES[dtype]
        value = torch.tensor(number, dtype=_EXACT_TYPES.get(type(number), target), device="cpu")
    return convert(value.detach(), TORCH_DTYPES[dtype])


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype is dtype:
        return x
    if x.is_complex() and not dtype.is_complex and dtype is not torch.bool:
        x = x.real
    if is_narrow(x.dtype) or is_narrow(dtype):
        x = x.float()
    if dtype is torch.float8_e4m3fn:  # older versions of torch overflow to NaN
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    if x.is_floating_point() and dtype in (torch.int32, torch.int64):  # saturate, as a GPU does
        limits = torch.iinfo(dtype)
        inside = x.nan_to_num(0).clamp(min=limits.min).to(dtype)
        return inside.masked_fill(x >= float(limits.max + 1), limits.max)
    return x.to(dtype)


def in_order(x: Tensor) -> Tensor:
    """The same order, in a dtype that torch can sort."""
    if x.dtype is torch.uint64:
        return x.view(torch.int64) ^ _SIGN_BIT
    if x.dtype is torch.bool:
        return x.view(torch.uint8)
    return x.half() if x.is_floating_point() and x.itemsize == 1 else x


def from_order(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x ^ _SIGN_BIT).view(dtype) if dtype is torch.uint64 else x.to(dtype)


def elementwise(name: str, args: Sequence[Tensor]) -> Tensor:
    """The result may be in a wider type than the op's."""
    dtype = args[0].dtype
    if dtype is torch.uint64:
        return _on_uint64(name, args)
    if dtype is torch.bool and not name.startswith("bitwise"):
        args = [arg.int() for arg in args]
    elif is_narrow(dtype):
        args = [arg.float() for arg in args]
    special = _COMPLEX_FUNCTIONS.get(name) if dtype.is_complex else None
    if dtype.is_complex and ELEMENTWISE[name].promotion is Promotion.FLOAT:
        return _complex_function(name, args[0])
    function: Callable[..., Tensor] = special or _FUNCTIONS.get(name) or getattr(torch, name)
    return function(*torch.broadcast_tensors(*args))  # type: ignore[no-untyped-call]


def _complex_function(name: str, z: Tensor) -> Tensor:
    """Some of torch's lose digits near zero, on a GPU most of all. The C library's do not."""
    exact = z.to("cpu", torch.complex128).resolve_conj().resolve_neg()
    if name in _IN_C_LIBRARY:
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.array(_IN_C_LIBRARY[name](exact.numpy()))).to(z.device)
    result: Tensor = getattr(torch, name)(exact)
    return result.to(z.device)


def _on_uint64(name: str, args: Sequence[Tensor]) -> Tensor:
    if name in ("silu", "signbit"):
        return elementwise(name, [args[0].double()])
    if name not in _UNSIGNED_FUNCTIONS:  # then the sign plays no part
        result = elementwise(name, [arg.view(torch.int64) for arg in args])
        return result if result.dtype is torch.bool else result.view(torch.uint64)
    with np.errstate(all="ignore"):
        array = _UNSIGNED_FUNCTIONS[name](*(arg.cpu().numpy() for arg in args))
    return torch.from_numpy(np.array(array)).to(args[0].device)


def _nonzero(divisor: Tensor) -> Tensor:
    """An integer division by zero has no defined result, but it must not stop the program."""
    return divisor if divisor.is_floating_point() else torch.where(divisor == 0, 1, divisor)


def _div(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    # The least integer over -1 traps on a CPU.
    is_negation = (b < 0) & (b == -1)
    quotient = torch.div(a, torch.where(is_negation, 1, _nonzero(b)), rounding_mode="trunc")
    return torch.where(is_negation, -quotient, quotient)


def _rest(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(
        a, b if b.is_floating_point() else torch.where((b < 0) & (b == -1), 1, _nonzero(b))
    )


def _logical_right_shift(a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype.is_signed:
        return a >> b
    top = torch.iinfo(a.dtype).max
    return torch.where(b == 0, a, ((a >> 1) & top) >> (b - 1))


def _erfcinv(x: Tensor) -> Tensor:
    result: Tensor = -torch.special.ndtri(x.double() / 2) / 2**0.5
    return result


def _silu(x: Tensor) -> Tensor:
    silu = torch.nn.functional.silu
    return silu(x) if x.is_floating_point() else silu(x.double()).trunc()


def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    power = torch.where((base == 0) & (exponent.real > 0), 0, base**exponent)
    return torch.where(exponent == 0, 1, power)


def _on_each_part(name: str) -> Callable[..., Tensor]:
    return lambda z: torch.complex(elementwise(name, [z.real]), elementwise(name, [z.imag]))


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "div": _div,
    "fmod": _rest(torch.fmod),
    "remainder": _rest(torch.remainder),
    "logical_right_shift": _logical_right_shift,
    "erfcinv": _erfcinv,
    "frac": lambda x: x - torch.trunc(x),
    "silu": _silu,
    "philox": philox,
}
_COMPLEX_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: _on_each_part(name) for name in ("ceil", "floor", "trunc", "round", "frac")},
    # torch scales the second operand by 1 + 0i, which spreads an infinite part.
    "add": lambda a, b: torch.complex(a.real + b.real, a.imag + b.imag),
    "sub": lambda a, b: torch.complex(a.real - b.real, a.imag - b.imag),
    "div": torch.div,
    "pow": _pow,
    "sign": torch.sgn,
    "silu": lambda z: z / (1 + torch.exp(-z)),
}
_IN_C_LIBRARY: dict[str, Callable[..., object]] = {
    **{f"a{name}": getattr(np, f"arc{name}") for name in _TRIGONOMETRIC},
    **{name: getattr(np, name) for name in (*_TRIGONOMETRIC, "exp", "log", "sqrt")},
}
_UNSIGNED_FUNCTIONS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("abs", "relu"), np.copy),
    **dict.fromkeys(("fmod", "remainder"), np.fmod),
    **dict.fromkeys(("bitwise_right_shift", "logical_right_shift"), np.right_shift),
    **{name: getattr(np, name) for name in ("sign", "minimum", "maximum", "gcd")},
    "div": np.floor_divide,
    "pow": np.power,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
