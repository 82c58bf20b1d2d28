"""Raises in backward if an input or a result of forward was overwritten and should not have been.

Autograd checks the versions of the tensors that we save. That misses a tensor that only eager
saves, and a result that shares a saved tensor's memory without sharing its version counter.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from fuser.frontend.torch_backend.autograd_nodes import Observer
from fuser.frontend.torch_backend.graphs.nodes import is_dense
from fuser.frontend.torch_backend.runner import Boxed
from fuser.frontend.torch_backend.unused_outputs import gradient_inputs
from fuser.runtime.common import torch_private
from fuser.runtime.common.torch_private import Port

_KEY = "fuser.watched"  # in the metadata of an autograd node


class VersionCheck(NamedTuple):
    port: Port
    gradients: frozenset[str] | None = None
    """The check applies only if backward is given one of these inputs. None means always."""
    is_borrowed: bool = False
    """We save the tensor and eager does not."""


class _Watched(NamedTuple):
    check: VersionCheck
    counter: Callable[[], Tensor | None]
    """Gives a tensor that has the watched one's version counter."""
    version: int


def version_recorder(checks: Sequence[VersionCheck]) -> Observer:
    borrowed = [check for check in checks if check.is_borrowed]

    def record(node: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
        watched = node.metadata[_KEY] = []
        # Eager checks no versions while there are hooks for saved tensors.
        for check in borrowed if torch_private.has_saved_tensor_hooks() else checks:
            tensor = (args if check.port.is_input else results)[check.port.position]
            if not tensor.is_inference():
                watched.append(_Watched(check, _counter(tensor), torch_private.version(tensor)))

    return record


def checking_versions(backward: Boxed, graph: fx.Graph) -> Boxed:
    """A hook on the node could check too, but compiled autograd would have to trace it."""
    positions = {node.name: position for position, node in gradient_inputs(graph).items()}

    def run(args: list[Any]) -> Sequence[Any]:
        node = torch_private.running_autograd_node()
        for check, counter, version in node.metadata.get(_KEY, ()) if node else ():
            tensor = counter()
            if tensor is not None and torch_private.version(tensor) != version:
                names = positions if check.gradients is None else check.gradients
                # The token that orders effects is traced as a gradient, but is never passed.
                if any(args[positions[name]] is not None for name in names if name in positions):
                    raise RuntimeError(_message(check))
        return backward(args)

    return run


def _counter(tensor: Tensor) -> Callable[[], Tensor | None]:
    """It must not keep the memory alive. A parameter lives on anyway."""
    if type(tensor) is not Tensor or not is_dense(tensor):
        return weakref.ref(tensor)
    empty = tensor.detach()  # it shares the counter, and keeps that when its data is replaced
    empty.data = empty.new_empty(0)
    return lambda: empty


def _message(check: VersionCheck) -> str:
    role = "input" if check.port.is_input else "result"
    message = (
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {role} {check.port.position} of a graph that fuser compiled."
    )
    if check.is_borrowed:
        message += (
            " Eager does not need this tensor, but the compiled backward pass recomputes from it to"
            " save memory. Use an out-of-place operation, or modify it after the backward pass."
        )
    return message
