"""The arguments of an opaque call, written as in Python:

    x0, [x1, None], [n0, 64], alpha=0.5, dtype=torch.float32, device=device('cuda:0')

`x0` is the call's first operand, and `n0` the first of its sizes. The rest are constants.
`view(x0, [2, n0], [n0, 1], 8)` is the memory of `x0` with those sizes and strides, from 8 elements
after its first. The text is parsed into plain data and never evaluated.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from keyword import iskeyword


@dataclass(frozen=True)
class Operand:
    position: int


@dataclass(frozen=True)
class Size:
    position: int


@dataclass(frozen=True)
class TorchConstant:
    """A dtype, a layout or a memory format."""

    name: str


@dataclass(frozen=True)
class Device:
    name: str


@dataclass(frozen=True)
class View:
    base: Operand
    shape: list[Argument]
    strides: list[Argument]
    shift: Argument

    @property
    def parts(self) -> tuple[Argument, ...]:
        return self.base, self.shape, self.strides, self.shift


Leaf = Operand | Size | TorchConstant | Device | bool | int | float | complex | str | None
Argument = Leaf | View | list["Argument"] | tuple["Argument", ...] | dict[str, "Argument"]

_REFERENCE = re.compile(r"([xn])(\d+)")
_NOT_FINITE = {"inf": math.inf, "nan": math.nan}


@dataclass(frozen=True)
class Arguments:
    positional: tuple[Argument, ...]
    named: tuple[tuple[str, Argument], ...] = ()

    def leaves(self) -> Iterator[Leaf]:
        return leaves_of((*self.positional, *(value for _, value in self.named)))

    def replacing(self, old: Operand, new: Argument) -> Arguments:
        """Inside a `View`, `old` stays."""

        def replaced(argument: Argument) -> Argument:
            if isinstance(argument, list | tuple):
                return type(argument)(map(replaced, argument))
            if isinstance(argument, dict):
                return {key: replaced(value) for key, value in argument.items()}
            return new if argument == old else argument

        named = tuple((name, replaced(value)) for name, value in self.named)
        return Arguments(tuple(map(replaced, self.positional)), named)

    def __str__(self) -> str:
        named = (
            f"**{{{name!r}: {_spell(value)}}}" if iskeyword(name) else f"{name}={_spell(value)}"
            for name, value in self.named
        )
        return ", ".join([*map(_spell, self.positional), *named])


def leaves_of(argument: Argument) -> Iterator[Leaf]:
    if isinstance(argument, list | tuple):
        for item in argument:
            yield from leaves_of(item)
    elif isinstance(argument, dict):
        yield from leaves_of(list(argument.values()))
    elif isinstance(argument, View):
        yield from leaves_of(argument.parts)
    else:
        yield argument


def _spell(argument: Argument) -> str:
    match argument:
        case Operand(position):
            return f"x{position}"
        case Size(position):
            return f"n{position}"
        case TorchConstant(name):
            return f"torch.{name}"
        case Device(name):
            return f"device({name!r})"
        case View():
            return f"view{_spell(argument.parts)}"
        case complex():
            return f"complex({argument.real!r}, {argument.imag!r})"
        case list():
            return f"[{', '.join(map(_spell, argument))}]"
        case dict():
            return f"{{{', '.join(f'{key!r}: {_spell(v)}' for key, v in argument.items())}}}"
        case tuple():
            return f"({', '.join(map(_spell, argument))}{',' * (len(argument) == 1)})"
    return repr(argument)


@lru_cache(maxsize=4096)
def parse_arguments(text: str) -> Arguments:
    """Raises `ValueError`."""
    try:
        call = ast.parse(f"call({text})", mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        call = None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise ValueError(f"expected arguments as in a Python call, got {text!r}")
    return Arguments(tuple(map(_read, call.args)), tuple(map(_read_named, call.keywords)))


def _read_named(keyword: ast.keyword) -> tuple[str, Argument]:
    match keyword:
        case ast.keyword(arg=str(name)):
            return name, _read(keyword.value)
        case ast.keyword(value=ast.Dict(keys=[ast.Constant(str(name))], values=[value])):
            return name, _read(value)
    raise ValueError(f"{ast.unparse(keyword)} is no named argument")


def _read(node: ast.expr) -> Argument:
    match node:
        case ast.Constant(bool() | int() | float() | str() | None as value):
            return value
        case ast.List(items):
            return [*map(_read, items)]
        case ast.Tuple(items):
            return tuple(map(_read, items))
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            return {str(_read(key)): _read(value) for key, value in zip(keys, values) if key}
        case ast.Name(name) if name in _NOT_FINITE:
            return _NOT_FINITE[name]
        case ast.Name(name) if found := _REFERENCE.fullmatch(name):
            return (Operand if found[1] == "x" else Size)(int(found[2]))
        case ast.UnaryOp(ast.USub(), operand) if isinstance(number := _read(operand), int | float):
            return -number
        case ast.Attribute(ast.Name("torch"), name):
            return TorchConstant(name)
        case ast.Call(ast.Name("device"), [ast.Constant(str(name))], []):
            return Device(name)
        case ast.Call(ast.Name("view"), [base, ast.List(shape), ast.List(strides), shift], []):
            if isinstance(memory := _read(base), Operand) and len(shape) == len(strides):
                return View(memory, [*map(_read, shape)], [*map(_read, strides)], _read(shift))
        case ast.Call(ast.Name("complex"), [first, second], []):
            real, imaginary = _read(first), _read(second)
            if isinstance(real, float) and isinstance(imaginary, float):
                return complex(real, imaginary)
    raise ValueError(f"{ast.unparse(node)} is neither an operand, a size nor a constant")
