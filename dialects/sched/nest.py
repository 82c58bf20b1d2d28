"""The loops that a schedule makes of a kernel's axes, and the way back from loops to axes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from xdsl.ir import Operation

from fuser.dialects.common.base import require
from fuser.dialects.common.expr import (
    ZERO,
    Condition,
    Expr,
    as_expr,
    at_most,
    delinearize,
    equal,
    less,
    linearize,
    maximum,
    product,
    symbol,
)
from fuser.dialects.sched.schedule import Binding, BoundOp, LoopsOp, MergeOp, PeelOp, SplitOp

MAX_OVERSHOOT = 2**27
"""How far the last tile of a kernel with 32-bit indices may reach past the end of an axis."""


@dataclass(frozen=True)
class Loop:
    name: str
    extent: Expr
    axes: frozenset[str]
    """The axes that it moves along."""
    binding: Binding = Binding.SERIAL

    @property
    def variable(self) -> Expr:
        return symbol(self.name)

    @property
    def count(self) -> int:
        assert self.extent.constant is not None
        return self.extent.constant


def count(loops: Iterable[Loop]) -> int:
    return prod(loop.count for loop in loops)


def position(loops: Sequence[Loop]) -> Expr:
    """The number of the current iteration of nested loops."""
    return linearize((loop.variable for loop in loops), (loop.extent for loop in loops))


class Limit(NamedTuple):
    """A bounds check: the loops along `axes` are inside their piece where `condition` holds."""

    axes: frozenset[str]
    condition: Condition


@dataclass(frozen=True, eq=False)
class Piece:
    """A part of the iteration space, with the loops that cover it and each axis's `index` in terms
    of them. A kernel is one piece, or two after a peel: the whole vectors, and the loose ends."""

    loops: tuple[Loop, ...]
    index: Mapping[str, Expr]
    limits: tuple[Limit, ...]
    merged: Mapping[tuple[str, ...], Expr] = field(default_factory=dict)
    """The linear index of each group of merged axes, which is hard to recover from `index`."""

    def mask(self, axes: frozenset[str]) -> list[Condition]:
        return [limit.condition for limit in self.limits if limit.axes <= axes]

    def substitute(self, values: Mapping[str, Expr], *added: Limit) -> Piece:
        index = {axis: expr.substitute(values) for axis, expr in self.index.items()}
        limits = (
            Limit(axes, condition.map(lambda expr: expr.substitute(values)))
            for axes, condition in (*self.limits, *added)
        )
        merged = {axes: expr.substitute(values) for axes, expr in self.merged.items()}
        return Piece(self.loops, index, tuple(limits), merged)

    def linear_index(self, extents: Mapping[str, Expr]) -> dict[str, Expr]:
        """Equals `index`, but the last of some merged axes is what the others leave of their
        linear index. The divisions then cancel in an address that is dense along those axes."""
        index = dict(self.index)
        for axes, linear in self.merged.items():
            others = [*(self.index[axis] for axis in axes[:-1]), ZERO]
            index[axes[-1]] = linear - linearize(others, (extents[axis] for axis in axes))
        return index

    def bound_to(self, *bindings: Binding) -> list[Loop]:
        return [loop for loop in self.loops if loop.binding in bindings]

    def digits(self, axis: str) -> list[Loop]:
        """The loops along `axis`, from the one that takes the longest steps."""
        steps: dict[Loop, int] = {}
        for loop in (loop for loop in self.loops if axis in loop.axes and loop.extent != 1):
            slope = self.index[axis].slope(loop.name)
            step = None if slope is None or len(loop.axes) > 1 else slope.constant
            require(step is not None, f"{axis} keeps its order, so only constants can split it")
            steps[loop] = step or 0
        return sorted(steps, key=steps.__getitem__, reverse=True)


@dataclass(frozen=True)
class _Peel:
    loop: Loop
    width: int
    head: Expr
    before: Piece


class LoopNest:
    """Replays a schedule. Raises `VerifyException` at the first step that makes no sense."""

    def __init__(self, axes: Mapping[str, Expr], steps: Iterable[Operation] = ()) -> None:
        self._loops = {name: Loop(name, size, frozenset({name})) for name, size in axes.items()}
        self.axes = axes
        self.names = set(axes)
        """The names of all axes and loops, including those that were split or merged."""
        self._body = Piece((), {name: symbol(name) for name in axes}, ())
        self._peel: _Peel | None = None
        # Loops for which the mask already excludes iterations past the end.
        self._masked: set[str] = set()
        self._is_ordered = False
        self.assumptions: list[Condition] = []
        """The conditions that the bounds and the split factors rely on."""
        for step in steps:
            self.apply(step)

    @property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(self._loops.values())

    def bound_to(self, *bindings: Binding) -> list[Loop]:
        return [loop for loop in self.loops if loop.binding in bindings]

    def extent(self, name: str) -> Expr:
        return self._loops[name].extent

    @property
    def peeled_axes(self) -> frozenset[str]:
        return self._peel.loop.axes if self._peel else frozenset()

    @property
    def phase_loops(self) -> list[Loop]:
        """The loops along which the start of the peeled vectors moves."""
        names = self._peel.head.names if self._peel else ()
        return [loop for loop in self.loops if loop.name in names and loop.extent != 1]

    def closure(self, axes: frozenset[str]) -> frozenset[str]:
        """The axes whose loops must run to give `axes` their values."""
        wider = axes.union(*(loop.axes for loop in self.loops if loop.axes & axes))
        if wider & self.peeled_axes:
            wider = wider.union(*(k.axes for k in self.phase_loops if not k.binding.is_parallel))
        return axes if wider == axes else self.closure(wider)

    def wide_axes(self) -> list[str]:
        """The axes whose loops may count past 32 bits even if the tensors are small: iterations
        past the end do nothing, but their indices are computed to find that out."""

        def is_wide(axis: str) -> bool:
            loops = [loop for loop in self.loops if axis in loop.axes]
            fixed = [loop for loop in loops if loop.extent.constant is not None]
            return count(fixed) > (2**31 - 1 if fixed == loops else MAX_OVERSHOOT)

        return list(filter(is_wide, self._body.index))

    def pieces(self) -> list[Piece]:
        body = replace(self._body, loops=self.loops)
        return [body, self._ends(self._peel)] if self._peel else [body]

    def apply(self, step: Operation) -> None:
        if isinstance(step, SplitOp | PeelOp | MergeOp | BoundOp | LoopsOp):
            require(not self._is_ordered, f"{step.name} must come before sched.loops")
        match step:
            case SplitOp():
                self._split(step)
            case PeelOp():
                self._peel_ends(step)
            case MergeOp():
                self._merge(step)
            case BoundOp():
                self._bound(step)
            case LoopsOp():
                self.bind(step.order.data)

    def bind(self, order: Sequence[tuple[str, Binding]]) -> None:
        names = [name for name, _ in order]
        for name in names:
            require(name in self._loops, f"there is no loop {name}")
            require(names.count(name) == 1, f"loop {name} is bound twice")
        missing = [name for name in self._loops if name not in names]
        require(not missing, f"no binding is given for {', '.join(missing)}")
        self._loops = {name: replace(self._loops[name], binding=binding) for name, binding in order}
        self._is_ordered = True
        for loop in self.loops:
            require(
                not loop.binding.needs_constant_extent or loop.extent.constant is not None,
                f"{loop.binding} loop {loop.name} needs a constant extent, not {loop.extent}; "
                "split or bound it",
            )
        require(len(self.bound_to(Binding.VECTOR)) <= 1, "only one loop can be a vector")

    def _take(self, name: str) -> Loop:
        require(name in self._loops, f"there is no loop {name}; there are {', '.join(self._loops)}")
        return self._loops.pop(name)

    def _add(self, name: str, extent: Expr, axes: frozenset[str]) -> Expr:
        require(name not in self.names, f"the name {name} is taken")
        self.names.add(name)
        self._loops[name] = Loop(name, extent, axes)
        return symbol(name)

    def _substitute(self, values: Mapping[str, Expr], *added: Limit) -> None:
        self._body = self._body.substitute(values, *added)
        if peel := self._peel:
            outside = {k: v for k, v in values.items() if self._names_another_axis(v)}
            others = [limit for limit in added if not limit.axes & self.peeled_axes]
            before = peel.before.substitute(outside, *others)
            self._peel = replace(peel, head=peel.head.substitute(outside), before=before)

    def _names_another_axis(self, expr: Expr) -> bool:
        loops = (self._loops[name] for name in expr.names if name in self._loops)
        return not any(loop.axes & self.peeled_axes for loop in loops)

    def _end_of(self, loop: Loop) -> list[Limit]:
        is_masked = loop.name in self._masked
        return [] if is_masked else [Limit(loop.axes, less(loop.variable, loop.extent))]

    def _split(self, step: SplitOp) -> None:
        loop, factor = self._take(step.loop.data), step.by.data
        require(factor.names.isdisjoint(self.names), "a factor cannot depend on a loop")
        if factor.constant is None:
            self.assumptions.append(at_most(1, factor))
        outer = self._add(step.into.data[0], loop.extent.ceil_div(factor), loop.axes)
        inner = self._add(step.into.data[1], factor, loop.axes)
        self._substitute({loop.name: outer * factor + inner}, *self._end_of(loop))
        self._masked.add(step.into.data[0])

    def _merge(self, step: MergeOp) -> None:
        loops = [self._take(name) for name in step.loops.data]
        axes = frozenset[str]().union(*(loop.axes for loop in loops))
        require(not axes & self.peeled_axes, "a peeled loop cannot be merged")
        extents = [loop.extent for loop in loops]
        merged = self._add(step.into.data, product(extents), axes)
        self._substitute(dict(zip(step.loops.data, delinearize(merged, extents))))
        names = step.loops.data
        if self._body.index.keys() - self._masked >= set(names):
            self._body = replace(self._body, merged={**self._body.merged, names: merged})

    def _bound(self, step: BoundOp) -> None:
        loop = self._take(step.loop.data)
        self._loops[loop.name] = replace(loop, extent=as_expr(step.to.data))
        self.assumptions.append(at_most(loop.extent, step.to.data))
        self._substitute({}, *self._end_of(loop))
        self._masked.add(loop.name)

    def _peel_ends(self, step: PeelOp) -> None:
        require(self._peel is None, "only one loop can be peeled")
        loop, width, phase = self._take(step.loop.data), step.by.data, step.phase.data
        require(
            not any(other.axes & loop.axes for other in self.loops),
            "peel a loop before splitting it",
        )
        needs = phase.names & self._body.index.keys()
        require(not needs & loop.axes, "the phase cannot depend on the peeled loop")
        head = -phase.substitute(self._body.index) % width
        before = self._body
        # The loop has at least one iteration, so that the threads that own the ends are launched.
        vectors = self._add(step.into.data[0], maximum(loop.extent // width, 1), loop.axes)
        element = self._add(step.into.data[1], as_expr(width), loop.axes)
        start = head + vectors * width
        is_whole = Limit(loop.axes, at_most(start + width, loop.extent))
        self._substitute({loop.name: start + element}, is_whole)
        self._masked.add(step.into.data[0])
        self._peel = _Peel(loop, width, head, before)

    def _ends(self, peel: _Peel) -> Piece:
        """Slots below `width` take the head of the loop and the next `width` take its tail."""
        extent, width, head = peel.loop.extent, peel.width, peel.head
        own = [loop for loop in self.loops if loop.axes & peel.loop.axes]
        threads = [loop for loop in own if loop.binding is Binding.THREAD]
        idle = [loop for loop in own if loop.binding in (Binding.GRID, Binding.CLUSTER)]
        name = f"{peel.loop.name}.end"  # the dot keeps it apart from the schedule's names
        ends = Loop(
            name, as_expr(2 * width).ceil_div(count(threads)), peel.loop.axes, Binding.UNROLL
        )
        slot = position([ends, *threads])
        is_tail = slot // width
        element = symbol(peel.loop.name)
        conditions = (
            less(slot, 2 * width),
            less(element, extent),
            less(element, head + is_tail * extent),
            at_most(is_tail * head, element),
            *(equal(loop.variable, 0) for loop in idle),
        )
        piece = peel.before.substitute(
            {peel.loop.name: slot % width + is_tail * (extent - (extent - head) % width)},
            *(Limit(peel.loop.axes, condition) for condition in conditions),
        )
        loops = [loop for loop in self.loops if loop not in own or loop.binding.is_parallel]
        return replace(piece, loops=(*loops, ends))
