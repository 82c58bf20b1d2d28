"""A heuristic's choice as a flat table of settings, and the choice that edits to it stand for.

What is not edited stays as the heuristic chose it, unless it must follow: where the threads hold a
whole row, fewer threads take more of it each. An edit that could have no effect is refused.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.ir import Operation
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.expr import as_expr, at_most
from fuser.dialects.sched.params import Settings, Value
from fuser.dialects.sched.schedule import Binding, DependentLaunchOp, Memory
from fuser.passes.heuristics.choose import Choice, choose
from fuser.passes.heuristics.pointwise import pointwise
from fuser.passes.heuristics.problem import Packing, Problem
from fuser.passes.heuristics.tiling import Side, Tiling
from fuser.passes.heuristics.transpose import Transpose

_MAX_UNROLL = 256  # packs for a thread; past this, the CUDA compiler takes minutes


@dataclass(frozen=True)
class Decision:
    choice: Choice
    starts_early: bool

    def steps(self, problem: Problem) -> list[Operation]:
        return [
            *self.choice.steps(problem),
            *([DependentLaunchOp.of()] if self.starts_early else []),
        ]

    def settings(self, problem: Problem) -> dict[str, Value]:
        """All that apply to this kernel."""
        choice = self.choice
        if isinstance(choice, Transpose):
            found: dict[str, Value] = {"pack": choice.width, "tile": choice.tile}
            found["tile_lanes"] = choice.warps_across
        else:
            found = _settings_of(choice, problem)
        if not problem.reduced:
            found["transpose"] = int(choice.scheduler == "transpose")
        if problem.device.has_dependent_launch:
            found["start_early"] = int(self.starts_early)
        return found


def decide(problem: Problem, edits: Settings) -> Decision:
    """Raises `PassFailedException` for edits that do not fit the kernel."""
    is_pointwise = edits.get("transpose") == 0 and not problem.reduced
    choice = pointwise(problem) if is_pointwise else choose(problem)
    starts_early = (
        bool(edits["start_early"]) if "start_early" in edits else problem.gains_from_early_start()
    )
    if edits:
        known = Decision(choice, starts_early).settings(problem)
        if unfit := sorted(edits.keys() - known.keys()):
            raise PassFailedException(
                f"{unfit[0]} means nothing for this {choice.scheduler} kernel; "
                f"it has {', '.join(known)}"
            )
        _require(not edits.get("transpose") or known["transpose"], "no operand is transposed")
        if isinstance(choice, Transpose):
            choice = _edited_transpose(choice, known | dict(edits))
        else:
            choice = _edited_tiling(choice, edits, problem)
    return Decision(choice, starts_early)


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise PassFailedException(reason)


def _settings_of(tiling: Tiling, problem: Problem) -> dict[str, Value]:
    found: dict[str, Value] = {"pack": tiling.inner.packing.width} if tiling.inner.axes else {}
    for name, side in (("inner", tiling.inner), ("outer", tiling.outer)):
        if side.axes:
            blocks = problem.facts.estimate(1 if side.blocks is None else side.blocks)
            found[f"{name}_threads"], found[f"{name}_unroll"] = side.threads, side.unroll
            found[f"{name}_cluster"] = side.cluster
            found[f"{name}_blocks"] = 0 if side.rest is Binding.GRID else blocks
    if problem.walks_rows_again:
        found["keep"] = str(tiling.keep or "none")
        if problem.late_loads:
            found["keep_weights"] = int(tiling.keeps_weights)
    if problem.runs(tiling.row_axes):
        found["buffer"] = int(tiling.is_buffered)
    if problem.flow.carried:
        found["prefetch"] = int(tiling.prefetches)
    registers = problem.device.sm_registers // max(_threads(tiling) * tiling.occupancy, 1)
    return found | {"occupancy": tiling.occupancy, "max_registers": min(registers, 255)}


def _threads(tiling: Tiling) -> int:
    return tiling.inner.threads * tiling.outer.threads


def _edited_transpose(choice: Transpose, settings: Settings) -> Transpose:
    width, tile, lanes = (int(settings[name]) for name in ("pack", "tile", "tile_lanes"))
    _require(tile % (width * lanes) == 0, f"tile {tile} is no multiple of pack * tile_lanes")
    _require(tile // (width * lanes) <= _MAX_UNROLL, f"a thread would take too much of tile {tile}")
    return replace(choice, width=width, tile=tile, warps_across=lanes)


def _edited_tiling(tiling: Tiling, edits: Settings, problem: Problem) -> Tiling:
    if "pack" in edits:
        tiling = _with_pack(tiling, int(edits["pack"]), problem)
    if "keep" in edits:
        tiling = _with_keep(tiling, str(edits["keep"]), problem)
    if "keep_weights" in edits:
        _require(tiling.keep or not edits["keep_weights"], "keep_weights needs a kept row")
        tiling = replace(tiling, keeps_weights=bool(edits["keep_weights"]))
    inner, outer = (
        _edited_side(side, name, edits, problem, bool(tiling.keep))
        for name, side in (("inner", tiling.inner), ("outer", tiling.outer))
    )
    packs = inner.unroll * outer.unroll
    _require(
        packs <= _MAX_UNROLL, f"a thread would unroll {packs} packs; {_MAX_UNROLL} is the most"
    )
    is_buffered = bool(edits.get("buffer", tiling.is_buffered))
    loops_over_rows = outer.rest is Binding.SERIAL and inner.rest is not Binding.SERIAL
    prefetches = bool(edits.get("prefetch", tiling.prefetches and loops_over_rows))
    edited = replace(
        tiling, inner=inner, outer=outer, is_buffered=is_buffered, prefetches=prefetches
    )
    return replace(edited, occupancy=_occupancy(tiling, _threads(edited), edits, problem))


def _with_pack(tiling: Tiling, width: int, problem: Problem) -> Tiling:
    inner, outer = tiling.inner, tiling.outer
    packing = Packing(width, inner.packing.phase if width > 1 else None)
    if packing.phase is None:
        extent = problem.axes[inner.axes[-1]]
        _require(
            problem.facts.divides(width, extent),
            f"pack {width} does not divide the innermost extent, {problem.facts.estimate(extent)}",
        )
    if outer.phases > 1:
        outer = replace(outer, phases=packing.phases_along(outer.axes))
    return replace(tiling, inner=replace(inner, packing=packing), outer=outer)


def _with_keep(tiling: Tiling, place: str, problem: Problem) -> Tiling:
    keep = None if place == "none" else Memory(place)
    held = problem.row_loads if keep is Memory.SHARED else problem.row_values
    _require(held or not keep, f"the kernel has no row that it could keep in {place}")
    side, _, kind = tiling.scheduler.partition("_")
    if kind in ("persistent", "reread"):
        tiling = replace(tiling, scheduler=f"{side}_{'persistent' if keep else 'reread'}")
    return replace(tiling, keep=keep, keeps_weights=tiling.keeps_weights and bool(keep))


def _edited_side(side: Side, name: str, edits: Settings, problem: Problem, keeps: bool) -> Side:
    own = {
        part: int(edits[f"{name}_{part}"])
        for part in ("threads", "unroll", "cluster", "blocks")
        if f"{name}_{part}" in edits
    }
    threads, cluster = own.get("threads", side.threads), own.get("cluster", side.cluster)
    side = replace(side, threads=threads, cluster=cluster, unroll=own.get("unroll", side.unroll))
    if (blocks := own.get("blocks")) == 0:
        return replace(side, blocks=None, rest=Binding.GRID)
    if blocks is not None and (blocks > 1 or side.rest is not None):
        side = replace(side, blocks=as_expr(blocks) if blocks > 1 else None, rest=Binding.SERIAL)

    is_kept = keeps and list(side.axes) == problem.reduced and side.blocks is None
    has_changed = own or "keep" in edits or (name == "inner" and "pack" in edits)
    if not (has_changed and (side.rest is None or is_kept)):
        return side
    # One block or cluster takes all of this side, with no loop.
    packs = problem.packs(side.axes, side.packing)
    needed = max(-(-problem.facts.estimate(packs) // (threads * cluster)), 1)
    unroll = own.get("unroll", needed)
    if problem.facts.holds(at_most(packs, threads * cluster * unroll)):
        return replace(side, unroll=unroll, rest=None)
    _require(
        not is_kept,
        f"to keep a row, {threads * cluster} threads need {name}_unroll {needed}, got {unroll}",
    )
    return replace(side, rest=Binding.SERIAL)


def _occupancy(before: Tiling, threads: int, edits: Settings, problem: Problem) -> int:
    """Unless it is edited, a thread has as many registers as before."""
    device = problem.device
    most = max(device.sm_threads // threads, 1)
    if "max_registers" in edits:
        _require("occupancy" not in edits, "max_registers and occupancy both limit the registers")
        registers = int(edits["max_registers"])
        blocks = 0 if registers == 255 else -(-device.sm_registers // (registers * threads))
        least = device.sm_registers // (most * threads)
        _require(blocks <= most, f"max_registers cannot be below {least} for {threads} threads")
        return blocks
    if "occupancy" in edits:
        blocks = int(edits["occupancy"])
        _require(
            blocks <= most, f"a multiprocessor runs at most {most} blocks of {threads} threads"
        )
        return blocks
    return before.occupancy and min(max(before.occupancy * _threads(before) // threads, 1), most)
