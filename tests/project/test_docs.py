"""The commands in the docs print what the docs say, and the README's Python runs."""

import re

import pytest
from support.console import ROOT, SESSION, refreshed

from fuser.dialects.fusion.ops import ElementwiseOp
from fuser.dialects.text import make_context

PAGES = ["docs/architecture.md", "docs/explain.md", "docs/ir.md", "docs/tools.md"]


@pytest.mark.parametrize("page", PAGES)
def test_shown_output_is_real(page):
    text = (ROOT / page).read_text()
    assert SESSION.search(text)
    assert text == refreshed(text), f"run `python tests/support/console.py {page}`"


@pytest.mark.parametrize("number", [0, 1])
def test_readme_example_runs(number):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[
        number
    ]
    assert "assert_close" in example
    exec(example, {})


def test_every_op_is_in_the_reference():
    page = (ROOT / "docs/ir.md").read_text()
    for op in make_context().loaded_ops:
        dialect, _, name = op.name.partition(".")
        if dialect in ("fusion", "sched", "cuda") and not issubclass(op, ElementwiseOp):
            assert re.search(rf"[`.]{name}\b", page), f"docs/ir.md lacks {op.name}"


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
