"""Estimates in microseconds, for a generated product and for the calls that it would replace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.integers import ceil_div
from fuser.dialects.common.tensor import ALIGNMENT, Passing, tensor
from fuser.dialects.fusion.ops import CastOp, ElementwiseOp
from fuser.dialects.sched.body import ContractOp, LoadOp, ReduceOp, StoreOp
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.sched.tensor_cores import SLAB, step_of
from fuser.passes.analysis.facts import Facts
from fuser.passes.products.calls import LibraryProduct
from fuser.passes.products.outline import Candidate
from fuser.passes.products.problem import ProductProblem
from fuser.passes.products.tiling import Shape, Tiling


@dataclass(frozen=True)
class Rates:
    """Microseconds on an H100, fitted to the times of each tile over the shapes and epilogues of
    `benchmarks/products.py`. An *area* is 1,024 elements of a tile, and a *step* is 128 bytes
    along K."""

    launch: float = 2.37
    cluster_launch: float = 1.63
    # What one multiprocessor takes if nothing else holds it up.
    area_step: float = 0.0197
    least_step: float = 0.101
    least_cluster_step: float = 0.158
    round_trip: float = 1.31
    """From the release of a stage until it is full again."""
    loaded_kib: float = 0.00933
    tile: float = 0.266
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
    finishing: float = 2.0
    finished_megabyte: float = 0.2
    # In instructions for each element.
    aligned_load: float = 19.2
    reduction: float = 26.0
    wide_access: float = 20.0


H100 = Rates()

# The instructions of an op for each element, where that is not about 20.
_INSTRUCTIONS = {
    name: count
    for count, names in {
        0.0: "abs neg",
        0.75: "add sub mul",  # some pairs become one fused multiply-add
        1.0: "relu minimum maximum eq ne lt le gt ge bitwise_and bitwise_or",
        2.0: "bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift",
        6.0: "exp exp2 rsqrt reciprocal div",
        11.0: "sigmoid silu tanh",
        13.0: "erf",
        100.0: "philox",
    }.items()
    for name in names.split()
}
_DEAR_INSTRUCTIONS = 20.0
# Without TMA, a warp touches 16 bytes in each of 8 rows. Unless it is an aligned load, that
# takes as long as many instructions.
_PAIRED_ACCESS, _SINGLE_ACCESS = 85.0, 210.0
# A long epilogue with few registers to spare spills some.
_CROWDED = 1.1

# cuBLAS at its best. Real calls are no quicker, so a win against these figures is a real one.
_LIBRARY_LAUNCH = 4.0
_LIBRARY_FLOPS = 805e6  # with 16-bit factors
_LIBRARY_RESULT_BYTES = 14e6
# It is this much slower if rows end within a vector, and if they also start within one.
_RAGGED_ROWS, _MISALIGNED_ROWS = 1.6, 3.2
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
        is_crowded = 2 * self._tiling.spare_registers < self._instructions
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

    def _loops(self) -> list[tuple[int, int, float, float]]:
        """For each: its steps and products, and a step's KiB that arrive and that it asks for."""
        problem, tiling, loops = self._problem, self._tiling, []
        for products in problem.loops:
            sizes = {
                load: tiling.factor_bytes(load) / 1024 for load in problem.factors_of(products)
            }
            asked = sum(size / tiling.senders(load) for load, size in sizes.items())
            steps = ceil_div(self._sizes[products[0].axis], step_of(products[0]))
            loops.append((steps, len(products), sum(sizes.values()), asked))
        return loops

    def _latency(self) -> float:
        """The time of the multiprocessor that has the most tiles."""
        rates, shape = self._rates, self._shape
        least = rates.least_cluster_step if shape.cluster > 1 else rates.least_step
        least = max(least, rates.round_trip / self._tiling.depth)
        products = sum(
            steps * _blend(count * self._area * rates.area_step, size * rates.loaded_kib, least)
            for steps, count, size, _ in self._loops()
        )
        rest = self._area * self._instructions * rates.area_instruction
        rest *= rates.lone_warpgroup if shape.teams > 1 else 1
        rest += rates.tile + self._moved_kib * rates.moved_kib
        turns = ceil_div(self._tiles, self._problem.device.sms)
        turn = products + rest
        if shape.teams > 1:  # an epilogue runs under the other team's products, and slows them
            turn = max(products + rates.interference * rest, turn / shape.teams)
        return products + rest + (turns - 1) * turn

    def _energy(self) -> float:
        rates, shape = self._rates, self._shape
        # Each slab reads its own rows and all the columns from shared memory.
        read = shape.rows // SLAB * (SLAB + shape.columns) / 8
        each = self._area * rates.area_step_energy + read * rates.read_kib_energy
        tile = sum(
            steps * (count * each + asked * rates.loaded_kib_energy)
            for steps, count, _, asked in self._loops()
        )
        tile += self._area * self._instructions * rates.area_instruction_energy
        tile += self._moved_kib * rates.moved_kib_energy
        return tile * self._tiles / self._problem.device.sms

    @cached_property
    def _moved_kib(self) -> float:
        whole = filter(self._problem.spans_tile, self._problem.accesses)
        return self._area * sum(tensor(op.buffer).dtype.itemsize for op in whole)

    @cached_property
    def _instructions(self) -> float:
        """For each element of the tile, after the products."""
        flow = self._problem.flow
        ops = (op for op in flow.ops if not flow.stage[op] and self._problem.spans_tile(op))
        return sum(map(self._instructions_of, ops))

    def _instructions_of(self, op: Operation) -> float:
        match op:
            case ElementwiseOp():
                is_wide = op.type.dtype.itemsize > 4 and op.type.dtype.is_float
                return _INSTRUCTIONS.get(op.ROW.name, _DEAR_INSTRUCTIONS) * (4 if is_wide else 1)
            case LoadOp() | StoreOp():
                is_by_tma = op in self._problem.by_tma and isinstance(op, StoreOp)
                if is_by_tma or op in self._tiling.tile_loads:
                    return 0.25
                if op in self._problem.by_tma:
                    return self._rates.aligned_load
                columns = self._problem.column_axis
                is_paired = op.at.data.slope(columns) == 1 and self._problem.size(columns) % 2 == 0
                if is_paired and tensor(op.buffer).dtype.itemsize >= 4:  # it fills whole sectors
                    return self._rates.wide_access
                return _PAIRED_ACCESS if is_paired else _SINGLE_ACCESS
            case ReduceOp():
                # Most of it is combining the threads' results, which their slabs share.
                return self._rates.reduction * op.state_size**2 / self._shape.slabs
            case CastOp():
                return 0.5 if op.type.dtype.is_narrow_float else 1.0
        return 0.0 if isinstance(op, ContractOp) else 1.0


def count_tiles(problem: ProductProblem, shape: Shape, sizes: Mapping[str, int]) -> int:
    tiles = prod(sizes[axis] for axis in problem.batch_axes)
    for axis, length, blocks in (
        (problem.row_axis, shape.rows, shape.cluster_rows),
        (problem.column_axis, shape.columns, shape.cluster_columns),
    ):
        tiles *= ceil_div(sizes[axis], length * blocks) * blocks
    return tiles


def _blend(*limits: float) -> float:
    """The greatest, but limits that are nearly equal add up a little."""
    return float(sum(limit**8 for limit in limits) ** (1 / 8))


def estimates_of(tiling: Tiling) -> list[Estimate]:
    """One for each of the sizes that stand for all that the kernel will serve."""
    return [Estimate(tiling, sizes) for sizes in tiling.problem.samples]


def time_apart(candidate: Candidate, facts: Facts, scale: float = 1.0) -> float:
    """That of the library's products, and of their reader as a kernel at the speed of memory, for
    `scale` times the present work."""

    def bytes_of(*values: SSAValue) -> float:
        types = (tensor(value) for value in dict.fromkeys(values))
        sizes = (facts.estimate(t.stored_bytes) for t in types if t.passing is Passing.MEMORY)
        return scale * sum(sizes)

    time = 0.0
    for product in candidate.products:
        busy = scale * facts.estimate(product.flops) / _LIBRARY_FLOPS
        busy *= product.dtype.itemsize / 2
        busy *= _library_slowdown(product, facts)
        busy += bytes_of(product.result) / _LIBRARY_RESULT_BYTES
        moved = bytes_of(*product.op.operands, product.result)
        time += _LIBRARY_LAUNCH + max(busy, _time_to_move(moved))
    if reader := candidate.reader:
        time += _KERNEL_LAUNCH + _time_to_move(bytes_of(*reader.operands, *reader.results))
    return time


def _library_slowdown(product: LibraryProduct, facts: Facts) -> float:
    slowdown = 1.0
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
    if not candidate.reader and _library_slowdown(candidate.products[0], facts) == 1:
        return "no kernel that reads it can take it in, and by itself the library is as quick"
    return None


def is_clear_win(ours: float, theirs: float) -> bool:
    return ours * _LEAST_GAIN <= theirs and ours + _LEAST_SAVING <= theirs
