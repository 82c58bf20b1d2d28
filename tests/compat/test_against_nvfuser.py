"""One definition, run by fuser and by the real nvFuser. The comparison needs a GPU and nvFuser;
elsewhere the same definitions are checked against the reference evaluator."""

import importlib.machinery

import pytest
import torch
from support import DEVICE
from support.nvfuser_cases import CASES, define

import fuser

HAS_NVFUSER = DEVICE == "cuda" and importlib.machinery.PathFinder.find_spec("nvfuser_direct")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_matches_the_reference_evaluator(name):
    function, make_inputs = CASES[name]
    inputs = make_inputs()
    assert define(fuser, function, inputs).validate(inputs)


@pytest.mark.skipif(not HAS_NVFUSER, reason="needs a GPU and nvFuser")
@pytest.mark.parametrize("name", CASES)
def test_matches_nvfuser(name):
    import nvfuser_direct

    assert "fuser." not in nvfuser_direct.version()
    function, make_inputs = CASES[name]
    results = []
    for package in (fuser, nvfuser_direct):
        torch.manual_seed(0)
        inputs = make_inputs()
        outputs = define(package, function, inputs).execute(inputs)
        results.append([*outputs, *inputs])
    torch.testing.assert_close(*results, equal_nan=True)
