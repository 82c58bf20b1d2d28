"""Writes a batch out as what it stands for: one call or launch for each of its entries."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.base import map_exprs, retype
from fuser.dialects.common.batch import BatchEntry, Batches, by_entry
from fuser.dialects.common.tensor import Passing, Tensor, tensor
from fuser.dialects.fusion.ops import ConstantOp
from fuser.dialects.fusion.program import AliasOp, CallOp, FuncOp, callee_of, entry_of
from fuser.dialects.sched.kernel import KernelOp, LaunchOp


def without_batches(module: ModuleOp) -> ModuleOp:
    """A module to evaluate. The given one stays as it is."""
    if not Batches(module).by_callee:
        return module
    module = module.clone()
    for op in list(entry_of(module).block.ops):
        if isinstance(op, CallOp | LaunchOp) and op.batch:
            entries = op.batch.data
            shares = (by_entry(values, len(entries)) for values in (op.args, op.results))
            results = [new for row in zip(entries, *shares) for new in _write_out(module, op, *row)]
            Rewriter.replace_op(op, [], results)
    return module


def _write_out(
    module: ModuleOp,
    batch: CallOp | LaunchOp,
    entry: BatchEntry,
    operands: Sequence[SSAValue],
    results: Sequence[SSAValue],
) -> list[SSAValue]:
    def add(op: Operation) -> Sequence[SSAValue]:
        Rewriter.insert_op(op, InsertPoint.before(batch))
        return op.results

    def viewed(value: SSAValue, type_: Tensor) -> SSAValue:
        is_as_wanted = tensor(value) == type_ or type_.passing is not Passing.MEMORY
        return value if is_as_wanted else add(AliasOp.of([value], [type_]))[0]

    callee = _specialized(module, batch, entry)
    constants = [add(ConstantOp.get(each.number, each.dtype))[0] for each in entry.constants]
    name, args = callee.sym_name.data, [*constants, *operands]
    if isinstance(callee, KernelOp):  # It reaches the memory of its arguments by addresses.
        for parameter, operand in zip(callee.block.args[len(constants) :], operands):
            retype(parameter, tensor(operand))
        return [*add(LaunchOp.of(args, callee=name))]
    call = CallOp.of([*map(viewed, args, callee.inputs)], callee.outputs.data, callee=name)
    return [*map(viewed, add(call), map(tensor, results))]


def _specialized(
    module: ModuleOp, batch: CallOp | LaunchOp, entry: BatchEntry
) -> FuncOp | KernelOp:
    general = callee_of(batch, batch.callee)
    assert isinstance(general, FuncOp | KernelOp)
    callee = general.clone()
    callee.sym_name = StringAttr(f"{general.sym_name.data}.{len(module.ops)}")
    for op in callee.walk():
        map_exprs(op, entry.substitute)
    module.body.block.add_op(callee)
    return callee
