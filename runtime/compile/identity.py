"""A name for this very compiler, so that nothing which another one made is taken for its work."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import xdsl

from fuser.dialects import IMPORTED_AT
from fuser.runtime.compile.nvrtc import NVRTC_ID

# The front end is left out, since all that it decides is in the definition's IR. So is the code
# that only reads plans.
_FOLDERS = ("dialects", "passes", "lowering", "runtime")
_IGNORED = ("__pycache__", "autotune", "explain")
_ROOT = Path(__file__).parents[2]


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        hasher.update(b"%d:" % len(data))
        hasher.update(data)
    return hasher.hexdigest()


def _files(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc", ".cuh")):
            yield entry
        elif entry.name not in _IGNORED and entry.is_dir():
            yield from _files(entry.path)


def _sources() -> list[os.DirEntry[str]]:
    return [entry for name in _FOLDERS for entry in _files(str(_ROOT / name))]


def sources_are_unchanged() -> bool:
    """If not, some of the running code is older than the files, and some perhaps newer."""
    try:
        return all(entry.stat().st_ctime < IMPORTED_AT for entry in _sources())
    except OSError:
        return False


def _identify() -> str:
    parts: list[str | bytes] = [str(xdsl.__version__), NVRTC_ID]
    try:
        for entry in _sources():
            parts += entry.name, Path(entry.path).read_bytes()
    except OSError:
        return secrets.token_hex(32)
    return digest(*parts) if sources_are_unchanged() else secrets.token_hex(32)


COMPILER_ID = _identify()
"""Unique to the process if the sources cannot be read, or changed while they were imported."""
