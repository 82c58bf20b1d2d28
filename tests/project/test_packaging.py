"""A build holds the whole package, or else fails."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.console import ROOT

LINKS = sorted(path.name for path in (ROOT / "fuser").iterdir() if path.is_symlink())


def build_wheel(checkout):
    pytest.importorskip("setuptools", minversion="70.1")  # the first that builds wheels by itself
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True)


@pytest.fixture
def checkout(tmp_path):
    """A copy of all that a build reads, but for the folders of the source."""
    if not LINKS:
        pytest.skip("needs a checkout with its symbolic links")
    root = tmp_path / "checkout"
    shutil.copytree(ROOT / "fuser", root / "fuser", symlinks=True)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, root)
    return root


def test_a_build_without_symbolic_links_fails(checkout):
    for name in LINKS:
        (checkout / name).mkdir()
        (checkout / "fuser" / name).unlink()
        (checkout / "fuser" / name).write_text(f"../{name}")  # as `core.symlinks=false` does
    result = build_wheel(checkout)
    assert result.returncode != 0 and "core.symlinks=true" in result.stderr
    assert all(f"fuser/{name}" in result.stderr for name in LINKS)


@pytest.mark.slow
def test_a_wheel_is_complete_and_runs_the_first_example(checkout, tmp_path):
    for name in LINKS:
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    sources = {
        f"fuser/{path.relative_to(checkout)}"
        for name in LINKS
        for path in (checkout / name).rglob("*")
        if path.is_file()
    }
    result = build_wheel(checkout)
    assert result.returncode == 0, result.stderr
    (wheel,) = (checkout / "dist").glob("*.whl")
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        assert not sources - set(archive.namelist())
        archive.extractall(site)

    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    # On a CPU the example alone compiles no kernel, so it runs on the simulator as well.
    script = f"""{example}
options = {{"strict": True, "simulate": True}}
torch.testing.assert_close(torch.compile(model, backend="fuser", options=options)(x), model(x))

import fuser
print(fuser.__file__, fuser.stats().compiles > 0)
"""
    variables = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=site.parent, env=variables)
    assert output.decode() == f"{site / 'fuser/__init__.py'} True\n"
