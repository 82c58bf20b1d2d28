"""Expressions and their simplifier agree with plain integer arithmetic."""

import operator
from math import prod

from hypothesis import example, given, settings
from hypothesis import strategies as st
from xdsl.parser import Parser

from fuser.dialects.common.attributes import parse_condition, parse_expr
from fuser.dialects.common.expr import (
    as_expr,
    at_most,
    delinearize,
    equal,
    less,
    linearize,
    maximum,
    minimum,
    symbol,
)
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.text import make_context

CONTEXT = make_context()
examples = settings(max_examples=200, deadline=None, derandomize=True, database=None)

# A tree is a name, a number or (operator, left, right). The sizes `m` and `n` are positive, `s` has
# any sign, and the index variables `i`, `j` and `k` lie below their extents.
ON_NUMBERS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
ON_EXPRS = ON_NUMBERS | {"min": minimum, "max": maximum}
EXTENTS = {"i": "m", "j": "n", "k": 4}

divisors = st.sampled_from(
    [2, 3, 4, 8, 12, "m", "n", ("*", "m", "n"), ("*", 4, "n"), ("+", "n", 1), ("+", "m", "n")]
)
addresses = st.sampled_from([("+", ("*", "i", "n"), "j"), ("+", ("*", "j", 4), "k")])
trees = st.recursive(
    st.sampled_from("ijkmns") | st.integers(-4, 12) | addresses,
    lambda tree: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), tree, tree)
        | st.tuples(st.sampled_from("/%"), tree, divisors)
    ),
    max_leaves=7,
)


def plain(tree, values):
    if isinstance(tree, tuple):
        return ON_NUMBERS[tree[0]](plain(tree[1], values), plain(tree[2], values))
    return values.get(tree, tree)


def build(tree):
    if isinstance(tree, tuple):
        return ON_EXPRS[tree[0]](build(tree[1]), build(tree[2]))
    return symbol(tree) if isinstance(tree, str) else as_expr(tree)


@st.composite
def worlds(draw):
    """A simplifier, and points at which all that it knows is true."""
    rng = draw(st.randoms(use_true_random=True))
    points = []
    for _ in range(200):
        sizes = {"m": rng.choice([1, 2, 3, 4, 8, 9]), "n": rng.choice([1, 2, 4, 5, 8, 12, 16, 24])}
        limits = {name: plain(extent, sizes) for name, extent in EXTENTS.items()}
        index = {name: rng.choice([0, n - 1, rng.randrange(n)]) for name, n in limits.items()}
        points.append(sizes | index | {"s": rng.randint(-9, 9)})
    m, n, s = map(symbol, "mns")
    facts = [equal(n % 4, 0), equal(n % 8, 0), equal(m * n % 8, 0), equal(m, n), at_most(m, n)]
    facts += [at_most(n, 8), at_most(n // 4, 3), at_most(2, m), less(s, m), at_most(m * n, 40)]
    known = [at_most(1, m), at_most(1, n), *draw(st.lists(st.sampled_from(facts), max_size=3))]
    extents = {name: build(extent) for name, extent in EXTENTS.items()}
    points = [point for point in points if all(fact.evaluate(point) for fact in known)]
    return Simplifier(known, signed=frozenset("s")).over(extents), points[:30]


@examples
@given(trees, trees, worlds())
def test_canonical_form_and_substitution_keep_the_value(tree, image, world):
    expr = build(tree)
    substituted = expr.substitute({"s": build(image)})
    for point in world[1]:
        assert expr.evaluate(point) == plain(tree, point)
        assert substituted.evaluate(point) == plain(tree, point | {"s": plain(image, point)})


@examples
@given(trees, st.sampled_from([equal, less, at_most]), trees)
@example(("/", "n", ("*", 4, "n")), equal, ("%", ("*", 5, "n"), ("*", 4, "n")))
def test_text_parses_back(left, relation, right):
    expr, condition = build(left), relation(build(left), build(right))
    assert parse_expr(Parser(CONTEXT, str(expr))) == expr
    assert parse_condition(Parser(CONTEXT, str(condition))) == condition


@examples
@given(trees, worlds())
def test_simplifier_keeps_the_value(tree, world):
    (known, points), expr = world, build(tree)
    simple = known.simplify(expr)
    compact, alignment = known.compact(simple), known.alignment(expr, 16)
    low, high = known.interval(expr)
    for point in points:
        value = plain(tree, point)
        assert simple.evaluate(point) == compact.evaluate(point) == value
        assert low <= value <= high and value % alignment == 0


@examples
@given(trees, st.sampled_from([equal, less, at_most]), trees, worlds())
def test_proofs_are_sound(left, relation, right, world):
    (known, points), condition = world, relation(build(left), build(right))
    is_proved, is_refuted = known.proves(condition), known.refutes(condition)
    mask = known.simplify_mask([condition])
    compare = {equal: operator.eq, less: operator.lt, at_most: operator.le}[relation]
    for point in points:
        truth = compare(plain(left, point), plain(right, point))
        assert not (is_refuted if truth else is_proved)
        assert truth == (mask is not None and all(each.evaluate(point) for each in mask))


@examples
@given(st.lists(st.sampled_from([2, 3, 8, "m", "n"]), min_size=1, max_size=4))
def test_reshape_there_and_back_leaves_no_division(sizes):
    extents = [build(size) for size in sizes]
    index = [symbol(f"i{dim}") for dim in range(len(sizes))]
    variables = {"p": prod(extents), **{i.name: extent for i, extent in zip(index, extents)}}
    known = Simplifier([at_most(1, symbol(name)) for name in "mn"], variables)
    assert list(map(known.simplify, delinearize(linearize(index, extents), extents))) == index
    assert known.simplify(linearize(delinearize(symbol("p"), extents), extents)) == symbol("p")


def test_a_pack_that_straddles_an_inner_axis_keeps_its_plain_address():
    extents = [symbol(name) for name in "mcn"]
    facts = [equal(symbol("c") % 4, 0), *(at_most(1, extent) for extent in extents)]
    known = Simplifier(facts, {"pack": prod(extents) // 4, "lane": as_expr(4)})
    position = 4 * symbol("pack") + symbol("lane")
    index = map(known.simplify, delinearize(position, extents))
    assert known.simplify(linearize(index, extents)) == position


def test_a_product_can_turn_out_to_have_a_further_factor():
    size = symbol("m") * symbol("n")
    known = Simplifier([equal(size % 8, 0), equal(size // 8 % 2, 0)])
    assert known.alignment(size, 64) == 16
