"""`FusionCache`: the process's definitions by id, and a file to keep them in."""

from __future__ import annotations

import atexit
import threading
import warnings
from os import PathLike
from pathlib import Path

from fuser.frontend.definition import FusionDefinition, from_program
from fuser.frontend.lru import describe_cache
from fuser.runtime import saved
from fuser.runtime.common.facade import Facade, state_of
from fuser.runtime.common.forking import free_after_fork
from fuser.runtime.compile.disk_cache import cache_folder
from fuser.runtime.compile.identity import digest
from fuser.runtime.program import clear_caches

_MAX_FUSIONS = 16384
_lock = free_after_fork(threading.RLock())


class Registry:
    """The state of the `FusionCache`."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.capacity = _MAX_FUSIONS
        self.ids: dict[str, int] = {}
        """The id for each digest of a definition's calls."""
        self.definitions: dict[int, FusionDefinition] = {}
        self.lookups = self.hits = self._next_id = 0

    def register(self, definition: FusionDefinition) -> int:
        key = digest(repr(definition))
        with _lock:
            self.lookups += 1
            if key in self.ids:
                self.hits += 1
            elif len(self.definitions) >= self.capacity:
                raise RuntimeError(
                    f"the cache is full with {self.capacity} fusions; call FusionCache.reset(), "
                    "or FusionCache.get() with a larger max_fusions"
                )
            else:
                self.add(key, self._next_id, definition)
            return self.ids[key]

    def add(self, key: str, fusion_id: int, definition: FusionDefinition) -> None:
        self.ids[key], self.definitions[fusion_id] = fusion_id, definition
        self._next_id = max(self._next_id, fusion_id + 1)

    def find(self, fusion_id: int) -> FusionDefinition:
        if fusion_id not in self.definitions:
            raise RuntimeError(f"no fusion has id {fusion_id}; {len(self.definitions)} are cached")
        return self.definitions[fusion_id]


class FusionCache(Facade[Registry]):
    """Definitions that were made by the same calls share an id."""

    def __init__(self) -> None:
        self._state = Registry()

    @staticmethod
    def get(
        max_fusions: int | None = None,
        selected_device: int | None = None,
        load_from_default_workspace: bool = True,
    ) -> FusionCache:
        """The last two parameters have no effect: one cache serves every device, and the disk
        cache supplies the kernels of earlier processes."""
        with _lock:
            cache = _CACHE
            if max_fusions is not None:
                if max_fusions < cache.num_fusions():
                    raise RuntimeError(
                        f"max_fusions is {max_fusions}, but {cache.num_fusions()} are cached"
                    )
                state_of(cache).capacity = max_fusions
            return cache

    @staticmethod
    def reset() -> None:
        """Forgets the ids, and the kernels that are in memory."""
        with _lock:
            REGISTRY.clear()
            clear_caches()

    def num_fusions(self) -> int:
        return len(self._state.definitions)

    def stats(self) -> str:
        state = self._state
        return describe_cache(state.capacity, self.num_fusions(), state.lookups, state.hits)

    def print_stats(self) -> None:
        print(self.stats(), end="")

    def serialize(self, filename: str | PathLike[str]) -> None:
        """Writes each definition that can run, with its id and its kernels."""
        with _lock:
            entries = [
                saved.Saved(
                    state_of(definition).executor().program(), {"calls": key, "id": fusion_id}
                )
                for key, fusion_id in self._state.ids.items()
                if (definition := self._state.definitions[fusion_id]).validate_definition()[0]
            ]
        saved.save(filename, entries)

    def deserialize(self, filename: str | PathLike[str]) -> None:
        """Reads what `serialize` or `fd.save` wrote."""
        with _lock:
            if self._state.definitions:
                raise RuntimeError("deserialize needs an empty cache; call FusionCache.reset()")
            try:
                entries = saved.load(filename)
            except (OSError, saved.SavedFileError) as error:
                raise RuntimeError(f"deserialize: {error}") from error
            for position, entry in enumerate(entries):
                definition = from_program(entry.program)
                match entry.extra:
                    case {"calls": str(key), "id": int(fusion_id)}:
                        self._state.add(key, fusion_id, definition)
                    case _:
                        self._state.add(digest(repr(definition)), position, definition)


_CACHE = FusionCache()
REGISTRY = state_of(_CACHE)


def _default_path() -> Path:
    return cache_folder() / "fusion-cache.fuser"


def serialize() -> None:
    """Writes the cache to its default place, in the folder of the disk cache."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    FusionCache.get().serialize(_default_path())


def enable_automatic_serialization() -> None:
    """Loads what `serialize` wrote, unless fusions are cached already, and calls it at exit."""
    with _lock:
        if not _CACHE.num_fusions() and _default_path().exists():
            try:
                _CACHE.deserialize(_default_path())
            except RuntimeError as error:
                warnings.warn(f"the saved FusionCache is not used: {error}", stacklevel=2)
        disable_automatic_serialization()
        atexit.register(serialize)


def disable_automatic_serialization() -> None:
    atexit.unregister(serialize)
