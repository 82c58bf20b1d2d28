"""Which names an expression may use. No op can check that alone: the entry binds the symbols."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation

from fuser.dialects.common.base import exprs_of
from fuser.dialects.common.batch import Batches
from fuser.dialects.fusion.program import functions_of, named_sizes
from fuser.dialects.sched.body import SubscriptOp
from fuser.dialects.sched.groups import GroupOp
from fuser.dialects.sched.kernel import KernelOp


def scope_errors(module: ModuleOp) -> Iterator[tuple[Operation, str]]:
    """The ops that misuse a name, and how. A module without an entry leaves its symbols open."""
    entry = next(iter(functions_of(module)), None)
    if entry is None:
        return
    symbols = {name for source in entry.inputs for expr in source.exprs() for name in expr.names}
    symbols |= named_sizes(module).keys()
    batches = Batches(module)
    if hidden := symbols & batches.by_symbol.keys():
        yield entry, f"{min(hidden)} is a symbol already, so a batch cannot bind it"
    for outer in module.ops:
        if outer is entry or isinstance(outer, gpu.ModuleOp):  # the entry checks itself
            continue
        visible = symbols | _bound_by_batches(outer, batches)
        own: set[str] = set()
        if isinstance(outer, KernelOp):
            naming = (op for op in outer.block.ops if isinstance(op, SubscriptOp | GroupOp))
            own = outer.nest().names | {op.named.data for op in naming}
            own |= outer.extents.keys()
            if hidden := own & visible:
                yield outer, f"{min(hidden)} is a symbol already; choose another name"
        for op in outer.walk():
            used = {name for expr in exprs_of(op) for name in expr.names} - visible
            if unknown := used if op is outer else used - own:
                yield op, f"no size, stride or scalar of the entry's arguments binds {min(unknown)}"


def _bound_by_batches(op: Operation, batches: Batches) -> set[str]:
    """A callee sees the symbols that all of its batches bind, and a guard sees those of any."""
    name = op.properties.get("sym_name")
    if not isinstance(name, StringAttr):
        return set(batches.by_symbol)
    bound = [set(batch.symbols) for batch in batches.by_callee.get(name.data, ())]
    return set.intersection(*bound) if bound else set()
