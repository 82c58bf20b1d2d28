"""Imports point one way, and the compiler proper needs neither torch nor CUDA."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import fuser

PACKAGE = Path(fuser.__file__).parent
HEIGHTS = {
    "dialects": 0,
    "passes": 1,
    "lowering": 2,
    "runtime": 3,
    "frontend": 4,
    "tools": 4,
    "compat": 5,
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", HEIGHTS)
def test_layer_imports_only_from_below(layer):
    paths = list((PACKAGE / layer).rglob("*.py"))
    assert paths
    for path in paths:
        for top, *rest in imported_by(path):
            if top == "fuser" and rest and rest[0] != layer:
                assert HEIGHTS.get(rest[0], -1) < HEIGHTS[layer], f"{path} imports {rest[0]}"
            if HEIGHTS[layer] < HEIGHTS["runtime"]:
                assert top not in ("torch", "cuda"), f"{path} imports {top}"


def test_fuser_opt_starts_without_torch_or_cuda():
    script = "import sys, fuser.tools.opt; print(sorted({'torch', 'cuda'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
