"""The settings that are one step away from a kernel's present ones."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.sched.device import WARP
from fuser.dialects.sched.params import SETTINGS, Settings, complaint
from fuser.passes.heuristics.choose import Choice
from fuser.passes.heuristics.edits import decide
from fuser.passes.heuristics.problem import Problem
from fuser.passes.heuristics.tiling import Tiling
from fuser.passes.products import choose as products
from fuser.passes.products.problem import ProductProblem

_MAX_VECTORS = 32  # a thread that holds more would spill its registers
_MAX_TILES = 16


def outcome(problem: Problem | ProductProblem, edits: Settings) -> Settings | None:
    """All the settings that `edits` lead to. None if they are refused, or not worth a trial."""
    if any(complaint(*pair) for pair in edits.items()):
        return None
    try:
        if isinstance(problem, ProductProblem):
            return products.settings_of(products.choose(problem, edits))
        decision = decide(problem, edits)
    except PassFailedException:
        return None
    if edits and isinstance(tiling := decision.choice, Tiling):
        inner, outer = tiling.inner, tiling.outer
        if not WARP <= tiling.threads <= problem.device.block_threads:
            return None
        if inner.cluster * outer.cluster > problem.device.cluster_blocks:
            return None
        if inner.unroll * outer.unroll > _MAX_VECTORS and tiling.keep != "shared":
            return None
    return decision.settings(problem)


def neighbours(problem: Problem | ProductProblem, edits: Settings) -> Iterator[Settings]:
    """Yields `edits` with one more move each. The likeliest gains come first."""
    if isinstance(problem, ProductProblem):  # the cost model knows which tiles come close
        yield from map(products.settings_of, products.ranked(problem)[:_MAX_TILES])
        return
    decision = decide(problem, edits)
    now = decision.settings(problem)
    for move in _moves(problem, decision.choice, now):
        moved = {**edits, **move}
        if problem.flow.carried and "outer_blocks" not in move:
            moved |= _one_wave(now, outcome(problem, moved))
        yield moved
    if now.get("transpose"):
        yield {"transpose": 0}


def _moves(problem: Problem, choice: Choice, now: Settings) -> Iterator[Settings]:
    def scaled(*names: str) -> Iterator[Settings]:
        """Doubles the first and halves the second, and then the other way round."""
        for factors in ((2, 0.5), (0.5, 2)):
            move = {name: int(int(now.get(name, 0)) * f) for name, f in zip(names, factors)}
            if all(move.values()):
                yield move

    dimensions = (
        {"inner": choice.inner, "outer": choice.outer} if isinstance(choice, Tiling) else {}
    )
    for name, dimension in dimensions.items():
        yield from scaled(f"{name}_threads")
        if dimension.rest is not None:  # otherwise the unroll follows the threads
            yield from scaled(f"{name}_unroll")
            yield from scaled(f"{name}_threads", f"{name}_unroll")
            yield from scaled(f"{name}_blocks")
        if dimension.axes and list(dimension.axes) == problem.reduced and dimension.blocks is None:
            yield from scaled(f"{name}_cluster")
    yield from scaled("inner_threads", "outer_threads")
    for name in ("tile", "tile_lanes", "pack"):
        yield from scaled(name)
    if occupancy := int(now.get("occupancy", 0)):
        yield from ({"occupancy": blocks} for blocks in (occupancy + 1, occupancy - 1, 0))
    elif isinstance(choice, Tiling):
        full = problem.device.sm_threads // choice.threads
        yield from ({"occupancy": blocks} for blocks in (full, full * 3 // 4))
    # A buffer adds nothing to a kernel whose accesses are wide vectors without it.
    is_vectorized = int(now.get("pack", 1)) > 2 and not now.get("buffer")
    for name in ("prefetch", "keep", "keep_weights", "buffer", "start_early"):
        if name in now and not (name == "buffer" and is_vectorized):
            yield from ({name: value} for value in SETTINGS[name] if value != now[name])


def _one_wave(before: Settings, after: Settings | None) -> Settings:
    """Rescales the grid so that blocks which loop over the rows still fill the device once."""
    if not (after and before["occupancy"] and after["occupancy"]):
        return {}
    old, new = (int(s["occupancy"]) / int(s["inner_cluster"]) for s in (before, after))
    if old == new:
        return {}
    blocks = int(before["outer_blocks"]) * new / old
    return {"outer_blocks": max(int(blocks), 1)}
