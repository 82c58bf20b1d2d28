"""Takes one segment out of a module, as a module of its own."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import symbol
from fuser.dialects.common.tensor import Passing, Tensor, TensorType
from fuser.dialects.fusion.program import FuncOp, entry_of
from fuser.passes.analysis.facts import names_in


def standalone(module: ModuleOp, segment: FuncOp) -> ModuleOp:
    """A copy of `segment` under the module's facts.

    The symbols that the segment's arguments do not bind follow them, as integer scalars.
    """
    facts = [op.clone() for op in module.ops if not op.regions]
    func = segment.clone()
    take_as_scalars(func, names_in(entry_of(module)))
    return ModuleOp([*facts, func])


def take_as_scalars(func: FuncOp, symbols: set[str]) -> list[str]:
    """Appends an argument for each of `symbols` that no argument binds yet, and returns those."""
    unbound = sorted(symbols - {expr.name for kind in func.inputs for expr in kind.exprs()})
    for name in unbound:
        scalar = Tensor(DType.i64, passing=Passing.SCALAR, binds=symbol(name))
        func.block.insert_arg(TensorType(scalar), len(func.block.args)).name_hint = name
    return unbound
