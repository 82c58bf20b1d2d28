"""What another package needs to add an op, a pass or an ATen rule. See docs/extending.md."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from fuser.dialects.fusion.registered import register_op
from fuser.dialects.fusion.values import Value, where
from fuser.passes.extensions.expand_ops import replace
from fuser.passes.extensions.registry import register_pass
from fuser.passes.graph.graph_pass import GraphPass, apply_patterns, forward

__all__ = [
    "GraphPass",
    "Value",
    "apply_patterns",
    "forward",
    "register_aten_rule",
    "register_op",
    "register_pass",
    "replace",
    "where",
]

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def register_aten_rule(op: Any) -> Callable[[_Rule], _Rule]:
    """Has `torch.compile` translate the overload `op` by the decorated rule."""
    # Only this function needs torch, without which `fuser-opt` starts much sooner.
    from fuser.frontend.torch_backend.aten.registered import register_rule

    return register_rule(op)
