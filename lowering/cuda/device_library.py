"""Picks the files of `prelude/` that a kernel needs, so that NVRTC parses no more than that."""

from __future__ import annotations

import re
from functools import cache
from importlib.resources import files

from fuser.lowering.cuda.instructions import wgmma_functions

_DEFINITION = re.compile(
    r"^(?:template <.*?> )?(?:DEVICE [^(]*?(\w+)\(|struct (?:alignas\(.*\) )?(\w+))", re.M
)


@cache
def _sources() -> dict[str, str]:
    headers = (files("fuser.lowering.cuda") / "prelude").iterdir()
    return {
        h.name.removesuffix(".cuh"): h.read_text() for h in sorted(headers, key=lambda h: h.name)
    }


@cache
def _defining_files() -> dict[str, str]:
    """For each function and type of the prelude, the file that defines it. A file may overload
    the functions of one that it needs."""
    defining: dict[str, str] = {}
    for name, text in _sources().items():
        for function, struct in _DEFINITION.findall(text):
            if defining.get(function or struct) not in _needs(name):
                defining[function or struct] = name
    return defining


def _needs(name: str) -> list[str]:
    return re.findall(r"^// needs: (\w+)\n", _sources()[name], re.M)


def prelude_for(kernel: str, index_bits: int) -> str:
    parts = {
        "core": f"{_sources()['core']}typedef i{index_bits} Index;\ntypedef u{index_bits} UIndex;\n"
    }

    def include(name: str) -> None:
        if name not in parts:
            for needed in _needs(name):
                include(needed)
            parts[name] = re.sub(r"^// needs: .*\n", "", _sources()[name], flags=re.M)

    for word in sorted(_defining_files().keys() & set(re.findall(r"\w+", kernel))):
        include(_defining_files()[word])
    return "\n".join((*parts.values(), *wgmma_functions(kernel)))
