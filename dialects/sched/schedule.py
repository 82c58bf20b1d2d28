"""The decisions of a schedule. The first four turn axes into loops, in the order written."""

from __future__ import annotations

from enum import StrEnum
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import AttrParser
from xdsl.traits import HasParent, OpTrait

from fuser.dialects.common.attributes import (
    BareAttr,
    CountAttr,
    ExprAttr,
    NameAttr,
    NamesAttr,
    format_list,
    parse_list,
    parse_name,
)
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.tensor import TensorType, tensor
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.sched.body import LoadOp


class Binding(StrEnum):
    """What runs a loop's iterations."""

    GRID = "grid"
    CLUSTER = "cluster"
    THREAD = "thread"
    SERIAL = "serial"
    UNROLL = "unroll"
    VECTOR = "vector"

    @property
    def is_parallel(self) -> bool:
        return self in (Binding.GRID, Binding.CLUSTER, Binding.THREAD)

    @property
    def needs_constant_extent(self) -> bool:
        return self not in (Binding.GRID, Binding.SERIAL)


class Memory(StrEnum):
    REGISTERS = "registers"
    SHARED = "shared"


@irdl_attr_definition
class LoopsAttr(BareAttr[tuple[tuple[str, Binding], ...]]):
    name = "sched.loops"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[tuple[str, Binding], ...]:
        def loop(parser: AttrParser) -> tuple[str, Binding]:
            name = parse_name(parser)
            parser.parse_punctuation(":")
            return name, Binding(parser.parse_keyword_in([b.value for b in Binding]))

        return parse_list(parser, loop)

    def bare(self) -> str:
        return format_list(f"{name}: {binding}" for name, binding in self.data)


class _IsInsideBody(OpTrait):
    def verify(self, op: Operation) -> None:
        require(not isinstance(op.parent_op(), ModuleOp), "a schedule belongs inside its kernel")


class ScheduleOp(ClauseOp):
    """A decision that changes how a kernel runs and not what it computes."""

    traits = traits_def(_IsInsideBody())


@irdl_op_definition
class SpaceOp(ScheduleOp):
    """Starts the schedule of a whole graph: it is to be one kernel, whose axes are the dimensions
    of this tensor. The decisions after it name tensors where those of a kernel name values."""

    name = "sched.space"
    value = operand_def(TensorType)
    over = prop_def(NamesAttr)
    traits = traits_def(HasParent(FuncOp))

    def verify_(self) -> None:
        names, rank = self.over.data, tensor(self.value).rank
        require(len(set(names)) == len(names) == rank, f"expected {rank} distinct names")


@irdl_op_definition
class SplitOp(ScheduleOp):
    """`loop = outer * by + inner`. Iterations past the end do nothing."""

    name = "sched.split"
    LEADING: ClassVar = "loop"
    loop = prop_def(NameAttr)
    by = prop_def(ExprAttr)
    into = prop_def(NamesAttr)

    def verify_(self) -> None:
        require(len(self.into.data) == 2, "expected the names of an outer and an inner loop")
        factor = self.by.data.constant
        require(factor is None or factor > 0, f"the factor must be positive, got {factor}")


@irdl_op_definition
class PeelOp(ScheduleOp):
    """Splits a loop into whole vectors that start where `phase + loop` is a multiple of `by`.

    The iterations before the first vector and after the last are dealt out to the loop's threads.
    """

    name = "sched.peel"
    LEADING: ClassVar = "loop"
    loop = prop_def(NameAttr)
    by = prop_def(CountAttr)
    phase = prop_def(ExprAttr)
    into = prop_def(NamesAttr)

    def verify_(self) -> None:
        require(len(self.into.data) == 2, "expected the names of an outer and an inner loop")
        require(self.by.data > 0, "the factor must be positive")


@irdl_op_definition
class MergeOp(ScheduleOp):
    """One loop over all the iterations of several, the first of them outermost."""

    name = "sched.merge"
    LEADING: ClassVar = "loops"
    loops = prop_def(NamesAttr)
    into = prop_def(NameAttr)

    def verify_(self) -> None:
        require(len(self.loops.data) >= 2, "expected at least two loops")


@irdl_op_definition
class BoundOp(ScheduleOp):
    """Gives a loop a constant extent, which a guard keeps at or above its real one."""

    name = "sched.bound"
    LEADING: ClassVar = "loop"
    loop = prop_def(NameAttr)
    to = prop_def(CountAttr)

    def verify_(self) -> None:
        require(self.to.data > 0, "the bound must be positive")


@irdl_op_definition
class LoopsOp(ScheduleOp):
    """Orders the loops and binds each. Of those with the same binding, the last varies fastest."""

    name = "sched.loops"
    LEADING: ClassVar = "order"
    order = prop_def(LoopsAttr)


@irdl_op_definition
class PrefetchOp(ScheduleOp):
    """In a loop over rows, prefetches the next row into the L2 cache once this one is loaded,
    so memory stays busy while the threads combine their results."""

    name = "sched.prefetch"


@irdl_op_definition
class UnswitchOp(ScheduleOp):
    """A thread tests once whether all its unrolled iterations are in range, and if so runs a copy
    of them that has no tests. That pays where each iteration moves only a few bytes."""

    name = "sched.unswitch"


@irdl_op_definition
class LockstepOp(ScheduleOp):
    """A block's warps wait for each other after each iteration of a serial loop. If they drifted
    apart, two that share a sector would each fetch it, or each write back a part of it."""

    name = "sched.lockstep"


@irdl_op_definition
class DependentLaunchOp(ScheduleOp):
    """Programmatic dependent launch (PDL): the blocks are placed while the previous kernel still
    runs, and wait for its end. That hides much of a short kernel's time. It needs sm_90. With
    `releasing`, the next kernel may start before that wait too."""

    name = "sched.start_early"
    releasing = opt_prop_def(UnitAttr)


@irdl_op_definition
class EarlyFetchOp(ScheduleOp):
    """The first blocks ask the L2 cache for what these loads read first, and only then wait for the
    previous kernel. That is right even if it still writes them, since the cache is coherent."""

    name = "sched.fetch_early"
    values = var_operand_def(TensorType)
    blocks = prop_def(CountAttr)

    @property
    def loads(self) -> list[LoadOp]:
        return [value.owner for value in self.values if isinstance(value.owner, LoadOp)]


@irdl_op_definition
class PreloadOp(ScheduleOp):
    """A thread does these loads before all else, and in a serial loop one iteration ahead. With
    `early`, it starts them before it waits for the previous kernel."""

    name = "sched.preload"
    values = var_operand_def(TensorType)
    early = opt_prop_def(UnitAttr)


@irdl_op_definition
class ReadOnceOp(ScheduleOp):
    """Nothing reads again what these loads bring, so the caches give it up first. They then keep
    the small tensors that pass from kernel to kernel."""

    name = "sched.read_once"
    values = var_operand_def(TensorType)


@irdl_op_definition
class SkipOp(ScheduleOp):
    """A block skips all the reductions unless this value holds. Without it, the stores must do
    without their results, as they do if each result passes through a `where` on the value."""

    name = "sched.skip_unless"
    value = operand_def(TensorType)


@irdl_op_definition
class OccupancyOp(ScheduleOp):
    """Limits the registers of a thread so that this many blocks fit on one multiprocessor."""

    name = "sched.occupancy"
    LEADING: ClassVar = "blocks"
    blocks = prop_def(CountAttr)

    def verify_(self) -> None:
        require(self.blocks.data > 0, "expected at least one block")


@irdl_op_definition
class UnrollRangesOp(ScheduleOp):
    """A thread takes this many positions of a range at once, with their loads issued first."""

    name = "sched.unroll_ranges"
    LEADING: ClassVar = "positions"
    positions = prop_def(CountAttr)

    def verify_(self) -> None:
        require(0 < self.positions.data <= 32, "expected from 1 to 32 positions")
