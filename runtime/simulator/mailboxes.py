"""Messages between the blocks of a cluster. They land when their receiver waits for them."""

from __future__ import annotations

from collections import Counter

import numpy as np
from xdsl.ir import Operation

from fuser.dialects import cuda
from fuser.runtime.simulator.memory import Memory, SimulationError
from fuser.runtime.simulator.scalars import Array

MAILBOX_OPS = cuda.OpenMailboxesOp, cuda.AwaitClusterOp, cuda.SendOp, cuda.ReceiveOp


class Mailboxes:
    def __init__(self, config: cuda.KernelConfig, block_count: int) -> None:
        self._config, self._block_count = config, block_count
        self._state = "closed"
        self._under_way: dict[int, list[tuple[Memory, Array, Array]]] = {}
        self._deliveries: Counter[int] = Counter()

    def run(self, op: Operation, args: list[Array], active: Array) -> None:
        def lanes(value: Array) -> Array:
            return np.broadcast_to(value, active.shape)[active]

        if isinstance(op, cuda.SendOp):
            value, array, slot, rank, mailboxes, mailbox = args
            blocks = np.flatnonzero(active) // self._config.threads
            self._send(
                lanes(value), array, lanes(slot), lanes(rank), blocks, int(lanes(mailbox)[0])
            )
            self._check_mailbox(mailboxes, lanes(mailbox))
        elif not active.all():
            raise SimulationError(f"divergent {op.name}: only some of its threads reach it")
        elif isinstance(op, cuda.ReceiveOp):
            self._check_mailbox(args[0], lanes(args[1]))
            self._receive(*(int(lanes(arg)[0]) for arg in args[1:]))
        elif isinstance(op, cuda.OpenMailboxesOp):
            self._state = "opened"
        elif self._state != "opened":
            raise SimulationError("cuda.await_cluster must follow cuda.open_mailboxes, once")
        else:
            self._state = "ready"

    def finish(self) -> None:
        if self._under_way:
            raise SimulationError("a block may exit while a message to it is under way")

    def _check_mailbox(self, mailboxes: Memory, numbers: Array) -> None:
        if self._state != "ready":
            raise SimulationError("a mailbox is used before the whole cluster has opened it")
        if not 0 <= numbers[0] < mailboxes.size or (numbers != numbers[0]).any():
            raise SimulationError(f"out-of-bounds or divergent mailbox {numbers[0]}")

    def _send(
        self, values: Array, array: Memory, slots: Array, ranks: Array, blocks: Array, mailbox: int
    ) -> None:
        size = self._config.cluster
        if ((ranks < 0) | (ranks >= size) | (slots < 0) | (slots >= array.size)).any():
            raise SimulationError(f"out-of-bounds send to {array.name}")
        places = (blocks - blocks % size + ranks) * array.size + slots
        self._under_way.setdefault(mailbox, []).append((array, places, values))

    def _receive(self, mailbox: int, expected: int, phase: int) -> None:
        if phase != self._deliveries[mailbox] % 2:
            raise SimulationError(f"mailbox {mailbox} is not in phase {phase}")
        self._deliveries[mailbox] += 1
        landed = np.zeros(self._block_count, int)
        taken: dict[int, Array] = {}
        for array, places, values in self._under_way.pop(mailbox, ()):
            landed += np.bincount(places // array.size, minlength=len(landed)) * values.itemsize
            counts = taken.setdefault(id(array), np.zeros(len(array.data), int))
            np.add.at(counts, places, 1)
            if counts.max() > 1:
                raise SimulationError(f"race on {array.name}: two messages go to one slot")
            array.data[places] = values
            if array.written is not None:
                array.written[places] = True
        if (landed != expected).any():
            got = landed[landed != expected][0]
            raise SimulationError(f"mailbox {mailbox} waits for {expected} bytes, but gets {got}")
