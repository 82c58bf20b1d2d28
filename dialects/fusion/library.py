"""Ops that the host runs through torch, between kernels."""

from __future__ import annotations

import json
from typing import Any, ClassVar, NamedTuple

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
from xdsl.utils.exceptions import VerifyException

from fuser.dialects.common.attributes import ExprsAttr, NameAttr
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.tensor import Passing, TensorType, tensor
from fuser.dialects.fusion.program import AliasOp, ReturnOp, agrees

KEYWORDS = "keywords"
"""The option that names the trailing operands."""


class Signature(NamedTuple):
    operands: int
    results: int = 1
    required: str = ""
    optional: str = ""
    """Each name here and in `required` is given as an option, or as a named operand."""
    sizes: int = 0


_ATTENTION = "dropout_p is_causal scale"
LIBRARY = {
    "matmul": Signature(2),
    "linear": Signature(2, optional="bias"),
    "grouped_mm": Signature(3),
    "sdpfa_fwd": Signature(3, results=4, optional=f"bias mask {_ATTENTION} draw"),
    "sdpfa_bwd": Signature(8, results=3, optional=_ATTENTION),
    "sort": Signature(1, results=2, required="dim descending"),
    "argsort": Signature(1, required="dim descending stable"),
    "topk": Signature(1, results=2, required="dim largest sorted", sizes=1),
    **dict.fromkeys(("cumsum", "cumprod", "cummin", "cummax"), Signature(1, required="dim")),
    "scatter": Signature(3, required="dim"),
    "index_put_accumulate": Signature(3),
    "philox_state": Signature(0, optional="draws"),
    "refuse": Signature(0, required="message"),
}


@irdl_op_definition
class LibraryOp(ClauseOp):
    """Calls a library function. The results have the layouts that their types say.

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

    def verify_(self) -> None:
        name = self.function.data
        require(
            name in LIBRARY, f"there is no function {name}; expected one of {', '.join(LIBRARY)}"
        )
        signature, constants = LIBRARY[name], self.constants
        named = constants.pop(KEYWORDS, [])
        require(isinstance(named, list), f"the option {KEYWORDS} must be a list of names")
        given, required = {*constants, *map(str, named)}, set(signature.required.split())
        unknown = given - required - set(signature.optional.split())
        require(not unknown, f"{name} has no option {', '.join(sorted(unknown))}")
        require(required <= given, f"{name} needs the option {', '.join(sorted(required - given))}")
        for what, count, wanted in (
            ("operands", len(self.operands), signature.operands + len(named)),
            ("results", len(self.results), signature.results),
            ("sizes", len(self.sizes.data) if self.sizes else 0, signature.sizes),
        ):
            require(count == wanted, f"expected {wanted} {what} for {name}, got {count}")

    @property
    def constants(self) -> dict[str, Any]:
        try:
            options: dict[str, Any] = json.loads(self.options.data) if self.options else {}
        except ValueError as error:
            raise VerifyException(f"the options are not JSON: {error}") from None
        require(isinstance(options, dict), "the options must be a JSON object")
        return options


@irdl_op_definition
class UpdateOp(ClauseOp):
    """Gives an input its final value, and gives that input. All other ops see the old value.

    `bufferize` drops it where a kernel can write to the input itself. Otherwise it is a copy.
    """

    name = "fusion.update"
    target = operand_def(TensorType)
    value = operand_def(TensorType)
    because = opt_prop_def(StringAttr)
    """Why `bufferize` left the copy."""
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
            all(isinstance(use.operation, ReturnOp | AliasOp) for use in self.result.uses),
            "the result can only be returned or aliased",
        )
