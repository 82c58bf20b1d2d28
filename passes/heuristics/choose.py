"""Which heuristic takes a kernel."""

from __future__ import annotations

from xdsl.utils.exceptions import PassFailedException

from fuser.passes.heuristics import columns, matvec, ordered, rows
from fuser.passes.heuristics.crossed import sharing_sectors
from fuser.passes.heuristics.inner_outer import inner_outer
from fuser.passes.heuristics.nested import nested
from fuser.passes.heuristics.pointwise import pointwise
from fuser.passes.heuristics.problem import Problem, state_bytes_of
from fuser.passes.heuristics.ranges import ranges
from fuser.passes.heuristics.tiling import Tiling
from fuser.passes.heuristics.transpose import Transpose, transpose

Choice = Tiling | Transpose

# A column's accumulator takes a register for each element of a vector, and up to 4 KiB of shared
# memory.
_MAX_COLUMN_STATE_BYTES = 32


def choose(problem: Problem) -> Choice:
    if problem.flow.range_reductions:
        return ranges(problem)
    if not problem.reduced:
        return transpose(problem) or pointwise(problem)
    if problem.flow.is_ordered:
        return ordered.ordered(problem)
    if problem.flow.carried:
        if tiling := inner_outer(problem):
            return tiling
        raise PassFailedException("no heuristic can carry these reductions across the rows")
    if problem.flow.nested:
        if tiling := nested(problem):
            return tiling
        raise PassFailedException("no heuristic takes this nested reduction")
    if tiling := matvec.matvec(problem):
        return tiling
    is_inner = problem.innermost in problem.reduced
    # Segmentation asked this in a trial. Its guards keep the kernel from sizes that want a cut.
    (rows if is_inner else columns).fills_device(problem)
    return sharing_sectors(problem, rows.rows(problem)) if is_inner else columns.columns(problem)


def reads_rows_again(problem: Problem) -> bool:
    """Whether a later stage would fetch its rows from memory, as a kernel of its own would."""
    flow = problem.flow
    if not problem.walks_rows_again or flow.carried or flow.nested or matvec.matvec(problem):
        return False
    return problem.innermost in problem.reduced and not rows.holds_rows(problem)


def objection(problem: Problem) -> str | None:
    """Why the ops should rather be several kernels, if they should."""
    flow = problem.flow
    if not problem.reduced:
        return None
    if matvec.matvec(problem):
        return None
    if problem.paired:
        return "a reduction's result is used outside its own row"
    if flow.nested:
        return None if nested(problem) else "a block cannot hold all that the two reductions span"
    for op in flow.reductions:
        if flow.domain[op] != flow.space and not op.carried:
            return "a smaller reduction would be repeated for each row"
    if flow.is_ordered:
        return ordered.objection(problem)
    is_inner = problem.innermost in problem.reduced
    by_column = (op for op in flow.reductions if op.carried or not is_inner)
    if state_bytes_of(by_column) > _MAX_COLUMN_STATE_BYTES:
        return "the columns have too many accumulators"
    if flow.carried:
        if all(flow.domain[op] != flow.space for op in flow.reductions if op.carried):
            return "a loop over the rows would save only one value for each row"
        if _carries_other_loads(problem):
            return "the rows and the columns would read different tensors"
        return None if inner_outer(problem) else "the columns' partial results do not fit"
    heuristic = rows if is_inner else columns
    if not heuristic.fills_device(problem):
        return "the rows are too few or too long for a block"
    return None


def _carries_other_loads(problem: Problem) -> bool:
    """Whether the column sums read a large tensor, and none that the rows read."""
    flow, bulk = problem.flow, {access.op for access in problem.bulk_loads}
    by_columns = bulk.intersection(flow.needed_for(op for op in flow.reductions if op.carried))
    by_rows = flow.needed_for(op for op in flow.reductions if not op.carried)
    return bool(by_columns) and by_columns.isdisjoint(by_rows)
