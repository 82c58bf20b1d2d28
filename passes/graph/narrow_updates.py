"""Narrows the update of an input to the elements that change.

    %row = fusion.slice %x start [3, 0] step [1, 1] : f32[1, n]
    %new = fusion.scatter %row, %k, %at dims [1] : f32[1, n]
    %all = fusion.insert_slice %x, %new start [3, 0] step [1, 1] : f32[m, n]
    %done = fusion.update %x, %all
    ->
    %all = fusion.scatter %x, %k, %at dims [1] view f32[1, n] strides [n, 1] offset 3*n : f32[m, n]
    %done = fusion.update %x, %all

Without mutation, a write to a view is spelled: take the view, replace elements, and put the view
back. Each write on the way to an update becomes a scatter into the input itself, through the
view's layout. Putting the view back then changes nothing, and goes. Other writes stay as they
are, so an `insert_slice` into a computed tensor still fuses.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import BroadcastOp, SliceOp, ViewOp
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.fusion.writes import InsertSliceOp, ScatterOp, WriteOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import may_overlap_itself, same_layout, view_layout
from fuser.passes.graph.graph_pass import GraphPass
from fuser.passes.graph.written_memory import previous_version


@dataclass(frozen=True)
class NarrowUpdatesPass(GraphPass):
    """Turn nested writes to views of an updated input into scatters into that input."""

    name = "narrow-updates"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        if updates := [op for op in func.block.ops if isinstance(op, UpdateOp)]:
            _Narrower(updates, facts).run(func)


class _View(NamedTuple):
    """A value as views of `version`, which is an input or a later value in its memory."""

    version: SSAValue
    ops: list[ViewOp]
    layouts: list[Tensor]
    """That of the version, and that after each op."""


def _writes_before(update: UpdateOp, seen: set[SSAValue]) -> Iterator[WriteOp]:
    pending = [update.value]
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if isinstance(owner := value.owner, WriteOp):
            yield owner
        if isinstance(owner, ViewOp | InsertSliceOp):
            pending += owner.operands
        elif previous := previous_version(value):
            pending.append(previous)


class _Narrower:
    def __init__(self, updates: list[UpdateOp], facts: Facts) -> None:
        self._facts = facts
        seen: set[SSAValue] = set()
        self._targets = {op: each.target for each in updates for op in _writes_before(each, seen)}
        self._inputs = {update.target: update.target for update in updates}
        """For each version of an updated input, that input."""
        self._enclosing: dict[SSAValue, list[Tensor]] = {}
        """For a version that a scatter gives, layouts that each hold all that it changed."""

    def run(self, func: FuncOp) -> None:
        for op in list(func.block.ops):
            if isinstance(op, WriteOp) and op in self._targets:
                self._narrow(op)
            elif isinstance(op, OpaqueOp):
                for position, result in op.ties.items():
                    if input_ := self._inputs.get(op.args[position]):
                        self._inputs[result] = input_
            elif isinstance(op, UpdateOp) and (view := self._view_of(op.value)):
                is_whole = self._is_same(view.layouts[-1], tensor(op.target))
                if is_whole and self._inputs[view.version] is op.target:
                    op.operands[1] = view.version

    def _narrow(self, op: WriteOp) -> None:
        old = self._view_of(op.destination)
        if old is None or self._inputs[old.version] is not self._targets[op]:
            return
        if isinstance(op, InsertSliceOp):
            window = self._window(op, old.layouts[-1])
            if window is None:
                return
            if version := self._put_back(op.update, window, old.version):
                self._replace(op, [], version, old)
            elif not may_overlap_itself(window, self._facts):
                self._scatter(op, old, window, ())
        elif isinstance(op, ScatterOp):
            self._scatter(op, old, op.window(old.layouts[-1]), op.dims.data)

    def _scatter(self, op: WriteOp, old: _View, window: Tensor, dims: tuple[int, ...]) -> None:
        whole = old.layouts[0]
        view = None if self._is_same(window, whole) else window
        operands = [old.version, *op.operands[1:]]
        scatter = inherit(ScatterOp.of(operands, [whole], dims=dims, view=view), op)
        self._inputs[scatter.result] = self._inputs[old.version]
        self._enclosing[scatter.result] = [*old.layouts, window]
        self._replace(op, [scatter], scatter.result, old)

    def _replace(self, op: WriteOp, new: list[Operation], version: SSAValue, old: _View) -> None:
        """The result of `op` is the same view as its destination, but of the new version."""
        value = version
        for view in old.ops:
            new.append(view.clone({view.input: value}))
            value = new[-1].results[0]
        Rewriter.replace_op(op, new, [value])

    def _put_back(self, update: SSAValue, window: Tensor, old: SSAValue) -> SSAValue | None:
        """The version that has `update` in `window` already, and is `old` everywhere else."""
        view = self._view_of(update)
        if view is None or not self._is_same(view.layouts[-1], window):
            return None
        version: SSAValue | None = view.version
        while version is not old:
            enclosing = self._enclosing.get(version, ()) if version else ()
            if version is None or not any(self._is_same(each, window) for each in enclosing):
                return None
            version = previous_version(version)
        return view.version

    def _view_of(self, value: SSAValue) -> _View | None:
        ops: list[ViewOp] = []
        while isinstance(value.owner, ViewOp):
            ops.insert(0, value.owner)
            value = value.owner.input
        if value not in self._inputs:
            return None
        layouts = [tensor(value)]
        for op in ops:
            if _stretches(op) or not (layout := view_layout(op, layouts[-1], self._facts.known)):
                return None
            layouts.append(layout)
        return _View(value, ops, layouts)

    def _window(self, op: InsertSliceOp, destination: Tensor) -> Tensor | None:
        view = SliceOp.get(op.destination, op.start.data, tensor(op.update).shape, op.step.data)
        layout = view_layout(view, destination, self._facts.known)
        view.erase()
        return layout

    def _is_same(self, a: Tensor, b: Tensor) -> bool:
        return same_layout(a, b, self._facts.known)


def _stretches(op: ViewOp) -> bool:
    return isinstance(op, BroadcastOp) and op.type.numel != op.source.numel
