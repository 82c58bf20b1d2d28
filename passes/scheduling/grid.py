"""What reductions and scans across the grid share: further launches, with workspaces between."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fuser.dialects.common.attributes import CountsAttr
from fuser.dialects.common.batch import by_entry, entries_of
from fuser.dialects.common.expr import ONE
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.program import AllocOp, entry_of
from fuser.dialects.sched.body import RowOp
from fuser.dialects.sched.kernel import KernelOp, LaunchOp
from fuser.dialects.sched.schedule import Binding, LoopsAttr, LoopsOp, SplitOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.companion import Companion as Companion


def split_whole_axes(kernel: KernelOp, facts: Facts) -> None:
    """Renames each reduced axis that is bound to the grid, by a split of 1. A workspace that was
    indexed by the axis itself would count as varying along the row."""
    reduced = {axis for op in kernel.ops_of(RowOp) for axis in op.axes}
    for loops in kernel.ops_of(LoopsOp):
        taken = kernel.nest().names
        order: list[tuple[str, Binding]] = []
        for name, binding in loops.order.data:
            if binding is Binding.GRID and name in reduced:
                parts = facts.fresh(f"{name}_grid", taken), facts.fresh(f"{name}_once", taken)
                kernel.block.insert_op_before(SplitOp.of(loop=name, by=ONE, into=parts), loops)
                order += (parts[0], binding), (parts[1], Binding.UNROLL)
            else:
                order.append((name, binding))
        loops.order = LoopsAttr(tuple(order))


def add_launches(
    kernel: KernelOp,
    original_count: int,
    facts: Facts,
    *,
    before: Sequence[Companion] = (),
    after: Sequence[Companion] = (),
    drops: Sequence[SSAValue] = (),
) -> None:
    """Allocates the kernel's arguments from `original_count` on for each of its launches, and puts
    those of the companions around it. The kernel `drops` the workspaces that only they use."""
    arguments = kernel.block.args
    own = Companion(kernel, [argument for argument in arguments if argument not in drops])
    for launch in list(entry_of(facts.module).block.ops):
        if isinstance(launch, LaunchOp) and launch.callee.root_reference == kernel.sym_name:
            entries, allocs = entries_of(launch), list[AllocOp]()
            passed: list[dict[SSAValue, SSAValue]] = []
            for entry, given in zip(entries, by_entry(launch.args, len(entries))):
                types = (
                    tensor(each).map_exprs(entry.substitute) for each in arguments[original_count:]
                )
                allocs += (new := [AllocOp.of((), [type_]) for type_ in types])
                operands = [*given, *(alloc.result for alloc in new)]
                passed.append(dict(zip(arguments[len(entry.constants) :], operands)))
            launches = [_launch(each, launch, arguments, passed) for each in (*before, own, *after)]
            Rewriter.replace_op(launch, [*allocs, *launches])
    _erase_arguments(kernel, drops)


def _erase_arguments(kernel: KernelOp, drops: Sequence[SSAValue]) -> None:
    settled = [argument for argument in kernel.settled_arguments if argument not in drops]
    for argument in [argument for argument in kernel.block.args if argument in drops]:
        kernel.block.erase_arg(argument)
    if kernel.settled:
        kernel.settled = CountsAttr(tuple(map(kernel.block.args.index, settled)))


def _launch(
    companion: Companion,
    like: LaunchOp,
    arguments: Sequence[SSAValue],
    passed: Sequence[dict[SSAValue, SSAValue]],
) -> LaunchOp:
    """`passed` has the operands of each entry. The other `arguments` are its constants."""
    taken = companion.arguments
    operands = [given[argument] for given in passed for argument in taken if argument in given]
    supplied = [arguments.index(argument) for argument in taken if argument not in passed[0]]
    entries = [
        replace(entry, constants=tuple(entry.constants[index] for index in supplied))
        for entry in entries_of(like)
    ]
    batch = entries if like.batch else None
    return inherit(LaunchOp.of(operands, callee=companion.kernel.sym_name.data, batch=batch), like)
