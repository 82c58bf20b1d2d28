"""Applies the rules to FX nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Node
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, as_expr, symbol
from fuser.dialects.common.tensor import Passing, Tensor, TensorType
from fuser.dialects.fusion.ops import CopyOp, ViewOp
from fuser.dialects.fusion.program import FuncOp, ReturnOp
from fuser.frontend.definition import FusionDefinition
from fuser.frontend.graph.locations import from_stack_trace
from fuser.frontend.torch_backend.aten.nodes import examples_of, is_view
from fuser.frontend.torch_backend.aten.rules import (
    RULES,
    SETTLED,
    Result,
    Untranslatable,
    refuse_if,
)
from fuser.frontend.torch_backend.aten.sizes import Sizes, expressions_in
from fuser.frontend.torch_backend.aten.values import Body, Value, compute_type
from fuser.frontend.torch_backend.nodes import is_dense, is_item, tensors_of
from fuser.passes.graph.graph_pass import erase_dead_ops
from fuser.runtime.common.torch_types import DTYPES

_SCALAR_TYPES: dict[type, DType] = {
    bool: DType.i1,
    int: DType.i64,
    float: DType.f64,
    torch.SymBool: DType.i1,
    torch.SymInt: DType.i64,
    torch.SymFloat: DType.f64,
}


def unbound_symbols(inputs: Sequence[Node], nodes: Sequence[Node]) -> list[sympy.Symbol]:
    """The symbols that `nodes` need, and that no size or scalar among `inputs` is on its own."""
    given = list(expressions_in([node.meta["val"] for node in inputs], with_strides=False))
    used = list(given)
    for node in nodes:
        used += expressions_in(node.meta.get("val"), with_strides=not is_view(node))
    return sorted({each for expr in used for each in expr.free_symbols} - set(given), key=str)


def translate(
    inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]
) -> FusionDefinition:
    """A definition that computes `outputs`, with the dtypes and strides of their example values.

    `nodes` are in topological order and have no objection. No output is a view.
    """
    module = Translation(inputs, nodes, outputs).module()
    definition = FusionDefinition()
    # As `define_ir`, without parsing what was just printed.
    definition._record("define_ir", lambda _: definition._graph.adopt(module), str(module))
    return definition


class Translation:
    """Raises `Untranslatable` for a node that the rules do not cover."""

    def __init__(
        self, inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]
    ) -> None:
        self.body, self._size = Body(), Sizes()
        self._outputs, self._returned = outputs, set(outputs)
        self._unbound = set(unbound_symbols(inputs, nodes)) if outputs else set()
        is_on_gpu = any(example.is_cuda for node in nodes for example in tensors_of(node))
        self._values: dict[Node, Any] = {node: self._input(node, is_on_gpu) for node in inputs}
        for node in nodes:
            self.body.location = from_stack_trace(node.stack_trace)
            self._values[node] = self._translate(node)

    def module(self) -> ModuleOp:
        block, returned = self.body.block, list[SSAValue]()
        for node in self._outputs:
            value = self._values[node].rounded().ssa
            owner = value.owner
            if owner is block or isinstance(owner, ViewOp) or value in returned:  # it would alias
                value = self.body.add(CopyOp.get(value)).ssa
            returned.append(value)
        block.add_op(ReturnOp.of(returned))
        func = FuncOp.get("fusion", block, [self.declare(n.meta["val"]) for n in self._outputs])
        erase_dead_ops(func)
        return ModuleOp([func])

    def declare(self, example: torch.Tensor) -> Tensor:
        kind, strides = self._type(example), tuple(map(self._size, example.stride()))
        expanded = {d for d, stride in enumerate(strides) if stride == 0 and kind.shape[d] != 1}
        return replace(kind, strides=strides or None, expanded=frozenset(expanded))

    def _type(self, example: torch.Tensor) -> Tensor:
        dtype = DTYPES.get(example.dtype)
        if dtype is None or dtype is DType.u64:
            raise Untranslatable(f"{example.dtype} is not supported")
        refuse_if(not is_dense(example), "a tensor is not dense")
        refuse_if(example.is_conj() or example.is_neg(), "a tensor is lazily conjugated or negated")
        refuse_if(not (example.is_cuda or example.is_cpu), f"a tensor is on {example.device}")
        return Tensor(dtype, tuple(map(self._size, example.shape)))

    def _input(self, node: Node, is_on_gpu: bool) -> Value | Expr:
        example, block = node.meta.get("val"), self.body.block
        position, size = len(block.args), None
        if isinstance(example, torch.Tensor):
            kind = self._type(example)
            if is_on_gpu and example.is_cpu and not kind.rank:
                kind = replace(kind, passing=Passing.HOST)
            else:
                strides = tuple(self._stride(example, position, dim) for dim in range(kind.rank))
                kind = replace(kind, strides=strides or None, offset=symbol(f"offset{position}"))
        elif type(example) in _SCALAR_TYPES:
            kind = Tensor(_SCALAR_TYPES[type(example)], passing=Passing.SCALAR)
            if isinstance(example, int | torch.SymInt) and kind.dtype is DType.i64:
                size = self._size(example)
                kind = replace(kind, binds=size if size.name else None)
        else:
            raise Untranslatable("an operand is neither a tensor nor a number")
        argument = block.insert_arg(TensorType(kind), position)
        argument.name_hint = f"in{position}"
        is_scalar = kind.passing is Passing.SCALAR
        return Value(self.body, argument, kind.dtype, is_scalar) if size is None else size

    def _stride(self, example: torch.Tensor, position: int, dim: int) -> Expr:
        """A library kernel's real strides are not always those that torch inferred, so each is a
        new symbol, unless nothing else binds the one that torch gave it."""
        stride = example.stride(dim)
        if isinstance(stride, torch.SymInt) and stride.node.expr in self._unbound:
            return self._size(stride)
        return symbol(f"stride{position}_{dim}")

    def _translate(self, node: Node) -> Any:
        if is_item(node):
            parent, position = node.args
            assert isinstance(parent, Node)
            return self._round_if_shared(node, self._values[parent][position])
        op, examples = node.target, examples_of(node)
        if not isinstance(op, OpOverload) or op not in RULES:
            raise Untranslatable(f"no translation for {op}")
        kinds = [self._type(each) if isinstance(each, torch.Tensor) else None for each in examples]
        first = next((kind for kind in kinds if kind), None)
        if first is None:
            raise Untranslatable("the result is no tensor")
        _check_operands(node, RULES[op].takes_complex)
        values: Any = [None] * len(kinds)
        if not all(kind.is_empty for kind in kinds if kind):
            shapes = [kind.shape if kind else None for kind in kinds]
            out = Result(self.body, first.dtype, first.shape, shapes)
            values = RULES[op].formula(out, *self._arguments(node, op))
        values = [values] if isinstance(values, Value) else values
        values = [kind and self._fit(value, kind) for value, kind in zip(values, kinds)]
        return values if examples is node.meta["val"] else self._round_if_shared(node, values[0])

    def _fit(self, value: Value | None, kind: Tensor) -> Value:
        if value is None or kind.is_empty:
            value = self.body.value(0, kind.dtype)
        elif value.dtype is compute_type(kind.dtype):
            value = replace(value, dtype=kind.dtype)
        return value.to(kind.dtype).expand(kind.shape)

    def _round_if_shared(self, node: Node, value: Value | None) -> Value | None:
        """A value with one user stays in f32. Others may be stored between kernels, and so are
        rounded: that halves their bytes, and all users see what torch's would."""
        is_shared = len(node.users) > 1 or node in self._returned
        return value.rounded() if value and is_shared else value

    def _arguments(self, node: Node, op: OpOverload) -> list[Any]:
        arguments = []
        for position, name, default, item in _parameters(op):
            given = node.args[position] if position < len(node.args) else default
            arguments.append(self._argument(node.kwargs.get(name, given), name, item))
        return arguments

    def _argument(self, given: Any, name: str, item: str) -> Any:
        if isinstance(given, list | tuple):
            return [self._argument(each, name, item) for each in given]
        if isinstance(given, Node):
            value = self._values[given]
            if item not in ("IntType", "BoolType"):
                return value
            refuse_if(not isinstance(value, Expr) or value.constant is None, f"{name} is symbolic")
            return value.constant
        refuse_if(isinstance(given, torch.Generator), "it has a generator of its own")
        return as_expr(given) if item == "SymIntType" and given is not None else given


@cache
def _parameters(op: OpOverload) -> list[tuple[int, str, Any, str]]:
    """The position, name, default and kind of items of each argument that a rule takes."""
    parameters = []
    for position, argument in enumerate(op._schema.arguments):
        item: Any = argument.real_type
        while isinstance(item, torch.OptionalType | torch.ListType):
            item = item.getElementType()
        if argument.name not in SETTLED:
            parameters.append((position, argument.name, argument.default_value, item.kind()))
    return parameters


def _check_operands(node: Node, takes_complex: bool) -> None:
    results = tensors_of(node)
    operands = [example for source in node.all_input_nodes for example in tensors_of(source)]
    refuse_if(node.kwargs.get("pin_memory"), "its result is pinned")
    is_complex = any(example.is_complex() for example in (*operands, *results))
    refuse_if(is_complex and not takes_complex, "no translation for complex numbers")
    for example in operands:
        is_passed_by_value = example.is_cpu and example.ndim == 0
        refuse_if(
            example.device != results[0].device and not is_passed_by_value,
            "it copies between devices",
        )
