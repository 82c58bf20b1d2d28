"""Tests whether the iterations of a thread's unrolled loops are in range, as seldom as it can."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from fuser.dialects.common.expr import Condition, as_expr, less
from fuser.dialects.sched.nest import Loop
from fuser.lowering.emit.emitter import Emitter


@contextmanager
def loops_in_range(
    out: Emitter, loops: Sequence[Loop], mask: Sequence[Condition]
) -> Iterator[None]:
    """Opens unrolled `loops` and skips what fails `mask`. Each test stands as far out as it can,
    so that the iterations under it share their index arithmetic."""
    with ExitStack() as stack:
        for depth in range(len(loops) + 1):
            inner = {loop.name for loop in loops[depth:]}
            ready = [c for c in mask if inner.isdisjoint(c.expr.names)]
            mask = [condition for condition in mask if condition not in ready]
            stack.enter_context(out.when(_test(out, ready, loops)))
            stack.enter_context(out.loops(loops[depth : depth + 1]))
        yield


def _test(out: Emitter, mask: Sequence[Condition], unrolled: Sequence[Loop]) -> SSAValue | None:
    """Tests `proved iteration or condition`, which unrolling folds away wherever it can."""
    result = None
    for condition in mask:
        if (holds := out.test([condition])) is None:
            continue
        if is_proved := out.test(_proved_iterations(out, condition, unrolled)):
            holds = out.add(arith.OrIOp(is_proved, holds))
        result = holds if result is None else out.add(arith.AndIOp(result, holds))
    return result


def _proved_iterations(
    out: Emitter, condition: Condition, unrolled: Sequence[Loop]
) -> list[Condition]:
    loops = [loop for loop in unrolled if loop.name in condition.expr.names]
    if len(loops) != 1:
        return []
    for iteration in range(loops[0].count):
        there = condition.expr.substitute({loops[0].name: as_expr(iteration)})
        if not out.known.proves(Condition(there, condition.is_equality)):
            return [less(loops[0].variable, iteration)] if iteration else []
    return []


def unswitch(
    out: Emitter, mask: Sequence[Condition], unrolled: Sequence[Loop], body: Callable[[], None]
) -> None:
    """Writes `body` twice: for a thread whose iterations are all in range, and for the others."""
    names = {loop.name for loop in unrolled}
    steady = [condition for condition in mask if names.isdisjoint(condition.expr.names)]
    tightest = {c: last for c in mask if c not in steady and (last := _tightest(c, unrolled))}

    def assuming(conditions: Sequence[Condition]) -> None:
        with out.assuming(conditions):
            body()

    with out.when(out.test(steady)):
        whole, partly = partial(assuming, [*steady, *tightest]), partial(assuming, steady)
        out.branch(out.test(tightest.values()), whole, partly)


def _tightest(condition: Condition, unrolled: Sequence[Loop]) -> Condition | None:
    """`condition` at the iteration where it fails first. None if that depends on the sizes."""
    expr = condition.expr
    for loop in unrolled:
        slope = expr.slope(loop.name)
        if condition.is_equality or slope is None or slope.constant is None:
            return None
        expr = expr.substitute({loop.name: as_expr(loop.count - 1 if slope.constant < 0 else 0)})
    return Condition(expr)
