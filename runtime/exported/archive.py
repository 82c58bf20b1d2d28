"""The file of an exported model: a ZIP archive, whose checksums reveal any damage.

format.json         the format's name and version, and the compiler that made the plans
manifest.json       a `Manifest`
storages/N          the bytes that weights are views of
plans/G/N           a plan of graph G, which only that compiler reads
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import torch

from fuser.runtime.common.diagnostics import trace, traced
from fuser.runtime.common.encoding import decode, encode
from fuser.runtime.common.files import SavedFileError, replacing
from fuser.runtime.compile.identity import COMPILER_ID, sources_are_unchanged
from fuser.runtime.exported.manifest import Manifest

FilePath = str | os.PathLike[str]

_FORMAT, _VERSION = "fuser-export", 1
_CHUNK_BYTES = 1 << 24  # weights pass through the host's memory in pieces of this size
_ZIP_ERRORS = BadZipFile, EOFError, NotImplementedError, OSError, struct.error, zlib.error


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    storages: Sequence[torch.Tensor]
    """Vectors of bytes."""
    plans: Sequence[Sequence[bytes]]
    """For each graph, in the order in which a call tries them."""


def write(path: FilePath, contents: Contents) -> None:
    """A failure leaves the old file as it was."""
    compiler = COMPILER_ID if sources_are_unchanged() else None
    counts = [len(plans) for plans in contents.plans]
    header = {"format": _FORMAT, "version": _VERSION, "compiler": compiler, "plans": counts}
    target = Path(os.path.realpath(path))
    with traced(f"writing {path}"), replacing(target, sync=True) as file, ZipFile(file, "w") as zip:
        # A `ZipInfo` has a fixed date, so the file does not say when it was written.
        zip.writestr(ZipInfo("format.json"), json.dumps(header))
        manifest = json.dumps(encode(contents.manifest, Manifest))
        zip.writestr(ZipInfo("manifest.json"), manifest, ZIP_DEFLATED)
        for graph, plans in enumerate(contents.plans):
            for number, plan in enumerate(plans):
                zip.writestr(ZipInfo(f"plans/{graph}/{number}"), plan, ZIP_DEFLATED)
        for number, storage in enumerate(contents.storages):
            with zip.open(ZipInfo(f"storages/{number}"), "w", force_zip64=True) as entry:
                for chunk in torch.split(storage, _CHUNK_BYTES):
                    entry.write(chunk.cpu().numpy().data)


def read(path: FilePath) -> Contents:
    """Raises `SavedFileError`. Plans that another compiler made are left out."""
    with open(path, "rb") as file:
        with _blaming(path):
            zip = ZipFile(file)
            header = json.loads(zip.read("format.json")) if "format.json" in zip.namelist() else {}
            if header.get("format") != _FORMAT:
                raise SavedFileError(f"{path} is no file that fuser saved")
            if (version := header["version"]) != _VERSION:
                raise SavedFileError(f"{path} has format version {version}; this reads {_VERSION}")
            manifest = decode(json.loads(zip.read("manifest.json")), Manifest)
            counts = header["plans"]
            if header["compiler"] != COMPILER_ID:
                trace("another version of the compiler exported it, so it will be compiled again")
                counts = [0] * len(manifest.graphs)
            plans = [[zip.read(f"plans/{g}/{n}") for n in range(c)] for g, c in enumerate(counts)]
            for name in {*manifest.storages, *(graph.device for graph in manifest.graphs)}:
                _require_device(path, torch.device(name))
        with traced("reading the weights"):
            pairs = enumerate(manifest.storages)
            storages = [_read_storage(path, zip, f"storages/{n}", device) for n, device in pairs]
    return Contents(manifest, storages, plans)


@contextmanager
def _blaming(path: FilePath) -> Iterator[None]:
    try:
        yield
    except SavedFileError:
        raise
    except (*_ZIP_ERRORS, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise SavedFileError(f"{path} is truncated or damaged: {e}") from None


def _require_device(path: FilePath, device: torch.device) -> None:
    count = torch.cuda.device_count() if device.type == "cuda" else 0
    if device.type != "cpu" and (device.index or 0) >= count:
        raise SavedFileError(f"{path} was exported on {device}, which this process does not have")


def _read_storage(path: FilePath, zip: ZipFile, name: str, device: str) -> torch.Tensor:
    with _blaming(path):
        info = zip.getinfo(name)
        if info.compress_type != ZIP_STORED or info.file_size > os.path.getsize(path):
            raise ValueError(f"{name} has a wrong size")
        entry = zip.open(info)
    storage = torch.empty(info.file_size, dtype=torch.uint8, device=device)
    buffer = torch.empty(min(info.file_size, _CHUNK_BYTES), dtype=torch.uint8, device="cpu")
    with entry:
        for chunk in torch.split(storage, _CHUNK_BYTES):
            piece = buffer[: len(chunk)]
            with _blaming(path):
                if entry.readinto(piece.numpy().data) != len(piece):  # type: ignore[attr-defined]
                    raise ValueError(f"{name} ends early")
            chunk.copy_(piece)
    return storage
