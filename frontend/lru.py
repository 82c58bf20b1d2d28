"""Caches that give structurally equal fusions one executor."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec

from fuser.frontend.definition import FusionDefinition
from fuser.frontend.executor import FusionExecutorCache
from fuser.frontend.fusion import Fusion, checked_state
from fuser.runtime.common.forking import free_after_fork

P = ParamSpec("P")


class LRUCache:
    def __init__(self, max_fusions: int) -> None:
        if max_fusions < 1:
            raise RuntimeError(f"max_fusions must be 1 or more, got {max_fusions}")
        self._capacity = max_fusions
        self._executors: OrderedDict[Hashable, FusionExecutorCache] = OrderedDict()
        self._lookups = self._hits = 0
        self._lock = free_after_fork(threading.Lock())

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        """Nothing can be added to `fusion` afterwards, as other definitions may share it."""
        state = checked_state(fusion)
        key = state.structure()
        state.graph.is_finished = True
        with self._lock:
            executor = self._executors.pop(key, None)
            if executor is None:
                executor = FusionExecutorCache(fusion, self._lookups - self._hits)
            else:
                self._hits += 1
            self._lookups += 1
            self._executors[key] = executor
            if len(self._executors) > self._capacity:
                self._executors.popitem(last=False)
            return executor

    def num_fusions(self) -> int:
        return len(self._executors)

    def stats(self) -> str:
        return describe_cache(self._capacity, self.num_fusions(), self._lookups, self._hits)


class LruFusionCache:
    """Decorates a function that returns a definition. The result has `stats` and `num_fusions`."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, define: Callable[P, FusionDefinition]) -> Callable[P, FusionDefinition]:
        @wraps(define)
        def cached(*args: P.args, **kwargs: P.kwargs) -> FusionDefinition:
            fd = define(*args, **kwargs)
            if not hasattr(fd, "fec"):
                fd.fec = self.cache.cache_compile(fd.fusion)
                del fd._fusion  # noqa: SLF001 (nvFuser's decorator does so too)
            return fd

        wrapper: Any = cached
        wrapper.stats, wrapper.num_fusions = self.cache.stats, self.cache.num_fusions
        return cached


def describe_cache(capacity: int, size: int, lookups: int, hits: int) -> str:
    return (
        f"Max Fusions Allowed: {capacity}\nTotal Fusions in Cache: {size}\n"
        f"Cache Lookups: {lookups}\nCache Hits: {hits}\n"
        f"Hit Rate: {100 * hits / max(lookups, 1):.0f}%\n"
    )
