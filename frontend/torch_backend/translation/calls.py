"""Writes a node that stays with torch as a `fusion.opaque`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from xdsl.ir import SSAValue

from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Passing, Tensor, tensor
from fuser.dialects.fusion.arguments import (
    Argument,
    Arguments,
    Device,
    Operand,
    Size,
    TorchConstant,
    View,
)
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.graphs.nodes import is_fence, returns_fresh_memory
from fuser.runtime.common.torch_private import HigherOrderOperator, OpOverload
from fuser.runtime.library.operators import name_of


class Window(NamedTuple):
    shape: Sequence[Expr]
    strides: Sequence[Expr]
    shift: Expr


@dataclass(frozen=True)
class Overwritten:
    """An argument that is one of the tensors which a call writes to, or a view of it."""

    position: int
    window: Window | None = None


class CallWriter:
    """For one call. `provide` gives a node's value on the host, and `hold` makes any other object
    an argument of the function."""

    def __init__(
        self, provide: Callable[[fx.Node], SSAValue | Expr], hold: Callable[[object], SSAValue]
    ) -> None:
        self._provide, self._hold = provide, hold
        self._overwritten: list[SSAValue] = []
        """These operands come first. Each has a position of its own, even if two are equal."""
        self._operands: dict[SSAValue, Operand] = {}
        self._sizes: dict[Expr, Size] = {}

    def of_node(self, node: fx.Node, results: Sequence[Tensor], unpacks: bool) -> OpaqueOp:
        name, args = name_of(node.target), node.args
        if node.op == "call_method":
            name, args = "call", (_method(str(node.target)), *args)  # type: ignore[arg-type]
        elif name is None:
            name, args = "call", (node.target, *args)  # type: ignore[arg-type]
        arguments = self._arguments(args, node.kwargs)
        is_fresh = returns_fresh_memory(node) and not aten.is_view(node)
        shares = None if is_fresh else self._in_memory()
        clauses = {"unpacks": unpacks, "shares": shares, "fence": is_fence(node)}
        return self._op(name, arguments, results, **clauses)

    def of_mutation(
        self,
        op: OpOverload | HigherOrderOperator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        overwritten: Sequence[SSAValue],
        results: Sequence[Tensor],
    ) -> OpaqueOp:
        """The new values of `overwritten` follow the op's own `results`."""
        self._overwritten = list(overwritten)
        arguments = self._arguments(args, kwargs)
        return self._op(
            str(name_of(op)),
            arguments,
            [*results, *map(tensor, overwritten)],
            unpacks=len(results) > 1,
            into=range(len(overwritten)),
            shares=None if op.namespace == "aten" else self._in_memory(),
        )

    def of_identity(self, value: object, result: Tensor) -> OpaqueOp:
        """Gives any argument as a value of the IR."""
        arguments = self._arguments([value], {})
        return self._op("identity", arguments, [result], shares=self._in_memory() or None)

    def _op(
        self, name: str, arguments: Arguments, results: Sequence[Tensor], **clauses: Any
    ) -> OpaqueOp:
        sizes = tuple(self._sizes) or None
        operands = [*self._overwritten, *self._operands]
        return OpaqueOp.of(
            operands, results, operator=name, sizes=sizes, arguments=str(arguments), **clauses
        )

    def _in_memory(self) -> tuple[int, ...]:
        """An object may be a tensor too, or hold some."""
        holders = Passing.MEMORY, Passing.OBJECT
        pairs = self._operands.items()
        return tuple(each.position for value, each in pairs if tensor(value).passing in holders)

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        positional = tuple(map(self._argument, args))
        return Arguments(positional, tuple((k, self._argument(v)) for k, v in kwargs.items()))

    def _argument(self, arg: Any) -> Argument:
        if isinstance(arg, fx.Node):
            arg = self._provide(arg)
        match arg:
            case SSAValue():
                position = len(self._overwritten) + len(self._operands)
                return self._operands.setdefault(arg, Operand(position))
            case Overwritten(position, None):
                return Operand(position)
            case Overwritten(position, Window(shape, strides, shift)):
                sizes, steps = ([*map(self._argument, each)] for each in (shape, strides))
                return View(Operand(position), sizes, steps, self._argument(shift))
            case Expr() if arg.constant is not None:
                return arg.constant
            case Expr():
                return self._sizes.setdefault(arg, Size(len(self._sizes)))
            case list():
                return [*map(self._argument, arg)]
            case tuple():
                return tuple(map(self._argument, arg))
            case torch.dtype() | torch.layout() | torch.memory_format():
                return TorchConstant(str(arg).removeprefix("torch."))
            case torch.device():
                return Device(str(arg))
            case dict():
                return {key: self._argument(value) for key, value in arg.items()}
        if arg is None or type(arg) in (bool, int, float, complex, str):
            return arg  # type: ignore[no-any-return]
        return self._argument(self._hold(arg))


def _method(name: str) -> Callable[..., Any]:
    return lambda receiver, *args, **kwargs: getattr(receiver, name)(*args, **kwargs)
