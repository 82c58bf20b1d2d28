"""How questions about sizes become guards."""

import pytest

from fuser.dialects.common.expr import at_most, equal, symbol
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
