"""Chooses the tile of a kernel with products: the one that the cost model likes best."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import geometric_mean

from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.integers import ceil_div, round_up
from fuser.dialects.sched.params import MAX_SPLIT_K, Settings, Value
from fuser.dialects.sched.tensor_cores import NARROWEST_PANEL, PANEL, step_of
from fuser.passes.products.cost import count_tiles, estimates_of
from fuser.passes.products.problem import ProductProblem, Unsuited
from fuser.passes.products.tiling import Shape, Tiling

SCHEDULER = "matmul"
_COOPERATIVE = (
    (128, 256),
    (256, 128),
    (256, 192),
    (128, 320),
    (192, 192),
    (128, 192),
    (128, 128),
    (256, 64),
    (128, 64),
)
_PING_PONG = (
    (128, 192),
    (192, 128),
    (128, 128),
    (64, 256),
    (64, 192),
    (128, 64),
    (64, 128),
    (64, 64),
)
# A part of a sum that is shorter than this does not repay storing it.
_LEAST_STEPS = 4
# With more waves, one of the usual tiles leaves little of the last one empty.
_FEW_WAVES = 3
_SHAPE_SETTINGS = {
    "tile_rows": "rows",
    "tile_columns": "columns",
    "teams": "teams",
    "cluster_rows": "cluster_rows",
    "cluster_columns": "cluster_columns",
}


def shapes() -> Iterator[Shape]:
    for teams, sides in ((1, _COOPERATIVE), (2, _PING_PONG)):
        for rows, columns in sides:
            for cluster in ((1, 1), (2, 1), (1, 2)):
                yield Shape(rows, columns, teams, *cluster)


def ranked(problem: ProductProblem) -> list[Tiling]:
    """The tilings that fit, the quickest first. Raises `Unsuited` if none does."""
    candidates = dict.fromkeys(
        (parts, each)
        for shape in shapes()
        for parts in _part_counts(problem, shape)
        for each in (shape, *_narrowed(problem, shape, parts))
    )
    tilings = [Tiling(problem.split(parts), shape) for parts, shape in candidates]
    if swapped := problem.swapped:
        narrow = dict.fromkeys(each for shape in shapes() for each in _narrowed(swapped, shape, 1))
        tilings += [Tiling(swapped, shape) for shape in narrow if shape.columns % PANEL]
    if all(tiling.objection for tiling in tilings):
        if problem.against_epilogue:
            raise Unsuited(problem.against_epilogue)
        smallest = Shape(*_COOPERATIVE[-1]) if problem.against_wgmma else Shape(*_PING_PONG[-1], 2)
        raise Unsuited(f"even with the smallest tile, {Tiling(problem, smallest).objection}")
    fitting = sorted((tiling for tiling in tilings if not tiling.objection), key=_mean_time)
    if problem.against_wgmma:  # each warp loads all the columns, so wide tiles come last
        fitting.sort(key=lambda tiling: tiling.shape.columns > tiling.shape.rows)
    return fitting


def _part_counts(problem: ProductProblem, shape: Shape) -> list[int]:
    """1, and the counts with which few tiles just fill the device, once or twice."""
    if not problem.can_split:
        return [1]
    tiles = count_tiles(problem, shape, problem.samples[-1])
    steps = max(problem.samples[0][op.axis] // step_of(op) for op, *_ in problem.loops)
    most = min(steps // _LEAST_STEPS, MAX_SPLIT_K)
    counts = (min(waves * problem.device.sms // tiles, most) for waves in (1, 2))
    return sorted({1, *(count for count in counts if count > 1 and tiles < problem.device.sms)})


def _narrowed(problem: ProductProblem, shape: Shape, parts: int) -> Iterator[Shape]:
    """For each width of panel, the narrowest tile that needs no more waves than `shape`. It gives
    work to multiprocessors that would be idle in the last. A transposed factor comes in no panels
    of 16 columns, so such tiles would load more than they gain."""
    sizes, sms = problem.samples[-1], problem.device.sms
    columns, tiles = sizes[problem.column_axis], parts * count_tiles(problem, shape, sizes)
    if tiles > _FEW_WAVES * sms:
        return
    panels = [2 * NARROWEST_PANEL]
    if all(map(problem.is_along_rows, problem.transposed)):
        panels.insert(0, NARROWEST_PANEL)
    elif problem.against_wgmma:
        return
    across = ceil_div(columns, shape.columns * shape.cluster_columns)
    most = across * round_up(tiles, sms) // tiles * shape.cluster_columns
    for panel in panels:
        yield replace(shape, columns=round_up(ceil_div(columns, most), panel))


def _mean_time(tiling: Tiling) -> float:
    return geometric_mean(estimate.time for estimate in estimates_of(tiling))


def settings_of(tiling: Tiling) -> dict[str, Value]:
    found = {name: getattr(tiling.shape, field) for name, field in _SHAPE_SETTINGS.items()}
    found |= {"split_k": tiling.problem.parts, "swap_sides": int(tiling.problem.is_swapped)}
    return {**found, "start_early": int(tiling.starts_early)}


def _swapped(problem: ProductProblem) -> ProductProblem:
    if not problem.swapped:
        raise PassFailedException("swap_sides needs wgmma, and no groups, prologue or reduction")
    return problem.swapped


def choose(problem: ProductProblem, edits: Settings) -> Tiling:
    """The best tiling that agrees with `edits`, or else the best one with those edits made."""
    candidates = ranked(problem)
    known = settings_of(candidates[0])
    if unfit := sorted(edits.keys() - known.keys()):
        raise PassFailedException(
            f"{unfit[0]} means nothing for this {SCHEDULER} kernel; it has {', '.join(known)}"
        )
    fields = {field: int(edits[name]) for name, field in _SHAPE_SETTINGS.items() if name in edits}
    if edits.keys() - {"start_early"}:  # they speak of the product as it is, unless they swap it
        problem = _swapped(problem) if edits.get("swap_sides") else problem
        candidates = [each for each in candidates if each.problem.is_swapped == problem.is_swapped]
        candidates = candidates or [Tiling(problem, next(shapes()))]
    agreeing = [each for each in candidates if replace(each.shape, **fields) == each.shape]
    alike = (each for each in agreeing if each.problem.parts == edits.get("split_k"))
    best = next(alike, (agreeing or candidates)[0])
    shape, parts = replace(best.shape, **fields), int(edits.get("split_k", best.problem.parts))
    starts_early = bool(edits.get("start_early", known["start_early"]))
    try:
        tiling = Tiling((best.problem.whole or best.problem).split(parts), shape, starts_early)
    except Unsuited as reason:
        raise PassFailedException(f"the sums cannot have {parts} parts: {reason}") from None
    if tiling.objection:
        raise PassFailedException(f"a tile of {shape} does not fit: {tiling.objection}")
    return tiling
