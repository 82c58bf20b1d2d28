"""A sample of `fuzz_programs.py`, and a check that its comparison can fail."""

import pytest
import torch
from fuzz_programs import Verdict, judge
from support import DEVICE
from support.program_effects import assert_same, observe
from support.program_generator import generate


@pytest.mark.parametrize("seed", range(40))
def test_random_program_matches_eager(seed):
    source = generate(seed)
    verdict, error = judge(source, DEVICE)
    assert verdict is Verdict.SAME, f"{verdict.value}: {error!r}\n{source.script(DEVICE)}"


def test_a_seed_always_gives_the_same_program():
    assert str(generate(3)) == str(generate(3)) != str(generate(4))


def right(x, w):
    return [x.t(), x * w]


def writes_past_its_input(x, w):
    x.as_strided([1], [1], 0).fill_(9)
    return right(x, w)


WRONG = {
    "results": lambda x, w: [x.t(), x * w + 1],
    "layouts": lambda x, w: [x.t(), (x * w).t().contiguous().t()],
    "aliases": lambda x, w: [x.t().clone(), x * w],
    "storages": writes_past_its_input,
    "gradient": lambda x, w: [x.t(), x * w + (w - w.detach())],
}


@pytest.mark.parametrize("difference", WRONG)
def test_each_kind_of_difference_is_found(difference):
    def effects(function):
        x, w = torch.arange(7.0)[1:].view(2, 3), torch.ones(2, 3, requires_grad=True)
        return observe(function, [x, w], [w])

    assert_same(effects(right), effects(right))
    with pytest.raises(AssertionError, match=difference):
        assert_same(effects(WRONG[difference]), effects(right))
