"""The plans of a definition, in memory and on the disk. Equal definitions share them."""

from __future__ import annotations

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

from fuser.dialects.sched.device import DeviceSpec
from fuser.runtime.cache.tunings import Edits, Tunings
from fuser.runtime.common.diagnostics import trace
from fuser.runtime.common.encoding import DecodeError, decode, encode
from fuser.runtime.common.forking import free_after_fork
from fuser.runtime.common.signature import Measures, objection
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile import disk_cache
from fuser.runtime.compile.identity import COMPILER_ID, digest, sources_are_unchanged
from fuser.runtime.compile.plan import Guards, Plan, plan_from_json, plan_to_json
from fuser.runtime.launch.executable import Executable

MAX_PLANS = 128
"""For one definition."""
MAX_DEFINITIONS = 256
"""Besides those that are still in use."""

Match = tuple[Executable, dict[str, int]]
Steps = tuple[tuple[str, int], ...]
"""The symbols that keep changing, as in the `varying_by` of a `fusion.hint`."""


class Variant(NamedTuple):
    """What a plan depends on, besides the definition and its own guards."""

    device_spec: DeviceSpec
    by_value: tuple[int, ...] = ()
    """The positions of 0-dim CPU tensors that go along with a call on a GPU."""
    is_abstract: bool = False
    edits: Edits = ()
    """The settings that autotuning found for the call."""
    steps: Steps = ()
    """If there are any, the plan is a general one."""


class PlanCache:
    def __init__(self, key: str) -> None:
        self.compiling = free_after_fork(threading.RLock())
        """Held from a miss until the plan is added, so that two threads do not both compile it."""
        self.tunings = Tunings(key)
        self._key = key
        # Replaced and never changed, so that a look-up needs no lock.
        self._plans: dict[Variant, tuple[Executable, ...]] = {}

    @property
    def name(self) -> str:
        """Equal in all processes that would compile the same plans."""
        return digest("plans", COMPILER_ID, self._key)

    def find(self, variant: Variant, measures: Measures) -> Match | None:
        for executable in self._plans.get(variant, ()):
            if (values := executable.match(measures)) is not None:
                executable.last_used = next(_clock)
                return executable, values
        return None

    def items(self) -> list[tuple[Variant, Executable]]:
        """The last used first."""
        pairs = [(variant, each) for variant, plans in self._plans.items() for each in plans]
        return sorted(pairs, key=lambda pair: -pair[1].last_used)

    def edits_of(self, plan: Plan) -> Edits:
        return next(
            (
                variant.edits
                for variant, each in self.items()
                if each.plan.identity is plan.identity
            ),
            (),
        )

    def add(self, variant: Variant, executable: Executable) -> None:
        with self.compiling:
            executable.last_used = next(_clock)
            plans: dict[Variant, tuple[Executable, ...]] = {variant: (executable,)}
            for other, each in self.items()[: MAX_PLANS - 1]:
                if other != variant or each.plan.guards != executable.plan.guards:
                    plans[other] = (*plans.get(other, ()), each)
            # A saved file's general plans stand among the others, and must not hide them.
            self._plans = {
                other: tuple(sorted(each, key=lambda executable: executable.plan.is_general))
                for other, each in plans.items()
            }

    def clear(self) -> None:
        with self.compiling:
            self._plans = {}
            self.tunings.clear()

    def read(self, variant: Variant, inputs: Sequence[Input]) -> Executable | None:
        """An entry starts with its guards, so only the one that fits is decoded in full."""
        for path, data in disk_cache.entries(self._disk_key(variant)):
            head, _, body = data.partition(b"\n")
            try:
                guards = decode(json.loads(head), Guards)
                if objection(guards.inputs, guards.conditions, inputs) is None:
                    plan = plan_from_json(json.loads(body))
                    if plan.guards != guards:
                        raise DecodeError("its plan has other guards")
                    disk_cache.mark_used(path)
                    return Executable(plan)
            except ValueError as error:
                disk_cache.discard(path, str(error))
        return None

    def write(self, variant: Variant, plan: Plan) -> None:
        if not disk_cache.capacity():
            return
        if not sources_are_unchanged():
            trace("the plan is not stored: the compiler's files changed after it was imported")
            return
        head = json.dumps(encode(plan.guards, Guards))
        data = f"{head}\n{json.dumps(plan_to_json(plan))}"
        disk_cache.store(self._disk_key(variant), data.encode(), variant=head)

    def _disk_key(self, variant: Variant) -> str:
        return digest(self.name, repr(variant))


_clock = count(1)
_lock = free_after_fork(threading.Lock())
_alive: WeakValueDictionary[str, PlanCache] = WeakValueDictionary()
_recent: OrderedDict[str, PlanCache] = OrderedDict()


def cache_for(key: str) -> PlanCache:
    with _lock:
        cache = _recent[key] = _alive.setdefault(key, PlanCache(key))
        _recent.move_to_end(key)
        if len(_recent) > MAX_DEFINITIONS:
            _recent.popitem(last=False)
    return cache


def forget() -> None:
    with _lock:
        caches = list(_alive.values())
        _recent.clear()
    for cache in caches:
        cache.clear()
