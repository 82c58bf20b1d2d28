"""A prologue is the ops that compute a factor of a product from what the kernel loads."""

from __future__ import annotations

from xdsl.ir import Operation

from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import ContractOp, LoadOp, SubscriptOp
from fuser.dialects.sched.dataflow import Dataflow, producer


def behind(op: ContractOp, flow: Dataflow) -> list[Operation]:
    """Its factors, and all that they are computed from."""
    return flow.needed_for(map(producer, op.factors))


def prologue_of(op: ContractOp, flow: Dataflow) -> list[Operation]:
    computed = (each for each in map(producer, op.factors) if not isinstance(each, LoadOp))
    return flow.needed_for(computed)


def tiles_of(op: ContractOp, flow: Dataflow) -> list[LoadOp]:
    """The loads that reach a block as tiles: the factors, or the matrices behind them."""
    loads = (each for each in behind(op, flow) if isinstance(each, LoadOp))
    factors = set(map(producer, op.factors))
    return [k for k in loads if k in factors or (op.axis in k.at.data.names and flow.domain[k])]


def prologue_objection(op: ContractOp, flow: Dataflow, row_axis: str) -> str | None:
    """Why the threads cannot compute the factor along the rows in their registers, if need be."""
    if not (prologue := prologue_of(op, flow)):
        return None
    if any(row_axis not in flow.domain[k] for k in map(producer, op.factors) if k in prologue):
        return "only the factor along the rows can be computed"
    sources = [load for load in tiles_of(op, flow) if load in prologue]
    if not sources or any(tensor(load.result).dtype.itemsize > 2 for load in sources):
        return "a computed factor must come from matrices of 8 or 16 bits"
    if tensor(op.factors[0]).dtype.itemsize != 2:
        return "a computed factor must have 16 bits"
    is_plain = not any(isinstance(k, SubscriptOp | ContractOp) or flow.stage[k] for k in prologue)
    return None if is_plain else "a computed factor may come only from pointwise ops"
