"""Reruns the `console` blocks of a page.

`python tests/support/console.py PAGE...` rewrites each block with what its command prints now.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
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


if __name__ == "__main__":
    for page in sys.argv[1:]:
        (ROOT / page).write_text(refreshed((ROOT / page).read_text()))
