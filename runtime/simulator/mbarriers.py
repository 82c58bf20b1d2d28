"""`st.async` between the blocks of a cluster. A store lands when its mbarrier is waited for."""

from __future__ import annotations

from collections import Counter

import numpy as np
from xdsl.ir import Operation

from fuser.dialects import cuda
from fuser.runtime.simulator.memory import CheckedMemory, SimulationError
from fuser.runtime.simulator.scalars import Array

CLUSTER_OPS = cuda.MbarrierInitOp, cuda.ClusterWaitOp, cuda.AsyncStoreOp, cuda.MbarrierWaitOp


class ClusterExchange:
    def __init__(self, config: cuda.KernelConfig, block_count: int) -> None:
        self._config, self._block_count = config, block_count
        self._state = "uninitialized"
        self._in_flight: dict[int, list[tuple[CheckedMemory, Array, Array]]] = {}
        self._phases: Counter[int] = Counter()

    def run(self, op: Operation, args: list[Array], active: Array) -> None:
        def of_active(value: Array) -> Array:
            return np.broadcast_to(value, active.shape)[active]

        if isinstance(op, cuda.AsyncStoreOp):
            value, array, slot, rank, mbarriers, mbarrier = args
            blocks = np.flatnonzero(active) // self._config.threads
            self._store(
                of_active(value),
                array,
                of_active(slot),
                of_active(rank),
                blocks,
                int(of_active(mbarrier)[0]),
            )
            self._check_mbarrier(mbarriers, of_active(mbarrier))
        elif not active.all():
            raise SimulationError(f"divergent {op.name}: only some of its threads reach it")
        elif isinstance(op, cuda.MbarrierWaitOp):
            self._check_mbarrier(args[0], of_active(args[1]))
            self._wait(*(int(of_active(arg)[0]) for arg in args[1:]))
        elif isinstance(op, cuda.MbarrierInitOp):
            self._state = "initialized"
        elif self._state != "initialized":
            raise SimulationError("cuda.await_cluster must follow cuda.open_mailboxes, once")
        else:
            self._state = "ready"

    def finish(self) -> None:
        if self._in_flight:
            raise SimulationError("a block may exit while an st.async to it is in flight")

    def _check_mbarrier(self, mbarriers: CheckedMemory, numbers: Array) -> None:
        if self._state != "ready":
            raise SimulationError("an mbarrier is used before the whole cluster has initialized it")
        if not 0 <= numbers[0] < mbarriers.size or (numbers != numbers[0]).any():
            raise SimulationError(f"out-of-bounds or divergent mbarrier {numbers[0]}")

    def _store(
        self,
        values: Array,
        array: CheckedMemory,
        slots: Array,
        ranks: Array,
        blocks: Array,
        mbarrier: int,
    ) -> None:
        size = self._config.cluster
        if ((ranks < 0) | (ranks >= size) | (slots < 0) | (slots >= array.size)).any():
            raise SimulationError(f"out-of-bounds st.async to {array.name}")
        places = (blocks - blocks % size + ranks) * array.size + slots
        self._in_flight.setdefault(mbarrier, []).append((array, places, values))

    def _wait(self, mbarrier: int, expected: int, phase: int) -> None:
        if phase != self._phases[mbarrier] % 2:
            raise SimulationError(f"mbarrier {mbarrier} is not in phase {phase}")
        self._phases[mbarrier] += 1
        landed = np.zeros(self._block_count, int)
        taken: dict[int, Array] = {}
        for array, places, values in self._in_flight.pop(mbarrier, ()):
            landed += np.bincount(places // array.size, minlength=len(landed)) * values.itemsize
            counts = taken.setdefault(id(array), np.zeros(len(array.data), int))
            np.add.at(counts, places, 1)
            if counts.max() > 1:
                raise SimulationError(f"race on {array.name}: two stores go to one slot")
            array.data[places] = values
            if array.written is not None:
                array.written[places] = True
        if (landed != expected).any():
            got = landed[landed != expected][0]
            raise SimulationError(f"mbarrier {mbarrier} waits for {expected} bytes, but gets {got}")
