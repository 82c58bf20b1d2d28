"""Follows docs/extending.md in a copy of the package.

`PYTHONPATH=tests python tests/integration/test_extending_page.py` rewrites the page's output.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from support.console import ROOT, output_of, refreshed

import fuser

PAGE = ROOT / "docs/extending.md"
LIT_TEST = "tests/lit/passes/drop-idle-relu.mlir"


def follow_the_page(root):
    package, text = root / "fuser", PAGE.read_text()
    shutil.copytree(Path(fuser.__file__).parent, package)
    for name, hunk in re.findall(r"```diff\n--- (\S+)\n(.*?)```", text, re.DOTALL):
        lines, source = hunk.splitlines(keepends=True), (package / name).read_text()
        before = "".join(line[1:] for line in lines if line[0] != "+")
        assert f"\n{before}" in source, f"{name} no longer has the lines that the page shows"
        after = "".join(line[1:] for line in lines)
        (package / name).write_text(source.replace(f"\n{before}", f"\n{after}", 1))
    for name, content in re.findall(r"```\w+\n(?:#|//) (\S+)\n(.*?)```", text, re.DOTALL):
        path = (package if name.startswith("passes/") else root) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return root


def ahead(root):
    """A search path on which the copy hides the package."""
    return os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    return follow_the_page(tmp_path_factory.mktemp("extended"))


def test_shown_output_is_real(extended):
    text = PAGE.read_text()
    assert "['softplus', 'sum'] True" in text
    assert text == refreshed(text, extended, PYTHONPATH=ahead(extended))


def test_lit_test_passes(extended):
    pytest.importorskip("filecheck")
    (command,) = re.findall(r"// RUN: (.*)", (extended / LIT_TEST).read_text())
    command = f"{command.replace('%s', LIT_TEST)} && echo passed"
    assert output_of(command, extended, PYTHONPATH=ahead(extended)) == "passed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        root = follow_the_page(Path(folder))
        PAGE.write_text(refreshed(PAGE.read_text(), root, PYTHONPATH=ahead(root)))
