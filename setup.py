"""Stops a build whose package would be empty. pyproject.toml holds the configuration."""

from pathlib import Path

from setuptools import setup

FOLDERS = ["compat", "dialects", "frontend", "lowering", "passes", "runtime", "tools"]
PACKAGE = Path(__file__).parent / "fuser"

# Without support for symbolic links, git writes each link as a small text file.
missing = [f"fuser/{name}" for name in FOLDERS if not (PACKAGE / name).is_dir()]
if missing:
    raise SystemExit(
        "error: this checkout has lost its symbolic links, so the package would be incomplete.\n"
        f"These must link to the folders beside fuser/: {', '.join(missing)}.\n"
        "Clone again with `git clone -c core.symlinks=true`, on a file system that has links."
    )

setup()
