"""The steps that a chain skips hold no weight, and those without a mask hide none."""

import random

import pytest

from fuser.dialects.common.expr import as_expr
from fuser.dialects.sched.chains import Chain
from fuser.dialects.sched.kernel import kernels_of
from fuser.dialects.text import parse_module
from fuser.passes.chains.masks import Span, TileMask

LENGTH = 48
KERNEL = """
sched.kernel @chain(%x: bf16[48, 64], %y: f32[48, 64]) over [i = 48, e = 64] {{
  %q = sched.load %x at 64*i + d : bf16
  %k = sched.load %x at 64*r + d : bf16
  %s = sched.contract %q, %k over [d = 64] : f32
  %a = sched.holds [{0}] : i1
  %b = sched.holds [{1}] : i1
  %joined = fusion.bitwise_{2} %a, %b : i1
  %zero = fusion.constant 0.0 : f32
  %masked = fusion.where %joined, {3} : f32
  %w = fusion.cast %masked : bf16
  %v = sched.load %x at 64*r + e : bf16
  %sum = sched.contract %w, %v over [r = 48] : f32
  sched.store %sum, %y at 64*i + e
}}
"""
CONDITIONS = "r <= i", "i < r + 9", "r/8 <= i/8", "2*r >= i + 3", "3*r < i", "r < 5", "i >= 20"
CONDITIONS += "r mod 3 <= i mod 2", "r == i", "i/4 < r/6"


def mask_of(kernel, first, last):
    spans = {"i": Span(as_expr(first), as_expr(last)), "e": Span(as_expr(0), as_expr(0))}
    return TileMask(Chain(kernel.axes, kernel.block), spans, set())


def kernel_with(*parts):
    return kernels_of(parse_module(KERNEL.format(*parts)))[0]


def test_a_window_is_walked_exactly():
    mask = mask_of(kernel_with("r <= i", "i < r + 9", "and", "%s, %zero"), 16, 19)
    assert mask.reach() == (8, 19)
    for first, is_whole in ((10, False), (11, True), (13, True), (14, False)):
        certain = mask.certain(Span(as_expr(first), as_expr(first + 3)))
        assert all(c.truth for some in certain.values() for c in some) == is_whole


@pytest.mark.parametrize("seed", range(3))
def test_random_masks(seed):
    rng = random.Random(seed)
    for _ in range(20):
        join, is_inverted = rng.choice(["and", "or"]), rng.random() < 0.5
        kernel = kernel_with(
            *rng.sample(CONDITIONS, 2), join, ("%s, %zero", "%zero, %s")[is_inverted]
        )
        tests = {op.result: op.conditions[0] for op in kernel.block.ops if op.name == "sched.holds"}
        top, start = rng.randrange(LENGTH - 4), rng.randrange(LENGTH - 4)
        mask, rows = mask_of(kernel, top, top + 3), range(top, top + 4)
        first, last = (end.constant for end in mask.reach())
        for point in ({"i": i, "r": r} for i in rows for r in range(LENGTH)):
            truths = [each.evaluate(point) for each in tests.values()]
            if (all if join == "and" else any)(truths) != is_inverted:
                assert first <= point["r"] <= last
        for flag, needs in mask.certain(Span(as_expr(start), as_expr(start + 3))).items():
            points = ({"i": i, "r": r} for i in rows for r in range(start, start + 4))
            truths = {tests[flag.value].evaluate(point) for point in points}
            assert truths == {flag.truth} or not all(each.truth for each in needs)
