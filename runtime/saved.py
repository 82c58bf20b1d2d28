"""Definitions with their plans and kernels, in a file that another process can load.

The file has two lines of JSON. The first gives the format, its version and a checksum of the
second. The plans in it serve only the compiler that made them, so a version promises no more than
how the definitions are stored.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fuser.dialects.text import parse_module
from fuser.runtime.cache.plan_cache import Variant
from fuser.runtime.cache.tunings import Edit, Tuning
from fuser.runtime.common.diagnostics import trace, traced
from fuser.runtime.common.encoding import decode, encode
from fuser.runtime.common.files import SavedFileError as SavedFileError
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.compile.disk_cache import write_atomically
from fuser.runtime.compile.identity import COMPILER_ID, sources_are_unchanged
from fuser.runtime.compile.nvrtc import HAS_NVRTC, Binary
from fuser.runtime.compile.plan import plan_from_json, plan_to_json
from fuser.runtime.launch.executable import Executable
from fuser.runtime.program import Options, Program

_FORMAT, _VERSION = "fuser", 1
_MAX_HEADER_BYTES = 1024
_DEVICE_KEY = "card"  # the format's name for `Options.device_spec`


@dataclass(frozen=True)
class Saved:
    program: Program
    extra: Any = None
    """A JSON value that the front end keeps with the definition."""


def save(path: str | os.PathLike[str], entries: Sequence[Saved]) -> None:
    """A failure leaves the old file as it was."""
    with traced(f"saving {path}"):
        definitions = [_definition_to_json(entry) for entry in entries]
        compiler = COMPILER_ID if sources_are_unchanged() else None
        body = json.dumps({"compiler": compiler, "definitions": definitions}).encode()
        header = {"format": _FORMAT, "version": _VERSION, "sha256": _checksum(body)}
        content = b"%s\n%s\n" % (json.dumps(header).encode(), body)
        write_atomically(Path(os.path.realpath(path)), content, sync=True)


def load(path: str | os.PathLike[str]) -> list[Saved]:
    """Also hands the plans to every equal definition in this process."""
    with traced(f"loading {path}"):
        body = _read_body(path)
        try:
            content = json.loads(body)
            has_plans = content["compiler"] == COMPILER_ID
            if not has_plans:
                trace("another version of the compiler saved it, so it will be compiled again")
            loaded = [_definition_from_json(d, has_plans) for d in content["definitions"]]
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise SavedFileError(f"{path} has bad contents: {error!r}") from None
    for entry, plans, tunings in loaded:
        for variant, executable in reversed(plans):
            entry.program.cache.add(variant, executable)
        entry.program.remember(tunings)
    return [entry for entry, *_ in loaded]


def _checksum(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def _read_body(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        try:
            header = json.loads(file.readline(_MAX_HEADER_BYTES))
        except (ValueError, RecursionError):
            header = None
        if not isinstance(header, dict) or header.get("format") != _FORMAT:
            raise SavedFileError(f"{path} is no file that fuser saved")
        if (version := header.get("version")) != _VERSION:
            raise SavedFileError(f"{path} has format version {version}; this reads {_VERSION}")
        body = file.read().rstrip(b"\r\n")
    if header.get("sha256") != _checksum(body):
        raise SavedFileError(f"{path} is truncated or damaged")
    return body


def _definition_to_json(entry: Saved) -> dict[str, Any]:
    program = entry.program
    plans = [_plan_to_json(*pair) for pair in program.cache.items() if not pair[0].is_abstract]
    options = _options_to_json(program.options)
    tunings = [encode(Tuning(*pair), Tuning) for pair in program.cache.tunings.winners.items()]
    private = {"plans": plans, "tunings": tunings}
    return {"ir": program.text, "options": options, "extra": entry.extra, **private}


def _options_to_json(options: Options) -> dict[str, Any]:
    data = asdict(options)
    data[_DEVICE_KEY] = data.pop("device_spec")
    return data


def _options_from_json(data: Any) -> Options:
    fields = {
        "device_spec" if key == _DEVICE_KEY else key: value for key, value in dict(data).items()
    }
    return decode({"value": fields, "exprs": []}, Options)


def _plan_to_json(variant: Variant, executable: Executable) -> dict[str, Any]:
    binaries = executable.binaries() if HAS_NVRTC else {}
    compiled = {name: encode(each, Binary) for name, each in binaries.items()}
    key = {"by_value": variant.by_value, "edits": [asdict(edit) for edit in variant.edits]}
    return {"plan": plan_to_json(executable.plan), **key, "binaries": compiled}


def _definition_from_json(
    data: Any, has_plans: bool
) -> tuple[Saved, list[tuple[Variant, Executable]], list[Tuning]]:
    options = _options_from_json(data["options"])
    with working_on_ir():
        program = Program(parse_module(data["ir"], "<saved definition>"), options)
    has_plans = has_plans and not program.is_rewritten
    plans = [_plan_from_json(each) for each in data["plans"]] if has_plans else []
    tunings = [decode(each, Tuning) for each in data["tunings"]] if has_plans else []
    return Saved(program, data["extra"]), plans, tunings


def _plan_from_json(data: Any) -> tuple[Variant, Executable]:
    plan = plan_from_json(data["plan"])
    compiled = None
    if HAS_NVRTC:  # and so it was when the file was saved, since the compiler is the same
        compiled = {k.name: decode(data["binaries"][k.name], Binary) for k in plan.kernels}
    edits = tuple(Edit(**each) for each in data["edits"])
    variant = Variant(plan.device_spec, tuple(data["by_value"]), edits=edits)
    return variant, Executable(plan, compiled)
