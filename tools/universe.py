"""What stock `xdsl-opt` finds through the entry point `xdsl.universe`.

It refuses to start if two packages define one name, so ours must differ from xDSL's own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from xdsl.universe import Universe

from fuser.dialects.text import DIALECTS
from fuser.lowering.catalog import PASSES
from fuser.tools.opt import TARGETS

T = TypeVar("T")


def _factories(named: Mapping[str, T]) -> dict[str, Callable[[], T]]:
    def factory(value: T) -> Callable[[], T]:
        return lambda: value

    return {name: factory(value) for name, value in named.items()}


UNIVERSE = Universe(
    all_dialects=_factories({dialect.name: dialect for dialect in DIALECTS}),
    all_passes=_factories(PASSES),
    all_targets=_factories({"cuda": TARGETS["cuda"]}),
)
