"""Dataclasses as JSON values, and back. Decoding checks each value against its field's type.

Expressions go into a table, where an entry names earlier ones by position: `2*a + b/c` is
`[[2, "a"], [1, ["div", 0, 1]]]` if `b` and `c` came first. So nothing is parsed or evaluated.
An object that occurs a second time, as a kernel with many launches does, is a number there: the
count of the objects that were complete before it.
"""

from __future__ import annotations

import base64
from abc import ABC, abstractmethod
from dataclasses import fields
from enum import Enum, EnumType
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from fuser.dialects.common.expr import Atom, AtomKind, Expr, apply, product, symbol, total

T = TypeVar("T")
STORED = {"stored": True}
"""A field that is not compared is left out, unless this is its metadata."""


class DecodeError(ValueError):
    """The data does not describe a value of the type that was asked for."""


class Text(ABC):
    """An object that is stored as its text, and made again from that."""

    @abstractmethod
    def __init__(self, text: str) -> None: ...

    @property
    @abstractmethod
    def text(self) -> str: ...


def encode(value: T, kind: type[T]) -> dict[str, Any]:
    encoder = _Encoder()
    return {"value": encoder.value(value, kind), "exprs": encoder.table}


def decode(data: Any, kind: type[T]) -> T:
    try:
        return cast(T, _Decoder(data["exprs"]).value(data["value"], kind))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DecodeError(f"no valid {kind.__name__}: {type(error).__name__}: {error}") from None


@cache
def _field_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    stored = (field for field in fields(kind) if field.compare or field.metadata == STORED)
    return {field.name: hints[field.name] for field in stored}


@cache
def _choices(kind: Any) -> dict[str, Any]:
    return {each.__name__: each for each in get_args(kind) if each is not NoneType}


class _Encoder:
    def __init__(self) -> None:
        self.table: list[Any] = []
        self._positions: dict[Expr, int] = {}
        self._objects: dict[int, int] = {}

    def value(self, value: Any, kind: Any) -> Any:
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(kind, UnionType):
            if len(choices := _choices(kind)) == 1:
                return self.value(value, *choices.values())
            return [type(value).__name__, self.value(value, type(value))]
        if get_origin(kind) in (tuple, frozenset):
            items = sorted(value) if isinstance(value, frozenset) else value
            return [self.value(item, get_args(kind)[0]) for item in items]
        if kind is Expr:
            return self._expr(value)
        if kind is bytes:
            return base64.b64encode(value).decode()
        if isinstance(value, Enum):
            return value.name
        if (number := self._objects.get(id(value))) is not None:
            return number
        if isinstance(value, Text):
            data: Any = value.text
        else:
            types = _field_types(kind).items()
            data = {name: self.value(getattr(value, name), each) for name, each in types}
        self._objects[id(value)] = len(self._objects)
        return data

    def _expr(self, expr: Expr) -> int:
        if expr not in self._positions:
            terms = [[c, *map(self._atom, monomial)] for monomial, c in expr.terms.items()]
            self._positions[expr] = len(self.table)
            self.table.append(terms)
        return self._positions[expr]

    def _atom(self, atom: Atom) -> Any:
        return [atom.kind, *map(self._expr, atom.args)] if atom.args else atom.text


class _Decoder:
    def __init__(self, table: Any) -> None:
        self._exprs: dict[int, Expr] = {}
        self._objects: list[Any] = []
        for position, terms in enumerate(table):
            self._exprs[position] = total(
                product(map(self._atom, atoms)) * self.value(coefficient, int)
                for coefficient, *atoms in terms
            )

    def value(self, data: Any, kind: Any) -> Any:
        if kind in (bool, int, float, str):
            if type(data) is not kind:
                raise TypeError(f"expected {kind.__name__}, got {type(data).__name__}")
            return data
        if kind is Expr:
            return self._exprs[data]
        if isinstance(kind, UnionType):
            if data is None and NoneType in get_args(kind):
                return None
            if len(choices := _choices(kind)) == 1:
                return self.value(data, *choices.values())
            return self.value(data[1], choices[data[0]])
        if (container := get_origin(kind)) in (tuple, frozenset):
            item_kind = get_args(kind)[0]
            return container([self.value(item, item_kind) for item in data])
        if kind is bytes:
            return base64.b64decode(data, validate=True)
        if isinstance(kind, EnumType):
            return kind[data]
        if type(data) is int:
            if not isinstance(earlier := self._objects[data], kind):
                raise TypeError(f"expected {kind.__name__}, got {type(earlier).__name__}")
            return earlier
        if issubclass(kind, Text):
            made = kind(self.value(data, str))
        else:
            types = _field_types(kind)
            made = kind(**{name: self.value(item, types[name]) for name, item in data.items()})
        self._objects.append(made)
        return made

    def _atom(self, data: Any) -> Expr:
        if isinstance(data, str):
            return symbol(data)
        kind, a, b = data
        if kind == "name" or kind not in get_args(AtomKind):
            raise ValueError(f"unknown operator {kind!r}")
        return apply(kind, self._exprs[a], self._exprs[b])
