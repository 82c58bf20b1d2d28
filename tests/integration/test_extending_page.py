"""Installs the package in examples/smooth, and follows docs/extending.md with it.

`PYTHONPATH=examples/smooth python tests/support/console.py docs/extending.md` rewrites the page.
"""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest
from support.console import ROOT, output_of, refreshed

PAGE = (ROOT / "docs/extending.md").read_text()
EXAMPLE = ROOT / "examples/smooth"


@pytest.fixture(scope="module")
def search_path(tmp_path_factory):
    pytest.importorskip("setuptools", minversion="70.1")  # the first that builds wheels by itself
    root = tmp_path_factory.mktemp("smooth")
    source = shutil.copytree(EXAMPLE, root / "source")
    flags = "--quiet --no-deps --no-index --no-build-isolation --disable-pip-version-check".split()  # noqa: SIM905
    command = [sys.executable, "-m", "pip", "install", *flags, "--target", root / "site", source]
    subprocess.run(command, check=True)
    return os.pathsep.join(filter(None, [str(root / "site"), os.environ.get("PYTHONPATH")]))


def test_shown_output_is_real(search_path):
    assert "matches the reference" in PAGE
    assert refreshed(PAGE, PYTHONPATH=search_path) == PAGE


def test_the_demo_runs(search_path, tmp_path):
    shutil.copy(EXAMPLE / "demo.py", tmp_path)
    output = output_of("python demo.py", tmp_path, PYTHONPATH=search_path)
    assert output.endswith("relu is in the kernel: False\ntorch.compile agrees with eager")


def test_the_first_example_runs():
    exec(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0], {})


def test_shown_files_are_real():
    shown = re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL)
    assert len(shown) == 3
    for name, content in shown:
        assert (ROOT / name).read_text() == content, name


def test_the_package_imports_only_public_names():
    rows = re.findall(
        r"^\| `(fuser\.[\w.]+)` \|([^|]*)\|", (ROOT / "docs/python-api.md").read_text(), re.M
    )
    public = {f"{module}.{name}" for module, cell in rows for name in re.findall(r"`(\w+)`", cell)}
    imported = set()
    for path in EXAMPLE.glob("smooth/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported.update(prefix + alias.name for alias in node.names)
    ours = {name for name in imported if name.startswith("fuser")}
    assert ours and ours <= public
