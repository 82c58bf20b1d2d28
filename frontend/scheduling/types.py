"""The enums that scheduling calls take. A member's name serves in its place."""

from __future__ import annotations

from enum import Enum, auto
from typing import TypeVar

from fuser.frontend.graph.enums import add_entries

E = TypeVar("E", bound=Enum)


class ParallelType(Enum):
    """`grid_*` is a block's index and `block_*` a thread's, as in nvFuser."""

    grid_x = auto()
    grid_y = auto()
    grid_z = auto()
    block_x = auto()
    block_y = auto()
    block_z = auto()
    mesh_x = auto()
    mesh_y = auto()
    mesh_z = auto()
    serial = auto()
    unroll = auto()
    unswitch = auto()
    vectorize = auto()
    mma = auto()
    tma = auto()
    stream = auto()

    @property
    def is_mesh(self) -> bool:
        return self.name.startswith("mesh_")

    @property
    def is_launch_dimension(self) -> bool:
        return self.name.startswith(("grid_", "block_"))


# `global` is a keyword, so these two cannot be written as classes.
MemoryType = Enum("MemoryType", "local shared global tensor symmetric")
CacheOp = Enum("CacheOp", "unspecified all_levels streaming global")


class LoadStoreOpType(Enum):
    set = auto()
    load_matrix = auto()
    cp_async = auto()
    tma = auto()


add_entries(ParallelType, MemoryType, CacheOp, LoadStoreOpType)


def member(enum: type[E], value: object, op: str) -> E:
    if isinstance(value, enum):
        return value
    if isinstance(value, str) and value in enum.__members__:
        return enum[value]
    choices = ", ".join(enum.__members__)
    raise TypeError(f"{op}: expected a {enum.__name__}, one of {choices}; got {value!r}")
