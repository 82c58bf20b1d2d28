"""Reads IR from text, with errors that say where and why."""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects import arith, builtin, gpu, math, memref, scf, vector
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.traits import IsolatedFromAbove
from xdsl.utils.exceptions import ParseError, VerifyException

from fuser.dialects.cuda import Cuda
from fuser.dialects.fusion import Fusion
from fuser.dialects.sched import Sched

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
        where = op.location
        if isinstance(where, FileLineColLoc):
            place = f"{where.filename.data}:{where.line.data}:{where.column.data}: "
        else:
            place = ""
        return cls(f"{place}error: {op.name}: {reason}")


def make_context() -> Context:
    context = Context()
    for dialect in (*_UPSTREAM, Fusion, Sched, Cuda):
        context.load_dialect(dialect)
    return context


class _LocatingParser(Parser):
    """Gives each op the place where it was written, unless it names one itself."""

    _line, _scanned = 1, 0

    def parse_operation(self) -> Operation:
        source, start = self.lexer.input, self.pos
        self._line += source.content.count(source.newline, self._scanned, start)
        self._scanned = start
        line, column = self._line, start - source.get_start_of_line(start) + 1
        try:
            op = super().parse_operation()
        except (VerifyException, ValueError, OverflowError) as error:  # from attribute verifiers
            self.raise_error(str(error), start)
        if not isinstance(op.location, FileLineColLoc):
            op.location = FileLineColLoc(StringAttr(source.name), IntAttr(line), IntAttr(column))
        return op


def decode(data: bytes, name: str) -> str:
    """The text of an IR file, whatever its byte order mark and line ends."""
    is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        column = error.start - data.rfind(b"\n", 0, error.start)
        raise IRError(f"{name}:{line}:{column}: error: the file is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_module(text: str, name: str = "<text>") -> ModuleOp:
    """Parses and verifies. Raises `IRError`."""
    try:
        module = _LocatingParser(make_context(), text, name).parse_module()
    except ParseError as error:
        _, line, column = error.span.get_location()
        excerpt = error.span.print_with_context().partition("\n")[2].rstrip()
        raise IRError(f"{name}:{line}:{column}: error: {error.msg}\n{excerpt}") from None
    except RecursionError:
        raise IRError(f"{name}:1:1: error: the IR is nested too deeply") from None
    verify(module)
    return module


def verify(module: ModuleOp) -> None:
    """`module.verify()`, plus dominance, which xDSL does not check. Raises `IRError`."""
    _verify_op(module, set())


def _verify_op(op: Operation, visible: set[SSAValue]) -> None:
    if not visible.issuperset(op.operands):
        raise IRError.at(op, "an operand is not defined at this point")
    for region in op.regions:
        for block in region.blocks:
            _verify_block(block, set() if op.has_trait(IsolatedFromAbove) else visible)
    try:
        op.verify(verify_nested_ops=False)
    except VerifyException as error:
        raise IRError.at(op, str(error).removeprefix("Operation does not verify: ")) from None


def _verify_block(block: Block, visible: set[SSAValue]) -> None:
    defined: list[SSAValue] = list(block.args)
    visible.update(defined)
    for op in block.ops:
        _verify_op(op, visible)
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)
