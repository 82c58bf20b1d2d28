"""The rules of other packages. Each takes the place of our own rule or decomposition."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from fuser.frontend.torch_backend.aten.decompose import decompositions
from fuser.frontend.torch_backend.aten.objections import forget_objections
from fuser.frontend.torch_backend.aten.rules import REGISTERED, RULES, Rule, refuse_if
from fuser.runtime.common.torch_private import OpOverload, has_own_kernel, schema_of

_Formula = TypeVar("_Formula", bound=Callable[..., Any])


def register_rule(op: object) -> Callable[[_Formula], _Formula]:
    if not isinstance(op, OpOverload):
        raise TypeError(f"expected an overload, such as torch.ops.aten.mish.default, got {op!r}")
    schema = schema_of(op)
    if any(each.alias_info for each in (*schema.arguments, *schema.returns)):
        raise ValueError(f"{op} writes to or views an operand; a rule can only make new tensors")
    if not has_own_kernel(op):
        raise ValueError(f"torch traces {op} as the ops that it calls; give those a rule")

    def register(formula: _Formula) -> _Formula:
        def translate(*args: Any) -> Any:
            result = formula(*args)
            refuse_if(result is NotImplemented, "its rule declines these arguments")
            return result

        RULES[op] = Rule(translate, takes_complex=False)
        REGISTERED.add(op)
        decompositions.cache_clear()
        forget_objections()
        return formula

    return register
