"""Takes one segment out of a module, as a module of its own."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.ir import Block, Operation

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Condition, at_most, symbol
from fuser.dialects.common.tensor import Passing, Tensor, TensorType, tensor
from fuser.dialects.fusion.program import (
    CheckOp,
    FuncOp,
    GuardOp,
    HintOp,
    ReturnOp,
    entry_of,
    functions_of,
)
from fuser.dialects.sched.device import DeviceSpecOp
from fuser.dialects.sched.params import ParamsOp
from fuser.passes.analysis.facts import Facts, names_in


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


class Extractor:
    """Makes a segmented module of one call, with only the facts that bear on it."""

    def __init__(self, module: ModuleOp, facts: Facts) -> None:
        self._facts, self._entry = facts, entry_of(module)
        self._functions = {func.sym_name: func for func in functions_of(module)}
        self._params = [op for op in module.ops if isinstance(op, ParamsOp)]
        self._stated = [op.condition.data for op in module.ops if isinstance(op, GuardOp | CheckOp)]

    def extract(self, call: Operation) -> ModuleOp:
        name = call.properties["callee"]
        assert isinstance(name, SymbolRefAttr)
        callee, entry = self._functions[name.root_reference].clone(), self._entry_for(call)
        symbols = (names_in(callee) | names_in(entry)) & self._facts.hints.keys()
        symbols -= self._facts.batches.by_symbol.keys()
        conditions = self._conditions_on(symbols)
        symbols = symbols.union(*(each.expr.names for each in conditions))
        for scalar in take_as_scalars(entry, symbols):
            # A scalar may be negative, but what it stands for here may not.
            if self._facts.known.proves(is_natural := at_most(0, symbol(scalar))):
                conditions.append(is_natural)
        hints = {each: self._facts.hints[each] for each in sorted(symbols)}
        return ModuleOp(
            [
                DeviceSpecOp.get(self._facts.device),
                *([HintOp.get(hints, self._facts.steps)] if hints else []),
                *(GuardOp.of(condition=each) for each in conditions),
                *(op.clone() for op in self._params if op.kernel == name),
                entry,
                callee,
            ]
        )

    def _entry_for(self, call: Operation) -> FuncOp:
        block = Block(arg_types=call.operand_types)
        copy = call.clone()
        copy.operands = block.args
        for result in copy.results:
            result.name_hint = None
        block.add_ops([copy, ReturnOp.of(copy.results)])
        return FuncOp.get(self._entry.sym_name.data, block, map(tensor, call.results))

    def _conditions_on(self, symbols: set[str]) -> list[Condition]:
        """Those that mention `symbols`, or the symbols that these are tied to."""
        while True:
            found = [each for each in self._stated if each.expr.names & symbols]
            reached = symbols.union(*(each.expr.names for each in found))
            if reached == symbols:
                return found
            symbols = reached
