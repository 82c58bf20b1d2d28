"""What the parts of one kernel's lowering share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from xdsl.dialects import gpu
from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.expr import Expr
from fuser.dialects.sched.body import FoldOp, ReduceOp, RowOp
from fuser.dialects.sched.dataflow import Axes, Dataflow
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.sched.mma import MmaLayout
from fuser.dialects.sched.nest import Loop, LoopNest, Piece
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.arithmetic import Arithmetic
from fuser.lowering.emit.emitter import Emitter
from fuser.lowering.kernel.buffers import Buffers
from fuser.lowering.kernel.cats import Parts
from fuser.lowering.kernel.reducers import Reducer, reducer_for
from fuser.lowering.kernel.tiles import Tile

Held = dict[SSAValue, SSAValue | Tile]
"""The values of the kernel's body that are already computed, and where each is held."""


@dataclass
class KernelContext:
    out: Emitter
    flow: Dataflow
    nest: LoopNest
    approximable: set[Operation]
    buffers: Buffers
    device: DeviceSpec
    is_unswitched: bool = False
    is_in_lockstep: bool = False
    accumulators: dict[tuple[ReduceOp, Piece], list[Tile]] = field(default_factory=dict)
    intakes: dict[Operation, Callable[[Sequence[SSAValue]], None]] = field(default_factory=dict)
    """For each scan or sort that is under way, what takes its operands at one point."""
    copied_to_shared: set[SSAValue] = field(default_factory=set)
    read_once: set[SSAValue] = field(default_factory=set)
    mmas: dict[Operation, MmaLayout] = field(default_factory=dict)
    """The sums that tensor cores compute."""
    preloaded: Mapping[SSAValue, Tile] = field(default_factory=dict)
    start_iteration: Callable[[], None] = lambda: None
    """What each iteration of a serial loop does first."""
    cats: dict[SSAValue, Parts] = field(default_factory=dict)

    @contextmanager
    def serial_loops(self, serial: Sequence[Loop], ops: Iterable[Operation]) -> Iterator[None]:
        """Opens the `serial` loops around `ops`. Every thread of the block must get here."""
        with self.buffers.around(serial, ops):
            if serial:
                self.start_iteration()
            yield
            if serial and self.is_in_lockstep:
                self.out.op(gpu.BarrierOp)

    def in_loops(self, piece: Piece, expr: Expr) -> Expr:
        """Rewrites `expr` from the axes to the loop variables."""
        return self.out.known.simplify(expr.substitute(piece.index))

    def reducer(self, op: FoldOp) -> Reducer:
        return reducer_for(op, Arithmetic(self.out, op.dtype, op in self.approximable))

    def axes_of(self, op: Operation) -> Axes:
        """The axes whose loops the results of `op` vary with."""
        if isinstance(op, RowOp) and op.gives_one_value:
            return self.nest.closure(self.flow.domain[op]) - op.axes
        return self.nest.closure(self.flow.axes(op))


def loops_along(piece: Piece, axes: Axes, *bindings: Binding) -> list[Loop]:
    loops = (loop for binding in bindings for loop in piece.bound_to(binding))
    return [loop for loop in loops if loop.axes <= axes]


def tile_loops(piece: Piece, axes: Axes) -> list[Loop]:
    """The loops that each thread unrolls, the vector last."""
    return loops_along(piece, axes, Binding.UNROLL, Binding.VECTOR)


def producers_of(held: Iterable[SSAValue]) -> set[Operation]:
    return {value.owner for value in held if isinstance(value.owner, Operation)}
