"""Configures lit. Each `.mlir` file below this folder is a test."""

import os
import shutil
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit runs this file with `config` defined
here = Path(__file__).parent

config.name = "fuser"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(here)
config.test_exec_root = str(here.parents[1] / "build" / "lit")
# The commands are installed beside the interpreter, whether or not its environment is active.
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment["FUSER_CACHE_MB"] = "0"  # a test must not see what an earlier one compiled
config.environment["PYTHONPATH"] = str(
    here.parents[1]
)  # test this checkout, whichever is installed
# lit's own diff overwrites PYTHONPATH for the commands that follow it.
config.substitutions.append((r"\| diff ", f"| {shutil.which('diff') or 'diff'} "))
