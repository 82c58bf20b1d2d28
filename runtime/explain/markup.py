"""Builds HTML in which text cannot become markup: a plain string is always escaped."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from fuser.dialects.common.locations import Place
from fuser.runtime.explain.wording import printable

_HUES = 212, 28, 150, 285, 350, 185, 52, 250, 100, 320


class Markup(str):
    __slots__ = ()


Content = str | Iterable["Content"]


def join(content: Content) -> Markup:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else Markup(escape(printable(content)))
    return Markup("".join(map(join, content)))


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`name` may end in classes, as in `div.card.wide`. `data_x=1` gives `data-x="1"`."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(filter(None, classes)) or None, **attributes}
    pairs = "".join(
        f' {key.replace("_", "-")}="{escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>{join(content)}</{name}>")


def colour(number: int | None) -> str:
    """A style for the kernels of one segment, or grey."""
    return "--sat: 0%" if number is None else f"--hue: {_HUES[number % len(_HUES)]}"


class LineKeys:
    """Numbers the user's lines. Elements with the same number light up together."""

    def __init__(self) -> None:
        self._keys: dict[tuple[str, int], int] = {}

    def __call__(self, where: Place | None) -> int | None:
        return self._keys.setdefault((where.file, where.line), len(self._keys)) if where else None
