"""Decides which nodes stay with ATen, by trying to translate each on its own."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from xdsl.utils.exceptions import VerifyException

from fuser.frontend.torch_backend.aten.nodes import examples_of, is_view, producer_of
from fuser.frontend.torch_backend.aten.rules import RULES, Untranslatable
from fuser.frontend.torch_backend.aten.translation import Translation
from fuser.frontend.torch_backend.nodes import is_dense, tensors_of

_MAX_OBJECTIONS = 4096
_objections: dict[Hashable, str | None] = {}
"""A model's layers ask the same questions."""


def objection(node: Node) -> str | None:
    """Why `node` stays with ATen, or None if it can be translated."""
    node = producer_of(node)
    if node.op != "call_function" or node.target not in RULES:
        return "no translation for this op"
    if not is_view(node) and _is_addressed(node) and not all(map(_fills_storage, tensors_of(node))):
        return "as_strided reads the storage around its result"
    key = node.target, repr(map_arg((node, node.args, node.kwargs), _describe))
    if key not in _objections:
        if len(_objections) >= _MAX_OBJECTIONS:
            _objections.clear()
        _objections[key] = _try_translating(node)
    return _objections[key]


def _try_translating(node: Node) -> str | None:
    try:
        translation = Translation(node.all_input_nodes, [node], ())
        for op in translation.body.block.ops:
            op.verify_()
        for example in () if is_view(node) else tensors_of(node):
            translation.declare(example)
    except (Untranslatable, VerifyException) as error:
        return str(error)
    except Exception:
        return None  # a fault in a rule, which the backend reports when the region meets it again
    return None


def _is_addressed(node: Node) -> bool:
    return any(
        str(user.target).startswith("aten.as_strided") or (is_view(user) and _is_addressed(user))
        for user in node.users
    )


def _fills_storage(example: torch.Tensor) -> bool:
    """`copy` and the `_scatter` ops keep the gaps and the offset of their first operand."""
    return statically_known_true(
        example.numel() * example.itemsize == example.untyped_storage().nbytes()
    )


def _describe(node: Node) -> list[Any]:
    """All that a translation may ask about the node's value."""

    def describe(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return type(x), x
        if not is_dense(x):
            return "not dense"
        return x.dtype, x.device, x.shape, x.stride(), x.is_conj(), x.is_neg()

    return [describe(example) for example in examples_of(node)]
