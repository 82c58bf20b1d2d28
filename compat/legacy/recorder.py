"""Passes the calls of a legacy definition on to a current one, its core."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from fuser.compat.legacy.cache import REGISTRY
from fuser.compat.legacy.handles import Tensor, Vector, unwrap, wrap
from fuser.compat.legacy.spellings import Spellings
from fuser.frontend.definition import FusionDefinition


class Recorder:
    """The state of a legacy `FusionDefinition`."""

    def __init__(self, max_length: int, is_early: bool) -> None:
        self.ops = LegacyOps(self)
        self.id: int | None = None
        """A finished definition has an id in the `FusionCache`."""
        self._max_length, self._is_early = max_length, is_early
        self.start()

    def start(self, core: FusionDefinition | None = None) -> None:
        self.core = core or FusionDefinition()
        self.spellings = Spellings(self.core, self._is_early)
        self.length = 0

    def finish(self) -> None:
        self.id = REGISTRY.register(self.core)

    def define(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function of the core, with legacy handles as arguments and results."""
        if self.id is not None:
            raise RuntimeError("the definition is finished; start a new FusionDefinition")
        if self.length >= self._max_length:
            raise RuntimeError(
                f"the definition has over {self._max_length} calls; raise max_length"
            )
        result = function(*unwrap(args), **{key: unwrap(value) for key, value in kwargs.items()})
        self.length += 1
        return wrap(self.ops, result)


class LegacyOps:
    """`fd.ops`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._recorder.define, self._recorder.spellings.op(name))

    def __dir__(self) -> list[str]:
        return [*dir(self._recorder.core.ops), "view"]

    def shape(self, arg: Tensor) -> Vector:
        return Vector(self, unwrap(self.__getattr__("shape")(arg)))
