"""The first seeds of `fuzz_graphs.py`, which also shrinks a graph that fails here."""

import pytest
from fuzz_graphs import check
from support import slow_except
from support.graph_generator import generate

FINDS = [
    4828,  # a later guard makes two sizes equal, after which a segment finds no homes
    6610,  # NVRTC 13.0 loses a spilled predicate
]


@pytest.mark.parametrize("seed", slow_except([*range(200), *FINDS], [*range(20), *FINDS]))
@pytest.mark.sweep
def test_random_graph_matches_torch(seed):
    check(generate(seed), seed, quick=True)


def test_a_seed_always_gives_the_same_graph():
    assert str(generate(3)) == str(generate(3)) != str(generate(4))
