"""Times a plan on the GPU, with the host out of the way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch

from fuser.dialects.common.tensor import Passing
from fuser.runtime.common.torch_private import spin
from fuser.runtime.common.torch_types import Input
from fuser.runtime.launch.executable import BoundPlan

_BATCH_SECONDS, _MIN_CALLS, _MAX_CALLS = 5e-4, 3, 50
_SINGLE_CALLS = 5
_FIRST_SLEEP, _LONGEST_SLEEP = 1 << 19, 1 << 24  # in cycles: about 0.3 and 10 ms
_CACHES_TO_BE_COLD = 4  # data this many times the L2 cache evicts itself

_cuda: Any = torch.cuda  # its events and its sleep have no annotations


def floor_bytes(bound: BoundPlan) -> int:
    """The bytes of the inputs and the outputs, which any plan must move."""
    plan = bound.plan
    types = (plan.slots[slot] for slot in {*range(plan.input_count), *plan.outputs})
    in_memory = (type_ for type_ in types if type_.passing is Passing.MEMORY)
    return sum(type_.stored_bytes.evaluate(bound.values) for type_ in in_memory)


class Stopwatch:
    """Times plans that take the same inputs and do the same work as `first`.

    `reset` restores inputs that a call overwrites. It runs before each call, and is not timed.
    """

    def __init__(
        self, first: BoundPlan, inputs: Sequence[Input], reset: Callable[[], None] | None = None
    ) -> None:
        self._device, self._inputs, self._reset = first.device, inputs, reset
        self._sleep, self._calls = _FIRST_SLEEP, _MIN_CALLS
        cache_bytes = _cuda.get_device_properties(self._device).L2_cache_size
        self._ballast: torch.Tensor | None = None
        if floor_bytes(first) < _CACHES_TO_BE_COLD * cache_bytes:
            self._ballast = torch.zeros(cache_bytes // 2, dtype=torch.float32, device=self._device)
        calls = int(_BATCH_SECONDS / max(self(first)[0], 1e-9))
        self._calls = min(max(calls, _MIN_CALLS), _MAX_CALLS)

    def __call__(self, bound: BoundPlan) -> tuple[float, ...]:
        """The seconds of a call among others like it and, if the data fits the L2 cache, those of
        a call that finds the cache cold."""
        with torch.cuda.device(self._device):
            if self._reset:
                warm = median(self._spans(bound, _SINGLE_CALLS, 1))
            else:
                warm = self._spans(bound, 1, self._calls)[0] / self._calls
            if self._ballast is None:
                return (warm,)
            return warm, median(self._spans(bound, _SINGLE_CALLS, 1, self._ballast))

    def _spans(
        self, bound: BoundPlan, count: int, calls: int, ballast: torch.Tensor | None = None
    ) -> list[float]:
        """Queues all calls behind a sleep on the device, and retries with a longer sleep if the
        device woke before the host had queued them."""
        while True:
            pairs = [[_cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
            spin(self._sleep)
            for start, end in pairs:
                if self._reset:
                    self._reset()
                if ballast is not None:
                    ballast.sum()  # a read, which leaves no lines to be written back
                start.record()
                for _ in range(calls):
                    bound.run(self._inputs)
                end.record()
            was_ahead = not pairs[0][0].query()
            pairs[-1][1].synchronize()
            if was_ahead or self._sleep >= _LONGEST_SLEEP:  # a library call may wait for the device
                return [start.elapsed_time(end) / 1e3 for start, end in pairs]
            self._sleep *= 2
