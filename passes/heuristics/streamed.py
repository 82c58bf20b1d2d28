"""Recognises a kernel that multiplies a matrix by a few rows, and so is bound by that matrix."""

from __future__ import annotations

from functools import cached_property
from math import ceil

from xdsl.ir import Operation

from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp, ElementwiseOp
from fuser.dialects.sched.body import LoadOp, ReduceOp
from fuser.dialects.sched.dataflow import Axes, producer
from fuser.passes.analysis.instructions import instructions_of
from fuser.passes.heuristics.problem import Problem
from fuser.passes.heuristics.tiling import Dimension

_MAX_PACKED = 16


class StreamedProduct:
    """What the kernel loads and computes of the other factor is its *prologue*."""

    def __init__(self, problem: Problem) -> None:
        self.problem, flow = problem, problem.flow
        self.sums = [op for op in flow.reductions if flow.domain[op] == flow.space]

    @staticmethod
    def of(problem: Problem) -> StreamedProduct | None:
        """None unless the kernel walks its rows only for products, and for a norm before them."""
        product, flow = StreamedProduct(problem), problem.flow
        if not product.sums or flow.carried or flow.nested or flow.is_ordered:
            return None
        if problem.has_bulk_stores or not product.matrix_axes > set(problem.paired):
            return None
        last = flow.row_stages[-1]
        others = (op for op in flow.row_sinks if op not in product.sums)
        is_product = (
            len({access.axes for access in problem.bulk_loads}) == 1
            and all(flow.stage[op] == last and product._multiplies(op) for op in product.sums)
            and all(isinstance(op, ReduceOp) and last and op in product.prologue for op in others)
        )
        return product if is_product else None

    def _multiplies(self, op: ReduceOp) -> bool:
        """Whether `op` sums a value of the prologue times an element of a matrix. With one row, a
        matrix that is computed from several tensors is rather a gradient, and no product."""
        if not op.is_product:
            return False
        needed = self.problem.flow.needed_for([op])
        loads = (access.op for access in self.problem.bulk_loads if access.op in needed)
        tensors = {None if load.conditions else load.buffer for load in loads}  # a cat counts once
        factors = producer(op.operands[0]).operands
        is_matrix = len(tensors) == 1 or bool(self.row_axes)
        return is_matrix and any(factor.owner in self.prologue for factor in factors)

    @cached_property
    def matrix_axes(self) -> Axes:
        """Those that run across the rows of the matrix."""
        return self.problem.bulk_accesses[0].axes.intersection(self.problem.kept)

    @cached_property
    def row_axes(self) -> list[str]:
        """Those that run across the rows of the other factor, and that the matrix lacks."""
        return [axis for axis in self.problem.kept if axis not in self.matrix_axes]

    @property
    def is_inner(self) -> bool:
        """Whether the elements of a sum lie next to each other in the matrix."""
        return self.problem.innermost in self.problem.reduced

    @property
    def has_plain_weights(self) -> bool:
        """Whether they are stored as floats of at least 16 bits, and so need no decoding."""
        dtypes = (tensor(access.op.buffer).dtype for access in self.problem.bulk_loads)
        return all(dtype.is_float and dtype.itemsize > 1 for dtype in dtypes)

    @property
    def elements(self) -> Expr:
        """Those of one matrix."""
        return self.problem.extent(list(self.problem.bulk_accesses[0].axes))

    @cached_property
    def prologue(self) -> list[Operation]:
        """The ops that run along a row of the matrix, and are the same for several of its rows."""
        flow, across = self.problem.flow, self.matrix_axes
        return [
            op for op in flow.ops if flow.domain[op] & flow.reduced and across - flow.domain[op]
        ]

    @property
    def prologue_instructions(self) -> int:
        return sum(map(_instructions, self.prologue))

    @cached_property
    def _packed_axes(self) -> list[str]:
        """Packed weights lack the axes that count the values in a word."""
        addressed = {name for access in self.problem.bulk_loads for name in access.address.names}
        return [axis for axis in self.problem.reduced if axis not in addressed]

    @property
    def is_packed(self) -> bool:
        return bool(self._packed_axes)

    @property
    def pairing(self) -> list[Dimension]:
        """The axis between results that the epilogue needs together, unrolled, if there is one."""
        return [Dimension([axis], unroll=2, rest=None) for axis in self.problem.paired]

    @property
    def matrices(self) -> int:
        """How many a thread takes rows from. The two sides of a pair count as two."""
        return len(self.sums) << len(self.problem.paired)

    def packing(self) -> list[Dimension] | None:
        """Those axes, unrolled. None if they are too long."""
        dimensions = []
        for axis in self._packed_axes:
            count = self.problem.bucket(self.problem.axes[axis], range(1, _MAX_PACKED + 1))
            if count is None:
                return None
            dimensions.append(Dimension([axis], unroll=count, rest=None))
        return dimensions


def _instructions(op: Operation) -> int:
    if isinstance(op, ElementwiseOp):
        return ceil(instructions_of(op))
    if isinstance(op, CastOp):
        return int(not isinstance(op.input.owner, LoadOp))  # any factor is widened
    return int(isinstance(op, ReduceOp))
