"""Stands in for the GPU in a plan's launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from xdsl.ir import Operation, SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.tensor import Passing, Tensor
from fuser.runtime.common.torch_types import TORCH_DTYPES
from fuser.runtime.compile.plan import Launch
from fuser.runtime.simulator.memory import TRAFFIC, CheckedMemory, Races, SimulationError
from fuser.runtime.simulator.scalars import Array, as_array, numpy_type
from fuser.runtime.simulator.threads import BadIndex, BlockGroup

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
            written = self._written.get(value.untyped_storage()) if is_dense else None
            if (
                written is not None
                and value.numel()
                and len(written) * value.itemsize == value.untyped_storage().nbytes()
            ):
                flags = torch.from_numpy(written)
                if not flags.as_strided(value.shape, value.stride(), value.storage_offset()).all():
                    raise SimulationError(f"output {position} has unwritten elements")

    def launch(self, step: Launch, slots: Mapping[int, Any]) -> None:
        func, config = step.kernel.func, step.kernel.config
        parameters = func.body.block.args
        # Arguments that overlap share one record of who touched what.
        races: dict[int, Races] = {}
        for parameter, slot in zip(parameters, step.args):
            if cuda.is_written(parameter):
                storage = slots[slot].untyped_storage()
                count = storage.nbytes() // slots[slot].itemsize
                races[storage.data_ptr()] = Races(count, config.threads, is_global=True)
        args = [
            self._argument(p, slot, slots[slot], races) for p, slot in zip(parameters, step.args)
        ]
        for parameter, size in zip(parameters[len(args) :], step.sizes):
            dtype = numpy_type(parameter.type, config.index_bits)
            args.append(np.asarray(size.evaluate(self._values)).astype(dtype))
        blocks = step.blocks.evaluate(self._values)
        if blocks < 1 or blocks % config.cluster:
            raise SimulationError(f"cannot launch {blocks} blocks in clusters of {config.cluster}")
        stride = max(_GROUP_THREADS // (config.threads * config.cluster), 1) * config.cluster
        for start in range(0, blocks, stride):
            try:
                BlockGroup(func, range(start, min(start + stride, blocks)), args).run()
            except SimulationError as error:
                raise SimulationError(f"in kernel {step.kernel.name}: {error}") from None
            except BadIndex as error:
                checks: list[Operation] = [
                    op for op in func.walk() if isinstance(op, cuda.CheckIndexOp)
                ]
                where = dict(zip(checks, step.kernel.check_places)).get(error.check)
                raise IndexError(f"{where}: {error}" if where else str(error)) from None

    def _argument(
        self, parameter: SSAValue, slot: int, value: Any, races: dict[int, Races]
    ) -> Array:
        type_ = self._slots[slot]
        if type_.passing is not Passing.MEMORY:
            return as_array(torch.as_tensor(value, dtype=TORCH_DTYPES[type_.dtype]).detach())
        storage, start = value.untyped_storage(), value.storage_offset()
        first = type_.offset.evaluate(self._values)
        size = type_.end.evaluate(self._values) - first if value.numel() else 0
        whole = value.detach().as_strided([storage.nbytes() // value.itemsize], [1], 0)
        return CheckedMemory(
            name=parameter.name_hint or f"argument {slot}",
            data=as_array(whole),
            size=size,
            first=first,
            start=start,
            written=self._written.get(storage),
            races=races.get(storage.data_ptr()),
            traffic=TRAFFIC.get(),
        )
