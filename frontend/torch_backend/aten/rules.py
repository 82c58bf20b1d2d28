"""The table of rules, each of which writes one ATen op in the `fusion` dialect.

A rule takes the `Result` that torch inferred, and then the op's arguments in the order of its
schema, without those in `SETTLED`. Tensors come as `Value`s and `SymInt`s as `Expr`s. It may return
a value of a wider dtype, or one that only broadcasts to the result's shape.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import Shape
from fuser.dialects.fusion.values import Body, Operand, Value
from fuser.runtime.common.torch_private import OpOverload, has_own_kernel, schema_of

SETTLED = frozenset(
    "dtype layout device pin_memory memory_format non_blocking implicit sparse_grad".split()  # noqa: SIM905
)
"""No rule takes these arguments, since the result's type already shows their effect."""


class Untranslatable(ValueError):
    """Says why a node stays with ATen."""


@dataclass(frozen=True)
class Result:
    """The dtype and shape of an op's first tensor, and the shapes of all."""

    body: Body
    dtype: DType
    shape: Shape
    shapes: Sequence[Shape | None]
    examples: Sequence[Any] = ()
    """The traced values of the op's operands, whose layouts a rule may ask about."""

    def of(self, operand: Operand) -> Value:
        return self.body.value(operand, self.dtype)


Formula = Callable[..., Value | Sequence[Value | None]]
Objection = Callable[[Node], str | None]
AnyFormula = TypeVar("AnyFormula", bound=Formula)


class Rule(NamedTuple):
    formula: Formula
    takes_complex: bool
    objection: Objection | None = None
    """For an op that is worth fusing only in some places: why not at this node."""


RULES: dict[OpOverload, Rule] = {}
REGISTERED: set[OpOverload] = set()
"""The ops whose rule comes from another package."""


def rule(
    names: str, takes_complex: bool = False, objection: Objection | None = None
) -> Callable[[AnyFormula], AnyFormula]:
    def register(formula: AnyFormula) -> AnyFormula:
        RULES.update(dict.fromkeys(overloads(names), Rule(formula, takes_complex, objection)))
        return formula

    return register


def overloads(names: str) -> list[OpOverload]:
    """`add` stands for each overload that works on tensors and changes none, `add.Tensor` for one,
    and `prims::iota` for an op outside ATen. What this version of torch lacks is left out."""
    found: list[OpOverload] = []
    for name in names.split():
        namespace, _, name = name.rpartition("::")
        name, _, chosen = name.partition(".")
        packet: Any = getattr(getattr(torch.ops, namespace or "aten"), name, None)
        for each in packet.overloads() if packet else ():
            if each == chosen or (not chosen and _is_functional(getattr(packet, each))):
                found.append(getattr(packet, each))
    return found


def _is_functional(op: OpOverload) -> bool:
    return not schema_of(op).is_mutable and has_own_kernel(op)


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise Untranslatable(reason)
