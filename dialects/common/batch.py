"""The clause that makes one call or launch stand for many independent ones.

    %a, %b = fusion.call @scale %x, %y batch [[length = 32], [length = 5]] : f32[8, 4], f32[5]

The operands and the results are those of the first entry, then those of the second, and so on. Each
entry gives the callee's own symbols their values. Where the callee declares `f32[length]`, an entry
can pass any dense tensor of that many elements, which the callee sees in the order of its memory.
An entry such as `[length = 5] with [0.5 : f32]` also supplies the callee's leading scalars.
A guard on a callee's own symbol holds for every entry.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser

from fuser.dialects.common.attributes import (
    BareAttr,
    BindingsAttr,
    ExprMap,
    NumberAttr,
    format_list,
    parse_list,
)
from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.common.expr import ONE, Condition, Expr
from fuser.dialects.common.tensor import Passing, Tensor, tensor

T = TypeVar("T")

MIN_ENTRIES = 4
"""The passes make no smaller batch, which would save about what its table costs."""


@dataclass(frozen=True)
class BatchConstant:
    text: str
    """The number, as a `NumberAttr` holds it."""
    dtype: DType

    @property
    def number(self) -> Number:
        return self.dtype.coerce(NumberAttr(self.text).value)

    @property
    def declared(self) -> Tensor:
        return Tensor(self.dtype, passing=Passing.SCALAR)

    def __str__(self) -> str:
        return f"{self.text} : {self.dtype}"


@dataclass(frozen=True)
class BatchEntry:
    sizes: tuple[tuple[str, Expr], ...] = ()
    constants: tuple[BatchConstant, ...] = ()

    def substitute(self, expr: Expr) -> Expr:
        """The value of an expression of the callee's for this entry."""
        return expr.substitute(dict(self.sizes))

    def __str__(self) -> str:
        sizes = BindingsAttr(self.sizes).bare()
        return f"{sizes} with {format_list(self.constants)}" if self.constants else sizes


@irdl_attr_definition
class BatchAttr(BareAttr[tuple[BatchEntry, ...]]):
    name = "fusion.batch"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[BatchEntry, ...]:
        start = parser.pos
        entries = parse_list(parser, _parse_entry)
        forms = {(tuple(dict(e.sizes)), len(e.constants)) for e in entries}
        if len(forms) != 1:
            parser.raise_error(
                "expected at least one entry, and the same symbols and constants in each", start
            )
        return entries

    def exprs(self) -> Iterable[Expr]:
        return (value for entry in self.data for _, value in entry.sizes)

    def map_exprs(self, function: ExprMap) -> Self:
        def mapped(entry: BatchEntry) -> BatchEntry:
            return replace(entry, sizes=tuple((name, function(e)) for name, e in entry.sizes))

        return self.new(tuple(map(mapped, self.data)))

    @property
    def symbols(self) -> list[str]:
        return [name for name, _ in self.data[0].sizes]

    @property
    def constant_count(self) -> int:
        return len(self.data[0].constants)


def _parse_entry(parser: AttrParser) -> BatchEntry:
    sizes = BindingsAttr.parse_bare(parser)
    has_constants = parser.parse_optional_keyword("with")
    return BatchEntry(sizes, parse_list(parser, _parse_constant) if has_constants else ())


def _parse_constant(parser: AttrParser) -> BatchConstant:
    text = NumberAttr.parse_bare(parser)
    parser.parse_punctuation(":", " and the constant's dtype")
    return BatchConstant(text, DType[parser.parse_keyword_in(DType.__members__)])


def batch_of(op: Operation) -> BatchAttr | None:
    batch = op.properties.get("batch")
    return batch if isinstance(batch, BatchAttr) else None


def entries_of(op: Operation) -> tuple[BatchEntry, ...]:
    """A call or launch without a batch has one entry, which binds nothing."""
    batch = batch_of(op)
    return batch.data if batch else (BatchEntry(),)


def by_entry(items: Sequence[T], count: int) -> list[Sequence[T]]:
    """Cuts the operands, results or sizes of a batch into those of its `count` entries."""
    share = len(items) // count
    return [items[number * share : (number + 1) * share] for number in range(count)]


class Batches:
    """The batches of a module."""

    def __init__(self, module: ModuleOp) -> None:
        self.by_callee: dict[str, list[BatchAttr]] = {}
        self.by_symbol: dict[str, dict[BatchEntry, None]] = {}
        """For each of the callees' own symbols, the entries that bind it."""
        host, *callees = [op for op in module.ops if op.regions] or [None]
        for op in host.walk() if host and callees else ():
            callee = op.properties.get("callee")
            if isinstance(callee, SymbolRefAttr) and (batch := batch_of(op)):
                self.by_callee.setdefault(callee.root_reference.data, []).append(batch)
                for name in batch.symbols:
                    self.by_symbol.setdefault(name, {}).update(dict.fromkeys(batch.data))

    def varies(self, expr: Expr) -> bool:
        """Whether each entry has its own value of `expr`."""
        return bool(self.by_symbol) and not expr.names.isdisjoint(self.by_symbol)

    def for_each_entry(self, condition: Condition) -> list[Condition]:
        """What `condition` says about the module's symbols. It must hold for every entry."""
        if not self.varies(condition.expr):
            return [condition]
        entries = self.by_symbol[min(condition.expr.names & self.by_symbol.keys())]
        cases = dict.fromkeys(condition.map(entry.substitute) for entry in entries)
        return [*dict.fromkeys(each for case in cases for each in self.for_each_entry(case))]


def memory_order(type_: Tensor) -> tuple[int, ...] | None:
    """The dimensions of a size other than 1, from the outermost in memory to the innermost. None
    unless the strides show that the tensor has neither gaps nor overlaps."""
    strides = {type_.layout[dim]: dim for dim, size in enumerate(type_.shape) if size != 1}
    order: list[int] = []
    step = ONE
    while step in strides:
        order.insert(0, strides.pop(step))
        step *= type_.shape[order[0]]
    return tuple(order) if step == type_.numel else None


def verify_arguments(batch: BatchAttr, values: Sequence[SSAValue], declared: list[Tensor]) -> None:
    leading, rest = declared[: batch.constant_count], declared[batch.constant_count :]
    for entry in batch.data:
        supplied = [constant.declared for constant in entry.constants]
        require(supplied == leading, f"the entry {entry} does not fit the leading arguments")
    verify_entries(batch, values, rest, "argument")


def verify_entries(
    batch: BatchAttr, values: Sequence[SSAValue], declared: Sequence[Tensor], what: str
) -> None:
    count = len(batch.data)
    require(
        len(values) == count * len(declared),
        f"expected {len(declared)} {what}s for each of {count} entries, got {len(values)} in all",
    )
    for number, (entry, given) in enumerate(zip(batch.data, by_entry(values, count))):
        for position, (got, general) in enumerate(zip(map(tensor, given), declared)):
            want = general.map_exprs(entry.substitute)
            if got != want and (_flattened(got) or got) != _flattened(want):
                require(False, f"{what} {position} of entry {number} is declared {want}, got {got}")


def _flattened(type_: Tensor) -> Tensor | None:
    if memory_order(type_) is None:
        return None
    return replace(type_, shape=(type_.numel,), strides=None, binds=None)
