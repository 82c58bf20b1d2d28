"""Finds the autograd node that a call of AOTAutograd's function has made for its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from fuser.runtime.common.torch_private import next_sequence_number, runs_aot_graph, sequence_number

Observer = Callable[[Any, Sequence[Any], Sequence[Any]], None]
"""Takes the node, and the arguments and the results of the call."""


def observed(forward: Callable[..., Any], observers: Sequence[Observer]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        started = next_sequence_number()
        results = forward(*args)
        if (node := _find_node(chain(results, args), started)) is not None:
            for observer in observers:
                observer(node, args, results)
        return results

    return run if observers else forward


def _find_node(values: Iterable[Any], started: int) -> Any:
    """It may be behind the views among the results, or behind the update of an input."""
    for value in values:
        pending = [getattr(value, "grad_fn", None)]
        while pending:
            node = pending.pop()
            if node is not None and sequence_number(node) >= started:
                if runs_aot_graph(node):
                    return node
                pending += (earlier for earlier, _ in node.next_functions)
    return None
