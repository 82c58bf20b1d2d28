"""Ops that the host runs through torch, between kernels."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import BlockArgument
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from fuser.dialects.attributes import ExprsAttr, NameAttr
from fuser.dialects.base import ClauseOp, require
from fuser.dialects.fusion.program import ReturnOp, agrees
from fuser.dialects.tensor import Passing, TensorType, tensor


@irdl_op_definition
class LibraryOp(ClauseOp):
    """Calls a function of `runtime/library.py`. The results have the layouts that their types say.

    `sizes` are integers that depend on the symbols, and `options` is a JSON object of constants.
    """

    name = "fusion.library"
    LEADING: ClassVar = "function"
    function = prop_def(NameAttr)
    args = var_operand_def(TensorType)
    sizes = opt_prop_def(ExprsAttr)
    options = opt_prop_def(StringAttr)
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure())


@irdl_op_definition
class UpdateOp(ClauseOp):
    """Overwrites an input once everything else has been computed, and gives that input."""

    name = "fusion.update"
    target = operand_def(TensorType)
    value = operand_def(TensorType)
    result = result_def(TensorType)

    def verify_(self) -> None:
        target, value = tensor(self.target), tensor(self.value)
        require(
            isinstance(self.target, BlockArgument) and target.passing is Passing.MEMORY,
            "the target must be an input in memory",
        )
        require(not target.expanded, "the elements of an expanded input cannot be written apart")
        require(agrees(target, value), f"cannot write {value.logical()} to {target.logical()}")
        require(tensor(self.result) == target, "the result must have the target's type")
        require(
            all(isinstance(use.operation, ReturnOp) for use in self.result.uses),
            "the result can only be returned",
        )
