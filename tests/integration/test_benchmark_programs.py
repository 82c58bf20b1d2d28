"""The programs of `benchmarks/race.py` run at their tiny sizes."""

import pytest
from programs import PROGRAMS
from race import build, first_call
from support.backend import fresh_dynamo  # noqa: F401

UPDATES = [name for name, program in PROGRAMS.items() if program.group == "updates"]
MODELS = "whole_models", "other_families"
SMALL = [name for name, each in PROGRAMS.items() if each.tiny and each.group not in MODELS]


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_matches_eager(name):
    _, row = first_call(name, "fuser", is_tiny=True)
    assert row["error"] < (1e-2 if name == "cache_update" else 1e-5)  # the cache is bfloat16


@pytest.mark.parametrize("name", SMALL)
def test_a_program_runs_in_eager_and_has_a_floor(name):
    case = build(name, "eager", is_tiny=True)
    assert all(result.isfinite().all() for result in case.step())
    assert case.floor_bytes or case.bare_products()
