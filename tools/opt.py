"""`fuser-opt`: runs passes on an IR file, and prints IR or CUDA."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from io import StringIO
from pathlib import Path
from textwrap import fill

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.targets.mlir import MLIRTarget
from xdsl.utils.arg_spec import parse_spec
from xdsl.utils.exceptions import ArgSpecParseError
from xdsl.utils.target import Target

from fuser.dialects.text import IRError, make_context, parse_module
from fuser.lowering.catalog import PASSES, parse_passes, run_each
from fuser.lowering.cuda.printer import CudaTarget
from fuser.runtime.common.limits import check_limits
from fuser.tools.command import CommandError, locating_errors, read_text, report, run_command

TARGETS: dict[str, type[Target]] = {"mlir": MLIRTarget, "cuda": CudaTarget}
_SEPARATOR = "// -----"
_SEPARATOR_LINE = re.compile(rf"^{_SEPARATOR}[ \t]*$", re.MULTILINE)


def _arguments() -> argparse.ArgumentParser:
    listing = "\n".join(
        fill(
            " ".join((cls.__doc__ or "").split()),
            100,
            initial_indent=f"  {name:<27}",
            subsequent_indent=" " * 29,
        )
        for name, cls in PASSES.items()
    )
    parser = argparse.ArgumentParser(
        prog="fuser-opt",
        description="Run passes on an IR file, and print IR or CUDA.",
        epilog=f"passes; fusion-to-gpu runs those above it, in this order:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", help="the IR; standard input if absent")
    add("-p", "--passes", default="", help="for example 'concretize,form-kernels{index-bits=64}'")
    add("-t", "--target", default="mlir", help="mlir (default), cuda or 'cuda{prelude=false}'")
    add("-o", "--output-file", help="write here and not to standard output")
    add("--split-input-file", action="store_true", help=f"treat parts between '{_SEPARATOR}' apart")
    add("--stop-after", metavar="PASS", help="end early, also within fusion-to-gpu")
    add("--print-between-passes", action="store_true", help="print the IR after each pass")
    add("--print-op-generic", action="store_true", help="print MLIR's generic syntax")
    return parser


def _configure(options: argparse.Namespace) -> tuple[Sequence[ModulePass], Target]:
    try:
        passes = parse_passes(options.passes)
        spec = parse_spec(options.target)
        if spec.name not in TARGETS:
            raise ValueError(f"unknown target {spec.name}; the targets are {', '.join(TARGETS)}")
        if spec.name == "mlir" and options.print_op_generic:
            return passes, MLIRTarget(print_generic_format=True)
        return passes, TARGETS[spec.name].from_spec(spec)
    except (ArgSpecParseError, ValueError) as error:
        raise CommandError(f"{error}\nSee fuser-opt --help.") from None


def _apply(
    passes: Sequence[ModulePass], module: ModuleOp, options: argparse.Namespace, output: StringIO
) -> None:
    for each in run_each(passes, module):
        if options.print_between_passes:
            output.write(f"// after {each.name}\n{module!s}\n{_SEPARATOR}\n")
        if each.name == options.stop_after:
            return
    if options.stop_after:
        raise CommandError(f"--stop-after {options.stop_after}: no pass of that name ran")


def _run(options: argparse.Namespace) -> int:
    passes, target = _configure(options)
    name, text = read_text(options.file)
    parts = _SEPARATOR_LINE.split(text) if options.split_input_file else [text]
    output, line, status = StringIO(), 0, 0
    for number, part in enumerate(parts):
        output.write(f"{_SEPARATOR}\n" if number else "")
        try:
            module = parse_module("\n" * line + part, name)
            with locating_errors(module):
                check_limits(module)
                _apply(passes, module, options, output)
                target.emit(make_context(), module, output)
        except IRError as error:
            report(error, options)
            status = 1
        line += part.count("\n")
    if not options.output_file:
        sys.stdout.write(output.getvalue())
    elif status == 0:  # a failed run leaves the old file as it was
        Path(options.output_file).write_text(output.getvalue(), encoding="utf-8")
    return status


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_arguments(), _run, argv)


if __name__ == "__main__":
    sys.exit(main())
