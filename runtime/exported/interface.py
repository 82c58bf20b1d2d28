"""Takes a call's arguments apart and checks them, and puts the results together."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from fuser.dialects.common.expr import Expr
from fuser.runtime.common.signature import InputError
from fuser.runtime.exported.manifest import (
    Constant,
    Container,
    IntegerInput,
    Interface,
    Leaf,
    TensorInput,
    Tree,
)
from fuser.runtime.exported.weights import dtype_named

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class Record(dict[str, Any]):
    """Stands for a result whose class belongs to the model's code. Its keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}; it has {', '.join(self)}")
        return self[name]


class Arguments:
    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._labels = dict(_labels(interface.arguments, "args"))
        self._labels |= _labels(interface.keywords, "kwargs")
        self._kinds = {
            position: (dtype_named(kind.dtype), torch.device(kind.device), len(kind.shape))
            for position, kind in enumerate(interface.inputs)
            if isinstance(kind, TensorInput)
        }
        self._sizes = [
            size
            for position, kind in enumerate(interface.inputs)
            for size in _sizes_of(kind, self._labels[position])
        ]
        self._symbols = lru_cache(maxsize=4096)(self._solve)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arguments of the model's graph. Raises `InputError`."""
        inputs: list[Any] = [None] * len(self._interface.inputs)
        _match(self._interface.arguments, args, "args", inputs)
        _match(self._interface.keywords, kwargs, "kwargs", inputs)
        numbers: list[int] = []
        for position, value in enumerate(inputs):
            if position in self._kinds:
                _check_tensor(self._labels[position], value, *self._kinds[position])
                numbers += value.shape
            elif type(value) is int:
                numbers.append(value)
            else:
                raise _refusal(self._labels[position], "an int", type(value).__name__)
        return [*self._symbols(tuple(numbers)), *inputs]

    def _solve(self, numbers: tuple[int, ...]) -> list[int]:
        """Each symbol is some size, or that size is a multiple of it plus a constant."""
        ranges = {each.name: each for each in self._interface.symbols}
        values: dict[str, int] = {}
        origins: dict[str, str] = {}
        for (what, expr), number in zip(self._sizes, numbers):
            if (line := as_line(expr)) and line[0] not in values:
                name, scale, shift = line
                value, remainder = divmod(number - shift, scale)
                low, high = ranges[name].low, ranges[name].high
                if remainder or not low <= value <= high:
                    steps = f" in steps of {scale}" if scale != 1 else ""
                    wanted = f"{scale * low + shift} to {scale * high + shift}{steps}"
                    raise InputError(f"{what} is {number}, but the model was exported for {wanted}")
                values[name], origins[name] = value, f"{what} is {number}"

        def given(expr: Expr) -> str:
            return " and ".join(origins[name] for name in sorted(expr.names))

        for (what, expr), number in zip(self._sizes, numbers):
            if (expected := expr.evaluate(values)) != number:
                reason = f"since {given(expr)}" if expr.names else "as when the model was exported"
                raise InputError(f"{what} is {number}, but must be {expected}, {reason}")
        for each in self._interface.assumptions:
            if each.margin.evaluate(values) < 0:
                raise InputError(f"{given(each.margin)}, but the model was traced for {each.text}")
        return [values[name] for name in ranges]


def as_line(expr: Expr) -> tuple[str, int, int] | None:
    """The name, the scale and the shift, if `expr` is `scale * name + shift`."""
    shift = expr.terms.get((), 0)
    terms = [(monomial, scale) for monomial, scale in expr.terms.items() if monomial]
    if len(terms) == 1 and (name := Expr({terms[0][0]: 1}).name):
        return name, terms[0][1], shift
    return None


def assemble(tree: Tree, results: Sequence[Any]) -> Any:
    if isinstance(tree, Leaf):
        return results[tree.position]
    if isinstance(tree, Constant):
        return tree.value
    items = [assemble(item, results) for item in tree.items]
    match tree.kind:
        case "list":
            return items
        case "tuple":
            return tuple(items)
        case "namedtuple":
            return _namedtuple(tree.keys)(*items)
        case "record":
            return Record(zip(map(str, tree.keys), items))
    return dict(zip(tree.keys, items))


@lru_cache(maxsize=256)
def _namedtuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Results", fields, rename=True)


def _labels(tree: Tree, label: str) -> Iterator[tuple[int, str]]:
    if isinstance(tree, Leaf):
        yield tree.position, label
    elif isinstance(tree, Container):
        for key, item in zip(tree.keys, tree.items, strict=True):
            yield from _labels(item, f"{label}[{key!r}]")


def _sizes_of(kind: TensorInput | IntegerInput, label: str) -> list[tuple[str, Expr]]:
    if isinstance(kind, IntegerInput):
        return [(label, kind.value)]
    return [(f"{label}.shape[{dim}]", size) for dim, size in enumerate(kind.shape)]


def _match(tree: Tree, value: Any, label: str, inputs: list[Any]) -> None:
    if isinstance(tree, Leaf):
        inputs[tree.position] = value
    elif isinstance(tree, Constant):
        if type(value) is not type(tree.value) or repr(value) != repr(tree.value):
            got = "a tensor" if torch.is_tensor(value) else repr(value)
            raise _refusal(label, f"{tree.value!r}, as when the model was exported", got)
    else:
        for key, item, part in zip(tree.keys, tree.items, _parts(tree, value, label)):
            _match(item, part, f"{label}[{key!r}]", inputs)


def _parts(tree: Container, value: Any, label: str) -> Sequence[Any]:
    if tree.kind not in ("dict", "record"):
        if not isinstance(value, list | tuple):
            raise _refusal(label, f"a {tree.kind}", type(value).__name__)
        if len(value) != len(tree.items):
            raise _refusal(label, f"a length of {len(tree.items)}", len(value))
        return value
    if isinstance(value, Mapping):
        if set(value) != set(tree.keys):
            raise _refusal(label, f"the keys {list(tree.keys)}", list(value))
        return [value[key] for key in tree.keys]
    if tree.kind == "dict" or not all(hasattr(value, str(key)) for key in tree.keys):
        raise _refusal(label, f"a dict with the keys {list(tree.keys)}", type(value).__name__)
    return [getattr(value, str(key)) for key in tree.keys]


def _check_tensor(
    label: str, value: Any, dtype: torch.dtype, device: torch.device, rank: int
) -> None:
    if not isinstance(value, torch.Tensor):
        raise _refusal(label, "a tensor", type(value).__name__)
    if not is_plain(value):
        raise _refusal(label, "a plain dense tensor", "a sparse, nested, lazy or wrapped one")
    if value.dtype is not dtype:
        raise _refusal(label, f"dtype {dtype}", value.dtype)
    if value.device != device:
        raise _refusal(label, f"a tensor on {device}", f"one on {value.device}")
    if value.ndim != rank:
        raise _refusal(label, f"rank {rank}", f"shape {list(value.shape)}")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its sizes, strides and memory say all about it."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return is_dense and not is_lazy and type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH


def _refusal(label: str, expected: object, got: object) -> InputError:
    return InputError(f"{label}: expected {expected}, got {got}")
