"""Tells sizes that keep changing from steady ones, by the calls that one program has had.

A program has an allowance of specialised plans. Each new one costs a unit, and sizes that prove
steady earn one back. Without an allowance, new sizes get general plans.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from itertools import pairwise
from math import gcd
from weakref import WeakSet

import torch

from fuser.dialects.common.tensor import Tensor
from fuser.runtime.cache.plan_cache import Steps
from fuser.runtime.common.signature import expectations
from fuser.runtime.launch.executable import Executable

_ALLOWANCE = 3
_RECENT_CALLS = 8
# Sizes are steady once they have come again this often, with no new sizes in between.
_STEADY_REPEATS = 2
# Each layer of a model may repeat a length that is soon gone. So that number doubles with each
# few plans, and is far higher while a size creeps, as that of a cache does with each token.
_PLANS_PER_DOUBLING = 8
_STEADY_REPEATS_IF_CREEPING = 256
_MAX_CREEP = 4


class SizeHistory:
    """A race between threads can only shift the call at which a plan is made, so it has no lock."""

    def __init__(self, declared: Sequence[Tensor]) -> None:
        self._declared = declared
        self._recent: deque[Sequence[int]] = deque(maxlen=_RECENT_CALLS)
        self._repeats: Counter[Hashable] = Counter()
        self._steady_repeats = _STEADY_REPEATS
        self._allowance = _ALLOWANCE
        self._specialised: WeakSet[Executable] = WeakSet()
        self.general_steps: dict[Steps, None] = {}
        """Those that its general plans were made for."""

    def note_new_sizes(self, numbers: Sequence[int]) -> None:
        """`numbers` are the call's `Measures`."""
        self._recent.append(numbers)
        self._repeats = Counter()
        moves = [_creeps(*pair) for pair in pairwise(list(self._recent)[-3:])]
        repeats = _STEADY_REPEATS << len(self._specialised) // _PLANS_PER_DOUBLING
        self._steady_repeats = _STEADY_REPEATS_IF_CREEPING if moves == [True, True] else repeats

    def note_repeat(self, signature: Hashable) -> bool:
        """Says whether the sizes are steady from now on."""
        self._repeats[signature] += 1
        if is_steady := self._repeats[signature] >= self._steady_repeats:
            self._allowance = min(self._allowance + 1, _ALLOWANCE)
        return is_steady

    def note_specialised(self, executable: Executable) -> None:
        """A plan costs the same whether or not a cache had it, so that a rerun decides alike."""
        if executable not in self._specialised:
            self._specialised.add(executable)
            self._allowance = max(self._allowance - 1, 0)

    @property
    def has_allowance(self) -> bool:
        return self._allowance > 0

    def steps(self) -> Steps:
        """The symbols that have changed lately, each with the greatest divisor of its values."""
        names = (
            expr.name if expr else None for kind in self._declared for expr, _ in expectations(kind)
        )
        values: dict[str, set[int]] = {}
        for name, numbers in zip(names, zip(*list(self._recent))):
            if name:
                values.setdefault(name, set()).update(numbers)
        return tuple((name, gcd(*seen)) for name, seen in values.items() if len(seen) > 1)


def must_specialise(device: torch.device) -> bool:
    """A captured graph fixes its sizes for good. And since kernels differ in the order of their
    sums, deterministic mode rules out a change of kernel for the same inputs."""
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return is_capturing or torch.are_deterministic_algorithms_enabled()


def _creeps(before: Sequence[int], after: Sequence[int]) -> bool:
    return any(0 < abs(a - b) <= _MAX_CREEP for a, b in zip(before, after))
