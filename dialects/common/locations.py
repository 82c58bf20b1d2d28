"""Where an op comes from.

The front end and the parser give each op a file and a line, and an op that a pass makes takes the
location of the one that it stands for. Equal definitions from different lines share their plans,
so a plan cannot hold lines. It holds origins: the positions of ops in the definition. While a
definition is compiled, each location is therefore wrapped in its origin, as in `"7"("f.py":12:0)`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeVar, cast

from xdsl.dialects.builtin import (
    ArrayAttr,
    CallSiteLoc,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    ModuleOp,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Operation

OpT = TypeVar("OpT", bound=Operation)

NO_ORIGIN = -1


class Place(NamedTuple):
    file: str
    line: int
    column: int = 0
    """0 for a line of Python."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f":{self.column}" if self.column else "")


@lru_cache(maxsize=4096)
def location_at(file: str, line: int, column: int = 0) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(column))


def place(op: Operation) -> Place | None:
    where: Attribute = op.location
    while isinstance(where, NameLoc | CallSiteLoc):
        where = where.location if isinstance(where, NameLoc) else where.callee
    if not isinstance(where, FileLineColLoc):
        return None
    return Place(where.filename.data, where.line.data, where.column.data)


def inherit(new: OpT, old: object) -> OpT:
    """Gives `new` the location of `old`, if that is an op and `new` has no location yet."""
    if isinstance(old, Operation) and isinstance(new.location, UnknownLoc):
        new.location = old.location
    return new


def fused_location(ops: Iterable[Operation]) -> FusedLoc:
    """For an op that stands for several, as a call does for the ops of its segment."""
    return FusedLoc(ArrayAttr(op.location for op in ops), NoneAttr())


def defining_ops(module: ModuleOp) -> Iterator[Operation]:
    """The ops that origins count. Facts are left out, since passes add to them."""
    return (op for outer in module.ops if outer.regions for op in outer.walk())


def mark_origins(module: ModuleOp) -> None:
    for number, op in enumerate(defining_ops(module)):
        where = op.location
        inner = where.location if isinstance(where, NameLoc) else where
        op.location = NameLoc(StringAttr(str(number)), inner)


def origin(op: Operation) -> int:
    return _origin_at(op.location)


def fused_origins(op: Operation) -> set[int]:
    """The origins of all the ops that `op` stands for."""
    found, pending = set[int](), list[Attribute]([op.location])
    while pending:
        where = pending.pop()
        found.add(_origin_at(where))
        if isinstance(where, FusedLoc):
            pending += cast(ArrayAttr[Attribute], where.locations)
    return found - {NO_ORIGIN}


def _origin_at(where: Attribute) -> int:
    name = where.desc.data if isinstance(where, NameLoc) else ""
    return int(name) if name.isdecimal() else NO_ORIGIN
