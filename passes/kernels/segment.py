"""What a kernel is made from."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.fusion.program import FuncOp
from fuser.dialects.fusion.writes import ScatterOp


@dataclass(frozen=True)
class Segment:
    ops: list[GraphOp]
    """In an order where definitions precede uses."""
    inputs: dict[SSAValue, Tensor]
    outputs: list[tuple[SSAValue, Tensor]]
    """Like the inputs, each with its layout in memory."""

    @staticmethod
    def of(func: FuncOp) -> Segment:
        *body, end = func.block.ops
        ops = []
        for op in body:
            if not isinstance(op, GraphOp):
                raise PassFailedException(f"{op.name} cannot be part of a kernel")
            ops.append(op)
        inputs: dict[SSAValue, Tensor] = {arg: tensor(arg) for arg in func.block.args}
        return Segment(ops, inputs, list(zip(end.operands, func.outputs.data)))

    def scatter_of(self, output: SSAValue) -> ScatterOp | None:
        """The scatter of this segment that gives `output`, if one does."""
        owner = output.owner
        return owner if isinstance(owner, ScatterOp) and output not in self.inputs else None


class Unfusable(Exception):
    """The ops of a segment cannot share a kernel. The message says why."""
