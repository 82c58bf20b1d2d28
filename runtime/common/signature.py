"""Matches a call's inputs against a function's arguments, which gives the symbols their values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.dtypes import Category, DType
from fuser.dialects.common.expr import Condition, Expr
from fuser.dialects.common.integers import span
from fuser.dialects.common.tensor import ALIGNMENT, OBJECT, Passing, Tensor
from fuser.dialects.fusion.program import CheckOp, GuardOp, entry_of, with_named_sizes
from fuser.dialects.text import place_of
from fuser.runtime.common.torch_private import FakeTensor, FakeTensorMode, is_lazy_zero
from fuser.runtime.common.torch_types import TORCH_DTYPES, Input

_CATEGORIES = {
    bool: Category.BOOL,
    int: Category.INTEGER,
    float: Category.FLOAT,
    complex: Category.COMPLEX,
}
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class InputError(RuntimeError):
    """The inputs do not fit the definition."""


class Measures(NamedTuple):
    """The numbers that a call supplies, in the order of `expectations`."""

    numbers: list[int]
    matters: list[bool]
    """False where no address depends on the number, as for the stride of a size of 1."""


class _Slot(NamedTuple):
    """A number that a call supplies, and the expression that it must equal."""

    expr: Expr
    value: int
    position: int
    what: str
    matters: bool


class Binding:
    """Raises `InputError`, naming the input, if the inputs do not fit `declared`."""

    def __init__(self, declared: Sequence[Tensor], inputs: Sequence[Input]) -> None:
        wanted = ((p, *pair) for p, kind in enumerate(declared) for pair in expectations(kind))
        slots = [
            _Slot(expr, number, position, what, matters)
            for (position, expr, what), number, matters in zip(wanted, *measure(declared, inputs))
            if expr is not None
        ]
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
        origins = (
            (name, self._origins[name]) for name in sorted(expr.names & self._origins.keys())
        )
        parts = [f"{name} = {s.value} is {s.what} of input {s.position}" for name, s in origins]
        return f" ({', '.join(parts)})" if parts else ""


def objection(
    declared: Sequence[Tensor], conditions: Sequence[Condition], inputs: Sequence[Input]
) -> str | None:
    """Why `inputs` do not fit these types and guards, unless they do."""
    try:
        binding = Binding(declared, inputs)
        for condition in conditions:
            binding.check(condition, "a guard fails")
    except InputError as error:
        return str(error)
    return None


def without_objects(declared: Sequence[Tensor], inputs: Sequence[Input]) -> Sequence[Input]:
    """`inputs` with 0 for each object, which has no say in where and how a call runs."""
    if len(declared) != len(inputs) or OBJECT not in declared:
        return inputs
    return [0 if kind.passing is Passing.OBJECT else value for kind, value in zip(declared, inputs)]


def misalignment(value: torch.Tensor) -> int:
    """The elements between the last aligned address and the tensor's first element."""
    if value.is_meta or isinstance(value, FakeTensor):
        return int(value.storage_offset()) * value.itemsize % ALIGNMENT // value.itemsize
    return value.data_ptr() % ALIGNMENT // value.itemsize


def is_abstract(inputs: Sequence[Input]) -> bool:
    """Whether the call has tensors without data, and so only asks what the outputs are like."""
    return any(
        isinstance(value, torch.Tensor) and (value.is_meta or isinstance(value, FakeTensor))
        for value in inputs
    )


def fake_mode_of(inputs: Sequence[Input]) -> FakeTensorMode | None:
    return next((value.fake_mode for value in inputs if isinstance(value, FakeTensor)), None)


def expectations(kind: Tensor) -> Iterator[tuple[Expr | None, str]]:
    """What each of an input's numbers must equal, if anything, and what the number is."""
    if kind.passing is Passing.OBJECT:
        return
    if kind.passing is Passing.SCALAR:
        yield kind.binds, "the value"
        return
    for what, exprs in (("size", kind.shape), ("stride", kind.layout)):
        yield from ((expr, f"the {what} of dimension {dim}") for dim, expr in enumerate(exprs))
    offset = kind.offset if kind.passing is Passing.MEMORY else None
    yield offset, f"the offset from a {ALIGNMENT}-byte boundary"


def measure(declared: Sequence[Tensor], inputs: Sequence[Input]) -> Measures:
    """Raises `InputError` unless the inputs have the declared kinds, dtypes and ranks."""
    if len(inputs) != len(declared):
        missing = f": input {len(inputs)} is missing" if len(inputs) < len(declared) else ""
        raise InputError(f"expected {len(declared)} inputs, got {len(inputs)}{missing}")
    numbers: list[int] = []
    matters: list[bool] = []
    for position, (kind, value) in enumerate(zip(declared, inputs)):
        if kind.passing is Passing.OBJECT:
            continue
        if kind.passing is Passing.SCALAR:
            _check_scalar(position, kind.dtype, value)
            numbers.append(0 if kind.binds is None else int(value.real))
            matters.append(True)
            continue
        _check_tensor(position, kind, value)
        assert isinstance(value, torch.Tensor)
        # `int` is for the symbolic sizes of fake tensors.
        sizes = [*map(int, value.shape)]
        has_elements = 0 not in sizes
        numbers += *sizes, *map(int, value.stride()), misalignment(value) if has_elements else 0
        matters += [True] * len(sizes)
        matters += *(has_elements and size > 1 for size in sizes), has_elements
    return Measures(numbers, matters)


def require_memory(declared: Sequence[Tensor], inputs: Sequence[Input]) -> None:
    """Raises `InputError` for a tensor that reaches past the end of its storage."""
    for position, (kind, value) in enumerate(zip(declared, inputs)):
        if kind.passing is Passing.MEMORY and isinstance(value, torch.Tensor) and value.numel():
            length = value.numel() if value.is_contiguous() else span(value.shape, value.stride())
            needed = (value.storage_offset() + length) * value.itemsize
            if (held := 0 if is_lazy_zero(value) else value.untyped_storage().nbytes()) < needed:
                raise InputError(
                    f"input {position}: expected a storage of {needed} bytes or more, got one of "
                    f"{held}; was it freed or resized?"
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
    if type(value).__torch_dispatch__ is not _PLAIN_DISPATCH and not isinstance(value, FakeTensor):
        raise refuse("a tensor with memory of its own", f"a {type(value).__name__}")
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


def bind(module: ModuleOp, inputs: Sequence[Input]) -> dict[str, int]:
    """The symbols' values. Raises `InputError` for inputs that `module` does not take."""
    binding = Binding(entry_of(module).inputs, inputs)
    binding.values = with_named_sizes(module, binding.values)
    for op in module.ops:
        if isinstance(op, CheckOp):
            binding.check(op.condition.data, place_of(op) + op.otherwise.data)
        elif isinstance(op, GuardOp):
            binding.check(op.condition.data, "the module was compiled for other inputs")
    return binding.values
