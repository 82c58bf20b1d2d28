"""What the commands share: reading IR files, and ending without a traceback."""

from __future__ import annotations

import argparse
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.text import MAX_TEXT_BYTES, IRError, decode, place_of
from fuser.runtime.common.limits import LimitError


class CommandError(Exception):
    """The user asked for something that cannot be done."""


def read_text(path: str) -> tuple[str, str]:
    """The name to use in messages, and the text. `-` is standard input."""
    name = "<stdin>" if path == "-" else path
    with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as stream:
        return name, decode(stream.read(MAX_TEXT_BYTES + 1), name)


@contextmanager
def locating_errors(module: ModuleOp) -> Iterator[None]:
    """Makes each failure of the compiler on a parsed module an `IRError` with a place: that of the
    function which the message names, or else of the first one."""
    places = {
        name.data: place_of(op)
        for op in module.ops
        if isinstance(name := op.properties.get("sym_name"), StringAttr)
    }
    first = next(iter(places.values()), place_of(module.body.block.first_op or module))

    def located(reason: str) -> IRError:
        named = (places[name] for name in re.findall(r"@(\w+)", reason) if name in places)
        return IRError(f"{next(named, first)}error: {reason}")

    try:
        yield
    except IRError as error:
        if not str(error).startswith("error: "):
            raise
        raise located(str(error).removeprefix("error: ")) from error
    except (PassFailedException, LimitError) as error:
        raise located(str(error)) from error
    except (CommandError, OSError):
        raise
    except Exception as error:
        raise located(f"internal error, {error!r}; --traceback shows where") from error


def report(error: IRError, options: argparse.Namespace) -> None:
    if options.traceback:
        traceback.print_exception(error.__cause__ or error)
    print(error, file=sys.stderr)


def _load(name: str, options: argparse.Namespace) -> None:
    try:
        import_module(name)
    except Exception as error:
        if options.traceback:
            traceback.print_exception(error)
        raise CommandError(f"--load {name}: {type(error).__name__}: {error}") from None


def run_command(
    parser: argparse.ArgumentParser,
    run: Callable[[argparse.Namespace], int],
    argv: Sequence[str] | None,
) -> int:
    parser.add_argument("--traceback", action="store_true", help="show where an error was raised")
    parser.add_argument(
        "--load",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that registers ops and passes",
    )
    options = parser.parse_intermixed_args(argv)
    try:
        for name in options.load:
            _load(name, options)
        status = run(options)
        sys.stdout.flush()
        return status
    except IRError as error:
        report(error, options)
    except BrokenPipeError:
        sys.stdout = None  # the reader has gone, so there is nothing to flush at exit
    except (CommandError, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1
