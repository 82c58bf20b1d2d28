"""Adds an op and a pass to fuser. `smooth.torch_ops` adds the op to torch as well."""

from smooth.ops import squareplus
from smooth.passes import DropIdleReluPass

__all__ = ["DropIdleReluPass", "squareplus"]
