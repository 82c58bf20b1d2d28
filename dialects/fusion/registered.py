"""Elementwise ops of other packages. Each is a name for a formula in existing ops."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import wraps

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import Tensor, TensorType
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.elementwise import ELEMENTWISE, float_row
from fuser.dialects.fusion.values import Body, Operand, Value, apply

Formula = Callable[..., Value]

FORMULAS: dict[str, Formula] = {}
"""By the op's name, under which it is also in `ELEMENTWISE` and `ELEMENTWISE_OPS`."""

_NAME = re.compile(r"([a-z]\w*)\.[a-z]\w*", re.ASCII)
_TAKEN = "arith builtin cuda fusion gpu math memref ptx scf sched tile vector"


def register_op(name: str) -> Callable[[Formula], Formula]:
    """Makes the decorated formula the op `name`, and returns a function that applies that op."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if not match:
        raise ValueError(f"an op needs a name like 'package.op', got {name!r}")
    if match[1] in _TAKEN.split():
        raise ValueError(f"{name}: the dialect {match[1]} is fuser's; use your package's name")

    def register(formula: Formula) -> Formula:
        arity = _arity(name, formula)
        _check_elementwise(name, formula, arity)
        row = ELEMENTWISE[name] = float_row(name, arity)
        ops.ELEMENTWISE_OPS[name] = ops.define_elementwise(row, name)
        FORMULAS[name] = formula

        @wraps(formula)
        def call(*operands: Operand) -> Value:
            if len(operands) != arity:
                raise TypeError(f"{name}: expected {arity} operands, got {len(operands)}")
            return apply(name, *operands)

        return call

    return register


def _arity(name: str, formula: Formula) -> int:
    parameters = inspect.signature(formula).parameters.values()
    is_plain = all(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    if not (parameters and is_plain):
        raise TypeError(f"{name}: a formula takes one or more operands, by position, and no more")
    return len(parameters)


def _check_elementwise(name: str, formula: Formula, arity: int) -> None:
    """Tries the formula, so that a mistake shows where it was made."""
    body, type_ = Body(), TensorType(Tensor(DType.f32))
    args = [Value(body, body.block.insert_arg(type_, n), DType.f32) for n in range(arity)]
    if not isinstance(result := formula(*args), Value):
        raise TypeError(f"{name}: the formula must return a Value, got {result!r}")
    for op in body.block.ops:
        if not isinstance(op, ops.PointwiseOp | ops.ConstantOp):
            raise ValueError(f"{name}: the formula must be elementwise, but it uses {op.name}")
        if op.name == name:
            raise ValueError(f"{name}: the formula uses the op that it defines")
        op.verify_()
