"""Runs a kernel whose warps have roles: one cluster at a time, with a coroutine for each warp.

A warp runs until it must wait. When all wait, the kernel would hang on a GPU, and that is reported.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from xdsl.dialects import gpu, memref, scf
from xdsl.ir import Block, Operation

from fuser.dialects import cuda, ptx
from fuser.dialects.sched.device import WARP
from fuser.runtime.simulator import matrices
from fuser.runtime.simulator.matrices import TensorMap
from fuser.runtime.simulator.memory import CheckedMemory, SimulationError
from fuser.runtime.simulator.ordering import (
    MAX_PARTIES,
    WORD,
    Groups,
    Mbarrier,
    Meeting,
    Party,
    SharedMemory,
)
from fuser.runtime.simulator.scalars import Array
from fuser.runtime.simulator.threads import BlockGroup, LocalArray

_WAITING_OPS = (
    ptx.MbarrierWaitOp,
    ptx.BarrierOp,
    ptx.ClusterSyncOp,
    ptx.SetMaxRegistersOp,
    gpu.BarrierOp,
)
_BY_ANY_LANES = (
    *(ptx.MbarrierOp, ptx.MbarrierArriveOp, ptx.MbarrierWaitOp, ptx.DescriptorOp),
    *(ptx.TmaLoadOp, ptx.TmaStoreOp, ptx.TmaStoreWaitOp, ptx.PrefetchMapOp),
)
_FACTORS = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "tf32": torch.float32,
}
_SM_REGISTERS = 65536


def _floats(bits: Array, dtype: torch.dtype) -> Array:
    return torch.from_numpy(bits).view(dtype).float().numpy()


class Wait(NamedTuple):
    is_over: Callable[[], bool]
    subject: object


class _Block:
    def __init__(self, config: cuda.KernelConfig, rank: int) -> None:
        warps = config.threads // WARP
        self.memory = SharedMemory(config.shared_bytes, range(rank * warps, (rank + 1) * warps))
        self.mbarriers: dict[int, Mbarrier] = {}
        self.meetings: dict[int, Meeting] = {}
        self.visits: dict[Party, int] = {}
        """For the warps of other blocks, the time at which each last signalled this one."""
        self.registers = [min(_SM_REGISTERS // config.threads // 8 * 8, 256)] * warps
        self.spare_registers = 0


class Cluster:
    def __init__(
        self, func: gpu.FuncOp, blocks: range, args: Sequence[Array | CheckedMemory]
    ) -> None:
        config = cuda.KernelConfig.of(func)
        if config.threads % WARP:
            raise SimulationError("a kernel with ptx ops must have whole warps")
        self.func, self.first_block, self.args = func, blocks.start, args
        self.blocks = [_Block(config, rank) for rank in range(len(blocks))]
        self.meetings: dict[int, Meeting] = {}
        self.functions: dict[Operation, Callable[..., Array]] = {}
        self.may_wait: set[Operation] = set()
        for op in func.walk(reverse=True, region_first=True):
            if isinstance(op, _WAITING_OPS) or op in self.may_wait:
                self.may_wait.update(filter(None, (op, op.parent_op())))
        self.warps_per_block = config.threads // WARP
        self.parties = len(blocks) * self.warps_per_block
        self._warps = [_Warp(self, number) for number in range(self.parties)]

    def run(self) -> None:
        waits: dict[Iterator[Wait], Wait | None] = {warp.steps(): None for warp in self._warps}
        with np.errstate(all="ignore"):
            while waits:
                ready = [steps for steps, wait in waits.items() if not wait or wait.is_over()]
                if not ready:
                    counts = Counter(str(wait.subject) for wait in waits.values() if wait)
                    stuck = "; ".join(f"{n} for {subject}" for subject, n in counts.items())
                    raise SimulationError(f"deadlock: all warps wait: {stuck}")
                if (wait := next(ready[-1], None)) is None:
                    del waits[ready[-1]]
                else:
                    waits[ready[-1]] = wait
        for block in self.blocks:
            clocks = np.max([warp.party.clock for warp in self._warps if warp.block is block], 0)
            if any(clocks[party.number] < time for party, time in block.visits.items()):
                raise SimulationError("a block may exit while another still signals it")


@dataclass(frozen=True)
class _SharedArray:
    """Stands in for a `CheckedMemory`, in one warp."""

    name: str
    start: int
    size: int
    dtype: np.dtype[Any]
    memory: SharedMemory
    party: Party

    def addresses(self, at: Array) -> Array:
        if np.any((at < 0) | (at >= self.size)):
            raise SimulationError(f"out-of-bounds access to {self.name}")
        return self.start + np.asarray(at, np.int64) * self.dtype.itemsize

    def elements(self, memory: SharedMemory) -> Array:
        return memory.data.view(self.dtype)

    def read(self, at: Array, width: int, copies: Array, threads: Array, aligned: bool) -> Array:
        addresses = self.addresses(at[:, None] + np.arange(width))
        self.memory.read(self.party, _words(addresses), self.name)
        return self.elements(self.memory)[addresses // self.dtype.itemsize]

    def write(self, at: Array, values: Array, copies: Array, threads: Array, aligned: bool) -> None:
        addresses = self.addresses(at[:, None] + np.arange(values.shape[1]))
        self.memory.write(self.party, _words(addresses), self.name)
        self.elements(self.memory)[addresses // self.dtype.itemsize] = values


def _words(addresses: Array) -> Array:
    return addresses.ravel() // WORD


class _Warp(BlockGroup):
    """Its lanes run in lockstep, as the threads of a `BlockGroup` do."""

    def __init__(self, cluster: Cluster, number: int) -> None:
        rank, self._number = divmod(number, cluster.warps_per_block)
        block = cluster.first_block + rank
        super().__init__(cluster.func, range(block, block + 1), cluster.args)
        self._threads = self._threads[self._number * WARP :][:WARP]
        self._local_ids, self._active = self._local_ids[:WARP], self._active[:WARP]
        self._functions = cluster.functions
        self._peers, self.block = cluster, cluster.blocks[rank]
        self.party = Party(number)
        self._stores, self._products, self._copy_groups = Groups(), Groups(), Groups()
        self._busy: Counter[LocalArray] = Counter()
        """Registers, with the number of their products that are still running."""
        self._fenced: set[LocalArray] = set()
        self._locals: list[LocalArray] = []

    def steps(self) -> Iterator[Wait]:
        yield from self._steps(self._body)
        if self._stores or self._products:
            raise SimulationError("a warp may exit while its TMA stores or its products run")
        if self._copy_groups:
            raise SimulationError("a warp may exit while its copies run")

    def _steps(self, block: Block) -> Iterator[Wait]:
        for op in block.ops:
            if op not in self._peers.may_wait:
                self._run(op)
                continue
            args = [self._values[operand] for operand in op.operands]
            if isinstance(op, scf.ForOp):
                for _ in self._iterations(op, args):
                    yield from self._steps(op.body.block)
            elif isinstance(op, scf.IfOp):
                outer = self._active
                for region, taken in ((op.true_region, args[0]), (op.false_region, ~args[0])):
                    self._active = outer & taken
                    if region.blocks and self._active.any():
                        yield from self._steps(region.block)
                self._active = outer
            else:
                yield from self._wait(op, args)

    # Waiting

    def _wait(self, op: Operation, args: list[Array]) -> Iterator[Wait]:
        threads = self._config.threads
        if isinstance(op, ptx.MbarrierWaitOp):
            mbarrier, parity = self._mbarrier(self.block, *args[:2]), self._uniform(args[2])
            yield Wait(lambda: mbarrier.phase % 2 != parity, mbarrier)
            self.party.acquire(mbarrier.clock)
        elif isinstance(op, ptx.BarrierOp):
            number = self._uniform(args[0])
            yield from self._meet(self.block.meetings, number, op.threads.data, not op.arrive)
        elif isinstance(op, ptx.SetMaxRegistersOp):
            yield from self._set_registers(op.count.data, bool(op.grow))
        elif isinstance(op, ptx.ClusterSyncOp):
            yield from self._meet(self._peers.meetings, 0, threads * self._config.cluster, True)
        else:
            yield from self._meet(self.block.meetings, 0, threads, True)

    def _meet(
        self, meetings: dict[int, Meeting], number: int, threads: int, waits: bool
    ) -> Iterator[Wait]:
        if not self._active.all():
            raise SimulationError("divergent barrier: only some lanes of a warp reach it")
        if number not in meetings or meetings[number].is_over:
            meetings[number] = Meeting(threads)
        meeting = meetings[number]
        if meeting.threads != threads or not 0 <= number < ptx.NAMED_BARRIERS:
            raise SimulationError(f"barrier {number} does not exist for {threads} threads")
        self.block.memory.synchronize(self.party)
        self.party.release(meeting.clock)
        meeting.arrived += WARP
        if waits:
            yield Wait(lambda: meeting.is_over, f"barrier {number}")
            self.party.acquire(meeting.clock)

    def _mbarrier(self, block: _Block, array: _SharedArray, index: Array) -> Mbarrier:
        address = int(array.addresses(self._uniform(index)))
        if address not in block.mbarriers:
            raise SimulationError(f"an mbarrier of {array.name} is used before it is initialized")
        block.memory.require_written(self.party, np.array([address // WORD]), array.name)
        if block is not self.block:
            block.visits[self.party] = self.party.time
        return block.mbarriers[address]

    # The other instructions

    def _op(self, op: Operation, args: list[Array]) -> Array:
        if isinstance(op, memref.AllocaOp):
            self._locals.append(local := super()._op(op, args))
            return local
        if op.dialect_name() != "ptx" or isinstance(op, ptx.MmaOp):
            return super()._op(op, args)
        if not isinstance(op, (*_BY_ANY_LANES, ptx.WarpIdOp)) and not self._active.all():
            raise SimulationError(f"divergent {op.name}: only some lanes of a warp reach it")
        memory = self.block.memory
        match op:
            case ptx.WarpIdOp():
                return np.asarray(self._number, self._type(op.result))
            case ptx.TensorMapOp():
                offset, *rest = map(self._uniform, args[1:])
                return TensorMap(
                    args[0], offset, rest[: op.rank], [1, *rest[op.rank :]], op.box.data
                )
            case ptx.DescriptorOp():
                address = int(args[0].addresses(self._uniform(args[1])))
                row_bytes = 64 if op.half_rows else 128
                return np.asarray(matrices.descriptor(address, op.panel.data, row_bytes), np.int64)
            case ptx.WarpSyncOp():
                memory.synchronize(self.party)
            case ptx.ProxyFenceOp():
                memory.fence(self.party)
            case ptx.MbarrierOp() | ptx.MbarrierArriveOp() | ptx.TmaLoadOp() | ptx.TmaStoreOp():
                self._for_each_lane(op, args)
            case ptx.TmaStoreWaitOp():
                for words in self._stores.wait(op.pending.data) if self._active[0] else ():
                    memory.finish_read(self.party, words)
            case ptx.MatrixMoveOp():
                self._move_matrices(op, *args)
            case ptx.CopyCommitOp():
                self._copy_groups.commit()
            case ptx.CopyWaitOp():
                for array, addresses, values in self._copy_groups.wait(op.pending.data):
                    memory.finish_copy(self.party, _words(addresses))
                    array.elements(memory)[addresses // values.itemsize] = values
            case ptx.WgmmaOp():
                self._multiply(op, *args)
            case ptx.RegisterWgmmaOp():
                self._multiply_registers(op, *args)
            case ptx.WgmmaFenceOp():
                self._fenced.update(self._locals)
            case ptx.WgmmaCommitOp():
                self._products.commit()
            case ptx.WgmmaWaitOp():
                for registers, words in self._products.wait(op.pending.data):
                    self._busy.subtract(registers)
                    memory.finish_read(self.party, words)
        return None

    def _shared_array(self, op: cuda.SharedOp) -> _SharedArray:  # type: ignore[override]
        dtype, name = self._type(op.result), op.result.name_hint or "shared memory"
        start, size = (
            op.offset.value.data,
            op.result.type.element_count() * ptx.itemsize_of(op.result),
        )
        if start + size > self._config.shared_bytes:
            raise SimulationError(f"out-of-bounds array {name}")
        return _SharedArray(
            name, start, size // dtype.itemsize, dtype, self.block.memory, self.party
        )

    def _set_registers(self, count: int, grows: bool) -> Iterator[Wait]:
        block = self.block
        more = count - block.registers[self._number]
        if more and (more > 0) != grows:
            raise SimulationError("setmaxnreg moves the wrong way")
        yield Wait(lambda: block.spare_registers >= more, "registers")
        block.registers[self._number] = count
        block.spare_registers -= more

    def _for_each_lane(self, op: Operation, args: list[Array]) -> None:
        outer = self._active
        for lane in np.flatnonzero(outer):
            self._active = self._local_ids == lane
            match op:
                case ptx.MbarrierInitOp():
                    self._initialize(args[0], self._uniform(args[1]), op.arrivals.data)
                case ptx.MbarrierExpectOp():
                    self._mbarrier(self.block, *args).arrive(self.party, op.bytes.data)
                case ptx.MbarrierArriveOp():
                    block = self._block_of(self._uniform(args[2])) if args[2:] else self.block
                    self._mbarrier(block, *args[:2]).arrive(self.party)
                case ptx.TmaLoadOp():
                    self._load_box(op.blocks.data, *args)
                case ptx.TmaStoreOp():
                    self._store_box(*args)
        self._active = outer

    def _block_of(self, rank: int) -> _Block:
        if not 0 <= rank < len(self._peers.blocks):
            raise SimulationError(f"the cluster has no block {rank}")
        return self._peers.blocks[rank]

    def _initialize(self, array: _SharedArray, index: int, arrivals: int) -> None:
        address, cluster = array.addresses(index), self._peers
        if cluster.parties == MAX_PARTIES:
            raise SimulationError("the simulator has no room for so many mbarriers")
        self.block.memory.write(self.party, _words(address), array.name)
        name = f"{array.name}[{index}]"
        self.block.mbarriers[int(address)] = Mbarrier(name, cluster.parties, arrivals)
        cluster.parties += 1

    def _box(self, map_: TensorMap, array: _SharedArray, offset: Array) -> Array:
        addresses = array.addresses(self._uniform(offset) + np.arange(np.prod(map_.box)))
        row_bytes = map_.box[0] * array.dtype.itemsize
        if addresses[0] % (8 * row_bytes):
            raise SimulationError(f"misaligned box in {array.name}")
        return matrices.swizzled(addresses, row_bytes)

    def _load_box(
        self, blocks: int, map_: TensorMap, array: _SharedArray, offset: Array, *rest: Array
    ) -> None:
        at, is_inside = map_.elements([self._uniform(each) for each in rest[2:]])
        values, at = np.zeros(len(at), array.dtype), at[is_inside]
        threads = self._of_active(self._threads).repeat(len(at))
        values[is_inside] = map_.memory.read(at, 1, 0, threads, aligned=False)[:, 0]
        if values.dtype == np.float32:
            values = matrices.rounded_to_tf32(values)
        addresses = self._box(map_, array, offset)
        for block in map(self._block_of, range(blocks)) if blocks > 1 else [self.block]:
            mbarrier = self._mbarrier(block, *rest[:2])
            block.memory.start_write(self.party, _words(addresses), array.name, mbarrier)
            array.elements(block.memory)[addresses // values.itemsize] = values
            mbarrier.deliver(self.party, values.nbytes)

    def _store_box(
        self, map_: TensorMap, array: _SharedArray, offset: Array, *coordinates: Array
    ) -> None:
        if not self._active[0]:
            raise SimulationError("the simulator takes TMA stores only from a warp's first lane")
        at, is_inside = map_.elements([self._uniform(each) for each in coordinates])
        addresses = self._box(map_, array, offset)
        self.block.memory.start_read(self.party, _words(addresses), array.name)
        values = array.elements(self.block.memory)[addresses[is_inside] // array.dtype.itemsize]
        threads = self._threads[:1].repeat(len(values))
        map_.memory.write(at[is_inside], values[:, None], 0, threads, aligned=False)
        self._stores.open.append(_words(addresses))
        self._stores.commit()

    def _move_matrices(
        self,
        op: ptx.MatrixMoveOp,
        registers: LocalArray,
        first: Array,
        array: _SharedArray,
        rows: Array,
    ) -> None:
        is_load, is_transposed = isinstance(op, ptx.LoadMatrixOp), bool(op.transposed)
        addresses = matrices.matrix_addresses(array.addresses(self._of_active(rows)), is_transposed)
        memory, slots = self.block.memory, range(self._uniform(first), self._uniform(first) + 4)
        (memory.read if is_load else memory.write)(self.party, _words(addresses), array.name)
        for slot, places in zip(slots, addresses // array.dtype.itemsize):
            if is_load:
                self._write_local(registers, slot, array.elements(memory)[places], 2)
            else:
                array.elements(memory)[places] = self._read_local(registers, slot)

    def _start_copy(self, op: cuda.AsyncCopyOp, args: list[Array]) -> None:
        source, index, array, offset, count, *_ = *args, np.asarray(vector := op.width)
        index, offset, count = (self._of_active(each)[:, None] for each in (index, offset, count))
        if (offset % vector).any() or (index % vector).any() or (count // (vector + 1)).any():
            raise SimulationError(f"misaligned copy to {array.name}, or a count out of range")
        is_read = np.arange(vector) < count
        values = np.zeros(is_read.shape, array.dtype)
        threads = self._of_active(self._threads).repeat(count[:, 0])
        at = (index + np.arange(vector))[is_read]
        values[is_read] = source.read(at, 1, 0, threads, aligned=False)[:, 0]
        addresses = array.addresses(offset + np.arange(vector))
        self.block.memory.start_copy(self.party, _words(addresses), array.name)
        self._copy_groups.open.append((array, addresses, values))

    def _multiply(
        self, op: ptx.WgmmaOp, sums: LocalArray, first: Array, a: Array, b: Array, adds: Array
    ) -> None:
        (dtype, other), columns = (_FACTORS[name] for name in op.dtypes), op.columns.data
        lhs, rhs = (
            matrices.factor_addresses(self._uniform(bits), count, bool(flag), dtype.itemsize)
            for bits, count, flag in ((a, 64, op.lhs_transposed), (b, columns, op.rhs_transposed))
        )
        addresses = np.concatenate([lhs[self._number % 4 * 16 :][:16], rhs])
        bits = self._start_product([sums], addresses, dtype.itemsize)
        product = _floats(bits[:16], dtype) @ _floats(bits[16:], other).T
        self._accumulate(sums, self._uniform(first), product, adds)

    def _multiply_registers(
        self, op: ptx.RegisterWgmmaOp, sums: LocalArray, a: LocalArray, first: Array, b: Array
    ) -> None:
        dtype, is_transposed = _FACTORS[op.dtype.data], bool(op.rhs_transposed)
        addresses = matrices.factor_addresses(self._uniform(b), op.columns.data, is_transposed, 2)
        rhs = _floats(self._start_product([sums, a], addresses, dtype.itemsize), dtype)
        read = super()._read_local  # the product's own reads are no race
        pairs = np.stack([np.broadcast_to(read(a, int(first) + n), (WARP, 2)) for n in range(4)])
        registers = _floats(pairs, dtype)
        lhs, _ = matrices.mma_factors(registers, registers[:2])  # it has the same left factor
        self._accumulate(sums, 0, lhs @ rhs.T, np.asarray(True))

    def _start_product(self, registers: list[LocalArray], addresses: Array, itemsize: int) -> Array:
        """Gives the bits that a `wgmma` reads from shared memory."""
        memory = self.block.memory
        for each in registers:
            if each not in self._fenced:
                raise SimulationError(
                    f"a wgmma needs a wgmma_fence after other uses of {each.name}"
                )
        if addresses.max() >= len(memory.data):
            raise SimulationError("out-of-bounds factor of a wgmma")
        memory.start_read(self.party, words := _words(addresses), "a factor of wgmma")
        self._busy.update(registers)
        self._products.open.append((registers, words))
        return memory.data.view(f"i{itemsize}")[addresses // itemsize]

    def _accumulate(self, sums: LocalArray, start: int, matrix: Array, adds: Array) -> None:
        product = matrix[matrices.accumulator_places(matrix.shape[1])]
        slots = slice(start, start + len(product))
        if start < 0 or slots.stop > len(sums.slots):
            raise SimulationError(f"out-of-bounds product in {sums.name}")
        if self._uniform(adds):
            if not all(flag is True for flag in sums.written[slots]):
                raise SimulationError(f"read of unwritten memory in {sums.name}")
            product += np.broadcast_arrays(product[0], *sums.slots[slots])[1:]
        sums.slots[slots], sums.written[slots] = product, [True] * len(product)

    def _read_local(self, local: LocalArray, slot: int) -> Array:
        self._touch(local)
        return super()._read_local(local, slot)

    def _write_local(self, local: LocalArray, slot: int, value: Array, width: int) -> None:
        self._touch(local)
        super()._write_local(local, slot, value, width)

    def _touch(self, local: LocalArray) -> None:
        if self._busy[local]:
            raise SimulationError(f"race on {local.name}: a wgmma on it is still running")
        self._fenced.discard(local)
