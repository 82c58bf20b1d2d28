"""The combiner of a scan, which is spelled as Python spells a tuple of formulas.

    a0 * b0, a1 * b0 + b1

That is the linear recurrence `h = b0 * h + b1`. The `a`s are the parts of the earlier state, and
the `b`s those of the later. A call names an elementwise op or `where`, or a dtype to cast to. The
text is parsed, and never evaluated.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from fuser.dialects.common.base import require
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import Tensor, TensorType, tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.elementwise import ELEMENTWISE

T = TypeVar("T")
Number = int | float
# A scan has a copy of its combiner for each element of a thread, and for each step between threads.
MAX_LENGTH = 2000
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_NUMBERS = {"inf": math.inf, "nan": math.nan}


class Combiner:
    """The formulas as ops of rank 0. Raises `VerifyException` if they do not fit the dtypes."""

    def __init__(self, text: str, dtypes: Sequence[DType]) -> None:
        self._block = Block(arg_types=[TensorType(Tensor(dtype)) for dtype in dtypes] * 2)
        self._known: dict[str, SSAValue] = dict(zip(_names(len(dtypes)), self._block.args))
        require(len(text) <= MAX_LENGTH, f"a combiner may have {MAX_LENGTH} characters")
        try:
            tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError) as error:
            raise VerifyException(f"the combiner is no tuple of formulas: {error}") from None
        formulas = tree.elts if isinstance(tree, ast.Tuple) else [tree]
        require(len(formulas) == len(dtypes), f"the combiner needs {len(dtypes)} formulas")
        self._results = [self._as(self._read(each), dtype) for each, dtype in zip(formulas, dtypes)]

    def __call__(self, states: Sequence[T], run: Callable[[Operation, list[T]], T]) -> list[T]:
        """Passes values of any kind through the ops: the earlier state, and then the later."""
        values: dict[SSAValue, T] = dict(zip(self._block.args, states, strict=True))
        for op in self._block.ops:
            values[op.results[0]] = run(op, [values[operand] for operand in op.operands])
        return [values[result] for result in self._results]

    def _read(self, node: ast.expr) -> SSAValue | Number:
        key = ast.unparse(node)
        if key not in self._known:
            if not isinstance(value := self._parse(node), SSAValue):
                return value
            self._known[key] = value
        return self._known[key]

    def _parse(self, node: ast.expr) -> SSAValue | Number:
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name(id=name) if name in _NUMBERS:
                return _NUMBERS[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                value = self._read(operand)
                return self._apply("neg", [value]) if isinstance(value, SSAValue) else -value
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                return self._apply(_OPERATORS[type(operator)], [*map(self._read, (left, right))])
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                return self._apply(name, [*map(self._read, args)])
        raise VerifyException(f"a combiner cannot contain {ast.unparse(node)}")

    def _apply(self, name: str, args: list[SSAValue | Number]) -> SSAValue:
        """A number takes the dtype of the operand beside it."""
        if name in DType.__members__ and len(args) == 1:
            return self._as(args[0], DType[name])
        conditions = [self._as(args.pop(0), DType.i1)] if name == "where" and len(args) == 3 else []
        require(conditions or name in ELEMENTWISE, f"a combiner cannot call {name} like that")
        typed = [tensor(arg).dtype for arg in args if isinstance(arg, SSAValue)]
        require(typed, f"an operand of {name} needs a dtype, as in f32(1.5)")
        values = [arg if isinstance(arg, SSAValue) else self._as(arg, typed[0]) for arg in args]
        op_class = ops.WhereOp if conditions else ops.ELEMENTWISE_OPS[name]
        return self._add(op_class.get(*conditions, *values))

    def _as(self, value: SSAValue | Number, dtype: DType) -> SSAValue:
        if isinstance(value, SSAValue):
            return (
                value if tensor(value).dtype is dtype else self._add(ops.CastOp.get(value, dtype))
            )
        require(dtype.is_float or isinstance(value, int), f"{value} is not a value of {dtype}")
        return self._add(ops.ConstantOp.get(value, dtype))

    def _add(self, op: ops.GraphOp) -> SSAValue:
        op.verify_()
        self._block.add_op(op)
        return op.results[0]


@lru_cache(maxsize=256)
def combiner_of(text: str, dtypes: tuple[DType, ...]) -> Combiner:
    return Combiner(text, dtypes)


def spelled(block: Block, results: Sequence[SSAValue]) -> str | None:
    """The combiner that `block` computes from its arguments. None unless it is pointwise."""
    texts: dict[SSAValue, str] = dict(zip(block.args, _names(len(results))))
    for op in block.ops:
        operands = [texts.get(operand, "") for operand in op.operands]
        if all(operands) and sum(map(len, operands)) < MAX_LENGTH:
            texts[op.results[0]] = _spelled(op, operands)
    formulas = [texts.get(result, "") for result in results]
    text = ", ".join(formulas)
    return text if all(formulas) and len(text) <= MAX_LENGTH else None


def _spelled(op: Operation, operands: Sequence[str]) -> str:
    match op:
        case ops.ConstantOp() if not op.type.dtype.is_complex:
            return f"{op.type.dtype}({op.number})"
        case ops.CastOp():
            return f"{op.type.dtype}({operands[0]})"
        case ops.WhereOp() | ops.ElementwiseOp() if op.name.count(".") == 1:
            return f"{op.name.removeprefix('fusion.')}({', '.join(operands)})"
        case ops.BroadcastOp() if not op.source.rank:
            return operands[0]
    return ""


def _names(count: int) -> list[str]:
    return [f"{side}{part}" for side in "ab" for part in range(count)]
