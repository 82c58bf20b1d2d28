"""How questions about sizes become guards."""

import pytest

from fuser.dialects.common.expr import at_most, equal, symbol
from fuser.dialects.fusion.program import GuardOp
from fuser.dialects.text import parse_module
from fuser.passes.analysis.facts import Facts

n = symbol("n")

MODULE = """
fusion.hint [n = 24]
fusion.guard n >= 2
fusion.func @main(%x: f32[n]) -> (f32[n]) {
  fusion.return %x
}
"""


@pytest.fixture
def facts():
    return Facts(parse_module(MODULE))


def test_a_trial_leaves_no_trace(facts):
    before, known = str(facts.module), facts.known
    with facts.trial() as asked:
        assert facts.divides(8, n) and not facts.holds(at_most(n, 16))
        assert facts.holds(at_most(1, n))
        assert known.proves(equal(n % 4, 0))
    assert asked == [equal(n % 8, 0), at_most(17, n)]
    assert str(facts.module) == before
    assert facts.known is known and known.simplify(n) == n and not known.proves(at_most(3, n))


def test_an_inner_trial_is_undone_alone_even_by_an_error(facts):
    with facts.trial() as outer:
        facts.holds(at_most(n, 32))
        with pytest.raises(KeyError), facts.trial():
            facts.holds(at_most(n, 24))
            raise KeyError
        assert facts.known.proves(at_most(n, 32)) and not facts.known.proves(at_most(n, 24))
    assert outer == [at_most(n, 32)]


def test_guard_keeps_what_is_not_proved(facts):
    facts.guard(at_most(1, n))
    facts.guard(at_most(n, 32))
    assert str(facts.module).count("fusion.guard") == 2
    assert facts.known.proves(at_most(n, 32))


def varying(value, step=1):
    return Facts(parse_module(MODULE.replace("24]", f"{value}] varying_by [n = {step}]")))


def admitted(facts):
    guards = [op.condition.data for op in facts.module.ops if isinstance(op, GuardOp)]
    return {size for size in range(600) if all(each.evaluate({"n": size}) for each in guards)}


@pytest.mark.parametrize("value", [33, 64, 100, 128])
def test_a_varying_size_gets_the_same_answers_in_all_its_range(value):
    facts = varying(value)
    assert facts.reaches(n, 40) and not facts.reaches(n, 100) and not facts.reaches(3 * n, 500)
    assert facts.bucket(n // 4, [8, 16, 24, 32, 48]) == 32 and facts.bound(n + 1) == 160
    assert facts.bucket(n, [16, 64]) is None and not facts.keeps_dividing(4, n)
    assert admitted(facts) == set(range(33, 129))


def test_a_varying_size_is_a_multiple_of_its_step_only():
    facts = varying(64, step=4)
    assert not facts.keeps_dividing(8, n) and admitted(facts) == set(range(2, 600))
    assert facts.keeps_dividing(8, 2 * n) and admitted(facts) == set(range(4, 600, 4))
    assert not facts.keeps_dividing(2, n // 4) and facts.keeps_dividing(4, n)


def test_exact_questions_stay_exact_for_a_varying_size():
    facts = varying(64)
    assert facts.divides(32, n) and facts.holds(at_most(n, 70))
    assert admitted(facts) == {32, 64}
