"""The first seeds of `fuzz_graphs.py`, which also shrinks a graph that fails here."""

import pytest
from fuzz_graphs import check
from graph_generator import generate


@pytest.mark.parametrize("seed", range(200))
def test_random_graph_matches_torch(seed):
    check(generate(seed), seed, quick=True)


def test_a_seed_always_gives_the_same_graph():
    assert str(generate(3)) == str(generate(3)) != str(generate(4))
