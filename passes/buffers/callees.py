"""The functions that the host calls, as their calls' layouts and ties change."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import count

from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.base import retype
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import CopyOp
from fuser.dialects.fusion.program import CallOp, FuncOp, ReturnOp, TensorsAttr
from fuser.dialects.fusion.writes import ScatterOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.build import build_kernel
from fuser.passes.kernels.segment import Segment
from fuser.passes.kernels.ties import Hazards


def signature_of(call: CallOp) -> Hashable:
    """Calls with equal signatures can share a kernel."""
    return call.callee, call.operand_types, call.result_types, call.puts, call.into


class Callees:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._module = facts, facts.module
        self._functions = {
            op.sym_name.data: op for op in self._module.ops if isinstance(op, FuncOp)
        }
        self._hazards: dict[Hashable, Hazards] = {}
        self._copies: dict[tuple[Tensor, Tensor], str] = {}

    def of(self, call: CallOp) -> FuncOp:
        return self._functions[call.callee.root_reference.data]

    def destinations(self, call: CallOp) -> dict[int, int]:
        """For the position of each result that a scatter gives, that of its destination."""
        func = self.of(call)
        owners = (value.owner for value in func.terminator.operands)
        return {
            position: func.block.args.index(owner.destination)
            for position, owner in enumerate(owners)
            if isinstance(owner, ScatterOp) and owner.destination.owner is func.block
        }

    def hazards(self, call: CallOp, layouts: Sequence[Tensor]) -> Hazards:
        """The hazards that the call's kernel would have if its results had these layouts."""
        key = call.callee, call.operand_types, tuple(layouts)
        if key not in self._hazards:
            declared = Segment.of(self.of(call))
            inputs = dict(zip(declared.inputs, map(tensor, call.args)))
            outputs = [(value, layout) for (value, _), layout in zip(declared.outputs, layouts)]
            segment = Segment(declared.ops, inputs, outputs)
            kernel = build_kernel("trial", segment, self._facts)
            self._hazards[key] = Hazards(kernel, segment, self._facts)
        return self._hazards[key]

    def copy(self, value: SSAValue, layout: Tensor, reader: Operation, reason: str) -> CallOp:
        """A call that copies `value` to that layout."""
        key = tensor(value), layout
        if key not in self._copies:
            block = Block(arg_types=[value.type])
            copy = inherit(CopyOp.get(block.args[0]), reader)
            block.add_ops([copy, ReturnOp.of([copy.result])])
            self._copies[key] = self._add("copy", block, [layout]).sym_name.data
        return CallOp.of([value], [layout], callee=self._copies[key], because=reason)

    def specialize(self, calls: Iterable[CallOp]) -> None:
        """Gives each signature a function of its own, with the types of its calls."""
        groups: dict[Hashable, list[CallOp]] = {}
        for call in calls:
            groups.setdefault(signature_of(call), []).append(call)
        taken: set[FuncOp] = set()
        for group in groups.values():
            if (func := self.of(group[0])) in taken:
                block = func.body.clone().detach_block(0)
                func = self._add(f"{func.sym_name.data}_", block, func.outputs.data)
                for call in group:
                    call.callee = SymbolRefAttr(func.sym_name)
            taken.add(func)
        for call, *_ in groups.values():
            _conform(self.of(call), call)

    def _add(self, stem: str, block: Block, outputs: Sequence[Tensor]) -> FuncOp:
        name = next(name for n in count() if (name := f"{stem}{n}") not in self._functions)
        self._functions[name] = func = FuncOp.get(name, block, outputs)
        self._module.body.block.add_op(func)
        return func


def _conform(func: FuncOp, call: CallOp) -> None:
    """Gives `func` the call's types, and an argument for each operand that it only writes to."""
    block = func.block
    for argument, operand in zip(block.args, call.args):
        if argument.type != operand.type:
            retype(argument, tensor(operand))
    for operand in call.args[len(block.args) :]:
        block.insert_arg(TensorType(tensor(operand)), len(block.args)).name_hint = "out"
    func.outputs = TensorsAttr(tuple(map(tensor, call.results)))
