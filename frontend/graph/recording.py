"""The calls that made a definition, as the user wrote them.

Only `repr`, `clone` and the handles' `definition` and `uses` read them. The compiler reads the IR.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from xdsl.dialects.builtin import LocationAttr

from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.handles import Statement, Val
from fuser.frontend.graph.locations import located_at

if TYPE_CHECKING:
    from fuser.frontend.graph.graph import RecordedGraph

T = TypeVar("T")

_LITERAL_TYPES: tuple[type[Any], ...] = bool, int, float, complex, str


@dataclass(frozen=True, eq=False)
class RecordedCall(Statement):
    target: str
    """The attribute path from the definition, such as `ops.add`."""
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    location: LocationAttr

    @property
    def is_op(self) -> bool:
        return self.target.startswith("ops.")

    def inputs(self) -> list[Val]:
        return list(handles_in([*self.args, *self.kwargs.values()]))

    def outputs(self) -> list[Val]:
        return list(handles_in(self.result))

    def input(self, index: int) -> Val:
        return self._pick(self.inputs(), index, "input")

    def output(self, index: int) -> Val:
        return self._pick(self.outputs(), index, "output")

    def _pick(self, handles: list[Val], index: int, what: str) -> Val:
        if not 0 <= index < len(handles):
            raise RuntimeError(f"{self.target} has {len(handles)} {what}s, and no {what} {index}")
        return handles[index]


class BroadcastCall(RecordedCall):
    pass


class ReshapeCall(RecordedCall):
    pass


class SqueezeCall(RecordedCall):
    pass


_CALL_CLASSES = {
    "ops.broadcast": BroadcastCall,
    "ops.broadcast_in_dim": BroadcastCall,
    "ops.reshape": ReshapeCall,
    "ops.squeeze": SqueezeCall,
}


class Recording:
    def __init__(self, graph: RecordedGraph) -> None:
        self.calls: list[RecordedCall] = []
        self.numbers: dict[Val, int] = {}
        """Handles count from 0, in the order in which the user got them."""
        self._graph = graph
        self._is_inside_call = False

    def call(self, target: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Runs and records `function`, but not the calls that it makes. If it fails, the graph
        stays as it was."""
        if self._is_inside_call:
            return function(*args, **kwargs)
        name = target.rpartition(".")[2]
        positional = [_plain(arg, name) for arg in args]
        named = {key: _plain(arg, name) for key, arg in kwargs.items()}
        self._graph.number_hidden([*positional, *named.values()])
        self._is_inside_call = True
        try:
            with self._graph.change(name):
                result = function(*positional, **named)
        finally:
            self._is_inside_call = False
        kept = result.copy() if isinstance(result, list) else result
        call_class = _CALL_CLASSES.get(target, RecordedCall)
        call = call_class(target, positional, named, kept, self._graph.location)
        self.calls.append(call)
        self.number(call.outputs())
        return result

    def number(self, handles: Sequence[Val]) -> None:
        for handle in handles:
            self.numbers.setdefault(handle, len(self.numbers))

    def replay(self, definition: object) -> dict[Val, Val]:
        """Repeats the calls on `definition`, and maps each handle here to its copy there."""
        copies: dict[Val, Val] = {}

        def copy(value: Any) -> Any:
            if isinstance(value, list):
                return [copy(item) for item in value]
            return copies[value] if isinstance(value, Val) else value

        for call in self.calls:
            named = {key: copy(value) for key, value in call.kwargs.items()}
            with located_at(call.location):
                result = attrgetter(call.target)(definition)(*copy(call.args), **named)
            copies.update(zip(call.outputs(), handles_in(result)))
        return copies


class RecordedOps:
    """Stands in for an object whose public methods are ops."""

    def __init__(self, ops: object, recording: Recording) -> None:
        self._ops, self._recording = ops, recording

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._ops, name)
        if isinstance(found, SimpleNamespace):  # the ops of another package
            members = vars(found).items()
            return SimpleNamespace(**{op: self._recorded(f"{name}.{op}", f) for op, f in members})
        return self._recorded(name, found)

    def _recorded(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def op(*args: Any, **kwargs: Any) -> Any:
            state = vars(self._ops).copy()
            try:
                return self._recording.call(f"ops.{name}", function, *args, **kwargs)
            except BaseException:
                self._ops.__dict__ = state  # it may name values that were taken back
                raise

        op.__name__, op.__doc__ = name, function.__doc__
        return op

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._ops) if not name.startswith("_")]


def _plain(value: Any, op: str) -> Any:
    """A private copy of an argument, made only of values that `repr` can spell."""
    if value is None or isinstance(value, Val | DataType):
        return value
    if isinstance(value, np.generic):
        value = value.item()
    for literal_type in _LITERAL_TYPES:
        if isinstance(value, literal_type):
            return literal_type(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(item, op) for item in value]
    if isinstance(value, Mapping) and op == "reorder":
        return {_plain(key, op): _plain(item, op) for key, item in value.items()}
    raise TypeError(
        f"{op}: expected handles of this definition, numbers or lists of them, "
        f"got {type(value).__module__}.{type(value).__name__}"
    )


def handles_in(value: object) -> Iterator[Val]:
    if isinstance(value, Val):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from handles_in(item)
