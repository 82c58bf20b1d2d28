"""Kernels that reduce the results of a product, as attention does for one chunk of its keys.

A block takes a whole matrix. The nested sum along each of its rows gives a *score*. The other
reductions run across those rows, and the last of them may be a product with a second matrix.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.ir import OpResult, SSAValue

from fuser.dialects.common.integers import ceil_div, next_power_of_two, round_up
from fuser.dialects.fusion.ops import WhereOp
from fuser.dialects.sched.body import ReduceOp
from fuser.dialects.sched.dataflow import Axes, producer
from fuser.dialects.sched.device import WARP, DeviceSpec
from fuser.dialects.sched.mma import LANE_DEPTH, LANES, PAIR, QUADS, factor_dtype
from fuser.dialects.sched.schedule import Binding
from fuser.passes.heuristics.mma import BY_LANE, BY_PAIR, BY_QUAD
from fuser.passes.heuristics.problem import Problem
from fuser.passes.heuristics.tiling import Digit, Dimension, Mma, Scheduler, Tiling

MAX_SIDE = 256
"""The most rows of a matrix, and the most elements in each."""
MAX_QUERIES = 64
"""The most rows of the other factor. Blocks that take 16 each share the matrix in L2."""

_THREADS = 256
_HELD_BYTES = 128  # Each of those has this much of a matrix in its registers.
_MAX_WARPS = 4  # On tensor cores, more would only have more sums to exchange.
_WARP_KEYS = 16
_SM_WARPS = 12  # Each of their threads has 168 registers, which hold both matrices.
_SM_WARPS_OF_MANY_QUERIES = 8
_PLAIN_SM_THREADS = 512  # With fewer registers, the CUDA compiler would delay the loads.
_MAX_PLAIN_QUERIES = 4  # Without tensor cores, each query takes registers for its own sums.


def matrix_bytes(device: DeviceSpec) -> int:
    """The most that a block takes of one matrix."""
    return _threads(device) * _HELD_BYTES


def nested(problem: Problem) -> Tiling | None:
    """None unless the nested sum is a product whose matrix fits a block."""
    flow, (depth, *others) = problem.flow, problem.flow.nested
    matrix = problem.bulk_accesses[0].axes
    sums = [op for op in flow.reductions if flow.domain[op] >= flow.reduced | flow.nested]
    is_one_shape = all(access.axes == matrix for access in problem.bulk_loads)
    if others or problem.has_bulk_stores or not is_one_shape or len(sums) > 2:
        return None
    queries = [axis for axis in problem.kept if axis not in matrix]
    if not all(_is_product(op, problem, matrix, queries) for op in sums):
        return None
    sides = problem.extent(problem.reduced), problem.axes[depth]
    count = problem.bucket(problem.extent(queries), [1, 2, 3, 4, QUADS, MAX_QUERIES])
    if count is None or not all(problem.bucket(side, [MAX_SIDE]) for side in sides):
        return None
    keys, length = map(problem.bound, sides)
    if keys * length * problem.itemsize > matrix_bytes(problem.device):
        return None
    tile = _Tile(problem, depth, queries, keys, length, count)
    tiling = (
        tile.on_tensor_cores(sums)
        if queries and all(map(factor_dtype, sums))
        else tile.on_threads()
    )
    batches = [axis for axis in problem.kept if axis in matrix and axis != depth]
    sharing = [Dimension(batches), *tiling.sharing]
    return replace(tiling, sharing=sharing, skips_unless=_condition(problem, set(batches)))


def _is_product(op: ReduceOp, problem: Problem, matrix: Axes, queries: Sequence[str]) -> bool:
    """Whether `op` multiplies a matrix by rows that run along the axes which it sums."""
    flow = problem.flow
    if not op.is_product:
        return False
    factors = map(producer, producer(op.operands[0]).operands)
    rows, weights = sorted(factors, key=lambda factor: flow.axes(factor) == matrix)
    across = (flow.reduced | flow.nested) - op.axes
    is_matrix = flow.axes(weights) == matrix and not flow.stage[weights]
    return is_matrix and flow.axes(rows) >= {*queries} and flow.axes(rows).isdisjoint(across)


def _condition(problem: Problem, batches: set[str]) -> SSAValue | None:
    """A value that tells a block whether any of its results are used."""
    flow = problem.flow
    conditions = (op.operands[0] for op in flow.ops if isinstance(op, WhereOp))
    for value in (value for value in conditions if isinstance(value, OpResult)):
        is_known = flow.axes(value.op) <= batches and not flow.ready(value.op)
        if is_known and flow.reduces_only_where(value):
            return value
    return None


@dataclass(frozen=True)
class _Tile:
    """What one block takes: at most `keys` rows of `length` elements, and `count` queries."""

    problem: Problem
    depth: str
    queries: Sequence[str]
    keys: int
    length: int
    count: int

    def on_tensor_cores(self, sums: Sequence[ReduceOp]) -> Tiling:
        """Each quad has a query. The keys are the columns of the first product, and the depth of
        the second. For the elements of a key, it is the other way round."""
        problem, vectorization = self.problem, self.problem.vectorization([self.depth])
        warps = min(
            ceil_div(self.keys, _WARP_KEYS), _MAX_WARPS, problem.device.block_threads // WARP
        )
        steps = round_up(ceil_div(self.keys, warps * LANES * PAIR), LANE_DEPTH // PAIR)
        runs = ceil_div(self.length, vectorization.width * LANES * PAIR)
        runs = round_up(runs, PAIR) if vectorization.width == 1 else runs
        halves = 2 if self.count > QUADS else 1
        resident = _SM_WARPS if halves == 1 else _SM_WARPS_OF_MANY_QUERIES
        resident = min(resident, problem.device.sm_threads // WARP)
        by_key = Digit("key", PAIR, Binding.UNROLL), Digit("keys", LANES, Binding.UNROLL)
        mmas = Mma(sums[0], "lane", ("keys", "key")), Mma(sums[-1], "keys", ("lane", "pair"))
        return Tiling(
            Scheduler.OUTER_PERSISTENT,
            Dimension(problem.reduced, fragment=by_key, threads=warps, unroll=steps, rest=None),
            Dimension(
                [self.depth], vectorization, fragment=[BY_PAIR, BY_LANE], unroll=runs, rest=None
            ),
            sharing=[Dimension(self.queries, fragment=[BY_QUAD], unroll=halves)],
            mmas=mmas[: len(sums)],
            occupancy=max(resident // warps, 1),
        )

    def on_threads(self) -> Tiling:
        problem, vectorization = self.problem, self.problem.vectorization([self.depth])
        vectors = ceil_div(self.length, vectorization.width)
        lanes = min(next_power_of_two(vectors), WARP)
        threads = min(_threads(problem.device) // lanes, next_power_of_two(self.keys))
        return Tiling(
            Scheduler.OUTER_PERSISTENT,
            Dimension(
                problem.reduced, threads=threads, unroll=ceil_div(self.keys, threads), rest=None
            ),
            Dimension(
                [self.depth],
                vectorization,
                threads=lanes,
                unroll=ceil_div(vectors, lanes),
                rest=None,
            ),
            sharing=[Dimension(self.queries, unroll=min(self.count, _MAX_PLAIN_QUERIES))],
            occupancy=max(
                min(_PLAIN_SM_THREADS, problem.device.sm_threads) // max(threads * lanes, _THREADS),
                1,
            ),
        )


def _threads(device: DeviceSpec) -> int:
    return min(_THREADS, device.block_threads)
