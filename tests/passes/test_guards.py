"""Pruned guards admit the very sizes that all the guards did."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from fuser.dialects.common.expr import at_most, equal, minimum, symbol
from fuser.passes.analysis.guards import necessary

m, n, s = map(symbol, "mns")
EXPRS = [m, n, s, 3 * n, m * n, 2 * m * n, m * s, m + n, n - m, 2 * s - n, minimum(m, n)]
EXPRS += [n // 2, (n + 3) // 4, s // 3, m * n // 4, n // m, n % 2, n % 3, n % 4, n % m, s % 4]
RELATIONS = [at_most, lambda expr, limit: at_most(limit, expr), equal]
CONDITIONS = st.builds(
    lambda relation, expr, limit: relation(expr, limit),
    *map(st.sampled_from, (RELATIONS, EXPRS, range(-2, 9))),
)
POINTS = [dict(zip("mns", point)) for point in product(range(7), range(13), range(-4, 5))]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(POINTS), st.lists(CONDITIONS, min_size=4, max_size=16), st.integers(0, 2))
def test_pruning_changes_no_answer(example, conditions, check_count):
    conditions = [each for each in conditions if each.evaluate(example)]
    checks, guards = conditions[:check_count], conditions[check_count:]
    kept = necessary(guards, checks, signed=frozenset("s"))
    assert len(kept) <= len(guards)
    for point in POINTS:
        before, after = (all(c.evaluate(point) for c in checks + each) for each in (guards, kept))
        assert before == after, point
