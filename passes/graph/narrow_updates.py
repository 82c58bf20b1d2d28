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

Likewise, an opaque call that overwrites a view gets the input itself, and makes the view of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product, starmap
from typing import NamedTuple

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.attributes import ExprsAttr
from fuser.dialects.common.base import retype
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.arguments import Argument, Operand, Size, View, parse_arguments
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import BroadcastOp, CopyOp, SliceOp, ViewOp
from fuser.dialects.fusion.program import AliasOp, FuncOp, base_of
from fuser.dialects.fusion.writes import InsertSliceOp, ScatterOp, WriteOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.index_maps import may_overlap_itself, same_layout, view_layout
from fuser.passes.graph.graph_pass import GraphPass, is_seen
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
    ops: list[ViewOp | AliasOp]
    layouts: list[Tensor]
    """That of the version, and that after each op."""


def _writes_before(update: UpdateOp, seen: set[SSAValue]) -> Iterator[SSAValue]:
    """The results of the writes that lead to the update's value."""
    pending = [update.value]
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        owner, previous = value.owner, previous_version(value)
        if previous or isinstance(owner, InsertSliceOp):
            yield value
        if isinstance(owner, ViewOp | AliasOp | CopyOp | InsertSliceOp):
            pending += owner.operands
        elif previous:
            pending.append(previous)


class _Narrower:
    def __init__(self, updates: list[UpdateOp], facts: Facts) -> None:
        self._facts = facts
        seen: set[SSAValue] = set()
        self._targets = {new: op.target for op in updates for new in _writes_before(op, seen)}
        """For the result of each write on the way to an update, the input that is updated."""
        self._inputs = {update.target: update.target for update in updates}
        """For each version of an updated input, that input."""
        self._enclosing: dict[SSAValue, list[Tensor]] = {}
        """For a version that a scatter gives, layouts that each hold all that it changed."""

    def run(self, func: FuncOp) -> None:
        for op in list(func.block.ops):
            if isinstance(op, WriteOp) and op.result in self._targets:
                self._narrow(op)
            elif isinstance(op, CopyOp):
                self._drop_if_idle(op)
            elif isinstance(op, OpaqueOp):
                for position in op.ties:
                    self._narrow_call(op, position)
            elif isinstance(op, UpdateOp) and (view := self._view_of(op.value)):
                is_whole = self._is_same(view.layouts[-1], tensor(op.target))
                if is_whole and self._inputs[view.version] is op.target:
                    op.operands[1] = view.version

    def _drop_if_idle(self, copy: CopyOp) -> None:
        """A copy that gives a new version the layout that it has anyway is not needed."""
        view = self._view_of(copy.input)
        if view is None or isinstance(view.version, BlockArgument) or is_seen(copy.result):
            return
        if all(self._is_same(view.layouts[0], each) for each in (view.layouts[-1], copy.type)):
            Rewriter.replace_op(copy, [], [view.version])

    def _narrow_call(self, call: OpaqueOp, position: int) -> None:
        operand, result = call.args[position], call.ties[position]
        if operand in self._inputs:
            self._inputs[self._retype(result, tensor(operand))] = self._inputs[operand]
            return
        alias = operand.owner
        if not isinstance(alias, AliasOp) or alias.base not in self._inputs:
            return
        sharing = [each for each in call.args if base_of(each) is alias.base]
        if self._inputs[alias.base] is not self._targets.get(result) or len(sharing) > 1:
            return
        whole, window = tensor(alias.base), tensor(operand)
        if _pass_as_view(call, position, alias):
            view = inherit(AliasOp.of([result], [window]), call)
            result.replace_uses_with_if(view.result, lambda use: use.operation is not view)
            Rewriter.insert_op(view, InsertPoint.after(call))
            version = self._retype(result, whole)
            self._inputs[version], self._enclosing[version] = self._inputs[alias.base], [window]

    def _retype(self, result: SSAValue, layout: Tensor) -> SSAValue:
        if tensor(result) == layout:
            return result
        new = retype(result, layout)
        if result in self._targets:
            self._targets[new] = self._targets[result]
        return new

    def _narrow(self, op: WriteOp) -> None:
        old = self._view_of(op.destination)
        if old is None or self._inputs[old.version] is not self._targets[op.result]:
            return
        if isinstance(op, InsertSliceOp):
            window = self._window(op, old.layouts[-1])
            if window is None:
                return
            if version := self._put_back(op.update, window, old):
                self._replace(op, [], version, old)
            elif not may_overlap_itself(window, self._facts):
                self._scatter(op, old, window, ())
        elif isinstance(op, ScatterOp) and not op.by:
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
            new.append(view.clone({view.operands[0]: value}))
            value = new[-1].results[0]
        Rewriter.replace_op(op, new, [value])

    def _put_back(self, update: SSAValue, window: Tensor, old: _View) -> SSAValue | None:
        """The version that has `update` in `window` already, and is `old` everywhere else."""
        view = self._view_of(update)
        if view is None or not self._is_same(view.layouts[-1], window):
            return None
        # Views that keep the number of elements only arrange them otherwise.
        layouts = view.layouts[1:] if _starts_with_alias(view) else view.layouts
        same = [each for each in layouts if self._facts.known.same(each.numel, window.numel)]
        newer: list[SSAValue] = []
        version: SSAValue | None = view.version
        while version is not old.version:
            enclosing = self._enclosing.get(version, ()) if version else ()
            if version is None or not any(starmap(self._is_same, product(enclosing, same))):
                return None
            newer.append(version)
            version = previous_version(version)
        for each in newer:
            self._enclosing[each] += old.layouts
        return view.version

    def _view_of(self, value: SSAValue) -> _View | None:
        """A copy has the elements of its operand, so it counts as that."""
        views: list[ViewOp] = []
        while isinstance(value.owner, ViewOp | CopyOp):
            if isinstance(value.owner, ViewOp):
                views.append(value.owner)
            value = value.owner.input
        found = _View(value, [], [tensor(value)])
        if isinstance(alias := value.owner, AliasOp) and not tensor(value).expanded:
            found = _View(alias.base, [alias], [tensor(alias.base), tensor(value)])
        if found.version not in self._inputs:
            return None
        for op in reversed(views):
            layout = view_layout(op, found.layouts[-1], self._facts.known)
            if layout is None or _stretches(op):
                return None
            found.ops.append(op)
            found.layouts.append(layout)
        return found

    def _window(self, op: InsertSliceOp, destination: Tensor) -> Tensor | None:
        view = SliceOp.get(op.destination, op.start.data, tensor(op.update).shape, op.step.data)
        layout = view_layout(view, destination, self._facts.known)
        view.erase()
        return layout

    def _is_same(self, a: Tensor, b: Tensor) -> bool:
        return same_layout(a, b, self._facts.known)


def _pass_as_view(call: OpaqueOp, position: int, alias: AliasOp) -> bool:
    """Makes the alias's base the operand, unless the arguments have views of the operand."""
    sizes, window = list(call.sizes.data if call.sizes else ()), tensor(alias.result)

    def argument(expr: Expr) -> Argument:
        if expr.constant is not None:
            return expr.constant
        sizes.append(expr)
        return Size(len(sizes) - 1)

    operand, arguments = Operand(position), parse_arguments(call.arguments.data)
    if operand in arguments.replacing(operand, None).leaves():
        return False
    shape, strides = ([*map(argument, each)] for each in (window.shape, window.layout))
    view = View(operand, shape, strides, argument(window.offset - tensor(alias.base).offset))
    call.arguments = StringAttr(str(arguments.replacing(operand, view)))
    call.sizes = ExprsAttr(tuple(sizes)) if sizes else None
    call.operands[position] = alias.base
    return True


def _starts_with_alias(view: _View) -> bool:
    return bool(view.ops) and isinstance(view.ops[0], AliasOp)


def _stretches(op: ViewOp) -> bool:
    return isinstance(op, BroadcastOp) and op.type.numel != op.source.numel
