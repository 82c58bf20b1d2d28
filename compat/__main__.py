"""Runs an unchanged nvFuser script, or module, on fuser."""

import argparse
import runpy
import sys
from pathlib import Path

from fuser.compat import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuser.compat", description=__doc__)
    parser.add_argument("-m", action="store_true", help="SCRIPT is a module, such as pytest")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="with its arguments"
    )
    options = parser.parse_args()
    if not options.command:
        parser.error("expected a script to run")
    script = options.command[0]
    if not (options.m or Path(script).exists()):
        parser.error(f"cannot open {script}: no such file")
    install()
    sys.argv = options.command
    if options.m:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)  # as `python script.py` has it
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
