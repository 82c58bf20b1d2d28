"""Matches a call's inputs against a function's arguments, which gives the symbols their values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fuser.dialects.dtypes import Category, DType
from fuser.dialects.expr import Condition, Expr
from fuser.dialects.tensor import ALIGNMENT, Passing, Tensor
from fuser.runtime.torch_types import TORCH_DTYPES, Input

_CATEGORIES = {bool: Category.BOOL, int: Category.INTEGER, float: Category.FLOAT}


class InputError(RuntimeError):
    """The inputs do not fit the definition."""


class _Slot(NamedTuple):
    """A number that a call supplies, and the expression that it must equal."""

    expr: Expr
    value: int
    position: int
    what: str
    matters: bool = True


class Binding:
    """Raises `InputError`, naming the input, if the inputs do not fit `declared`."""

    def __init__(self, declared: Sequence[Tensor], inputs: Sequence[Input]) -> None:
        if len(inputs) != len(declared):
            missing = f": input {len(inputs)} is missing" if len(inputs) < len(declared) else ""
            raise InputError(f"expected {len(declared)} inputs, got {len(inputs)}{missing}")
        slots = [slot for p, pair in enumerate(zip(declared, inputs)) for slot in _slots(p, *pair)]
        self._origins: dict[str, _Slot] = {}
        for slot in sorted(slots, key=lambda slot: not slot.matters):
            if slot.expr.name:
                self._origins.setdefault(slot.expr.name, slot)
        self.values = {name: slot.value for name, slot in self._origins.items()}
        for slot in slots:
            if slot.matters and (expected := slot.expr.evaluate(self.values)) != slot.value:
                raise InputError(
                    f"input {slot.position}: expected {slot.what} to be {expected}, got "
                    f"{slot.value}{self._explain(slot.expr)}"
                )

    def check(self, condition: Condition, message: str) -> None:
        if not condition.evaluate(self.values):
            raise InputError(f"{message}; expected {condition}{self._explain(condition.expr)}")

    def _explain(self, expr: Expr) -> str:
        origins = ((name, self._origins[name]) for name in sorted(expr.names))
        parts = [f"{name} = {s.value} is {s.what} of input {s.position}" for name, s in origins]
        return f" ({', '.join(parts)})" if parts else ""


def misalignment(value: torch.Tensor) -> int:
    """The elements between the last aligned address and the tensor's first element."""
    if value.is_meta or type(value).__name__ == "FakeTensor":
        return int(value.storage_offset()) * value.itemsize % ALIGNMENT // value.itemsize
    return value.data_ptr() % ALIGNMENT // value.itemsize


def _slots(position: int, kind: Tensor, value: Input) -> Iterator[_Slot]:
    if kind.passing is Passing.SCALAR:
        _check_scalar(position, kind.dtype, value)
        if kind.binds is not None:
            yield _Slot(kind.binds, int(value.real), position, "the value")
        return
    _check_tensor(position, kind, value)
    assert isinstance(value, torch.Tensor)
    has_elements = value.numel() > 0
    for dim, (size, stride) in enumerate(zip(value.shape, value.stride())):
        yield _Slot(kind.shape[dim], size, position, f"the size of dimension {dim}")
        what = f"the stride of dimension {dim}"
        yield _Slot(kind.layout[dim], stride, position, what, has_elements and size > 1)
    if kind.passing is Passing.MEMORY:
        what = f"the offset from a {ALIGNMENT}-byte boundary"
        yield _Slot(
            kind.offset, misalignment(value) if has_elements else 0, position, what, has_elements
        )


def _check_scalar(position: int, dtype: DType, value: object) -> None:
    category = next((c for kind, c in _CATEGORIES.items() if isinstance(value, kind)), None)
    if category is None or category > dtype.category:
        expected = f"a Python scalar that fits {TORCH_DTYPES[dtype]}"
        raise InputError(f"input {position}: expected {expected}, got {_describe(value)}")
    if dtype.is_integer and isinstance(value, int) and dtype.coerce(value) != value:
        raise InputError(
            f"input {position}: expected a value of {TORCH_DTYPES[dtype]}, got {value}"
        )


def _check_tensor(position: int, kind: Tensor, value: object) -> None:
    def refuse(expected: object, got: object) -> InputError:
        return InputError(f"input {position}: expected {expected}, got {got}")

    if not isinstance(value, torch.Tensor):
        raise refuse("a tensor", _describe(value))
    if value.layout is not torch.strided or value.is_nested:
        raise refuse("a dense tensor", "a nested one" if value.is_nested else value.layout)
    if value.dtype is not TORCH_DTYPES[kind.dtype]:
        raise refuse(f"dtype {TORCH_DTYPES[kind.dtype]}", value.dtype)
    if value.ndim != kind.rank:
        raise refuse(f"rank {kind.rank}", f"rank {value.ndim} with shape {list(value.shape)}")
    if kind.passing is Passing.HOST and value.is_cuda:
        raise refuse("a CPU tensor", f"one on {value.device}")
    if value.is_neg() or value.is_conj():
        raise refuse("a plain tensor", "a lazily negated or conjugated one; resolve it first")


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return (
        f"{value!r} ({type(value).__name__})"
        if type(value) in _CATEGORIES
        else type(value).__name__
    )
