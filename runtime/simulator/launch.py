"""Stands in for the GPU in a plan's launches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from xdsl.ir import Operation, SSAValue

from fuser.dialects import cuda, ptx
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ZERO
from fuser.dialects.common.tensor import ALIGNMENT, Passing, Tensor
from fuser.runtime.common.torch_types import TORCH_DTYPES
from fuser.runtime.compile.plan import Kernel, Launch, Row
from fuser.runtime.simulator.memory import TRAFFIC, CheckedMemory, Races, SimulationError
from fuser.runtime.simulator.scalars import Array, as_array, numpy_type
from fuser.runtime.simulator.threads import BadIndex, BlockGroup
from fuser.runtime.simulator.warps import Cluster

_NEED_WARPS = set(ptx.Ptx.operations) - {ptx.MmaOp}
_GROUP_THREADS = 1 << 15  # enough to hide Python, and few enough to stay in the CPU's cache


class Simulator:
    def __init__(self, slots: Sequence[Tensor], values: Mapping[str, int]) -> None:
        self._slots, self._values = slots, values
        self._written: WeakKeyDictionary[torch.UntypedStorage, Array] = WeakKeyDictionary()

    def note_unwritten(self, value: torch.Tensor) -> None:
        storage = value.untyped_storage()
        self._written[storage] = np.zeros(storage.nbytes() // value.itemsize, bool)

    def check_written(self, outputs: Sequence[torch.Tensor]) -> None:
        for position, value in enumerate(outputs):
            is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
            if is_dense and value.numel() and (written := self._written_in(value)) is not None:
                flags = torch.from_numpy(written)
                if not flags.as_strided(value.shape, value.stride(), value.storage_offset()).all():
                    raise SimulationError(f"output {position} has unwritten elements")

    def _written_in(self, value: torch.Tensor) -> Array | None:
        """Memory that is viewed with elements of another size is not tracked from then on."""
        storage = value.untyped_storage()
        written = self._written.get(storage)
        if written is not None and len(written) * value.itemsize != storage.nbytes():
            del self._written[storage]
            return None
        return written

    def launch(self, step: Launch, slots: Mapping[int, Any]) -> None:
        func, config = step.kernel.func, step.kernel.config
        # Arguments that overlap share one record of who touched what.
        races: dict[int, Races] = {}
        for slot in step.written:
            storage = slots[slot].untyped_storage()
            count = storage.nbytes() // slots[slot].itemsize
            races[storage.data_ptr()] = Races(count, config.threads, is_global=True)
        rows = [self._arguments(step.kernel, row, slots, races) for row in step.rows]
        args = [*map(list, zip(*rows))] if step.batch else rows[0]
        # Warps that wait for each other cannot run in lockstep.
        has_roles = any(type(op) in _NEED_WARPS for op in func.walk())
        for blocks in self._groups_of_blocks(step):
            try:
                if not has_roles:
                    BlockGroup(func, blocks, args).run()
                for first in blocks[:: config.cluster] if has_roles else ():
                    Cluster(func, range(first, first + config.cluster), args).run()
            except SimulationError as error:
                raise SimulationError(f"in kernel {step.kernel.name}: {error}") from None
            except BadIndex as error:
                checks: list[Operation] = [
                    op for op in func.walk() if isinstance(op, cuda.CheckIndexOp)
                ]
                where = dict(zip(checks, step.kernel.check_places)).get(error.check)
                raise IndexError(f"{where}: {error}" if where else str(error)) from None

    def _groups_of_blocks(self, step: Launch) -> Iterator[range]:
        """The blocks of a group run in lockstep, so they belong to one entry."""
        threads, cluster = step.kernel.config.threads, step.kernel.config.cluster
        firsts = [row.sizes[-1] for row in step.rows] if step.batch else [ZERO]
        stride = max(_GROUP_THREADS // (threads * cluster), 1) * cluster
        for first, end in pairwise(each.evaluate(self._values) for each in (*firsts, step.blocks)):
            if (count := end - first) < 1 or count % cluster:
                raise SimulationError(f"cannot launch {count} blocks in clusters of {cluster}")
            yield from (range(at, min(at + stride, end)) for at in range(first, end, stride))

    def _arguments(
        self, kernel: Kernel, row: Row, slots: Mapping[int, Any], races: dict[int, Races]
    ) -> list[Array]:
        parameters = kernel.func.body.block.args
        args = [_by_value(constant.number, constant.dtype) for constant in row.constants]
        for parameter, slot in zip(parameters[len(args) :], row.args):
            args.append(self._argument(parameter, slot, slots[slot], races))
        for parameter, size in zip(parameters[len(args) :], row.sizes):
            dtype = numpy_type(cuda.value_type(parameter), kernel.config.index_bits)
            args.append(np.asarray(size.evaluate(self._values)).astype(dtype))
        return args

    def _argument(
        self, parameter: SSAValue, slot: int, value: Any, races: dict[int, Races]
    ) -> Array:
        type_ = self._slots[slot]
        if type_.passing is not Passing.MEMORY:
            return _by_value(value, type_.dtype)
        storage, start = value.untyped_storage(), value.storage_offset()
        first = type_.offset.evaluate(self._values)
        size = type_.end.evaluate(self._values) - first if value.numel() else 0
        # A tensor that is mapped from a file may start between two multiples of its element size.
        if size and (value.data_ptr() - first * value.itemsize) % ALIGNMENT >= value.itemsize:
            raise SimulationError(f"the address of slot {slot} does not have the offset {first}")
        whole = value.detach().as_strided([storage.nbytes() // value.itemsize], [1], 0)
        return CheckedMemory(
            name=parameter.name_hint or f"argument {slot}",
            data=as_array(whole),
            size=size,
            first=first,
            start=start,
            written=self._written_in(value),
            races=races.get(storage.data_ptr()),
            traffic=TRAFFIC.get(),
        )


def _by_value(value: Any, dtype: DType) -> Array:
    return as_array(torch.as_tensor(value, dtype=TORCH_DTYPES[dtype]).detach())
