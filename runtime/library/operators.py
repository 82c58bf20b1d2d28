"""What the name of a `fusion.opaque` stands for: an op of torch's, or one of a few functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.dialects.fusion.arguments import Argument, Device, TorchConstant
from fuser.runtime.common import torch_private
from fuser.runtime.common.torch_private import HigherOrderOperator, OpOverload
from fuser.runtime.library import streams

Body = Callable[..., Sequence[Any]]

KEY_RANGE = -(2**63), 2**63 - 1


def draw_keys(count: int, device: torch.device) -> Sequence[torch.Tensor]:
    """The keys of a graph's random ops, from one kernel. They share its result's memory."""
    return torch.randint(*KEY_RANGE, (count, 2), device=device).unbind()


def _cond(is_true: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if is_true else if_false)(*operands)


_OF_NUMBERS = {
    operator: "abs add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg not_ or_ pos pow "
    "rshift sub truediv xor",
    math: "ceil floor pow sqrt trunc",
    torch: "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum",
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "call": operator.call,
    "identity": lambda value: value,
    "stream.enter": streams.enter_stream,
    "stream.leave": torch.accelerator.set_stream,
    **{
        f"{module.__name__}.{name}": getattr(module, name)
        for module, names in _OF_NUMBERS.items()
        for name in names.split()
    },
}
# These take the op's own arguments, and skip the boxing and dispatching that `torch.ops` does.
_SHORT_CUTS: dict[str, Callable[..., Any]] = {
    "aten.addmm.default": torch.addmm,
    "aten.baddbmm.default": torch.baddbmm,
    "aten.bmm.default": torch.bmm,
    "aten.convolution.default": torch.convolution,
    "aten.embedding.default": torch.embedding,
    "aten.mm.default": torch.mm,
    "aten.sym_size.int": torch.Tensor.size,
    "fuser.keys.default": draw_keys,
    "higher_order.cond": _cond,
    "higher_order.invoke_subgraph": lambda body, name, *operands: body(*operands),
    "streams.record_event.default": streams.record_event,
    "streams.wait_event.default": streams.wait_event,
}
_NAMES = {function: name for name, function in FUNCTIONS.items()}


def name_of(target: object) -> str | None:
    """The name under which `find_operator` gives a function like `target`, if there is one."""
    if isinstance(target, OpOverload):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        name = f"{target.namespace}.{target.__name__}"
        return name if in_torch(name) is target else None
    return _NAMES.get(target) if callable(target) else None


def find_operator(name: str, may_write: bool) -> Callable[..., Any]:
    """Raises `ValueError` unless there is one, and the call admits to the writes of its schema."""
    if function := FUNCTIONS.get(name) or _SHORT_CUTS.get(name):
        return function
    found = in_torch(name)
    if isinstance(found, HigherOrderOperator):
        return found
    if not isinstance(found, OpOverload):
        raise ValueError(f"fusion.opaque: there is no operator {name}; is its library imported?")
    if torch_private.schema_of(found).is_mutable and not may_write:
        raise ValueError(f"fusion.opaque: {name} writes to an operand, so it needs `into`")
    return torch_private.unboxed(found)


def constant_of(argument: Argument) -> object:
    if isinstance(argument, Device):
        return torch.device(argument.name)
    if not isinstance(argument, TorchConstant):
        return argument
    value = getattr(torch, argument.name, None)
    if not isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        raise ValueError(f"fusion.opaque: torch.{argument.name} is no dtype, layout or format")
    return value


def in_torch(name: str) -> object:
    found: object = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    return found
