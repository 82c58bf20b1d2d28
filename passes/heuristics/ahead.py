"""Starts the loads of a streamed product ahead of their use, so that memory stays busy between
the iterations of its loop, and between the previous kernel and this one."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation

from fuser.dialects.common.integers import ceil_div
from fuser.dialects.sched.body import LoadOp
from fuser.dialects.sched.dealing import Deal, DealOp
from fuser.dialects.sched.mma import PAIR
from fuser.dialects.sched.nest import LoopNest
from fuser.dialects.sched.schedule import Binding, EarlyFetchOp, Memory, PreloadOp, ReadOnceOp
from fuser.passes.heuristics.problem import SCALAR, Problem
from fuser.passes.heuristics.streamed import StreamedProduct
from fuser.passes.heuristics.tiling import Dimension, Tiling

_WAVE_THREADS_PER_SM = 1024
_CACHED_BYTES_PER_SM = 256_000  # About two thirds of the L2 cache.


def streams(problem: Problem) -> bool:
    """Whether the kernel's time goes to matrices that the kernel before it is unlikely to write."""
    return bool(problem.flow.nested or StreamedProduct.of(problem))


def releases_at_once(problem: Problem) -> bool:
    """The kernels after it then load their weights while a short one still runs."""
    return problem.follows_a_kernel and streams(problem)


def loads_ahead(problem: Problem, tiling: Tiling, is_dependent_launch: bool) -> list[Operation]:
    """Registers are worth far more than the L2 cache, which is not much faster than memory."""
    flow, product = problem.flow, StreamedProduct.of(problem)
    matrices = [access.op for access in problem.bulk_loads if flow.is_plain_load(access.op)]
    if not (matrices and (product or flow.nested)):
        return []
    starts_early = is_dependent_launch and problem.device.has_dependent_launch
    values, steps = [op.results[0] for op in matrices], list[Operation]()
    if _is_read_once(problem):
        steps.append(ReadOnceOp.of(values))
    if product and _fits_registers(product, tiling):
        settled = _settled_loads(product, tiling)
        if starts_early and set(matrices) <= set(settled):
            return [*steps, PreloadOp.of([op.result for op in settled], early=True)]
        if tiling.mmas:
            steps.append(PreloadOp.of(values))
    elif flow.nested and not _loops(tiling):
        steps.append(PreloadOp.of(values))
    if starts_early and not tiling.skips_unless:
        threads = min(_WAVE_THREADS_PER_SM // (2 if tiling.mmas else 1), problem.device.sm_threads)
        wave = problem.device.sms * ceil_div(threads, tiling.threads)
        steps.append(EarlyFetchOp.of(values, blocks=wave))
    return steps


def dealing(problem: Problem, tiling: Tiling, steps: Sequence[Operation]) -> list[Operation]:
    """While one thread finishes all the rows of a block, none of its loads are in flight. With one
    row and a loop, the early loads of the epilogue would only take registers."""
    if tiling.mmas or tiling.is_buffered or not StreamedProduct.of(problem):
        return []
    deal = Deal.of(problem.flow, LoopNest(problem.axes, steps))
    is_useful = isinstance(deal, Deal) and (deal.rows or tiling.inner.rest is not Binding.SERIAL)
    return [DealOp.of()] if is_useful else []


def _is_read_once(problem: Problem) -> bool:
    """Matrices that fit the L2 cache may still be there at the next call, unless they are the
    weights of one of many kernels."""
    buffers = {access.op.buffer for access in problem.bulk_loads}
    if any(access.is_store and access.op.buffer in buffers for access in problem.accesses):
        return False
    size = problem.extent(sorted(problem.bulk_loads[0].axes)) * problem.loaded_bytes(SCALAR)
    is_large = problem.at_least(size, problem.device.sms * _CACHED_BYTES_PER_SM)
    return is_large or (buffers <= set(problem.settled) and not problem.flow.nested)


def _loops(tiling: Tiling) -> list[Dimension]:
    dimensions = tiling.outer, tiling.inner, *tiling.sharing
    return [each for each in dimensions if each.rest is Binding.SERIAL or each.batch > 1]


def _fits_registers(product: StreamedProduct, tiling: Tiling) -> bool:
    """A loop takes two sets of them."""
    problem, looped = product.problem, _loops(tiling)
    is_staged = tiling.is_buffered or tiling.shares_weights or tiling.keep is Memory.SHARED
    if is_staged or tiling.inner.vectorization.is_peeled:
        return False
    is_one_walk = not problem.walks_rows_again and all(
        set(k.axes) <= set(problem.reduced) for k in looped
    )
    return not looped or (is_one_walk and (product.has_plain_weights or _is_light(product, tiling)))


def _is_light(product: StreamedProduct, tiling: Tiling) -> bool:
    """Decoding has few registers to spare, and gains only if no second wave keeps memory busy."""
    problem = product.problem
    if not (tiling.mmas and product.is_inner and len(product.sums) == 1):
        return False
    rows = tiling.outer.unroll << len(problem.paired)
    if rows > PAIR or any(k.unroll > 1 for k in tiling.sharing if k.fragment):
        return False
    blocks = problem.extent(tiling.outer.axes).ceil_div(tiling.outer.span)
    return not problem.at_least(blocks, problem.device.sms * tiling.occupancy + 1)


def _settled_loads(product: StreamedProduct, tiling: Tiling) -> list[LoadOp]:
    """Those along the row, such as the weights and a norm's gain."""
    problem, flow = product.problem, product.problem.flow
    loads = (op for op in flow.ops if isinstance(op, LoadOp) and flow.is_plain_load(op))
    along = (op for op in loads if flow.axes(op) & flow.reduced and op.buffer in problem.settled)
    is_held = tiling.keep is not None
    return [op for op in along if is_held or op not in product.prologue]
