"""A heuristic's choice as a flat table of settings, and the choice that edits to it stand for.

What is not edited stays as the heuristic chose it, unless it must follow: where the threads hold a
whole row, fewer threads take more of it each. An edit that could have no effect is refused.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.ir import Operation
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.expr import as_expr, at_most
from fuser.dialects.common.integers import ceil_div
from fuser.dialects.sched.params import Settings, Value
from fuser.dialects.sched.schedule import Binding, DependentLaunchOp, Memory
from fuser.passes.heuristics import ahead, ordered
from fuser.passes.heuristics.choose import Choice, choose
from fuser.passes.heuristics.pointwise import pointwise
from fuser.passes.heuristics.problem import Problem, Vectorization
from fuser.passes.heuristics.tiling import Dimension, Scheduler, Tiling
from fuser.passes.heuristics.transpose import Transpose

_MAX_UNROLL = 256  # With more vectors for a thread, the CUDA compiler takes minutes.
_MAX_REGISTERS = 255  # The hardware gives no thread more.


@dataclass(frozen=True)
class Decision:
    choice: Choice
    is_dependent_launch: bool

    def steps(self, problem: Problem) -> list[Operation]:
        steps = self.choice.steps(problem)
        if self.is_dependent_launch:
            steps.append(DependentLaunchOp.of(releasing=ahead.releases_at_once(problem)))
        if isinstance(self.choice, Tiling):
            steps += ahead.loads_ahead(problem, self.choice, self.is_dependent_launch)
            steps += ahead.dealing(problem, self.choice, steps)
        return steps

    def settings(self, problem: Problem) -> dict[str, Value]:
        """The settings that apply to this kernel, with their values."""
        choice = self.choice
        if isinstance(choice, Transpose):
            found: dict[str, Value] = {"pack": choice.width, "tile": choice.tile}
            found["tile_lanes"] = choice.edge_threads
        else:
            found = _settings_of(choice, problem)
        if problem.is_pointwise:
            found["transpose"] = int(choice.scheduler is Scheduler.TRANSPOSE)
        if problem.device.has_dependent_launch:
            found["start_early"] = int(self.is_dependent_launch)
        return found


def decide(problem: Problem, edits: Settings) -> Decision:
    """Raises `PassFailedException` for edits that do not fit the kernel."""
    is_pointwise = edits.get("transpose") == 0 and problem.is_pointwise
    choice = pointwise(problem) if is_pointwise else choose(problem)
    if "start_early" in edits:
        is_dependent_launch = bool(edits["start_early"])
    else:
        is_dependent_launch = ahead.streams(problem) or problem.gains_from_dependent_launch()
    if edits:
        known = Decision(choice, is_dependent_launch).settings(problem)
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
            if problem.flow.is_ordered:
                ordered.check(problem, choice)
    return Decision(choice, is_dependent_launch)


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise PassFailedException(reason)


def _settings_of(tiling: Tiling, problem: Problem) -> dict[str, Value]:
    found: dict[str, Value] = {"pack": tiling.inner.width} if tiling.inner.axes else {}
    for name, dimension in (("inner", tiling.inner), ("outer", tiling.outer)):
        if dimension.axes:
            blocks = problem.facts.estimate(1 if dimension.blocks is None else dimension.blocks)
            found[f"{name}_threads"] = dimension.threads
            found[f"{name}_unroll"] = dimension.unroll
            found[f"{name}_cluster"] = dimension.cluster
            found[f"{name}_blocks"] = 0 if dimension.rest is Binding.GRID else blocks
    if problem.walks_rows_again:
        found["keep"] = str(tiling.keep or "none")
        if problem.late_loads:
            found["keep_weights"] = int(tiling.keeps_weights)
    if problem.runs(tiling.row_axes):
        found["buffer"] = int(tiling.is_buffered)
    if problem.flow.carried:
        found["prefetch"] = int(tiling.prefetches)
    registers = problem.device.sm_registers // max(tiling.threads * tiling.occupancy, 1)
    return found | {"occupancy": tiling.occupancy, "max_registers": min(registers, _MAX_REGISTERS)}


def _edited_transpose(choice: Transpose, settings: Settings) -> Transpose:
    width, tile, threads = (int(settings[name]) for name in ("pack", "tile", "tile_lanes"))
    _require(tile % (width * threads) == 0, f"tile {tile} is no multiple of pack * tile_lanes")
    _require(
        tile // (width * threads) <= _MAX_UNROLL, f"a thread would take too much of tile {tile}"
    )
    return replace(choice, width=width, tile=tile, edge_threads=threads)


def _edited_tiling(tiling: Tiling, edits: Settings, problem: Problem) -> Tiling:
    if "pack" in edits:
        tiling = _with_width(tiling, int(edits["pack"]), problem)
    if "keep" in edits:
        tiling = _with_keep(tiling, str(edits["keep"]), problem)
    if "keep_weights" in edits:
        _require(tiling.keep or not edits["keep_weights"], "keep_weights needs a kept row")
        tiling = replace(tiling, keeps_weights=bool(edits["keep_weights"]))
    inner, outer = (
        _edited_dimension(dimension, name, edits, problem, keeps_rows=bool(tiling.keep))
        for name, dimension in (("inner", tiling.inner), ("outer", tiling.outer))
    )
    vectors = inner.unroll * outer.unroll
    _require(
        vectors <= _MAX_UNROLL,
        f"a thread would unroll {vectors} vectors; {_MAX_UNROLL} is the most",
    )
    is_buffered = bool(edits.get("buffer", tiling.is_buffered))
    loops_over_rows = outer.rest is Binding.SERIAL and inner.rest is not Binding.SERIAL
    prefetches = bool(edits.get("prefetch", tiling.prefetches and loops_over_rows))
    edited = replace(
        tiling, inner=inner, outer=outer, is_buffered=is_buffered, prefetches=prefetches
    )
    return replace(edited, occupancy=_occupancy(tiling, edited.threads, edits, problem))


def _with_width(tiling: Tiling, width: int, problem: Problem) -> Tiling:
    inner, outer = tiling.inner, tiling.outer
    vectorization = Vectorization(width, inner.vectorization.phase if width > 1 else None)
    if not vectorization.is_peeled:
        extent = problem.axes[inner.axes[-1]]
        _require(
            problem.facts.divides(width, extent),
            f"pack {width} does not divide the innermost extent, {problem.facts.estimate(extent)}",
        )
    if outer.phases > 1:
        outer = replace(outer, phases=vectorization.phase_period(outer.axes))
    return replace(tiling, inner=replace(inner, vectorization=vectorization), outer=outer)


def _with_keep(tiling: Tiling, place: str, problem: Problem) -> Tiling:
    keep = None if place == "none" else Memory(place)
    held = problem.row_loads if keep is Memory.SHARED else problem.row_values
    _require(held or not keep, f"the kernel has no row that it could keep in {place}")
    return replace(
        tiling,
        scheduler=tiling.scheduler.keeping_rows(bool(keep)),
        keep=keep,
        keeps_weights=tiling.keeps_weights and bool(keep),
    )


def _edited_dimension(
    dimension: Dimension, name: str, edits: Settings, problem: Problem, keeps_rows: bool
) -> Dimension:
    own = {
        part: int(edits[f"{name}_{part}"])
        for part in ("threads", "unroll", "cluster", "blocks")
        if f"{name}_{part}" in edits
    }
    threads, cluster = own.get("threads", dimension.threads), own.get("cluster", dimension.cluster)
    dimension = replace(
        dimension, threads=threads, cluster=cluster, unroll=own.get("unroll", dimension.unroll)
    )
    if (blocks := own.get("blocks")) == 0:
        return replace(dimension, blocks=None, rest=Binding.GRID)
    if blocks is not None and (blocks > 1 or dimension.rest is not None):
        dimension = replace(
            dimension, blocks=as_expr(blocks) if blocks > 1 else None, rest=Binding.SERIAL
        )

    is_kept = keeps_rows and list(dimension.axes) == problem.reduced and dimension.blocks is None
    has_changed = own or "keep" in edits or (name == "inner" and "pack" in edits)
    if not (has_changed and (dimension.rest is None or is_kept)):
        return dimension
    # One block or cluster takes all of this dimension, with no loop.
    vectors = problem.vectors(dimension.axes, dimension.vectorization)
    vectors = vectors.ceil_div(dimension.fragment_vectors) if dimension.fragment else vectors
    needed = max(ceil_div(problem.facts.estimate(vectors), threads * cluster), 1)
    unroll = own.get("unroll", needed)
    if problem.facts.holds(at_most(vectors, threads * cluster * unroll)):
        return replace(dimension, unroll=unroll, rest=None)
    _require(
        not is_kept,
        f"to keep a row, {threads * cluster} threads need {name}_unroll {needed}, got {unroll}",
    )
    return replace(dimension, rest=Binding.SERIAL)


def _occupancy(before: Tiling, threads: int, edits: Settings, problem: Problem) -> int:
    """Unless it is edited, a thread has as many registers as before."""
    device = problem.device
    most = max(device.sm_threads // threads, 1)
    if "max_registers" in edits:
        _require("occupancy" not in edits, "max_registers and occupancy both limit the registers")
        registers = int(edits["max_registers"])
        is_limited = registers < _MAX_REGISTERS
        blocks = ceil_div(device.sm_registers, registers * threads) if is_limited else 0
        least = device.sm_registers // (most * threads)
        _require(blocks <= most, f"max_registers cannot be below {least} for {threads} threads")
        return blocks
    if "occupancy" in edits:
        blocks = int(edits["occupancy"])
        _require(
            blocks <= most, f"a multiprocessor runs at most {most} blocks of {threads} threads"
        )
        return blocks
    if not before.occupancy:
        return 0
    return min(max(before.occupancy * before.threads // threads, 1), most)
