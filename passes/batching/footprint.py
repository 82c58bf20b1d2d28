"""How many bytes are live at each step of the host."""

from __future__ import annotations

from collections import Counter

from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import AliasOp, CallOp, DonatedOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.buffers.sharing import has_own_memory, is_lent


class Footprint:
    """Bytes count from those that are live when the function starts."""

    def __init__(self, host: Block, facts: Facts) -> None:
        self._facts = facts
        self._owners: dict[SSAValue, SSAValue] = {}
        last_reader: dict[SSAValue, Operation] = {}
        lent: set[SSAValue] = set()
        for op in host.ops:
            if isinstance(op, AliasOp):
                self._owners[op.result] = self.owner(op.base)
            elif isinstance(op, CallOp | OpaqueOp):
                self._owners |= {new: self.owner(op.args[p]) for p, new in op.ties.items()}
            last_reader |= dict.fromkeys(map(self.owner, (*op.operands, *op.results)), op)
            lent.update(self.owner(v) for v in op.results if any(map(is_lent, v.uses)))
        owns_inputs = any(isinstance(op, DonatedOp) for op in facts.module.ops)
        self.freed: Counter[Operation] = Counter()
        for value, op in last_reader.items():
            is_ours = owns_inputs if value.owner is host else has_own_memory(value.owner)  # type: ignore[arg-type]
            if is_ours and value not in lent:
                self.freed[op] += self.bytes_of(value)
        self.live: dict[Operation, int] = {}
        """While the step runs."""
        total = 0
        for op in host.ops:
            self.live[op] = total = total + self.allocated(op)
            total -= self.freed[op]
        self.peak = max(self.live.values())

    def allocated(self, op: Operation) -> int:
        return sum(self.bytes_of(new) for new in op.results if new not in self._owners)

    def owner(self, value: SSAValue) -> SSAValue:
        """The value that was allocated, if this one has no memory of its own."""
        return self._owners.get(value, value)

    def bytes_of(self, value: SSAValue) -> int:
        """Single numbers are not worth counting."""
        type_ = tensor(value)
        if type_.passing is not Passing.MEMORY or type_.numel == 1:
            return 0
        return self._facts.estimate(type_.stored_bytes)
