"""The decision of where a value waits between the op that makes it and those that use it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, ClassVar, Self

from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def

from fuser.dialects.common.attributes import CountAttr, NameAttr
from fuser.dialects.common.base import require
from fuser.dialects.common.tensor import TensorType
from fuser.dialects.sched.body import LoadOp, StoreOp
from fuser.dialects.sched.schedule import Binding, LoopsAttr, Memory, ScheduleOp


class Scope(StrEnum):
    """How much of a value its place holds, and so how often that is filled."""

    ROW = "row"
    """A thread's part of a whole row, which each stage would otherwise load or compute again."""
    ITERATION = "iteration"
    """What a thread's unrolled loops cover, so serial loops may run around it."""
    TILE = "tile"
    """The block's whole tile of a tensor."""


@irdl_op_definition
class PlaceOp(ScheduleOp):
    """Holds a value `in` registers or shared memory, `for` a scope, which is the tile by default.

    With `by`, the block's loops are bound that way while they fill the place, or empty it into an
    output. This is how a transposed operand is read along its own rows.

    A tile of an argument is moved by the block's threads, as one run of whole vectors however short
    its rows are. On tensor cores, a load's tile comes through the `ring` of that number, up to
    `depth` stages ahead of its use, or into registers ahead of the products. An output leaves from
    shared memory, by TMA if that can describe it. Each warp has room for `depth` fragments of it.
    """

    name = "sched.place"
    value = operand_def(TensorType)
    place = prop_def(NameAttr, prop_name="in")
    held_for = opt_prop_def(NameAttr, prop_name="for")
    by = opt_prop_def(LoopsAttr)
    ring = opt_prop_def(CountAttr)
    depth = opt_prop_def(CountAttr)

    @classmethod
    def get(
        cls,
        value: SSAValue,
        memory: Memory,
        ring: int | None = None,
        depth: int | None = None,
        scope: Scope = Scope.TILE,
        by: Sequence[tuple[str, Binding]] | None = None,
    ) -> Self:
        words: dict[str, Any] = {"in": memory.value, "for": scope.value}
        if scope is Scope.TILE:
            del words["for"]
        return cls.of([value], by=by, ring=ring, depth=depth, **words)

    @classmethod
    def exchange(cls, value: SSAValue, by: Sequence[tuple[str, Binding]]) -> Self:
        return cls.get(value, Memory.SHARED, scope=Scope.ITERATION, by=by)

    @property
    def memory(self) -> Memory:
        return Memory(self.place.data)

    @property
    def scope(self) -> Scope:
        return Scope(self.held_for.data) if self.held_for else Scope.TILE

    @property
    def is_buffer(self) -> bool:
        """Whether the block's threads move a tile of an argument."""
        is_argument = isinstance(self.value, BlockArgument)
        return self.scope is Scope.TILE and is_argument and not self.depth

    def verify_(self) -> None:
        require(self.place.data in list(Memory), f"expected one of {', '.join(Memory)}")
        is_known = not self.held_for or self.held_for.data in list(Scope)
        require(is_known, f"expected one of {', '.join(Scope)}")
        require(not self.by or self.scope is Scope.ITERATION, "`by` goes with `for iteration`")
        is_shared = self.memory is Memory.SHARED
        if self.scope is Scope.TILE:
            return self._verify_tile(is_shared)
        require(not (self.ring or self.depth), "only a tile has a ring or a depth")
        require(is_shared or self.scope is Scope.ROW, "an iteration is in registers anyway")

    def _verify_tile(self, is_shared: bool) -> None:
        is_load = isinstance(self.value.owner, LoadOp)
        is_output = isinstance(self.value, BlockArgument) and any(
            isinstance(use.operation, StoreOp) for use in self.value.uses
        )
        is_argument = is_shared and (is_output or self.is_buffer)
        require(is_load or is_argument, "expected a load, or an output in shared")
        has_depth = self.depth is not None
        require(self.is_buffer or has_depth == is_shared, "only a place in shared has a depth")
        require(not self.depth or self.depth.data > 0, "the depth must be positive")
        has_ring = self.ring is not None
        require(has_ring == (is_load and is_shared), "only a load in shared has a ring")


class Places:
    """The `sched.place` ops of a kernel, by what they take to carry out."""

    def __init__(self, ops: Iterable[Operation]) -> None:
        self.all = [op for op in ops if isinstance(op, PlaceOp)]
        self.rows = [op for op in self.all if op.scope is Scope.ROW]
        self.exchanges = [op for op in self.all if op.by]
        self.copies = [op for op in self.all if op.scope is Scope.ITERATION and not op.by]
        self.buffers = [op for op in self.all if op.is_buffer]
        self.tiles = [op for op in self.all if op.scope is Scope.TILE and not op.is_buffer]
        """Those that need `sched.tensorize`."""


class _OlderSpelling(ScheduleOp):
    """An op of format version 1. Whoever creates one, as the parser does, gets a `sched.place`."""

    IMPLIED: ClassVar[Mapping[str, str]]
    value = operand_def(TensorType)

    @classmethod
    def create(cls, *, properties: Mapping[str, Attribute] = {}, **parts: Any) -> Any:
        implied = {name: NameAttr(word) for name, word in cls.IMPLIED.items()}
        given = {"by" if name == "loops" else name: value for name, value in properties.items()}
        return PlaceOp.create(properties=implied | given, **parts)


@irdl_op_definition
class _Keep(_OlderSpelling):
    name = "sched.keep"
    IMPLIED: ClassVar = {"for": "row"}
    place = prop_def(NameAttr, prop_name="in")


@irdl_op_definition
class _Stage(_OlderSpelling):
    name = "sched.stage"
    IMPLIED: ClassVar = {"in": "shared", "for": "iteration"}


@irdl_op_definition
class _Exchange(_OlderSpelling):
    name = "sched.exchange"
    IMPLIED: ClassVar = {"in": "shared", "for": "iteration"}
    loops = prop_def(LoopsAttr)


@irdl_op_definition
class _Buffer(_OlderSpelling):
    name = "sched.buffer"
    IMPLIED: ClassVar = {"in": "shared"}


OLDER_SPELLINGS = _Keep, _Stage, _Exchange, _Buffer
