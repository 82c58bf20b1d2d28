"""A call to an operator of torch's that the compiler does not look into."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import OpResult
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, var_operand_def, var_result_def
from xdsl.utils.exceptions import VerifyException

from fuser.dialects.common.attributes import CountsAttr, ExprsAttr
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.tensor import Passing, TensorType, tensor
from fuser.dialects.fusion.arguments import Operand, Size, parse_arguments


@irdl_op_definition
class OpaqueOp(ClauseOp):
    """`%y = fusion.opaque "aten.mm.default" %a, %b arguments "x0, x1" : f32[m, n] strides [n, 1]`

    The results have the layouts that their types say. Opaque calls keep their order among
    themselves, and none is dropped. The clauses state all else that a pass has to know.
    """

    name = "fusion.opaque"
    LEADING: ClassVar = "operator"
    MAY_HAVE_NO_RESULTS: ClassVar = True
    operator = prop_def(StringAttr)
    args = var_operand_def(TensorType)
    sizes = opt_prop_def(ExprsAttr)
    arguments = prop_def(StringAttr)
    unpacks = opt_prop_def(UnitAttr)
    """The operator returns a sequence, and each of its items is a result."""
    into = opt_prop_def(CountsAttr)
    """The operands that the operator overwrites. The last results are their new values."""
    shares = opt_prop_def(CountsAttr)
    """The operands whose memory stays in use through the results or elsewhere, as with a view or a
    collective. With this clause, even an empty one, the results' memory may be someone else's."""
    fence = opt_prop_def(UnitAttr)
    """The operator has effects that the IR does not show, so no op moves across it."""
    outputs = var_result_def(TensorType)

    @property
    def ties(self) -> dict[int, OpResult]:
        """For the position of each overwritten operand, the result that is its new value."""
        positions = self.into.data if self.into else ()
        return dict(zip(positions, self.results[len(self.results) - len(positions) :]))

    @property
    def lent(self) -> tuple[int, ...]:
        """The positions of the operands whose memory stays in use after the call."""
        return self.shares.data if self.shares else ()

    def verify_(self) -> None:
        try:
            leaves = list(parse_arguments(self.arguments.data).leaves())
        except ValueError as error:
            raise VerifyException(str(error)) from None
        sizes = self.sizes.data if self.sizes else ()
        for what, kind, count in (
            ("operands", Operand, len(self.args)),
            ("sizes", Size, len(sizes)),
        ):
            used = {leaf.position for leaf in leaves if isinstance(leaf, kind)}
            require(used == set(range(count)), f"the arguments must name the {count} {what}")
        for clause in (self.into, self.shares):
            positions = clause.data if clause else ()
            require(len(set(positions)) == len(positions), "an operand is listed twice")
            require(all(p < len(self.args) for p in positions), "a clause names no operand")
        written = len(self.into.data) if self.into else 0
        require(written <= len(self.results), "expected a result for each overwritten operand")
        is_single = len(self.results) - written <= 1
        require(is_single or self.unpacks, "an operator with several results needs `unpacks`")
        for position, result in self.ties.items():
            old = tensor(self.args[position])
            require(old.passing is Passing.MEMORY, f"operand {position} is not in memory")
            require(tensor(result) == old, f"the new value of operand {position} must be a {old}")
