"""A fusion cut into one module for each kernel or library call, and how they fit together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.base import retype
from fuser.dialects.common.expr import ZERO, symbol
from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.program import (
    AliasOp,
    CallOp,
    CheckOp,
    FuncOp,
    GuardOp,
    ReturnOp,
    callee_of,
    entry_of,
)
from fuser.passes.analysis.facts import names_in
from fuser.passes.pipeline import graph_passes
from fuser.passes.segmentation.standalone import take_as_scalars
from fuser.runtime.common.signature import Binding, InputError
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile.compiler import Options, run_passes
from fuser.runtime.launch.overlap import OverlapGuard
from fuser.runtime.launch.written_inputs import require_writable

Runner = Callable[[list[Input]], list[torch.Tensor]]


class Segmentation:
    """Segments a specialised module, in place. Aliases and updates stay with the host."""

    def __init__(self, module: ModuleOp, options: Options) -> None:
        run_passes(module, graph_passes(options.matmul), options)
        self._entry = entry_of(module)
        self._facts = [op.condition.data for op in module.ops if isinstance(op, GuardOp | CheckOp)]
        self._symbols = names_in(self._entry)
        self._size_inputs: dict[Operation, list[str]] = {}
        self.modules = [
            self._outline(op)
            for op in self._entry.block.ops
            if not isinstance(op, AliasOp | UpdateOp | ReturnOp)
        ]

    def match(self, inputs: Sequence[Input]) -> dict[str, int] | None:
        """The symbols' values, if these segments are right for `inputs`."""
        try:
            sizes = Binding(self._entry.inputs, inputs).values
        except InputError:
            return None
        return sizes if all(fact.evaluate(sizes) for fact in self._facts) else None

    def run(
        self, inputs: Sequence[Any], sizes: dict[str, int], runners: Sequence[Runner]
    ) -> list[torch.Tensor]:
        """`runners` has one function for each of `modules`."""
        block = self._entry.block
        written = [block.args.index(op.target) for op in block.ops if isinstance(op, UpdateOp)]
        for position in written:
            require_writable(inputs[position])
        run = partial(self._run, sizes=sizes, runners=runners)
        return OverlapGuard(run, self._entry.inputs, written, sizes, refuses=False)(inputs)

    def _run(
        self, inputs: Sequence[Input], sizes: dict[str, int], runners: Sequence[Runner]
    ) -> list[torch.Tensor]:
        values: dict[SSAValue, Any] = dict(zip(self._entry.block.args, inputs))
        pending = iter(runners)
        *ops, end = self._entry.block.ops
        last_use = {operand: op for op in (*ops, end) for operand in op.operands}
        for op in ops:
            args = [values[operand] for operand in op.operands]
            if isinstance(op, AliasOp):
                results = [_alias(op, args[0], sizes)]
            elif isinstance(op, UpdateOp):
                args[0].detach().copy_(args[1])
                results = args[:1]
            else:
                results = next(pending)([*args, *(sizes[name] for name in self._size_inputs[op])])
            values.update(zip(op.results, results))
            for operand in op.operands:
                if last_use[operand] is op:
                    values.pop(operand, None)
        return [values[operand] for operand in end.operands]

    def _outline(self, op: Operation) -> ModuleOp:
        """The op's operands, in any layout, and then the sizes that those do not give."""
        func = _function_for(op)
        names = (name for n in count() if (name := f"at{n}") not in self._symbols)
        for argument in func.block.args:
            type_ = tensor(argument)
            if type_.passing is Passing.MEMORY:
                strides = tuple(
                    ZERO if size == 1 else symbol(next(names)) for size in type_.stored_shape
                )
                retype(
                    argument, replace(type_, strides=strides or None, offset=symbol(next(names)))
                )
        self._size_inputs[op] = take_as_scalars(func, names_in(func))
        return ModuleOp([func])


def _function_for(op: Operation) -> FuncOp:
    if isinstance(op, CallOp):
        callee = callee_of(op, op.callee)
        assert isinstance(callee, FuncOp)
        return callee.clone()
    block = Block(arg_types=op.operand_types)
    copy = op.clone()
    copy.operands = block.args
    block.add_ops([copy, ReturnOp.of(copy.results)])
    return FuncOp.get("segment", block, map(tensor, op.results))


def _alias(op: AliasOp, base: torch.Tensor, sizes: dict[str, int]) -> torch.Tensor:
    type_ = tensor(op.result)
    shape, strides = ([e.evaluate(sizes) for e in exprs] for exprs in (type_.shape, type_.layout))
    shift = (type_.offset - tensor(op.base).offset).evaluate(sizes)
    return base.detach().as_strided(shape, strides, base.storage_offset() + shift)
