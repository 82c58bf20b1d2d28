"""`fuser-run`: executes an IR file, on the GPU if there is one and else on the simulator."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects import cuda
from fuser.dialects.text import IRError, parse_module
from fuser.runtime.common.devices import choose_device
from fuser.runtime.common.diagnostics import InternalError
from fuser.runtime.common.limits import LimitError
from fuser.runtime.common.random_inputs import file_dtype
from fuser.runtime.common.signature import InputError
from fuser.runtime.common.torch_types import Input
from fuser.runtime.program import Options, Program
from fuser.runtime.reference import kernel_reference
from fuser.runtime.reference.comparison import check_estimates
from fuser.runtime.simulator import SimulationError
from fuser.tools.bench import print_times
from fuser.tools.command import CommandError, locating_errors, read_text, run_command
from fuser.tools.inputs import loaded_inputs, random_inputs

_SLOW_TO_SIMULATE = 1 << 24  # elements


def _arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fuser-run", description="Execute an IR file of any level."
    )
    add = parser.add_argument
    add("file", help="the IR; - for standard input")
    add("inputs", nargs="*", help="a .npy file for each input; without them, random inputs")
    add("--check", action="store_true", help="compare with the reference evaluator")
    add("--reference", metavar="FILE", help="other IR to check against, such as the fusion IR")
    add("--bench", action="store_true", help="describe each kernel, and time it on a GPU")
    add("--size", action="append", default=[], metavar="NAME=N", help="overrides a fusion.hint")
    add("--device", help="cuda, cuda:N, or cpu for the simulator")
    add("--seed", type=int, default=0, help="for random inputs (default 0)")
    add("--save", metavar="DIR", help="write the outputs as DIR/output0.npy and so on")
    return parser


def _read(path: str) -> ModuleOp:
    name, text = read_text(path)
    return parse_module(text, name)


def _inputs(module: ModuleOp, options: argparse.Namespace, device: torch.device) -> list[Input]:
    if options.inputs:
        if options.size:
            raise CommandError("--size is for random inputs; the files have their own sizes")
        return loaded_inputs(module, options.inputs, device)
    torch.manual_seed(options.seed % 2**64)
    inputs = random_inputs(module, options.size, device)
    count = sum(value.numel() for value in inputs if isinstance(value, torch.Tensor))
    if device.type == "cpu" and count > _SLOW_TO_SIMULATE:
        print(f"note: simulating {count} elements is slow; see --size", file=sys.stderr)
    return inputs


def _show(outputs: Sequence[torch.Tensor], folder: str | None) -> None:
    for position, output in enumerate(outputs):
        values = output.to("cpu", file_dtype(output.dtype)).numpy()
        preview = np.array2string(values.flatten(), threshold=8, precision=4)
        print(f"output {position}: {output.dtype} {list(output.shape)} {preview}")
        if folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            np.save(Path(folder) / f"output{position}.npy", values)


def _execute(module: ModuleOp, graph: ModuleOp | None, options: argparse.Namespace) -> None:
    try:
        device = choose_device([], options.device)
    except RuntimeError as error:
        raise CommandError(f"--device: {error}") from None
    program, inputs = Program(module, Options(verify_each=True)), _inputs(module, options, device)
    if graph is None:
        _show(program(inputs, device), options.save)
    else:
        _check(program, graph, inputs, device, options.save)
    if options.bench:
        print_times(program, inputs, device)


def _check(
    program: Program,
    graph: ModuleOp,
    inputs: Sequence[Input],
    device: torch.device,
    folder: str | None,
) -> None:
    oracle = Program(graph)
    oracle.bind(inputs)
    # First, since the program may update an input.
    expected = kernel_reference.estimate(oracle.reference, inputs, device)
    outputs = program(inputs, device)
    _show(outputs, folder)
    try:
        check_estimates(outputs, expected)
    except AssertionError as error:
        raise CommandError(str(error)) from None
    print(f"matches the reference, on {'the simulator' if device.type == 'cpu' else device}")


def _run(options: argparse.Namespace) -> int:
    module = _read(options.file)
    graph = _read(options.reference) if options.reference else module if options.check else None
    if graph is not None and any(isinstance(op, cuda.LaunchOp) for op in graph.walk()):
        raise CommandError(
            f"{options.reference or options.file} is at the GPU level, which the reference "
            "evaluator cannot run; name the fusion or sched IR with --reference FILE"
        )
    with locating_errors(module):
        try:
            _execute(module, graph, options)
        except (InputError, LimitError, SimulationError, IndexError) as error:
            raise CommandError(str(error)) from None
        except InternalError as error:
            raise IRError(f"error: {error}") from error
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_arguments(), _run, argv)


if __name__ == "__main__":
    sys.exit(main())
