"""All that an exported file says about its model, apart from the weights' bytes and the plans.

These classes are the format: `encoding` stores them by their names and those of their fields. A
change to one needs a new version, and a reader for the old one.
"""

from __future__ import annotations

from dataclasses import dataclass

from fuser.dialects.common.expr import Expr


@dataclass(frozen=True)
class Leaf:
    """One of the model's `inputs`, or one of its graph's results."""

    position: int


@dataclass(frozen=True)
class Constant:
    value: bool | int | float | str | None


@dataclass(frozen=True)
class Container:
    kind: str
    """One of tuple, list, dict, namedtuple, and record for any other class with named fields."""
    keys: tuple[int | str, ...]
    items: tuple[Leaf | Constant | Container, ...]


Tree = Leaf | Constant | Container


@dataclass(frozen=True)
class TensorInput:
    dtype: str
    device: str
    shape: tuple[Expr, ...]


@dataclass(frozen=True)
class IntegerInput:
    value: Expr


@dataclass(frozen=True)
class Symbol:
    """A dynamic size. Its range includes both ends."""

    name: str
    low: int
    high: int


@dataclass(frozen=True)
class Assumption:
    """Something that tracing took to be true of the symbols. It is wherever `margin >= 0`."""

    margin: Expr
    text: str


@dataclass(frozen=True)
class Interface:
    arguments: Container
    keywords: Container
    inputs: tuple[TensorInput | IntegerInput, ...]
    symbols: tuple[Symbol, ...]
    assumptions: tuple[Assumption, ...]
    results: Leaf | Constant | Container


@dataclass(frozen=True)
class Weight:
    """A view of one of the file's storages. Tied weights have several names."""

    names: tuple[str, ...]
    storage: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Body:
    """An earlier graph, as a function that takes its arguments one by one."""

    graph: int
    is_single: bool
    """Whether it returns its only result, and not a tuple."""


@dataclass(frozen=True)
class Operator:
    """One that is an argument of another."""

    name: str


@dataclass(frozen=True)
class Graph:
    ir: str
    device: str
    matmul: str
    constants: tuple[Weight | Body | Operator, ...]
    """The function takes these after its caller's arguments."""
    operators: tuple[str, ...]
    """Those that its opaque calls name."""


@dataclass(frozen=True)
class Manifest:
    interface: Interface
    storages: tuple[str, ...]
    """The device of each."""
    graphs: tuple[Graph, ...]
    """The last is the model's own. Its arguments are the symbols and then the inputs."""
