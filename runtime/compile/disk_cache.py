"""Files that outlive the process, under a size cap. Any number of processes may share them.

An entry is the file `<shard>/<key>-<variant>`: a checksum of its name and data, then the data. It
appears by a rename, so no locks are needed. What fails its checksum counts as absent.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from fuser.runtime.common.diagnostics import log, trace
from fuser.runtime.common.files import replacing
from fuser.runtime.compile.identity import digest

_DEFAULT_MEGABYTES = 1024
# Each shard keeps to its share of the cap, so that a write has to look at one shard only.
_SHARDS = 16
_NAME = re.compile(r"[0-9a-f]{64}-[0-9a-f]{16}(?P<partial>\.[0-9a-f]{16}\.tmp)?")
_ABANDONED_SECONDS = 3600


def cache_folder() -> Path:
    if chosen := os.environ.get("FUSER_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fuser")


def capacity() -> int:
    """In bytes. 0 turns the cache off."""
    text = os.environ.get("FUSER_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        _warn_once(f"FUSER_CACHE_MB={text} is no whole number; using {_DEFAULT_MEGABYTES}")
        return _DEFAULT_MEGABYTES << 20
    return int(text) << 20


def entries(key: str) -> Iterator[tuple[Path, bytes]]:
    """The sound entries under `key`, which is a `digest`."""
    if not capacity():
        return
    try:
        shard = _shard(key)
        paths = [shard / name for name in os.listdir(shard) if name[:-17] == key]
    except OSError:
        return
    for path in paths:
        try:
            checksum, _, data = path.read_bytes().partition(b"\n")
        except OSError:  # another process may have evicted it
            continue
        if checksum == digest(path.name, data).encode():
            yield path, data
        else:
            discard(path, "it is damaged")


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def discard(path: Path, reason: str) -> None:
    trace(f"dropping the cache entry {path}: {reason}")
    with suppress(OSError):
        path.unlink()


def store(key: str, data: bytes, variant: str = "") -> None:
    """Replaces the entry with the same key and variant, if there is one."""
    path = _shard(key) / f"{key}-{digest(variant)[:16]}"
    content = b"%s\n%s" % (digest(path.name, data).encode(), data)
    room = capacity() // _SHARDS - len(content)
    if room < 0:
        trace(f"an entry of {len(content)} bytes is not stored: FUSER_CACHE_MB is too small")
        return
    try:
        # Private, since whoever can write here chooses the code that the GPU runs.
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        _evict(path.parent, room)
        write_atomically(path, content)
    except OSError as error:
        _warn_once(f"cannot write to the cache in {cache_folder()}: {error.strerror}")


def write_atomically(path: Path, content: bytes, sync: bool = False) -> None:
    with replacing(path, sync) as file:
        file.write(content)


def _shard(key: str) -> Path:
    return cache_folder() / key[0]


def _evict(shard: Path, room: int) -> None:
    """Keeps the entries that were used last and fit `room`. Files that are not ours stay."""
    found = []
    for entry in os.scandir(shard):
        with suppress(FileNotFoundError):
            if name := _NAME.fullmatch(entry.name):
                status = entry.stat()
                if not name["partial"]:
                    found.append((status.st_mtime_ns, status.st_size, entry.path))
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    os.unlink(entry.path)
    for _, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0:
            discard(Path(path), "the cache is full")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
