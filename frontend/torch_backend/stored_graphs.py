"""The ATen graphs in an entry of AOTAutograd's cache.

An entry holds them as they were traced and partitioned, and a later process translates them again.
So the rules and passes of other packages are no part of it, and plans have their own cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import fx

from fuser.frontend.torch_backend.graphs.nodes import hint, is_dense, value_of
from fuser.frontend.torch_backend.runner import Boxed
from fuser.frontend.torch_backend.version_checks import VersionCheck
from fuser.runtime.common import torch_caches, torch_graphs, torch_private
from fuser.runtime.common.diagnostics import trace, traced
from fuser.runtime.compile.identity import digest

Compile = Callable[[fx.GraphModule, str, Sequence[VersionCheck]], Boxed]
"""Takes a graph, its kind, and the checks that go with a backward graph."""

_METADATA = "val", "stack_trace", "custom"  # all that is read after partitioning
_compile: ContextVar[Compile] = ContextVar("compile")
_OutputCode: Any = torch_caches.output_code_class()


@dataclass(frozen=True)
class StoredGraph:
    pickled: bytes
    examples: str
    """A digest of its example values, since torch does not promise to restore them exactly."""
    kind: str
    checks: tuple[VersionCheck, ...]

    @classmethod
    def of(cls, module: fx.GraphModule, kind: str, checks: Sequence[VersionCheck]) -> Self | None:
        """None if the graph holds something that cannot be stored."""
        try:
            pickled = torch_graphs.pickle_graph(module, _METADATA)
        except Exception as error:
            trace(f"the {kind} graph cannot be stored: {error!r}")
            return None
        return cls(pickled, _digest_of_examples(module), kind, tuple(checks))

    def restore(self) -> fx.GraphModule:
        with traced(f"reading the {self.kind} graph"):
            module = torch_graphs.unpickle_graph(self.pickled)
            if _digest_of_examples(module) != self.examples:
                raise ValueError(f"torch did not restore the layouts of the {self.kind} graph")
        return module


class CompiledGraph(_OutputCode):  # type: ignore[misc]
    """What AOTAutograd calls, stores and loads. It has named the members."""

    _time_taken_ns = 0

    def __init__(self, run: Boxed, stored: StoredGraph | None) -> None:
        self._run, self.stored = run, stored
        torch_private.boxed(self)

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        return self._run(args)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledGraph, (None, self.stored)

    def prepare_for_serialization(self) -> None:
        if self.stored is None:
            raise torch_caches.cache_bypass("fuser cannot store a graph; FUSER_TRACE=1 says why")

    def post_compile(self, *_: object) -> None:
        assert self.stored is not None
        self._run = _compile.get()(self.stored.restore(), self.stored.kind, self.stored.checks)


@contextmanager
def compiling_with(compile_graph: Compile) -> Iterator[None]:
    """In it, the graphs that AOTAutograd loads go to `compile_graph`."""
    token = _compile.set(compile_graph)
    try:
        yield
    finally:
        _compile.reset(token)


def _digest_of_examples(module: fx.GraphModule) -> str:
    storages: dict[int, int] = {}

    def describe(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [*map(describe, x)]
        if not is_dense(x):
            return type(x) if isinstance(x, torch.Tensor) else x
        storage = storages.setdefault(torch_private.storage_key(x), len(storages))
        layout = x.shape, x.stride(), x.storage_offset(), hint(x.untyped_storage().nbytes())
        return x.dtype, x.device, x.is_conj(), x.is_neg(), storage, layout

    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return digest(repr([describe(value_of(node)) for graph in graphs for node in graph.nodes]))
