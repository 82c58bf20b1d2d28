"""A public object shows only its documented members, and keeps all else in one state object.

The rest of the package works on those states, whose attributes are plain. It gets from a public
object to its state with `state_of`, and back with `facade_of`.
"""

from __future__ import annotations

from typing import Any, Generic, TypeVar

S = TypeVar("S")


class Facade(Generic[S]):
    _state: S


F = TypeVar("F", bound=Facade[Any])


def state_of(facade: Facade[S]) -> S:
    return facade._state  # noqa: SLF001


def facade_of(cls: type[F], state: object) -> F:
    """A public object over an existing state. It bypasses the constructor, which is the user's."""
    facade = cls.__new__(cls)
    facade._state = state  # noqa: SLF001
    return facade
