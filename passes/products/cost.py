"""Estimates in microseconds, for a generated product and for the calls that it would replace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.integers import ceil_div, round_up
from fuser.dialects.common.tensor import ALIGNMENT, Passing, tensor
from fuser.dialects.fusion.ops import CastOp, ElementwiseOp
from fuser.dialects.sched.body import ContractOp, LoadOp, ReduceOp, StoreOp
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.sched.partners import PartnerOp
from fuser.dialects.sched.prologues import prologue_of
from fuser.dialects.sched.tensor_cores import PANEL, SLAB, step_of
from fuser.dialects.tile import FRAGMENT_ROWS
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.instructions import instructions_of
from fuser.passes.products.boxes import INSTRUCTION_ROWS, box_rows, can_move_back, overhead
from fuser.passes.products.calls import LibraryProduct
from fuser.passes.products.outline import Candidate
from fuser.passes.products.problem import ProductProblem
from fuser.passes.products.tiling import Shape, Tiling


@dataclass(frozen=True)
class Rates:
    """Microseconds on an H100, fitted to the times of each tile over the shapes and epilogues of
    `benchmarks/products.py`. Those of loads and split K come also from an H200, which has the same
    multiprocessors, and those of prologues, precise sums and reductions only from that.

    An *area* is 1,024 elements of a tile, and a *step* is 128 bytes along K.
    """

    launch: float = 2.3
    cluster_launch: float = 0.46
    # What one multiprocessor takes if nothing else holds it up.
    area_step: float = 0.0197
    precise_step: float = 1.2
    """How much longer a step takes if its sums are then added to others."""
    prologue: float = 0.3
    prologue_instruction: float = 0.14
    """These two are in products of a square tile, for each element of a computed factor."""
    least_step: float = 0.101
    least_cluster_step: float = 0.143
    round_trip: float = 1.15
    """From the release of a stage until it is full again."""
    uncached_round_trip: float = 1.4
    """The same, if the tensors do not fit the L2 cache."""
    loaded_kib: float = 0.0067
    overhead_row: float = 0.00079
    """For each of the rows that `boxes.overhead` counts in."""
    half_row: float = 1.0
    """What a row of 64 bytes adds to those. The blocks of a cluster share its cache line."""
    multicast_kib: float = 0.00187
    """What a KiB takes beyond that, if the blocks of a cluster share it."""
    cached_kib: float = 0.00434
    """What L2 takes for a KiB, if all multiprocessors ask for one."""
    tile: float = 0.266
    narrow_fragment: float = 0.012
    """What an area takes for each further panel that it is cut into."""
    area_instruction: float = 0.00233
    lone_warpgroup: float = 4.19
    """How much longer one warpgroup takes for an epilogue than two do."""
    interference: float = 0.134
    moved_kib: float = 0.0181
    # With all multiprocessors at work the clock drops, so time follows the energy that is spent.
    area_step_energy: float = 0.00684
    loaded_kib_energy: float = 0.00311
    read_kib_energy: float = 0.00305
    area_instruction_energy: float = 0.00351
    moved_kib_energy: float = 0.0225
    megabyte: float = 0.35
    finishing: float = 1.45
    finished_megabyte: float = 0.206
    # In instructions for each element.
    aligned_load: float = 19.2
    column_fold: float = 5.0
    softmax: float = 7.0
    wide_access: float = 20.0
    stored_vector: float = 40.0


H100 = Rates()

# Without TMA, a warp touches 16 bytes in each of 8 rows. Unless it is an aligned load, that
# takes as long as many instructions.
_PAIRED_ACCESS, _SINGLE_ACCESS = 85.0, 210.0
# The bytes that an element of a cached table counts as.
_CACHED_SHARE = 0.25
# A long epilogue with few registers to spare spills some.
_CROWDED, _PLAIN_EPILOGUE = 1.1, 2

# cuBLAS at its best. Real calls are no quicker, so a win against these figures is a real one.
_LIBRARY_LAUNCH = 4.0
_LIBRARY_FLOPS = 805e6  # with 16-bit factors
_LIBRARY_RESULT_BYTES = 14e6
# It is this much slower if rows end within a vector, and if they also start within one.
_RAGGED_ROWS, _MISALIGNED_ROWS = 1.6, 3.2
# And this much if the left factor is a transposed one of float32, as in a weight's gradient.
_TURNED_TF32 = 1.5
# torch's grouped product first runs a kernel that lays out the groups, and then overlaps its
# loads and its products only in part.
_GROUPED_SETUP, _GROUPED_EXPOSED = 6.0, 0.45
_KERNEL_LAUNCH = 1.6
_MEMORY_BYTES = 3.0e6
_CACHE_BYTES = 6e6
_CACHED = 24 << 20

# A smaller gain is within the model's error, and would not repay the time to compile the kernel.
_LEAST_GAIN, _LEAST_SAVING = 1.05, 3.0
LEAST_FLOPS = 2 * 10**9


class Estimate:
    def __init__(self, tiling: Tiling, sizes: Mapping[str, int], rates: Rates = H100) -> None:
        self._tiling, self._sizes, self._rates = tiling, sizes, rates
        self._problem, self._shape = tiling.problem, tiling.shape
        self._area = self._shape.rows * self._shape.columns / 1024

    @property
    def time(self) -> float:
        rates, problem = self._rates, self._problem
        limits = self._latency(), self._energy(), rates.megabyte * problem.bytes * self.scale / 1e6
        launch = rates.launch + (rates.cluster_launch if self._shape.cluster > 1 else 0)
        folds = sum(map(self._instructions_of, problem.flow.reductions))  # they need no temporaries
        is_crowded = 2 * self._tiling.spare_registers < self._instructions - folds - _PLAIN_EPILOGUE
        return launch + _blend(*limits) * (_CROWDED if is_crowded else 1) + self._finishing()

    @cached_property
    def scale(self) -> float:
        """How many times the work of the present sizes these are."""
        problem = self._problem
        axes = *problem.axes, max((loop[0].axis for loop in problem.loops), key=problem.size)
        return prod(self._sizes[axis] / problem.size(axis) for axis in axes)

    @cached_property
    def _tiles(self) -> int:
        return count_tiles(self._problem, self._shape, self._sizes)

    def _finishing(self) -> float:
        """The time of the kernel that adds the parts of the sums, if they have several."""
        problem, rates = self._problem, self._rates
        if not problem.whole:
            return 0.0
        moved = problem.bytes_of(problem.accesses) + problem.whole.bytes_of(problem.whole.accesses)
        return rates.finishing + rates.finished_megabyte * moved * self.scale / 1e6

    @cached_property
    def _loops(self) -> list[tuple[float, float, float, float]]:
        """For each: its steps and products, and a step's KiB that arrive and that it asks for."""
        problem, tiling, loops = self._problem, self._tiling, []
        for products in problem.loops:
            sizes = {
                load: tiling.factor_bytes(load) / 1024 for load in problem.factors_of(products)
            }
            asked = sum(size / self._useful_senders(load) for load, size in sizes.items())
            axis, groups = products[0].axis, problem.groups_along(products[0].axis)
            steps = _count_runs(self._sizes[axis], step_of(products[0]), groups) / groups
            work = sum(self._rates.precise_step if op.precise else 1 for op in products)
            work += self._prologue_work(products)
            loops.append((steps, work, sum(sizes.values()), asked))
        return loops

    def _useful_senders(self, load: LoadOp) -> int:
        """A multicast of the smaller factor saves nothing, since many tiles share that anyway."""
        rows, columns = (
            self._sizes[k] for k in (self._problem.row_axis, self._problem.column_axis)
        )
        is_smaller = rows < columns if self._problem.is_along_rows(load) else columns < rows
        return 1 if is_smaller else self._tiling.senders(load)

    def _prologue_work(self, products: Sequence[ContractOp]) -> float:
        """What computing their factors adds to a step, in products of that step."""
        flow, rates = self._problem.flow, self._rates
        ops = {op for product in products for op in prologue_of(product, flow)}
        each = sum(1 if isinstance(op, LoadOp) else self._instructions_of(op) for op in ops)
        width = step_of(products[0]) / self._shape.columns
        return width * (rates.prologue + each * rates.prologue_instruction) if ops else 0

    def _latency(self) -> float:
        """The time of the multiprocessor that has the most tiles."""
        rates, shape = self._rates, self._shape
        least = rates.least_cluster_step if shape.cluster > 1 else rates.least_step
        is_cached = self._problem.bytes * self.scale <= _CACHED
        round_trip = rates.round_trip if is_cached else rates.uncached_round_trip
        least = max(least, round_trip / self._tiling.depth)
        busy = self._tiles / round_up(self._tiles, self._problem.device.sms)
        products = 0.0
        for (steps, count, size, asked), loop in zip(self._loops, self._problem.loops):
            loading = size * rates.loaded_kib + shape.cluster * (size - asked) * rates.multicast_kib
            loading += sum(map(self._overhead, self._problem.factors_of(loop))) * rates.overhead_row
            multiplying = count * self._area * rates.area_step
            products += steps * _blend(multiplying, loading, busy * asked * rates.cached_kib, least)
        rest = self._area * self._instructions * rates.area_instruction
        rest *= rates.lone_warpgroup if shape.teams > 1 else 1
        rest += rates.tile + self._moved_kib * rates.moved_kib
        rest += self._area * rates.narrow_fragment * (PANEL // shape.panel - 1)
        turns = ceil_div(self._tiles, self._problem.device.sms)
        turn = products + rest
        if shape.teams > 1:  # an epilogue runs under the other team's products, and slows them
            turn = max(products + rates.interference * rest, turn / shape.teams)
        return products + rest + (turns - 1) * turn

    def _overhead(self, load: LoadOp) -> float:
        """What its instructions and a ragged edge add to a step, in loaded rows."""
        problem, shape = self._problem, self._shape
        is_along_rows = problem.is_along_rows(load)
        side = shape.rows if is_along_rows else shape.columns
        if load in problem.transposed:
            panel = self._tiling.panel_of(load)
            halves = problem.steps[load] / shape.cluster if panel < PANEL else 0
            return (INSTRUCTION_ROWS + self._rates.half_row * halves) * ceil_div(side, panel)
        size = self._sizes[problem.row_axis if is_along_rows else problem.column_axis]
        rows = side // self._tiling.senders(load)
        span = side * (shape.cluster_rows if is_along_rows else shape.cluster_columns)
        if size > span and can_move_back(problem.flow, is_along_rows, problem.row_axis):
            step = FRAGMENT_ROWS if is_along_rows else shape.panel
            return overhead(rows, box_rows(rows, 0), -size % step)
        return overhead(rows, box := box_rows(rows, size), -size % box)

    def _energy(self) -> float:
        rates, shape = self._rates, self._shape
        # Each slab reads its own rows and all the columns from shared memory.
        read = shape.rows // SLAB * (SLAB + shape.columns) / 8
        each = self._area * rates.area_step_energy + read * rates.read_kib_energy
        tile = sum(
            steps * (count * each + asked * rates.loaded_kib_energy)
            for steps, count, _, asked in self._loops
        )
        tile += self._area * self._instructions * rates.area_instruction_energy
        tile += self._moved_kib * rates.moved_kib_energy
        return tile * self._tiles / self._problem.device.sms

    @cached_property
    def _moved_kib(self) -> float:
        """A table that many tiles share comes from the cache, and counts for less."""
        problem = self._problem
        points = prod(map(problem.size, problem.axes))
        return self._area * sum(
            min(problem.bytes_of([op]) / points + _CACHED_SHARE, tensor(op.buffer).dtype.itemsize)
            for op in filter(problem.spans_tile, problem.accesses)
        )

    @cached_property
    def _instructions(self) -> float:
        """For each element of the tile, after the products."""
        flow = self._problem.flow
        ops = (op for op in flow.ops if not flow.stage[op] and self._problem.spans_tile(op))
        return sum(map(self._instructions_of, ops))

    def _instructions_of(self, op: Operation) -> float:
        match op:
            case ElementwiseOp():
                return instructions_of(op)
            case LoadOp() | StoreOp():
                is_by_tma = op in self._problem.by_tma and isinstance(op, StoreOp)
                if is_by_tma or op in self._tiling.tile_loads:
                    return 0.25
                if isinstance(op, StoreOp) and op in self._problem.by_rows:
                    return self._rates.stored_vector / self._problem.by_rows[op]
                if op in self._problem.by_tma:
                    return self._rates.aligned_load
                columns = self._problem.column_axis
                is_paired = self._problem.is_paired(op) and self._problem.size(columns) % 2 == 0
                if is_paired and tensor(op.buffer).dtype.itemsize >= 4:  # it fills whole sectors
                    return self._rates.wide_access
                return _PAIRED_ACCESS if is_paired else _SINGLE_ACCESS
            case ReduceOp():
                each = self._rates.softmax if op.kind.data == "softmax" else op.state_size**2
                if self._problem.row_axis not in op.axes:
                    return each
                # The threads fold a result for each column, which their slabs share.
                return each * (1 + self._rates.column_fold / self._shape.slabs)
            case CastOp():
                return 0.5 if op.type.dtype.is_narrow_float else 1.0
        return 0.0 if isinstance(op, ContractOp | PartnerOp) else 1.0


def count_tiles(problem: ProductProblem, shape: Shape, sizes: Mapping[str, int]) -> int:
    tiles = prod(sizes[axis] for axis in problem.batch_axes)
    for axis, length, blocks in (
        (problem.row_axis, shape.rows, shape.cluster_rows),
        (problem.column_axis, shape.columns, shape.cluster_columns),
    ):
        tiles *= _count_runs(sizes[axis], length * blocks, problem.groups_along(axis)) * blocks
    return tiles


def _count_runs(size: int, step: int, groups: int) -> int:
    """The steps that cover `size`. The last of a group is half empty on average."""
    return max(ceil_div(size, step) + groups // 2, min(groups, size))


def _blend(*limits: float) -> float:
    """The greatest, but limits that are nearly equal add up a little."""
    return float(sum(limit**8 for limit in limits) ** (1 / 8))


def estimates_of(tiling: Tiling) -> list[Estimate]:
    """One for each of the sizes that stand for all that the kernel will serve."""
    return [Estimate(tiling, sizes) for sizes in tiling.problem.samples]


def time_apart(candidate: Candidate, facts: Facts, scale: float = 1.0) -> float:
    """That of the library's products, and of the kernels around them at the speed of memory, for
    `scale` times the present work."""
    time = 0.0
    for product in candidate.products:
        busy = scale * facts.estimate(product.flops) / _LIBRARY_FLOPS
        busy *= product.dtype.itemsize / 2
        busy *= _library_slowdown(product, facts)
        busy += scale * _bytes_of(facts, product.result) / _LIBRARY_RESULT_BYTES
        # The right factor is mostly a weight, which no kernel has just left in the cache.
        others = (value for value in product.op.operands if value is not product.rhs)
        moving = _time_to_move(scale * _bytes_of(facts, *others, product.result))
        moving += scale * _bytes_of(facts, product.rhs) / _MEMORY_BYTES
        time += _LIBRARY_LAUNCH + max(busy, moving)
        if product.ends:
            time += _GROUPED_SETUP + _GROUPED_EXPOSED * min(busy, moving)
    return time + sum(time_of_kernel(call, facts, scale) for call in candidate.calls)


def time_of_kernel(call: Operation, facts: Facts, scale: float) -> float:
    return _KERNEL_LAUNCH + _time_to_move(scale * _bytes_of(facts, *call.operands, *call.results))


def time_of_copy(value: SSAValue, facts: Facts, scale: float) -> float:
    return _KERNEL_LAUNCH + _time_to_move(2 * scale * _bytes_of(facts, value))


def _bytes_of(facts: Facts, *values: SSAValue) -> int:
    types = (tensor(value) for value in dict.fromkeys(values))
    return sum(facts.estimate(t.stored_bytes) for t in types if t.passing is Passing.MEMORY)


def _library_slowdown(product: LibraryProduct, facts: Facts) -> float:
    is_turned = product.dtype.itemsize == 4 and tensor(product.lhs).layout[-1] != 1
    slowdown = _TURNED_TF32 if is_turned else 1.0
    for type_ in map(tensor, (product.lhs, product.rhs, product.result)):
        for size, stride in zip(type_.shape, type_.layout):
            length, cost = (size, _RAGGED_ROWS) if stride == 1 else (stride, _MISALIGNED_ROWS)
            if size != 1 and facts.estimate(length) * type_.dtype.itemsize % ALIGNMENT:
                slowdown = max(slowdown, cost)
    return slowdown


def _time_to_move(size: float) -> float:
    cached = min(size, _CACHED)
    return cached / _CACHE_BYTES + (size - cached) / _MEMORY_BYTES


def objection(candidate: Candidate, facts: Facts) -> str | None:
    """Why the model cannot promise a gain, whatever the tile."""
    if (facts.device.arch, facts.device.sms) != (DeviceSpec.arch, DeviceSpec.sms):
        return "the cost model knows only the H100 with 132 multiprocessors"
    product = candidate.products[0]
    if not (candidate.calls or product.ends) and _library_slowdown(product, facts) == 1:
        return "no kernel that reads it can take it in, and by itself the library is as quick"
    return None


def is_clear_win(ours: float, theirs: float) -> bool:
    return ours * _LEAST_GAIN <= theirs and ours + _LEAST_SAVING <= theirs
