"""The docs are true: their commands, examples, links, paths and lists of names."""

import importlib
import re

import pytest
from support.console import ROOT, SESSION, refreshed

import fuser
from fuser.dialects.fusion.ops import ElementwiseOp
from fuser.dialects.text import make_context
from fuser.tools.opt import PASSES

PAGES = [
    "docs/architecture.md",
    "docs/explain.md",
    "docs/ir.md",
    "docs/passes.md",
    "docs/products.md",
    "docs/tools.md",
]
ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# Programs written against the first release import these.
RELEASED_IMPORTS = {
    "fuser.compat": {"install", "uninstall"},
    "fuser.dialects.fusion.ops": {"ElementwiseOp"},
    "fuser.dialects.fusion.program": {"FuncOp"},
    "fuser.frontend.torch_backend": {"backend"},
    "fuser.frontend.torch_backend.aten": set(),
    "fuser.passes.facts": {"Facts"},
    "fuser.passes.fold_casts": {"FoldCastsPass"},
    "fuser.passes.graph_pass": {"GraphPass", "apply_patterns", "forward"},
    "fuser.runtime.simulator": {"SimulationError", "record_traffic"},
    "fuser.tools.opt": {"main"},
    "fuser.tools.run": {"main"},
    "fuser.tools.universe": {"UNIVERSE"},
}


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def public_rows():
    """The first two cells of each row in the tables of the public surface."""
    page = (ROOT / "docs/python-api.md").read_text()
    section = page[page.index("## The public surface") : page.index("## Defining")]
    return re.findall(r"^\| (`[^|]*)\|([^|]*)\|", section, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.sweep
def test_shown_output_is_real(page):
    text = (ROOT / page).read_text()
    assert SESSION.search(text)
    assert text == refreshed(text), f"run `python tests/support/console.py {page}`"


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.sweep
def test_readme_example_runs(number):
    example = python_blocks("README.md")[number]
    assert "assert_close" in example
    exec(example, {})


def test_every_op_is_in_the_reference():
    page = (ROOT / "docs/ir.md").read_text()
    for op in make_context().loaded_ops:
        dialect, _, name = op.name.partition(".")
        if dialect in ("fusion", "sched", "tile", "cuda", "ptx") and not issubclass(
            op, ElementwiseOp
        ):
            assert re.search(rf"[`.]{name}\b", page), f"docs/ir.md lacks {op.name}"


def test_python_interface_examples_run():
    exec("".join(python_blocks("docs/python-api.md")), {})


def test_every_pass_is_described():
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("passes", "distributed"))
    assert [name for name in PASSES if f"`{name}`" not in pages] == []


def test_the_public_names_are_listed_exactly():
    cells = [first for first, _ in public_rows() if not first.startswith("`fuser.")]
    assert set(re.findall(r"`(\w+)[`(]", " ".join(cells))) == {*fuser.__all__, "__version__"}
    assert all(hasattr(fuser, name) for name in fuser.__all__)


def test_the_public_modules_import_and_include_the_released_ones():
    listed = {
        first.strip("` "): set(re.findall(r"`(\w+)`", second))
        for first, second in public_rows()
        if first.startswith("`fuser.")
    }
    for module, names in RELEASED_IMPORTS.items():
        assert names <= listed[module]
    for module, names in listed.items():
        assert names <= set(dir(importlib.import_module(module))), module


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), f"there is no {file}"
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_paths_exist(page):
    folders = "benchmarks|compat|dialects|examples|frontend|lowering|passes|runtime|tests|tools"
    paths = re.findall(rf"`((?:{folders})/[\w./-]+)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
