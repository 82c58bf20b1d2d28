"""Applies its rule to an FX node."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from fuser.dialects.common.expr import Expr, as_expr
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.values import Body, Value, compute_type
from fuser.frontend.torch_backend.aten.nodes import examples_of
from fuser.frontend.torch_backend.aten.rules import (
    RULES,
    SETTLED,
    Result,
    Untranslatable,
    refuse_if,
)
from fuser.frontend.torch_backend.aten.types import Types
from fuser.runtime.common.torch_private import OpOverload, schema_of


def apply_rule(
    node: Node, body: Body, types: Types, value_of: Callable[[Node], Any]
) -> Value | list[Value | None] | None:
    """Adds the node's ops to `body`. Raises `Untranslatable` if no rule takes it."""
    op, examples = node.target, examples_of(node)
    if not isinstance(op, OpOverload) or op not in RULES:
        raise Untranslatable(f"no translation for {op}")
    results = [types.declare(each) if isinstance(each, torch.Tensor) else None for each in examples]
    first = next(filter(None, results), None)
    if first is None:
        raise Untranslatable("the result is no tensor")
    values: Any = [None] * len(results)
    if not all(result.is_empty for result in results if result):
        shapes = [each.shape if each else None for each in results]
        operands = [each.meta.get("val") for each in node.args if isinstance(each, Node)]
        out = Result(body, first.dtype, first.shape, shapes, operands)
        values = RULES[op].formula(out, *_arguments(node, op, value_of))
    values = [values] if isinstance(values, Value) else values
    fitted = [_fit(body, value, each) if each else None for value, each in zip(values, results)]
    return fitted if examples is node.meta["val"] else fitted[0]


def _fit(body: Body, value: Value | None, result: Tensor) -> Value:
    if value is None or result.is_empty:
        value = body.value(0, result.dtype)
    elif value.dtype is compute_type(result.dtype):
        value = replace(value, dtype=result.dtype)
    return value.to(result.dtype).expand(result.shape)


def _arguments(node: Node, op: OpOverload, value_of: Callable[[Node], Any]) -> list[Any]:
    def convert(given: Any, name: str, item: str) -> Any:
        if isinstance(given, list | tuple):
            return [convert(each, name, item) for each in given]
        if isinstance(given, Node):
            value = value_of(given)
            if item not in ("IntType", "BoolType"):
                return value
            refuse_if(not isinstance(value, Expr) or value.constant is None, f"{name} is symbolic")
            return value.constant
        refuse_if(isinstance(given, torch.Generator), "it has a generator of its own")
        return as_expr(given) if item == "SymIntType" and given is not None else given

    arguments = []
    for position, name, default, item in _parameters(op):
        given = node.args[position] if position < len(node.args) else default
        arguments.append(convert(node.kwargs.get(name, given), name, item))
    return arguments


@cache
def _parameters(op: OpOverload) -> list[tuple[int, str, Any, str]]:
    """The position, name, default and kind of items of each argument that a rule takes."""
    parameters = []
    for position, argument in enumerate(schema_of(op).arguments):
        item: Any = argument.real_type
        while isinstance(item, torch.OptionalType | torch.ListType):
            item = item.getElementType()
        if argument.name not in SETTLED:
            parameters.append((position, argument.name, argument.default_value, item.kind()))
    return parameters
