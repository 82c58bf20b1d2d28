"""The commands in the docs print what the docs say, and the README's Python runs.

`python tests/test_docs.py` rewrites each `console` block with what its command prints now.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from fuser.dialects.fusion.ops import ElementwiseOp
from fuser.dialects.text import make_context

ROOT = Path(__file__).parents[1]
PAGES = ["docs/architecture.md", "docs/explain.md", "docs/ir.md", "docs/tools.md"]
SESSION = re.compile(r"^```console\n\$ ((?:.*\\\n)*.*)\n((?:.*\n)*?)```$", re.MULTILINE)


def output_of(command, folder, **variables):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    result = subprocess.run(
        ["bash", "-c", f"exec 2>&1; {command}"],
        cwd=folder,
        env=os.environ | {"PATH": path} | variables,
        stdout=subprocess.PIPE,
        text=True,
    )
    return result.stdout.rstrip()


def refreshed(text, folder=ROOT, **variables):
    def session(match):
        return f"```console\n$ {match[1]}\n{output_of(match[1], folder, **variables)}\n```"

    return SESSION.sub(session, text)


@pytest.mark.parametrize("page", PAGES)
def test_shown_output_is_real(page):
    text = (ROOT / page).read_text()
    assert SESSION.search(text)
    assert text == refreshed(text), f"run `python tests/test_docs.py`, and read {page} again"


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


if __name__ == "__main__":
    for page in sys.argv[1:] or PAGES:
        (ROOT / page).write_text(refreshed((ROOT / page).read_text()))
