"""`fuser-run`: executes an IR file, on the GPU if there is one and else on the simulator."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.dtypes import DType
from fuser.dialects.fusion.program import entry_of
from fuser.dialects.tensor import Passing, Tensor
from fuser.dialects.text import IRError, parse_module
from fuser.passes.facts import Facts
from fuser.runtime import reference
from fuser.runtime.comparison import compare
from fuser.runtime.devices import choose_device
from fuser.runtime.program import Options, Program
from fuser.runtime.signature import InputError
from fuser.runtime.simulator import SimulationError
from fuser.runtime.torch_types import TORCH_DTYPES, Input
from fuser.tools.command import CommandError, read_text, run_command


def _arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fuser-run", description="Execute an IR file of any level."
    )
    add = parser.add_argument
    add("file", help="the IR; - for standard input")
    add("inputs", nargs="*", help="a .npy file for each input; without them, random inputs")
    add("--check", action="store_true", help="compare with the reference evaluator")
    add("--reference", metavar="FILE", help="the fusion IR to check a lower level against")
    add("--size", action="append", default=[], metavar="NAME=N", help="overrides a fusion.hint")
    add("--device", help="cuda, cuda:N, or cpu for the simulator")
    add("--seed", type=int, default=0, help="for random inputs (default 0)")
    add("--save", metavar="DIR", help="write the outputs as DIR/output0.npy and so on")
    return parser


def _sizes(module: ModuleOp, overrides: Sequence[str]) -> dict[str, int]:
    names = {name for kind in entry_of(module).inputs for e in kind.exprs() for name in e.names}
    sizes = Facts(module).hints
    for text in overrides:
        name, _, number = text.partition("=")
        if name not in names or not number.removeprefix("-").isdecimal():
            raise CommandError(f"--size {text}: expected NAME=N, with NAME among {sorted(names)}")
        sizes[name] = int(number)
    if missing := sorted(names - sizes.keys()):
        raise CommandError(f"symbol {missing[0]} has no fusion.hint; pass --size {missing[0]}=N")
    return sizes


def _random(kind: Tensor, sizes: Mapping[str, int], device: torch.device) -> Input:
    if kind.binds is not None:
        return kind.binds.evaluate(sizes)
    shape, strides = ([e.evaluate(sizes) for e in exprs] for exprs in (kind.shape, kind.layout))
    if min((*shape, *strides), default=0) < 0:
        raise CommandError(f"the sizes give {kind} a negative size or stride")
    count, dtype = max(kind.end.evaluate(sizes), 0), TORCH_DTYPES[kind.dtype]
    # Integers are 0 or 1, since they might be indices.
    memory = torch.randn(count) if kind.dtype.is_float else torch.randint(0, 2, (count,))
    if kind.passing is not Passing.MEMORY:
        return memory.to(dtype)[0] if kind.passing is Passing.HOST else memory.to(dtype).item()
    return memory.to(device, dtype).as_strided(shape, strides, kind.offset.evaluate(sizes))


def _load(path: str, kind: Tensor, device: torch.device) -> Input:
    try:
        array = np.load(path, allow_pickle=False)
        value = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (ValueError, TypeError, AttributeError, EOFError):
        raise CommandError(f"{path} is no .npy file of numbers") from None
    if kind.dtype is DType.bf16 and value.dtype is torch.float32:  # NumPy has no bfloat16
        value = value.bfloat16()
    if kind.passing is Passing.SCALAR and value.ndim == 0:
        return value.item()
    if kind.passing is Passing.MEMORY and value.ndim == kind.rank:
        # The file holds values; the layout is the one that the function declares, where it can be.
        sizes = {e.name: n for e, n in zip(kind.shape, value.shape) if e.name}
        if all(stride.names <= sizes.keys() for stride in kind.layout):
            order = sorted(range(kind.rank), key=lambda dim: -kind.layout[dim].evaluate(sizes))
            inverse = [order.index(dim) for dim in range(kind.rank)]
            value = value.permute(order).contiguous().permute(inverse)
        return value.to(device)
    return value


def _inputs(module: ModuleOp, options: argparse.Namespace, device: torch.device) -> list[Input]:
    declared = entry_of(module).inputs
    if not options.inputs:
        torch.manual_seed(options.seed)
        sizes = _sizes(module, options.size) if declared else {}
        return [_random(kind, sizes, device) for kind in declared]
    if len(options.inputs) != len(declared):
        raise CommandError(f"expected {len(declared)} .npy files, got {len(options.inputs)}")
    return [_load(path, kind, device) for path, kind in zip(options.inputs, declared)]


def _read(path: str) -> ModuleOp:
    name, text = read_text(path)
    return parse_module(text, name)


def _execute(module: ModuleOp, options: argparse.Namespace) -> None:
    try:
        device = choose_device([], options.device)
    except RuntimeError as error:
        raise CommandError(f"--device: {error}") from None
    inputs = _inputs(module, options, device)
    outputs = Program(module, Options(verify_each=True))(inputs, device)
    for position, output in enumerate(outputs):
        values = output.cpu().float() if output.dtype is torch.bfloat16 else output.cpu()
        preview = np.array2string(values.flatten().numpy(), threshold=8, precision=4)
        print(f"output {position}: {output.dtype} {list(output.shape)} {preview}")
        if options.save:
            Path(options.save).mkdir(parents=True, exist_ok=True)
            np.save(Path(options.save) / f"output{position}.npy", values.numpy())
    if options.check or options.reference:
        oracle = Program(_read(options.reference) if options.reference else module)
        if any(op.name.endswith(".launch") for op in oracle.module.walk()):
            raise CommandError("this file holds kernels; name its fusion IR with --reference FILE")
        symbols = oracle.bind(inputs)
        compare(oracle.module, symbols, outputs, reference.evaluate(oracle.module, inputs, device))
        print(f"matches the reference, on {'the simulator' if device.type == 'cpu' else device}")


def _run(options: argparse.Namespace) -> int:
    module = _read(options.file)
    try:
        _execute(module, options)
    except PassFailedException as error:
        raise IRError(f"{options.file}:1:1: error: {error}") from None
    except (InputError, SimulationError, IndexError, AssertionError) as error:
        raise CommandError(str(error)) from None
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_arguments(), _run, argv)


if __name__ == "__main__":
    sys.exit(main())
