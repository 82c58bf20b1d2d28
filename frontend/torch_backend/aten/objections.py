"""Decides which nodes stay with ATen, by trying to translate each on its own."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from xdsl.utils.exceptions import VerifyException

from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Passing, TensorType
from fuser.dialects.fusion.values import Body, Value
from fuser.frontend.torch_backend.aten.application import apply_rule
from fuser.frontend.torch_backend.aten.nodes import device_of, examples_of, is_view, producer_of
from fuser.frontend.torch_backend.aten.rules import RULES, Untranslatable, refuse_if
from fuser.frontend.torch_backend.aten.sizes import Sizes
from fuser.frontend.torch_backend.aten.types import Types
from fuser.frontend.torch_backend.graphs.nodes import is_dense, tensors_of, value_of

_MAX_OBJECTIONS = 4096
_objections: dict[Hashable, str | None] = {}
"""A model's layers ask the same questions."""


def objection(node: Node) -> str | None:
    """Why `node` stays with ATen, or None if it can be translated. Raises a rule's own fault."""
    node = producer_of(node)
    if node.op != "call_function" or node.target not in RULES:
        return "no translation for this op"
    if not is_view(node) and _is_addressed(node) and not all(map(fills_storage, tensors_of(node))):
        return "as_strided reads the storage around its result"
    if (in_context := RULES[node.target].objection) and (reason := in_context(node)):
        return reason
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    key = node.target, is_deterministic, repr(map_arg((node, node.args, node.kwargs), _describe))
    if key not in _objections:
        if len(_objections) >= _MAX_OBJECTIONS:
            _objections.clear()
        _objections[key] = _try_translating(node)
    return _objections[key]


def forget_objections() -> None:
    _objections.clear()


def _try_translating(node: Node) -> str | None:
    try:
        _check_operands(node)
        body, sizes = Body(), Sizes()
        types = Types(sizes, device_of(node))
        operands = {each: _stand_in(each, body, sizes, types) for each in node.all_input_nodes}
        apply_rule(node, body, types, operands.__getitem__)
        for op in body.block.ops:
            op.verify_()
    except (Untranslatable, VerifyException) as error:
        return str(error)
    return None


def _stand_in(node: Node, body: Body, sizes: Sizes, types: Types) -> Value | Expr:
    example = value_of(node)
    if isinstance(example, int | torch.SymInt) and not isinstance(example, bool):
        return sizes(example)
    declared = types.declare(example)
    argument = body.block.insert_arg(TensorType(declared), len(body.block.args))
    return Value(body, argument, declared.dtype, declared.passing is Passing.SCALAR)


def _check_operands(node: Node) -> None:
    results = tensors_of(node)
    refuse_if(not results, "the result is no tensor")
    operands = [example for source in node.all_input_nodes for example in tensors_of(source)]
    refuse_if(node.kwargs.get("pin_memory"), "its result is pinned")
    is_complex = any(example.is_complex() for example in (*operands, *results))
    takes_complex = RULES[node.target].takes_complex  # type: ignore[index]
    refuse_if(is_complex and not takes_complex, "no translation for complex numbers")
    for example in operands:
        is_passed_by_value = example.is_cpu and example.ndim == 0
        is_elsewhere = example.device != results[0].device and not is_passed_by_value
        refuse_if(is_elsewhere, "it copies between devices")


def _is_addressed(node: Node) -> bool:
    return any(
        str(user.target).startswith("aten.as_strided") or (is_view(user) and _is_addressed(user))
        for user in node.users
    )


def fills_storage(example: torch.Tensor) -> bool:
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
