"""Runs a group of blocks in lockstep. Each value is an array with an element for each thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from xdsl.dialects import arith, gpu, memref, scf, vector
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, MemRefType, VectorType
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.utils.hints import isa

from fuser.dialects import cuda, ptx
from fuser.dialects.sched.device import WARP
from fuser.dialects.text import IRError
from fuser.runtime.simulator import matrices
from fuser.runtime.simulator.mbarriers import CLUSTER_OPS, ClusterExchange
from fuser.runtime.simulator.memory import COLLIDING_THREAD, CheckedMemory, Races, SimulationError
from fuser.runtime.simulator.scalars import Array, numpy_type, semantics, widened

_NO_EFFECT = (
    scf.YieldOp,
    gpu.ReturnOp,
    cuda.KeepPackedOp,
    cuda.PrefetchOp,
    cuda.LaunchDependentsOp,
    cuda.GridDependencyWaitOp,
)


def _width(type_: Attribute) -> int:
    return type_.element_count() if isa(type_, VectorType) else 1


class BadIndex(IndexError):
    def __init__(self, check: Operation) -> None:
        super().__init__("an index is out of range")
        self.check = check


class LocalArray:
    """A thread's own array. All threads must use the same index, as registers require."""

    def __init__(self, name: str, count: int) -> None:
        self.name = name
        self.slots: list[Array] = [None] * count
        self.written: list[Array] = [False] * count


class BlockGroup:
    def __init__(
        self, func: gpu.FuncOp, blocks: range, args: Sequence[Array | CheckedMemory]
    ) -> None:
        self._config = config = cuda.KernelConfig.of(func)
        self._body = func.body.block
        self._values: dict[SSAValue, Array] = dict(zip(self._body.args, args))
        self._block_count = len(blocks)
        self._local_ids = np.arange(len(blocks) * config.threads)
        self._threads = self._local_ids + blocks.start * config.threads
        self._active: Array = np.ones(len(self._local_ids), bool)
        # With a table, `cuda.entry_value` adds the memory of the group's entry.
        self._global = [arg for arg in args if isinstance(arg, CheckedMemory)]
        self._shared: dict[Operation, CheckedMemory] = {}
        self._shared_spans: list[tuple[int, int, str]] = []
        self._functions: dict[Operation, Callable[..., Array]] = {}
        self._copies: list[Callable[[], None]] = []
        self._cluster = ClusterExchange(config, len(blocks))

    def run(self) -> None:
        with np.errstate(all="ignore"):
            self._block(self._body)
        self._cluster.finish()

    def _block(self, block: Block) -> list[Array]:
        """Runs the ops, and returns what the block yields."""
        for op in block.ops:
            args = self._run(op)
        return args

    def _run(self, op: Operation) -> list[Array]:
        """Returns the op's operands."""
        values = self._values
        args = [values[operand] for operand in op.operands]
        if function := self._functions.get(op):
            values[op.results[0]] = function(*args)
        elif not isinstance(op, _NO_EFFECT):
            result = self._op(op, args)
            values.update(zip(op.results, result if isinstance(op, scf.IfOp) else [result]))
        return args

    def _op(self, op: Operation, args: list[Array]) -> Array:
        config = self._config
        match op:
            case memref.LoadOp() | vector.LoadOp():
                return self._load(op, args[0], args[1])
            case memref.StoreOp() | vector.StoreOp():
                return self._store(op, args[1], args[2], args[0])
            case vector.ExtractOp():
                return args[0][
                    ..., self._uniform(args[1]) if args[1:] else op.static_position.get_values()[0]
                ]
            case vector.BroadcastOp():
                return np.repeat(args[0][..., None], _width(op.vector.type), -1)
            case scf.ForOp():
                return self._for(op, args)
            case scf.IfOp():
                return self._if(op, args[0])
            case arith.ConstantOp():
                assert isinstance(op.value, IntegerAttr | FloatAttr)
                return np.asarray(op.value.value.data).astype(self._type(op.result))
            case gpu.ThreadIdOp():
                return (self._threads % config.threads).astype(self._type(op.result))
            case gpu.BlockIdOp():
                return (self._threads // config.threads).astype(self._type(op.result))
            case memref.AllocaOp():
                assert isinstance(op.memref.type, MemRefType)
                return LocalArray(
                    op.memref.name_hint or "a local array", op.memref.type.element_count()
                )
            case cuda.FindEntryOp():
                return (np.searchsorted(args[0], args[1], "right") - 1).astype(args[1].dtype)
            case cuda.EntryValueOp():
                return self._entry_value(args[0], self._uniform(args[1]))
            case cuda.SharedOp():
                return self._shared_array(op)
            case cuda.ShuffleOp():
                return self._shuffle(args[0], self._uniform(args[1]))
            case ptx.MmaOp():
                return self._mma(op, *args)
            case cuda.ShiftedLoadOp():
                return self._shifted_load(
                    args[0], args[1], args[2], args[3], _width(op.result.type)
                )
            case cuda.AsyncCopyOp():
                return self._start_copy(op, args)
            case cuda.AsyncWaitOp():
                return self._finish_copies()
            case cuda.AtomicOp():
                values, at = self._of_active(args[0]), self._of_active(args[2])
                return args[1].combine(op.kind.data, at, values, self._copy_of(op.memory))
            case cuda.CheckIndexOp():
                if not self._of_active(args[0]).all():
                    raise BadIndex(op)
                return None
            case gpu.BarrierOp():
                return self._barrier()
        if isinstance(op, CLUSTER_OPS):
            return self._cluster.run(op, args, self._active)
        self._functions[op] = semantics(op, config.index_bits)
        return self._functions[op](*args)

    def _type(self, value: SSAValue) -> Array:
        return numpy_type(value.type, self._config.index_bits)

    def _of_active(self, value: Array, *shape: int) -> Array:
        """A value's elements for the active threads."""
        return np.broadcast_to(value, (len(self._local_ids), *shape))[self._active]

    def _uniform(self, value: Array) -> int:
        if not value.ndim:
            return int(value)
        values = self._of_active(value)
        if (values != values[0]).any():
            raise SimulationError(
                "loop bounds, shuffles and local indices must agree across threads"
            )
        return int(values[0])

    # Control flow

    def _for(self, op: scf.ForOp, args: list[Array]) -> None:
        if args[1].ndim and not op.results:
            return self._divergent_for(op, *args)
        for _ in self._iterations(op, args):
            self._block(op.body.block)

    def _divergent_for(self, op: scf.ForOp, start: Array, end: Array, step: Array) -> None:
        """Each thread leaves the loop at its own end."""
        outer = self._active
        for _ in self._iterations(op, [start, np.asarray(self._of_active(end).max()), step]):
            self._active = outer & (self._values[op.body.block.args[0]] < end)
            self._block(op.body.block)
        self._active = outer

    def _iterations(self, op: scf.ForOp, args: list[Array]) -> Iterator[None]:
        if op.results:
            raise IRError.at(op, "loops cannot carry values; use a memref.alloca")
        counter = op.body.block.args[0]
        dtype = self._type(counter)
        start, end, step = map(self._uniform, args)
        if step <= 0:
            raise SimulationError(f"a loop's step must be positive, got {step}")
        for value in range(start, end, step):
            self._values[counter] = np.asarray(value, dtype)
            yield

    def _if(self, op: scf.IfOp, condition: Array) -> list[Array]:
        outer, branches = self._active, []
        for region, taken in ((op.true_region, condition), (op.false_region, ~condition)):
            self._active = outer & taken
            if region.blocks and self._active.any():
                branches.append(self._block(region.block))
        self._active = outer
        if len(branches) < 2:
            return branches[0] if branches else []
        chosen = zip(op.results, *branches)
        return [
            np.where(condition[..., None] if _width(r.type) > 1 else condition, a, b)
            for r, a, b in chosen
        ]

    def _barrier(self) -> None:
        blocks = self._active.reshape(-1, self._config.threads)
        if (blocks.any(1) != blocks.all(1)).any():
            raise SimulationError("divergent barrier: only some threads of a block reach it")
        passed = self._threads[:: self._config.threads][blocks[:, 0]] // self._config.threads
        for memory in (*self._global, *self._shared.values()):
            if memory.races:
                memory.races.barrier(None if blocks.all() else passed)

    def _shuffle(self, value: Array, distance: int) -> Array:
        within = self._local_ids % self._config.threads
        partners = self._local_ids - within + (within ^ distance)
        is_present = distance < WARP and ((within ^ distance) < self._config.threads).all()
        if not is_present or (self._active != self._active[partners]).any():
            raise SimulationError("divergent shuffle: a lane's partner does not take part")
        return np.broadcast_to(value, self._local_ids.shape)[partners]

    def _mma(self, op: ptx.MmaOp, sums: LocalArray, first: Array, *factors: Array) -> None:
        warps = self._active.reshape(-1, WARP)
        if (warps.any(1) != warps.all(1)).any():
            raise SimulationError("divergent mma: only some lanes of a warp reach it")

        def registers(array: LocalArray, start: int, count: int) -> Array:
            slots = (self._read_local(array, start + n) for n in range(count))
            held = [np.broadcast_to(each, (warps.size, 2)).reshape(-1, WARP, 2) for each in slots]
            return widened(np.stack(held, 1), cuda.element_type(op.lhs))

        lhs, rhs, rhs_first = factors
        a, b = matrices.mma_factors(
            registers(lhs, 0, 4), registers(rhs, self._uniform(rhs_first), 2)
        )
        results = (a @ b)[:, *matrices.accumulator_places(8)].swapaxes(0, 1)
        for slot, terms in enumerate(results, self._uniform(first)):
            self._write_local(sums, slot, self._read_local(sums, slot) + terms.ravel(), 1)

    # CheckedMemory

    def _entry_value(self, column: list[Array], entry: int) -> Array:
        if not 0 <= entry < len(column):
            raise SimulationError(f"out-of-bounds read of entry {entry} of a table")
        if isinstance(column[entry], CheckedMemory):
            self._global.append(column[entry])
        return column[entry]

    def _shared_array(self, op: cuda.SharedOp) -> CheckedMemory:
        if op not in self._shared:
            config = self._config
            type_, dtype = op.result.type, self._type(op.result)
            size = type_.element_count() * _width(type_.element_type)
            name = op.result.name_hint or "shared memory"
            self._claim(op.offset.value.data, size * dtype.itemsize, name)
            total = size * self._block_count
            races = Races(total, config.threads, is_global=False)
            self._shared[op] = CheckedMemory(
                name, np.zeros(total, dtype), size, written=np.zeros(total, bool), races=races
            )
        return self._shared[op]

    def _claim(self, start: int, length: int, name: str) -> None:
        """Each shared array is simulated apart, which is right only if they do not overlap."""
        end, limit = start + length, self._config.shared_bytes
        if start < 0 or end > limit:
            raise SimulationError(f"out-of-bounds array {name}: the block has {limit} shared bytes")
        for other_start, other_end, other in self._shared_spans:
            if start < other_end and other_start < end:
                raise SimulationError(f"{name} overlaps {other} in shared memory")
        self._shared_spans.append((start, end, name))

    def _copy_of(self, array: SSAValue) -> Array:
        return self._of_active(
            self._local_ids // self._config.threads if cuda.is_shared(array) else 0
        )

    def _spread(self, rows: Array, width: int) -> Array:
        """The inverse of `_of_active`, for what a read gives."""
        result = np.zeros((len(self._local_ids), rows.shape[1]), rows.dtype)
        result[self._active] = rows
        return result if width > 1 else result[:, 0]

    def _load(self, op: Operation, memory: CheckedMemory | LocalArray, at: Array) -> Array:
        array, width = op.operands[0], _width(op.results[0].type)
        slot = _width(cuda.element_type(array))
        if isinstance(memory, LocalArray):
            parts = [self._read_local(memory, self._uniform(at) + k) for k in range(width // slot)]
            return np.stack(np.broadcast_arrays(*parts), -1) if len(parts) > 1 else parts[0]
        threads = self._of_active(self._threads)
        rows = memory.read(
            self._of_active(at) * slot, width, self._copy_of(array), threads, aligned=True
        )
        return self._spread(rows, width)

    def _store(
        self, op: Operation, memory: CheckedMemory | LocalArray, at: Array, value: Array
    ) -> None:
        array, width = op.operands[1], _width(op.operands[0].type)
        if isinstance(memory, LocalArray):
            self._write_local(memory, self._uniform(at), value, width)
            return
        rows = self._of_active(value if width > 1 else value[..., None], width)
        at = self._of_active(at) * _width(cuda.element_type(array))
        threads = self._of_active(self._threads)
        if cuda.MAY_COLLIDE in op.attributes:
            # As if one more thread made them all: they race with any other access, but not among
            # themselves.
            threads = np.full_like(threads, COLLIDING_THREAD)
        memory.write(at, rows, self._copy_of(array), threads, aligned=True)

    def _read_local(self, local: LocalArray, slot: int) -> Array:
        if not 0 <= slot < len(local.slots):
            raise SimulationError(f"out-of-bounds read of {local.name}[{slot}]")
        if (
            local.written[slot] is not True
            and (self._active & ~np.asarray(local.written[slot])).any()
        ):
            raise SimulationError(f"read of unwritten memory in {local.name}[{slot}]")
        return local.slots[slot]

    def _write_local(self, local: LocalArray, slot: int, value: Array, width: int) -> None:
        if not 0 <= slot < len(local.slots):
            raise SimulationError(f"out-of-bounds write of {local.name}[{slot}]")
        active, old = self._active, local.slots[slot]
        is_whole = bool(active.all())
        if not is_whole and old is not None:
            value = np.where(active[:, None] if width > 1 else active, value, old)
        local.slots[slot] = value
        local.written[slot] = (
            is_whole or local.written[slot] is True or active | local.written[slot]
        )

    def _shifted_load(
        self, memory: CheckedMemory, at: Array, first: Array, end: Array, width: int
    ) -> Array:
        at, threads = self._of_active(at), self._of_active(self._threads)
        start = at - at % width
        touched = start[(start >= first) & (start + 2 * width <= end)]
        if (touched < memory.first).any() or (
            touched + 2 * width > memory.first + memory.size
        ).any():
            raise SimulationError(f"out-of-bounds read of {memory.name} by a shifted load")
        return self._spread(memory.read(at, width, 0, threads, aligned=False), width)

    def _start_copy(self, op: cuda.AsyncCopyOp, args: list[Array]) -> None:
        slot_width, threads = _width(cuda.element_type(op.target)), self._of_active(self._threads)
        rows = args[0].read(self._of_active(args[1]), op.width, 0, threads, aligned=True)
        at, copies = self._of_active(args[3]) * slot_width, self._copy_of(op.target)
        self._copies.append(args[2].start_write(at, rows, copies, threads))

    def _finish_copies(self) -> None:
        for copy in self._copies:
            copy()
        self._copies.clear()
