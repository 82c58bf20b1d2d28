"""All that was compiled and tuned for one definition, as bytes that another machine can take."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from fuser.runtime.cache.plan_cache import PlanCache, Variant
from fuser.runtime.cache.tunings import Edits, Tuning
from fuser.runtime.common.diagnostics import trace
from fuser.runtime.common.encoding import decode, encode
from fuser.runtime.compile.identity import digest, sources_are_unchanged
from fuser.runtime.compile.nvrtc import Binary
from fuser.runtime.compile.plan import Hint, plan_from_json, plan_to_json
from fuser.runtime.launch.executable import Executable


@dataclass(frozen=True)
class _Use:
    """What a plan is kept under, and its binaries in the order of its kernels."""

    by_value: tuple[int, ...]
    edits: Edits
    steps: tuple[Hint, ...]
    binaries: tuple[Binary, ...] | None


def pack(cache: PlanCache, with_binaries: bool) -> bytes:
    """It serves a cache of the same `name`. This waits for a compile that is under way."""
    with cache.compiling:
        pairs = cache.items() if sources_are_unchanged() else []
    plans = [_to_json(v, each, with_binaries) for v, each in pairs if not v.is_abstract]
    tunings = [encode(Tuning(*pair), Tuning) for pair in cache.tunings.winners.items()]
    body = json.dumps({"plans": plans, "tunings": tunings}).encode()
    return b"%s\n%s" % (digest(cache.name, body).encode(), body)


def unpack(bundle: bytes, cache: PlanCache) -> None:
    """A bundle that is damaged, or was made for another cache, adds nothing."""
    checksum, _, body = bundle.partition(b"\n")
    if checksum != digest(cache.name, body).encode():
        trace("ignoring a bundle of plans that is damaged or foreign")
        return
    content = json.loads(body)
    for data in reversed(content["plans"]):
        cache.add(*_from_json(data))
    for tuning in (decode(data, Tuning) for data in content["tunings"]):
        if tuning.occasion not in cache.tunings.winners:  # What was timed here counts for more.
            cache.tunings.add(tuning)


def _to_json(variant: Variant, executable: Executable, with_binaries: bool) -> Any:
    plan, binaries = executable.plan, None
    if with_binaries:
        binaries = tuple(executable.binaries()[kernel.name] for kernel in plan.kernels)
    steps = tuple(Hint(name, 0, step) for name, step in variant.steps)
    use = _Use(variant.by_value, variant.edits, steps, binaries)
    return {"plan": plan_to_json(plan), "use": encode(use, _Use)}


def _from_json(data: Any) -> tuple[Variant, Executable]:
    plan, use = plan_from_json(data["plan"]), decode(data["use"], _Use)
    names = (kernel.name for kernel in plan.kernels)
    binaries = None if use.binaries is None else dict(zip(names, use.binaries, strict=True))
    steps = tuple((hint.name, hint.step) for hint in use.steps)
    variant = Variant(plan.device_spec, use.by_value, edits=use.edits, steps=steps)
    return variant, Executable(plan, binaries)
