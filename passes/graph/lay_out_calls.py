"""Gives attention's results the stride order of its operands, as torch does.

    %q: f16[b, h, s, d] strides [s*h*d, d, h*d, 1]
    %out, ... = fusion.library sdpfa_fwd %q, ... : f16[b, h, s, d] strides [s*h*d, d, h*d, 1], ...

Heads that were split off by a view are then merged by a view too, with no copy in between.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fuser.dialects.common.base import retype
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.program import FuncOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass
from fuser.passes.graph.layouts import Layouts

# For each of a function's leading results, the operand that it follows.
_FOLLOWED = {"sdpfa_fwd": (0,), "sdpfa_bwd": (1, 2, 3)}


@dataclass(frozen=True)
class LayOutCallsPass(GraphPass):
    """Give the results of attention the stride order of its operands."""

    name = "lay-out-calls"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        for op in func.block.ops:
            if isinstance(op, LibraryOp) and op.function.data in _FOLLOWED:
                layouts = Layouts(func, facts)
                for result, position in zip(op.results, _FOLLOWED[op.function.data]):
                    type_ = tensor(result)
                    dims = layouts.dims_in_memory(op.args[position])
                    if type_.strides is None and dims != sorted(dims) and len(dims) == type_.rank:
                        retype(result, replace(type_, strides=type_.dense_strides(dims)))
