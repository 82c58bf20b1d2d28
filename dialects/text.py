"""Reads IR from text, with errors that say where and why."""

from __future__ import annotations

import re

from xdsl.context import Context
from xdsl.dialects import arith, builtin, gpu, math, memref, scf, vector
from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.parser import Parser, ParserState
from xdsl.traits import IsolatedFromAbove
from xdsl.utils.exceptions import ParseError, VerifyException
from xdsl.utils.hints import isa
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import MLIRLexer

from fuser.dialects.common.locations import location_at, place
from fuser.dialects.cuda import Cuda
from fuser.dialects.fusion import Fusion
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS
from fuser.dialects.fusion.registered import FORMULAS
from fuser.dialects.ptx import Ptx
from fuser.dialects.sched import Sched
from fuser.dialects.scopes import scope_errors
from fuser.dialects.tile import Tile

DIALECTS = Fusion, Sched, Tile, Cuda, Ptx
MAX_TEXT_BYTES = 256 << 20
MAX_NESTING = 64
"""Of braces, brackets and parentheses. xDSL parses, verifies and prints by recursion."""

_BRACKETS = re.compile(r'"(?:\\.|[^"\\\n])*"|//.*|(?P<open>[(\[{])|(?P<close>[)\]}])')
_MAX_EXCERPT = 400
_UPSTREAM = (
    builtin.Builtin,
    arith.Arith,
    gpu.GPU,
    math.Math,
    memref.MemRef,
    scf.Scf,
    vector.Vector,
)


class IRError(ValueError):
    """Bad IR. The message starts with `file:line:col` where that is known."""

    @classmethod
    def at(cls, op: Operation, reason: str) -> IRError:
        return cls(f"{place_of(op)}error: {op.name}: {reason}")


def place_of(op: Operation | None) -> str:
    """`file:line:col: ` of the op or, if a pass made it, of the nearest one around it."""
    while op is not None:
        if where := place(op):
            return f"{where}: "
        op = op.parent_op()
    return ""


def make_context() -> Context:
    context = Context()
    for dialect in (*_UPSTREAM, *DIALECTS):
        context.load_dialect(dialect)
    for name in FORMULAS:
        context.load_op(ELEMENTWISE_OPS[name])
    return context


class _Lexer(MLIRLexer):
    # Possessive: xDSL's pattern takes exponential time to refuse a string that is not closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')


class _LocatingParser(Parser):
    """Gives each op the place where it was written, unless it names one itself."""

    _line, _scanned = 1, 0

    def __init__(self, ctx: Context, text: str, name: str) -> None:
        super().__init__(ctx, "", name)
        self._parser_state = ParserState(_Lexer(Input(text, name)))

    def parse_operation(self) -> Operation:
        source, start = self.lexer.input, self.pos
        self._line += source.content.count(source.newline, self._scanned, start)
        self._scanned = start
        line, column = self._line, start - source.get_start_of_line(start) + 1
        try:
            op = super().parse_operation()
        except (ParseError, RecursionError):
            raise
        except Exception as error:
            self.raise_error(_reason(error), start)
        if not place(op):
            op.location = location_at(source.name, line, column)
        return op


def _reason(error: Exception) -> str:
    """xDSL's parsers and verifiers meet some bad IR with a failed assertion or look-up."""
    if isinstance(error, VerifyException | ValueError):
        return str(error).removeprefix("Operation does not verify: ")
    return f"the op is malformed ({error!r})"


def decode(data: bytes, name: str) -> str:
    """The text of an IR file, whatever its byte order mark and line ends."""
    if len(data) > MAX_TEXT_BYTES:
        raise _too_large(name)
    is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        column = error.start - data.rfind(b"\n", 0, error.start)
        raise IRError(f"{name}:{line}:{column}: error: the file is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _too_large(name: str) -> IRError:
    return IRError(f"{name}:1:1: error: the IR is larger than {MAX_TEXT_BYTES >> 20} MiB")


def _check_nesting(source: Input[str]) -> None:
    depth = 0
    for match in _BRACKETS.finditer(source.content):
        depth += bool(match["open"]) - bool(match["close"])
        if depth > MAX_NESTING:
            raise ParseError(Span(*match.span(), source), f"nested more than {MAX_NESTING} deep")


def parse_module(text: str, name: str = "<text>") -> ModuleOp:
    """Parses and verifies. Raises `IRError`."""
    if len(text) > MAX_TEXT_BYTES:
        raise _too_large(name)
    try:
        _check_nesting(Input(text, name))
        module = _LocatingParser(make_context(), text, name).parse_module()
    except ParseError as error:
        _, line, column = error.span.get_location()
        excerpt = error.span.print_with_context().partition("\n")[2].rstrip()
        reason = error.msg.replace("Could not parse entire input!", "expected an operation")
        if len(excerpt) <= _MAX_EXCERPT and excerpt.replace("\n", "").expandtabs().isprintable():
            reason += f"\n{excerpt}"
        raise IRError(f"{name}:{line}:{column}: error: {reason}") from None
    except RecursionError:
        raise IRError(f"{name}:1:1: error: the IR is nested too deeply") from None
    if not place_of(module):
        module.location = location_at(name, 1, 1)
    verify(module)
    return module


def verify(module: ModuleOp) -> None:
    """`module.verify()`, plus dominance and the scopes of names. Raises `IRError`."""
    _verify_op(module, set())
    if misuse := next(scope_errors(module), None):
        raise IRError.at(*misuse)


def _verify_op(op: Operation, visible: set[SSAValue]) -> None:
    if not visible.issuperset(op.operands):
        raise IRError.at(op, "an operand is not defined at this point")
    for region in op.regions:
        for block in region.blocks:
            _verify_block(block, set() if op.has_trait(IsolatedFromAbove) else visible)
    try:
        op.verify(verify_nested_ops=False)
    except Exception as error:
        raise IRError.at(op, _reason(error)) from error
    # xDSL checks a constant against the width of its type, and an index has none.
    value = op.value if isinstance(op, arith.ConstantOp) else None
    if isa(value, IntegerAttr) and not -(2**63) <= value.value.data < 2**63:
        raise IRError.at(op, f"{value.value.data} does not fit in 64 bits")


def _verify_block(block: Block, visible: set[SSAValue]) -> None:
    defined: list[SSAValue] = list(block.args)
    visible.update(defined)
    for op in block.ops:
        _verify_op(op, visible)
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)
