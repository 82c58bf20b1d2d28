"""The inputs of `fuser-run`: random ones, or those in `.npy` files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.tensor import Passing, Tensor
from fuser.dialects.fusion.program import entry_of
from fuser.passes.analysis.facts import Facts
from fuser.runtime.common.random_inputs import element_count, file_dtype, random_input, view_as
from fuser.runtime.common.torch_types import TORCH_DTYPES, Input
from fuser.tools.command import CommandError


def random_inputs(module: ModuleOp, overrides: Sequence[str], device: torch.device) -> list[Input]:
    sizes = _sizes(module, overrides)
    return [_random(type_, sizes, device) for type_ in entry_of(module).inputs]


def loaded_inputs(module: ModuleOp, paths: Sequence[str], device: torch.device) -> list[Input]:
    declared = entry_of(module).inputs
    if len(paths) != len(declared):
        raise CommandError(f"expected {len(declared)} .npy files, got {len(paths)}")
    return [_load(path, type_, device) for path, type_ in zip(paths, declared)]


def _sizes(module: ModuleOp, overrides: Sequence[str]) -> dict[str, int]:
    names = {name for type_ in entry_of(module).inputs for e in type_.exprs() for name in e.names}
    sizes = Facts(module).hints
    for text in overrides:
        name, _, number = text.partition("=")
        if name not in names or not number.removeprefix("-").isdecimal():
            raise CommandError(f"--size {text}: expected NAME=N, with NAME among {sorted(names)}")
        sizes[name] = int(number)
    if missing := sorted(names - sizes.keys()):
        raise CommandError(f"symbol {missing[0]} has no fusion.hint; pass --size {missing[0]}=N")
    return sizes


def _random(type_: Tensor, sizes: Mapping[str, int], device: torch.device) -> Input:
    _require_natural(type_, sizes)
    try:
        return random_input(type_, sizes, device)
    except (RuntimeError, TypeError):
        count = element_count(type_, sizes)
        raise CommandError(f"no memory for {count} elements of {type_}; pass --size") from None


def _require_natural(type_: Tensor, sizes: Mapping[str, int]) -> None:
    if any(expr.evaluate(sizes) < 0 for expr in (*type_.shape, *type_.layout, type_.offset)):
        raise CommandError(f"the sizes give {type_} a negative size, stride or offset")


def _load(path: str, type_: Tensor, device: torch.device) -> Input:
    try:
        array = np.load(path, allow_pickle=False)
        value = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except OSError:
        raise
    except Exception:  # NumPy has many kinds of error for a file that is something else
        raise CommandError(f"{path} is no .npy file of numbers") from None
    if type_.passing is Passing.SCALAR and value.ndim == 0:
        return value.item()
    dtype = TORCH_DTYPES[type_.dtype]
    if type_.passing is Passing.MEMORY:
        value = value.to(device)
    if value.dtype is not file_dtype(dtype) or value.ndim != type_.rank:
        return value  # the program says what is wrong with it
    return _laid_out(value.to(dtype), type_, path)


def _laid_out(value: torch.Tensor, type_: Tensor, path: str) -> torch.Tensor:
    """A file holds only values. They get the declared strides, where the sizes decide those."""
    sizes = defaultdict(int, {e.name: n for e, n in zip(type_.shape, value.shape) if e.name})
    is_decided = all(expr.names <= sizes.keys() for expr in (*type_.shape, *type_.layout))
    if not is_decided or [e.evaluate(sizes) for e in type_.shape] != list(value.shape):
        return value
    _require_natural(type_, sizes)
    memory = value.new_zeros(element_count(type_, sizes))
    memory[view_as(torch.arange(len(memory), device=value.device), type_, sizes)] = value
    result = view_as(memory, type_, sizes)
    if not ((result == value) | (value != value)).all():
        raise CommandError(f"{path}: elements that share an address in {type_} differ")
    return result
