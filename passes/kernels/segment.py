"""What a kernel is made from."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import GraphOp


@dataclass(frozen=True)
class Segment:
    ops: list[GraphOp]
    """In an order where definitions precede uses."""
    inputs: dict[SSAValue, Tensor]
    outputs: list[tuple[SSAValue, Tensor]]
    """Like the inputs, each with its layout in memory."""


class Unfusable(Exception):
    """The ops of a segment cannot share a kernel. The message says why."""
