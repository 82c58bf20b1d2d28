"""What a pass gives when it moves a part of a kernel into another."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fuser.dialects.sched.kernel import KernelOp


class Companion(NamedTuple):
    """A kernel that is launched beside another, with some of that one's arguments."""

    kernel: KernelOp
    arguments: Sequence[SSAValue]
