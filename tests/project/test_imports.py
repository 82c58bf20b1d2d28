"""Imports point one way at every depth, and the compiler proper needs neither torch nor CUDA."""

import ast
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import networkx as nx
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


def common_parent(a, b):
    return next(a[:length] for length in range(len(a), 0, -1) if a[:length] == b[:length])


def folder_cycles(package):
    """The cycles among the children of each folder, as sets of dotted names.

    Each subfolder is a node, and a folder's own modules together are one more.
    """
    folders = set()
    modules = []
    for folder, _, names in os.walk(package, followlinks=True):
        parts = Path(folder).relative_to(package.parent).parts
        folders.add(parts)
        modules += [(parts, Path(folder, name)) for name in names if name.endswith(".py")]

    graphs = defaultdict(nx.DiGraph)
    for source, path in modules:
        for name in imported_by(path):
            prefixes = (tuple(name[:length]) for length in range(len(name), 0, -1))
            target = next((prefix for prefix in prefixes if prefix in folders), None)
            if target not in (None, source):
                parent = common_parent(source, target)
                nodes = (".".join(end[: len(parent) + 1]) for end in (source, target))
                graphs[parent].add_edge(*nodes)
    components = (c for g in graphs.values() for c in nx.strongly_connected_components(g))
    return [component for component in components if len(component) > 1]


def test_no_two_folders_import_each_other():
    assert folder_cycles(PACKAGE) == []


MAY_USE_PRIVATE_API = "torch_private", "torch_caches", "torch_graphs"


def test_few_modules_hold_all_use_of_torchs_private_api():
    for folder, _, names in os.walk(PACKAGE, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            attributes = (
                n for n in ast.walk(ast.parse(path.read_text())) if type(n) is ast.Attribute
            )
            used = [*imported_by(path), *(ast.unparse(node).split(".") for node in attributes)]
            for top, *rest in () if path.stem in MAY_USE_PRIVATE_API else used:
                is_private = any(re.fullmatch(r"_[A-Za-z]\w*", part) for part in rest)
                # `torch.ops` is public, whatever the names of its ops.
                assert top != "torch" or not is_private or rest[0] == "ops", f"{path}: {rest}"


ACYCLIC = {
    "top/__init__.py": "from top.a.own import name",
    "top/a/own.py": "import top.a.inner.deep.module\nimport os",
    "top/a/inner/deep/module.py": "from top.a.other import module",
    "top/a/other/module.py": "from top.b import module",
    "top/b/module.py": "",
}


@pytest.mark.parametrize(
    "path, text, cycle",
    [
        ("top/b/new.py", "from top.b import module", None),
        ("top/b/new.py", "def f():\n    import top.a.own", {"top.a", "top.b"}),
        ("top/b/new.py", "import top", {"top", "top.a", "top.b"}),
        (
            "top/a/inner/new.py",
            "if TYPE_CHECKING:\n    from top.a import own",
            {"top.a", "top.a.inner"},
        ),
        ("top/a/other/new.py", "from top.a import inner", {"top.a.inner", "top.a.other"}),
    ],
)
def test_a_planted_cycle_is_found(tmp_path, path, text, cycle):
    for name, source in {**ACYCLIC, path: text}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    assert folder_cycles(tmp_path / "top") == ([cycle] if cycle else [])


def test_no_test_imports_another():
    paths = list(Path(__file__).parents[1].rglob("*.py"))
    tests = {path.stem for path in paths if path.name.startswith("test_")}
    assert __name__.rpartition(".")[2] in tests
    for path in paths:
        for name in imported_by(path):
            assert tests.isdisjoint(name), f"{path} imports {'.'.join(name)}; use tests/support"
