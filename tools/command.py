"""What the commands share: reading IR files, and ending without a traceback."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from fuser.dialects.text import IRError, decode


class CommandError(Exception):
    """The user asked for something that cannot be done."""


def read_text(path: str) -> tuple[str, str]:
    """The name to use in messages, and the text. `-` is standard input."""
    name = "<stdin>" if path == "-" else path
    return name, decode(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes(), name)


def run_command(
    parser: argparse.ArgumentParser,
    run: Callable[[argparse.Namespace], int],
    argv: Sequence[str] | None,
) -> int:
    options = parser.parse_args(argv)
    try:
        return run(options)
    except IRError as error:
        print(error, file=sys.stderr)
    except BrokenPipeError:
        sys.stdout = None  # the reader has gone, so there is nothing to flush at exit
    except (CommandError, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
    return 1
