"""Tells the CUDA compiler which line of the user's each statement comes from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fuser.dialects.common.locations import Place

_MAX_LINE = 2**31 - 1
_INDEX_CHECK = re.compile(r"^( +check_index\(.*)\);$", re.MULTILINE)


class CudaStatement(NamedTuple):
    text: str
    place: Place | None


def attributed(statements: Sequence[CudaStatement]) -> list[CudaStatement]:
    """Loops, masks and addresses have no place of their own: they serve the statement that follows.
    A closing brace, and what ends a kernel, go with the statement before."""
    ahead: Place | None = None
    following: list[Place | None] = []
    for statement in reversed(statements):
        ahead = _valid(statement.place) or ahead
        following.append(ahead)
    result: list[CudaStatement] = []
    behind: Place | None = None
    for (text, _), where in zip(statements, reversed(following)):
        behind = behind if where is None or text.lstrip().startswith("}") else where
        result.append(CudaStatement(text, behind))
    return result


def marked(statements: Sequence[CudaStatement]) -> list[str]:
    """Adds `#line` marks. The compiler counts on from a mark, so each line of code needs one."""
    lines: list[str] = []
    file = None
    for text, where in attributed(statements):
        is_code = not text.endswith(" }") and not text.lstrip().startswith("#")
        if where and is_code:
            lines.append(f"#line {where.line}" + f" {_quoted(where.file)}" * (where.file != file))
            file = where.file
        lines.append(text)
    return lines


def with_check_places(source: str, places: Iterable[Place | None]) -> str:
    """Makes each index check of a kernel name its place when it fails."""
    pending = iter(places)

    def check(call: re.Match[str]) -> str:
        where = _valid(next(pending))
        return f"{call[1]}, {_quoted(where.file)}, {where.line});" if where else call[0]

    return _INDEX_CHECK.sub(check, source)


def _valid(where: Place | None) -> Place | None:
    return where if where and 0 < where.line <= _MAX_LINE else None


def _quoted(file: str) -> str:
    """NVRTC copies the name into PTX as it is, so no escape sequence would survive."""
    plain = (c if c.isprintable() and c not in '"\\' else "_" for c in file)
    return f'"{"".join(plain)}"'
