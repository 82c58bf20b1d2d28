"""Which names an expression may use. No op can check that alone: the entry binds the symbols."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from fuser.dialects.common.base import exprs_of
from fuser.dialects.fusion.program import functions_of, named_sizes
from fuser.dialects.sched.body import SubscriptOp
from fuser.dialects.sched.kernel import KernelOp


def scope_errors(module: ModuleOp) -> Iterator[tuple[Operation, str]]:
    """The ops that misuse a name, and how. A module without an entry leaves its symbols open."""
    entry = next(iter(functions_of(module)), None)
    if entry is None:
        return
    symbols = {name for source in entry.inputs for expr in source.exprs() for name in expr.names}
    symbols |= named_sizes(module).keys()
    for outer in module.ops:
        if outer is entry or isinstance(outer, gpu.ModuleOp):  # the entry checks itself
            continue
        own: set[str] = set()
        if isinstance(outer, KernelOp):
            own = outer.nest().names | {op.named.data for op in outer.ops_of(SubscriptOp)}
            if hidden := own & symbols:
                yield outer, f"{min(hidden)} is a symbol already; choose another name"
        for op in outer.walk():
            used = {name for expr in exprs_of(op) for name in expr.names} - symbols
            if unknown := used if op is outer else used - own:
                yield op, f"no size, stride or scalar of the entry's arguments binds {min(unknown)}"
