"""`Tensor`, `Scalar` and `Vector`, which wrap the core's handles and have operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from fuser.frontend.graph.handles import TensorView, Val

if TYPE_CHECKING:
    from fuser.compat.legacy.definition import FusionDefinition

_OPERATORS = {
    "abs": "abs", "neg": "neg", "add": "add", "sub": "sub", "mul": "mul", "truediv": "div",
    "mod": "mod", "pow": "pow", "eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt",
    "ge": "ge", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
}  # fmt: skip


class _Handle:
    def __init__(self, fd: FusionDefinition, value: Val) -> None:
        self._fd, self._value = fd, value

    @property
    def index(self) -> int:
        """The number in its printed name."""
        return self._value._graph.recording.numbers[self._value]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Until April 2023, each op was also a method of its first operand."""
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(getattr(self._fd.ops, name), self)


def _operator(op: str) -> Callable[..., Any]:
    def apply(self: _Handle, *others: object) -> Any:
        if not all(isinstance(other, _Handle | int | float | complex) for other in others):
            return NotImplemented
        return getattr(self._fd.ops, op)(self, *others)

    return apply


for _method, _op in _OPERATORS.items():
    setattr(_Handle, f"__{_method}__", _operator(_op))


class Scalar(_Handle):
    def __repr__(self) -> str:
        return f"Scalar(index={self.index})"


class Tensor(_Handle):
    """`shape()` and `size(dim)` are the ops of those names."""

    @property
    def ndim(self) -> int:
        return self._value._type.rank

    def __repr__(self) -> str:
        return f"Tensor(index={self.index}, ndim={self.ndim})"


class Vector:
    def __init__(self, fd: FusionDefinition, items: Sequence[Val | int]) -> None:
        self._fd, self._items = fd, list(items)

    @property
    def size(self) -> int:
        return len(self._items)

    def at(self, index: int) -> Scalar:
        scalar: Scalar = self._fd.ops.at(self, index)
        return scalar

    def __getitem__(self, index: int) -> Scalar:
        return self.at(index)

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Scalar]:
        return map(self.at, range(self.size))

    def __repr__(self) -> str:
        return f"Vector(size={self.size})"


def unwrap(value: Any) -> Any:
    if isinstance(value, _Handle):
        return value._value
    if isinstance(value, Vector):
        return list(value._items)
    return [unwrap(item) for item in value] if isinstance(value, list | tuple) else value


def wrap(fd: FusionDefinition, value: Any) -> Any:
    if isinstance(value, Val):
        return (Tensor if isinstance(value, TensorView) else Scalar)(fd, value)
    if isinstance(value, list | tuple):
        items = [wrap(fd, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
