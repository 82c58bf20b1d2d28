"""What an explanation says about one step."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

from xdsl.ir import Operation

from fuser.dialects.common.locations import Place, place
from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion import rows
from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import ConstantOp, SizeOp
from fuser.dialects.fusion.program import ReturnOp
from fuser.dialects.sched.body import LoadOp, ReduceOp, ScanOp
from fuser.dialects.sched.schedule import ScheduleOp
from fuser.runtime.common.facade import Facade
from fuser.runtime.compile.plan import Alias, Launch, LibraryCall, OperatorCall, Row, Update
from fuser.runtime.explain.analysis import Analysis
from fuser.runtime.explain.levels import Work, printed
from fuser.runtime.explain.traffic import KernelTraffic, access_widths

_KINDS = {
    Launch: "kernel",
    LibraryCall: "library",
    OperatorCall: "library",
    Alias: "alias",
    Update: "update",
}


class OpReport(NamedTuple):
    name: str
    type: str
    place: Place | None


class AccessReport(NamedTuple):
    tensor: str
    type: str
    is_write: bool
    widths: tuple[int, ...]
    """The widths of the accesses in bytes, the widest first. Empty for what torch moves."""
    bytes_moved: int
    floor_bytes: int
    slot: int


class LoopReport(NamedTuple):
    name: str
    extent: int
    binding: str


class StepReport(Facade[Work]):
    """A kernel, a library call, an alias or the update of an input."""

    def __init__(self, analysis: Analysis, step: Work) -> None:
        self._analysis, self._state = analysis, step
        self.name, self.kind = analysis.name(step), _KINDS[type(step)]

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"

    @cached_property
    def ops(self) -> list[OpReport]:
        analysis = self._analysis
        return [
            OpReport(op_name(op), analysis.describe(tensor(op.results[0]), self._state), place(op))
            for op in self._own_ops()
            if op.results and is_shown(op) and not isinstance(op, LoadOp)
        ]

    @property
    def reasons(self) -> list[str]:
        """Why the step ends where it does."""
        return self._analysis.endings.of(self._state)

    @cached_property
    def accesses(self) -> list[AccessReport]:
        match self._state:
            case LibraryCall(args=read, results=written):
                pass
            case Update(value=value, target=target):
                read, written = (value,), (target,)
            case _:
                return []
        slots = self._analysis.plan.slots
        return [
            self._access(slot, is_write)
            for is_write, group in ((False, read), (True, written))
            for slot in dict.fromkeys(group)
            if slots[slot].passing is Passing.MEMORY
        ]

    @property
    def bytes_moved(self) -> int:
        return sum(access.bytes_moved for access in self.accesses)

    @property
    def floor_bytes(self) -> int:
        """What it would move if it touched each element that it needs once."""
        return sum(access.floor_bytes for access in self.accesses)

    @property
    def flops(self) -> int:
        """Those of its matrix products."""
        part = self._analysis.levels.part_of(self._state)
        return part.flops.evaluate(self._analysis.sizes) if self._state is part.steps[0] else 0

    @property
    def time_us(self) -> float | None:
        """None unless the inputs are on a GPU."""
        timing = self._analysis.timing(self._state)
        return timing.microseconds if timing else None

    def _own_ops(self) -> list[Operation]:
        return self._analysis.levels.part_of(self._state).ops

    def _access(self, slot: int, is_write: bool) -> AccessReport:
        analysis = self._analysis
        type_ = analysis.plan.slots[slot]
        name, size = analysis.slot_names[slot], analysis.bytes_of(type_)
        return AccessReport(
            name,
            analysis.describe(type_),
            is_write,
            widths=(),
            bytes_moved=size,
            floor_bytes=size,
            slot=slot,
        )


class KernelReport(StepReport):
    _state: Launch

    def __init__(self, analysis: Analysis, step: Launch) -> None:
        super().__init__(analysis, step)
        config = step.kernel.config
        self.scheduler = step.kernel.scheduler
        self.plain_source = step.kernel.source
        self.blocks = step.blocks.evaluate(analysis.sizes)
        self.threads, self.cluster = config.threads, config.cluster
        self.shared_bytes = config.shared_bytes

    def __eq__(self, other: object) -> bool:
        """Equal kernels have the same code, whichever lines they come from."""
        if not isinstance(other, KernelReport):
            return NotImplemented
        return (self.scheduler, self.plain_source) == (other.scheduler, other.plain_source)

    def __hash__(self) -> int:
        return hash(self.plain_source)

    @cached_property
    def source(self) -> str:
        """CUDA C++, with `#line` marks that name the lines of the definition."""
        return self._analysis.program.lines.marked_source(self._state.kernel)

    @property
    def registers(self) -> int:
        return self._analysis.binaries[self.name].registers

    @property
    def local_bytes(self) -> int:
        """Each thread's stack: spilled registers, and arrays that could not be registers."""
        return self._analysis.binaries[self.name].local_bytes

    @cached_property
    def schedule(self) -> str:
        """The `sched` ops that hold its decisions."""
        kernel = self._analysis.levels.kernels.get(self.name)
        lines = printed(kernel) if kernel else ()
        return "\n".join(text.strip() for text, op in lines if isinstance(op, ScheduleOp))

    @cached_property
    def loops(self) -> list[LoopReport]:
        kernel = self._analysis.levels.kernels.get(self.name)
        sizes = self._analysis.largest_sizes(self._state)
        loops = kernel.nest().loops if kernel else ()
        return [
            LoopReport(each.name, each.extent.evaluate(sizes), each.binding.value) for each in loops
        ]

    @cached_property
    def accesses(self) -> list[AccessReport]:
        rows = zip(self._state.rows, self._analysis.sizes_by_entry(self._state))
        return [access for row, sizes in rows for access in self._accesses_of(row, sizes)]

    def _accesses_of(self, row: Row, sizes: dict[str, int]) -> Iterator[AccessReport]:
        analysis, step = self._analysis, self._state
        kernel = analysis.levels.kernels.get(self.name)  # absent if the IR came lowered
        traffic = KernelTraffic(kernel, sizes) if kernel else None
        for n, slot in enumerate(row.args, start=len(row.constants)):
            type_, parameter = analysis.plan.slots[slot], step.kernel.func.body.block.args[n]
            if type_.passing is not Passing.MEMORY or not parameter.uses:
                continue
            widths = partial(access_widths, parameter, type_.dtype.itemsize)
            directions = [slot in step.written]
            if slot in step.written and widths(is_write=False):  # it is updated in place
                directions = [False, True]
            for is_write in directions:
                access = self._access(slot, is_write)._replace(widths=widths(is_write))
                if traffic:
                    moved, needed = traffic.moved[n, is_write], traffic.needed[n, is_write]
                    access = access._replace(bytes_moved=moved, floor_bytes=needed)
                yield access

    def _own_ops(self) -> list[Operation]:
        """The ops of the kernel's segment. A finishing launch has only those that it completes."""
        levels = self._analysis.levels
        part = levels.part_of(self._state)
        if any(step is self._state for step in part.own_steps):
            return part.ops
        shared = {op.location for op in levels.kernels[self.name].block.ops}
        return [op for op in part.ops if op.location in shared]


def is_shown(op: Operation) -> bool:
    return not isinstance(op, ConstantOp | SizeOp | ReturnOp | ScheduleOp)


def op_name(op: Operation) -> str:
    if isinstance(op, LibraryOp):
        return op.function.data
    if isinstance(op, OpaqueOp):
        return op.operator.data
    if isinstance(op, rows.ScanOp | ScanOp):
        return f"{op.kind.data} scan"
    return op.kind.data if isinstance(op, ReduceOp | rows.LocateOp) else op.name.partition(".")[2]
