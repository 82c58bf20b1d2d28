"""Attributes that all three dialects use, and the syntax of expressions."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Generic, Self, TypeVar

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from fuser.dialects.common.dtypes import Number
from fuser.dialects.common.expr import (
    Condition,
    Expr,
    as_expr,
    at_most,
    equal,
    less,
    maximum,
    minimum,
    symbol,
)

T = TypeVar("T")
ExprMap = Callable[[Expr], Expr]
_MAX_TERMS = 1000  # a product of sums doubles with each factor


def parse_expr(parser: AttrParser) -> Expr:
    expr = _parse_term(parser)
    while sign := parser.parse_optional_punctuation("+") or parser.parse_optional_punctuation("-"):
        expr = expr + _parse_term(parser) if sign == "+" else expr - _parse_term(parser)
    return expr


def _parse_term(parser: AttrParser) -> Expr:
    expr = _parse_factor(parser)
    while True:
        if parser.parse_optional_punctuation("*"):
            factor = _parse_factor(parser)
            if len(expr.terms) * len(factor.terms) > _MAX_TERMS:
                parser.raise_error("the expression has too many terms")
            expr *= factor
        elif parser.parse_optional_punctuation("/"):
            expr //= _parse_divisor(parser)
        elif parser.parse_optional_keyword("mod"):
            expr %= _parse_divisor(parser)
        else:
            return expr


def _parse_divisor(parser: AttrParser) -> Expr:
    start = parser.pos
    divisor = _parse_factor(parser)
    if divisor.constant is not None and divisor.constant <= 0:
        parser.raise_error(f"a divisor must be positive, got {divisor}", start)
    return divisor


def _parse_factor(parser: AttrParser) -> Expr:
    if parser.parse_optional_punctuation("-"):
        return -_parse_factor(parser)
    if parser.parse_optional_punctuation("("):
        expr = parse_expr(parser)
        parser.parse_punctuation(")")
        return expr
    if (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
        return as_expr(number)
    if extreme := parser.parse_optional_keyword_in(("min", "max")):
        with parser.in_parens():
            a = parse_expr(parser)
            parser.parse_punctuation(",")
            return (minimum if extreme == "min" else maximum)(a, parse_expr(parser))
    return symbol(parse_name(parser, "a size expression"))


def parse_name(parser: AttrParser, expected: str = "a name") -> str:
    start = parser.pos
    name = parser.parse_optional_identifier()
    if name is None or not (name.isascii() and name.isidentifier()):
        parser.raise_error(f"expected {expected}", start)
    return name


def parse_condition(parser: AttrParser) -> Condition:
    left = parse_expr(parser)
    if parser.parse_optional_punctuation("="):
        parser.parse_punctuation("=")
        return equal(left, parse_expr(parser))
    order = parser.parse_optional_punctuation("<") or parser.parse_optional_punctuation(">")
    if order is None:
        parser.raise_error("expected one of ==, <, <=, >, >=")
    relation = at_most if parser.parse_optional_punctuation("=") else less
    right = parse_expr(parser)
    return relation(left, right) if order == "<" else relation(right, left)


def parse_list(parser: AttrParser, item: Callable[[AttrParser], T]) -> tuple[T, ...]:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: item(parser)))


def format_list(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


class BareAttr(Data[T], ABC, Generic[T]):
    """An attribute that ops print without its `#dialect.name<...>` wrapper."""

    @classmethod
    @abstractmethod
    def parse_bare(cls, parser: AttrParser) -> T: ...

    def bare(self) -> str:
        data: object = self.data
        return format_list(data) if isinstance(data, tuple) else str(data)

    def exprs(self) -> Iterable[Expr]:
        return ()

    def map_exprs(self, function: ExprMap) -> Self:
        return self

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        with parser.in_angle_brackets():
            return cls.parse_bare(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.bare()}>")


@irdl_attr_definition
class NameAttr(BareAttr[str]):
    name = "fusion.name"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> str:
        return parse_name(parser)


@irdl_attr_definition
class NamesAttr(BareAttr[tuple[str, ...]]):
    name = "fusion.names"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[str, ...]:
        return parse_list(parser, parse_name)


@irdl_attr_definition
class CountAttr(BareAttr[int]):
    name = "fusion.count"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> int:
        return parser.parse_integer(allow_boolean=False, allow_negative=False)


@irdl_attr_definition
class CountsAttr(BareAttr[tuple[int, ...]]):
    name = "fusion.counts"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[int, ...]:
        return parse_list(parser, CountAttr.parse_bare)


@irdl_attr_definition
class ExprAttr(BareAttr[Expr]):
    name = "fusion.expr"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Expr:
        return parse_expr(parser)

    def exprs(self) -> Iterable[Expr]:
        return (self.data,)

    def map_exprs(self, function: ExprMap) -> Self:
        return self.new(function(self.data))


@irdl_attr_definition
class ExprsAttr(BareAttr[tuple[Expr, ...]]):
    name = "fusion.exprs"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[Expr, ...]:
        return parse_list(parser, parse_expr)

    def exprs(self) -> Iterable[Expr]:
        return self.data

    def map_exprs(self, function: ExprMap) -> Self:
        return self.new(tuple(map(function, self.data)))


@irdl_attr_definition
class BindingsAttr(BareAttr[tuple[tuple[str, Expr], ...]]):
    """`[m = 4, n = 8]`."""

    name = "fusion.bindings"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[tuple[str, Expr], ...]:
        def binding(parser: AttrParser) -> tuple[str, Expr]:
            name = parse_name(parser)
            parser.parse_punctuation("=")
            return name, parse_expr(parser)

        return parse_list(parser, binding)

    def bare(self) -> str:
        return format_list(f"{name} = {value}" for name, value in self.data)

    def exprs(self) -> Iterable[Expr]:
        return (value for _, value in self.data)

    def map_exprs(self, function: ExprMap) -> Self:
        return self.new(tuple((name, function(value)) for name, value in self.data))


@irdl_attr_definition
class ConditionAttr(BareAttr[Condition]):
    name = "fusion.condition"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Condition:
        return parse_condition(parser)

    def exprs(self) -> Iterable[Expr]:
        return (self.data.expr,)

    def map_exprs(self, function: ExprMap) -> Self:
        return self.new(self.data.map(function))


@irdl_attr_definition
class MaskAttr(BareAttr[tuple[Condition, ...]]):
    """Conditions that must all hold."""

    name = "fusion.mask"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[Condition, ...]:
        return parse_list(parser, parse_condition)

    def exprs(self) -> Iterable[Expr]:
        return (condition.expr for condition in self.data)

    def map_exprs(self, function: ExprMap) -> Self:
        return self.new(tuple(condition.map(function) for condition in self.data))


@irdl_attr_definition
class NumberAttr(BareAttr[str]):
    """A Python number. It is held as text, so that -0.0 differs from 0.0 and NaN equals NaN.
    A complex number is `(real, imaginary)`."""

    name = "fusion.number"

    @classmethod
    def of(cls, value: Number) -> Self:
        if isinstance(value, complex):
            return cls(f"({cls.of(value.real).data}, {cls.of(value.imag).data})")
        text = repr(value).lower()
        if isinstance(value, float) and math.isfinite(value) and "." not in text:
            text = text.replace("e", ".0e")  # MLIR's floats need a point
        return cls(text)

    @property
    def value(self) -> Number:
        if self.data.startswith("("):
            return complex(*map(float, self.data[1:-1].split(",")))
        if self.data in ("true", "false"):
            return self.data == "true"
        return int(self.data) if self.data.lstrip("-").isdigit() else float(self.data)

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> str:
        if (truth := parser.parse_optional_boolean()) is not None:
            return cls.of(truth).data
        if not parser.parse_optional_punctuation("("):
            return cls.of(_parse_real(parser)).data
        real = _parse_real(parser)
        parser.parse_punctuation(",", " between the real and the imaginary part")
        imaginary = _parse_real(parser)
        parser.parse_punctuation(")")
        return cls.of(complex(real, imaginary)).data


def _parse_real(parser: AttrParser) -> int | float:
    is_negative = parser.parse_optional_punctuation("-")
    word = parser.parse_optional_keyword_in(("inf", "nan"))
    value = float(word) if word else parser.parse_number()
    return -value if is_negative else value
