"""The one syntax that our tensor-level ops share, and helpers over their expressions.

    %result = dialect.op %operand, %operand keyword value keyword value : type

Each property is a clause, spelled by its name. Operand types are not repeated.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, Self, cast

from xdsl.dialects.builtin import StringAttr, SymbolRefAttr, UnitAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import IRDLOperation, OptionalDef
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.mlir_lexer import MLIRTokenKind

from fuser.dialects.common.attributes import BareAttr, ExprMap
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Tensor, TensorType

_RESULTS = re.compile(r"%[\w$.:-]+(\s*,\s*%[\w$.:-]+)*\s*=")


class ClauseOp(IRDLOperation):
    LEADING: ClassVar[str | None] = None
    """The property that comes first, before the operands and without its keyword."""
    MAY_HAVE_NO_RESULTS: ClassVar[bool] = False

    @classmethod
    def of(
        cls, operands: Sequence[SSAValue] = (), results: Sequence[Tensor] = (), **clauses: Any
    ) -> Self:
        """Builds the op from plain Python values. A clause that is None or False is left out."""
        properties: dict[str, Attribute] = {}
        for name, (attribute_class, _) in _clauses(cls).items():
            value = clauses.pop(name, None)
            if value is not None and value is not False:
                properties[name] = _wrap(attribute_class, value)
        if clauses:
            raise TypeError(f"{cls.name} has no clause {', '.join(clauses)}")
        types = [TensorType(result) for result in results]
        return cls.create(operands=operands, result_types=types, properties=properties)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        clauses = dict(_clauses(cls))
        properties: dict[str, Attribute] = {}
        if cls.LEADING:
            properties[cls.LEADING] = _parse_clause(parser, clauses.pop(cls.LEADING)[0])
        operands = _parse_operands(parser) if cls.get_irdl_definition().operands else []
        for name, (attribute_class, is_optional) in clauses.items():
            if (parser.parse_optional_keyword if is_optional else parser.parse_keyword)(name):
                properties[name] = _parse_clause(parser, attribute_class)
        types: list[Attribute] = []
        if cls.get_irdl_definition().results:
            if cls.MAY_HAVE_NO_RESULTS and parser._current_token.kind is not MLIRTokenKind.COLON:
                return cls.create(operands=operands, properties=properties)
            parser.parse_punctuation(":", " and the result type")
            types = parser.parse_comma_separated_list(
                parser.Delimiter.NONE, lambda: cls.parse_result_type(parser)
            )
        return cls.create(operands=operands, result_types=types, properties=properties)

    @staticmethod
    def parse_result_type(parser: Parser) -> Attribute:
        return TensorType(TensorType.parse_bare(parser))

    def print(self, printer: Printer) -> None:
        if self.LEADING:
            _print_clause(printer, self.properties[self.LEADING])
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_operand)
        for name in _clauses(type(self)):
            if name != self.LEADING and name in self.properties:
                printer.print_string(f" {name}")
                _print_clause(printer, self.properties[name])
        if self.results:
            types = (t.bare() if isinstance(t, TensorType) else str(t) for t in self.result_types)
            printer.print_string(f" : {', '.join(types)}")


class GpuLevelOp(ClauseOp):
    """An op in the same syntax whose values have xDSL's types."""

    @classmethod
    def get(cls, *operands: SSAValue, gives: Sequence[Attribute] = (), **clauses: Any) -> Self:
        properties = cls.of(**clauses).properties
        return cls.create(operands=operands, result_types=gives, properties=properties)

    @staticmethod
    def parse_result_type(parser: Parser) -> Attribute:
        return parser.parse_type()


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def exprs_of(op: Operation) -> list[Expr]:
    """The expressions in an op's own properties and in the types of the values it defines."""
    found: list[Expr] = []
    for attribute in op.properties.values():
        if isinstance(attribute, BareAttr):
            found += attribute.exprs()
    for value in _defined(op):
        if isinstance(type_ := value.type, BareAttr):
            found += type_.exprs()
    return found


def map_exprs(op: Operation, function: ExprMap) -> None:
    """Rewrites in place all that `exprs_of` finds."""
    for name, attribute in op.properties.items():
        if isinstance(attribute, BareAttr):
            op.properties[name] = attribute.map_exprs(function)
    for value in _defined(op):
        old = value.type
        if isinstance(old, TensorType) and (new := old.map_exprs(function)) != old:
            retype(value, new.data)


def retype(value: SSAValue, new: Tensor) -> SSAValue:
    return Rewriter.replace_value_with_new_type(value, TensorType(new))


def _defined(op: Operation) -> Sequence[SSAValue]:
    if not op.regions:
        return op.results
    return [*op.results, *(arg for region in op.regions for arg in region.block.args)]


@cache
def _clauses(cls: type[ClauseOp]) -> dict[str, tuple[type[Attribute], bool]]:
    """For each property, its attribute class and whether it may be absent."""
    return {
        name: (next(iter(prop.constr.get_bases() or ())), isinstance(prop, OptionalDef))
        for name, prop in cls.get_irdl_definition().properties.items()
    }


def _wrap(attribute_class: type[Attribute], value: Any) -> Attribute:
    if isinstance(value, Attribute):
        return value
    if attribute_class is UnitAttr:
        return UnitAttr()
    construct = cast(Callable[[Any], Attribute], attribute_class)
    return construct(tuple(value) if isinstance(value, list | range) else value)


def _parse_clause(parser: Parser, attribute_class: type[Attribute]) -> Attribute:
    if issubclass(attribute_class, BareAttr):
        return attribute_class.new(attribute_class.parse_bare(parser))
    if attribute_class is UnitAttr:
        return UnitAttr()
    if attribute_class is SymbolRefAttr:
        return SymbolRefAttr(parser.parse_symbol_name())
    return StringAttr(parser.parse_str_literal())


def _print_clause(printer: Printer, attribute: Attribute) -> None:
    if isinstance(attribute, BareAttr):
        printer.print_string(f" {attribute.bare()}")
    elif not isinstance(attribute, UnitAttr):
        printer.print_string(" ")
        printer.print_attribute(attribute)


def _parse_operands(parser: Parser) -> list[SSAValue]:
    def operand() -> SSAValue:
        use = parser.parse_unresolved_operand()
        values = parser.ssa_values.get(use.operand_name, ())
        if use.index >= len(values):
            parser.raise_error(f"{use.span.text} is not defined at this point", use.span)
        return values[use.index]

    token = parser._current_token
    if token.kind is not MLIRTokenKind.PERCENT_IDENT:
        return []
    if _RESULTS.match(token.span.input.content, token.span.start):  # the next op has begun
        return []
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, operand)
