"""Finds the values that may be computed to a few ulp of f32 and no better."""

from __future__ import annotations

from xdsl.ir import Operation

from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp, ElementwiseOp, WhereOp
from fuser.dialects.sched.body import FoldOp, StoreOp
from fuser.dialects.sched.chain_ops import SoftmaxOp
from fuser.dialects.sched.dataflow import Dataflow
from fuser.dialects.sched.partners import PartnerOp

# These turn a tiny error into a large one.
_STEPS = {"ceil", "floor", "trunc", "round", "frac", "sign", "fmod", "remainder", "nextafter"}


def approximable_ops(flow: Dataflow) -> set[Operation]:
    """The ops whose results are rounded to 16 bits or fewer, by smooth steps, wherever they go."""
    exact: set[Operation] = set()
    for op in reversed(flow.ops):
        if not _rounds_to_narrow(op) and (op in exact or not _passes_errors_on(op)):
            exact.update(flow.producers[op])
    return set(flow.ops) - exact


def _rounds_to_narrow(op: Operation) -> bool:
    is_cast = isinstance(op, CastOp) and op.type.dtype.is_narrow_float
    return is_cast or isinstance(op, SoftmaxOp)  # it only serves weights, which are rounded


def _passes_errors_on(op: Operation) -> bool:
    if isinstance(op, StoreOp):
        return tensor(op.value).dtype.is_narrow_float
    if isinstance(op, ElementwiseOp) and op.ROW.name in _STEPS:
        return False
    is_smooth = isinstance(op, ElementwiseOp | CastOp | WhereOp | FoldOp | PartnerOp)
    return is_smooth and all(tensor(result).dtype.is_float for result in op.results)
