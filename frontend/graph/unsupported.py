"""Names of nvFuser's interface that exist here only to say that they are not supported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


def refusal(name: str, remedy: str) -> NotImplementedError:
    return NotImplementedError(f"{name} is not supported: {remedy}")


def refused_function(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise refusal(name, remedy)

    refuse.__name__ = name.rpartition(".")[2]
    refuse.__doc__ = f"Not supported: {remedy}."
    return refuse


def refused_class(name: str, remedy: str) -> type[Any]:
    """A class that serves in annotations and `isinstance`, and cannot be instantiated."""
    refuse = refused_function(name, remedy)
    return type(refuse.__name__, (), {"__init__": refuse, "__doc__": refuse.__doc__})


class RefusedNamespace:
    """Every function in it is refused when it is called."""

    def __init__(self, name: str, remedy: str) -> None:
        self._name, self._remedy = name, remedy

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)
        return refused_function(f"{self._name}.{name}", self._remedy)
