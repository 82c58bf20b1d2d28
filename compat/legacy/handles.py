"""`Tensor`, `Scalar` and `Vector`, which wrap the core's handles and have operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from fuser.frontend.graph.handles import Val, type_of
from fuser.runtime.common.facade import Facade, state_of

if TYPE_CHECKING:
    from fuser.compat.legacy.recorder import LegacyOps

_OPERATORS = {
    "abs": "abs", "neg": "neg", "add": "add", "sub": "sub", "mul": "mul", "truediv": "div",
    "mod": "mod", "pow": "pow", "eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt",
    "ge": "ge", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
}  # fmt: skip


class _Handle(Facade[Val]):
    def __init__(self, ops: LegacyOps, value: Val) -> None:
        self._ops, self._state = ops, value

    @property
    def index(self) -> int:
        """The number in its printed name."""
        return state_of(self._state).graph.recording.numbers[self._state]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Until April 2023, each op was also a method of its first operand."""
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(getattr(self._ops, name), self)


def _operator(op: str) -> Callable[..., Any]:
    def apply(self: _Handle, *others: object) -> Any:
        if not all(isinstance(other, _Handle | int | float | complex) for other in others):
            return NotImplemented
        return getattr(self._ops, op)(self, *others)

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
        return type_of(self._state).rank

    def __repr__(self) -> str:
        return f"Tensor(index={self.index}, ndim={self.ndim})"


class Vector(Facade[list[Val | int]]):
    def __init__(self, ops: LegacyOps, items: Sequence[Val | int]) -> None:
        self._ops, self._state = ops, list(items)

    @property
    def size(self) -> int:
        return len(self._state)

    def at(self, index: int) -> Scalar:
        scalar: Scalar = self._ops.at(self, index)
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
        return state_of(value)
    if isinstance(value, Vector):
        return list(state_of(value))
    return [unwrap(item) for item in value] if isinstance(value, list | tuple) else value


def wrap(ops: LegacyOps, value: Any) -> Any:
    if isinstance(value, Val):
        return (Tensor if value.is_tensor() else Scalar)(ops, value)
    if isinstance(value, list | tuple):
        items = [wrap(ops, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
