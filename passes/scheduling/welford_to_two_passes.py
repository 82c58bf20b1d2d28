"""Where a row is held on the chip, walking it twice is cheaper than Welford's update.

%mean, %m2 = sched.reduce welford %x over [r]   ->   %mean = sum(%x) / n
                                                     %m2 = sum((%x - %mean)^2)
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.locations import OpT, inherit
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS, CastOp
from fuser.dialects.sched.body import IndexOp, ReduceOp
from fuser.dialects.sched.kernel import kernels_of
from fuser.passes.analysis.facts import Facts
from fuser.passes.heuristics.problem import Problem
from fuser.passes.heuristics.rows import holds_rows


@dataclass(frozen=True)
class WelfordToTwoPassesPass(ModulePass):
    """Find a mean and then a variance, in kernels that hold their rows."""

    name = "welford-to-two-passes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        facts = Facts(op)
        for kernel in kernels_of(op):
            welfords = [r for r in kernel.ops_of(ReduceOp) if r.kind.data == "welford"]
            welfords = [r for r in welfords if not (r.carried or r.partial or r.resumes)]
            if welfords and not kernel.is_scheduled:
                problem = Problem(kernel, facts)
                is_inner = problem.innermost in problem.reduced
                if is_inner and problem.walks_rows_again and holds_rows(problem):
                    count = facts.known.compact(problem.extent(problem.reduced))
                    for welford in welfords:
                        two_passes(welford, count)


def two_passes(op: ReduceOp, count: Expr) -> None:
    def add(new: OpT) -> OpT:
        return Builder(InsertPoint.before(op)).insert(inherit(new, op))

    element, x = Tensor(op.dtype), op.operands[0]
    size = add(CastOp.get(add(IndexOp.of((), [Tensor(DType.i64)], value=count)).result, op.dtype))
    total = add(ReduceOp.of([x], [element], kind="sum", over=op.over))
    mean = add(ELEMENTWISE_OPS["div"].get(total.results[0], size.result)).result
    deviation = add(ELEMENTWISE_OPS["sub"].get(x, mean)).result
    square = add(ELEMENTWISE_OPS["mul"].get(deviation, deviation)).result
    m2 = add(ReduceOp.of([square], [element], kind="sum", over=op.over))
    Rewriter.replace_op(op, (), [mean, m2.results[0]])
