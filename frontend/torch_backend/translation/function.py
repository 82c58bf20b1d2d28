"""Writes the function.

Kernels compute with values, and their layouts are for the passes to choose. But a call must get its
operands as eager would give them, and the caller the results. So such a value is pinned to its
traced layout by a `fusion.copy`, and a view of it is a `fusion.alias` with the traced strides.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.expr import ONE, Expr, symbol
from fuser.dialects.common.tensor import OBJECT, Passing, Tensor, TensorType, tensor
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.ops import BoundaryOp, CopyOp
from fuser.dialects.fusion.program import AliasOp, FuncOp, HintOp, ReturnOp
from fuser.dialects.fusion.values import Body, Value
from fuser.frontend.graph.locations import from_stack_trace
from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.aten.application import apply_rule
from fuser.frontend.torch_backend.aten.sizes import Sizes
from fuser.frontend.torch_backend.aten.types import Types
from fuser.frontend.torch_backend.graphs.nodes import attribute_of, is_item, value_of
from fuser.frontend.torch_backend.translation.calls import CallWriter
from fuser.frontend.torch_backend.translation.mutations import Mutation, Mutations
from fuser.frontend.torch_backend.translation.roles import Role, Roles
from fuser.passes.graph.graph_pass import erase_dead_ops
from fuser.runtime.common.torch_private import schema_of, tree_leaves


@dataclass(frozen=True)
class Translated:
    module: ModuleOp
    constants: list[Any]
    """The function takes these after the graph's inputs."""
    nodes: list[fx.Node | None]
    """For each op of the function, the node that it stands for."""


def translate(
    module: fx.GraphModule,
    device: torch.device,
    is_fusible: Callable[[fx.Node], bool],
    is_inference: bool = False,
) -> Translated:
    """`is_fusible` says which nodes have a rule that takes them."""
    return _FunctionWriter(module, device, is_fusible).write(is_inference)


class _FunctionWriter:
    def __init__(
        self, module: fx.GraphModule, device: torch.device, is_fusible: Callable[[fx.Node], bool]
    ) -> None:
        self._module, self._graph = module, module.graph
        self._inputs = self._graph.find_nodes(op="placeholder")
        self._sizes = Sizes(given=[value_of(node) for node in self._inputs])
        self._types = Types(self._sizes, device)
        self._roles = Roles(self._graph, self._sizes, self._types, is_fusible)
        self._mutations = Mutations(self._roles, self._sizes, self._types)
        self._body = Body()
        self._constants: dict[int, tuple[Any, SSAValue]] = {}
        self._values: dict[fx.Node, Any] = {}
        """As rules take them: a `Value`, an expression, or a list of values."""
        self._held: dict[fx.Node, SSAValue] = {}
        """As the host holds them."""
        self._items: dict[fx.Node, Any] = {}
        self._nodes: dict[Operation, fx.Node] = {}

    def write(self, is_inference: bool) -> Translated:
        block = self._body.block
        for node in self._inputs:
            self._define(node, self._argument(value_of(node)))
        *nodes, end = self._graph.nodes
        for node in nodes:
            if node.op != "placeholder":
                self._within(node, self._write_node)
        if is_inference:
            self._return_inputs_for_their_values()
        outputs = self._outputs(end)
        block.add_op(ReturnOp.of(outputs))
        func = FuncOp.get("graph", block, map(tensor, outputs))
        erase_dead_ops(func)
        constants = [value for value, _ in self._constants.values()]
        module = ModuleOp([*self._hints(), func])
        return Translated(module, constants, [*map(self._nodes.get, block.ops)])

    def _hints(self) -> list[HintOp]:
        """A size that depends on data gets general kernels from the start."""
        names = self._sizes.depending_on_data([value_of(node) for node in self._inputs])
        return [HintOp.of(values=[], varying_by=[(name, ONE) for name in names])] if names else []

    def _within(self, node: fx.Node, write: Callable[[fx.Node], None]) -> None:
        """The ops that `write` adds get the node's line."""
        body, outer = self._body, self._body.location
        body.location, last = from_stack_trace(node.stack_trace), body.block.last_op
        write(node)
        op = body.block.last_op
        while op is not None and op is not last:
            self._nodes.setdefault(op, node)
            op = op.prev_op
        body.location = outer

    def _write_node(self, node: fx.Node) -> None:
        match self._roles.of[node]:
            case Role.GIVEN if node.users:
                value = attribute_of(self._module, node)
                self._define(node, self._hold(value, is_typed=isinstance(value, torch.Tensor)))
            case Role.FUSED:
                self._compute(node)
            case Role.UPDATE:
                self._update(node)
            case Role.CALL:
                self._call(node)

    def _argument(self, example: Any) -> SSAValue:
        block, declared = self._body.block, self._types.of(example)
        position = len(block.args)
        if declared.passing is Passing.MEMORY:
            declared = replace(declared, offset=symbol(f"offset{position}"))
        elif isinstance(example, torch.SymInt) and self._sizes.can_express(example):
            declared = replace(
                declared, binds=size if (size := self._sizes(example)).name else None
            )
        argument = block.insert_arg(TensorType(declared), position)
        argument.name_hint = f"in{position}"
        return argument

    def _hold(self, constant: object, is_typed: bool = False) -> SSAValue:
        if id(constant) not in self._constants:
            argument = self._argument(constant if is_typed else None)
            self._constants[id(constant)] = constant, argument
        return self._constants[id(constant)][1]

    def _define(self, node: fx.Node, held: SSAValue) -> None:
        declared, example = tensor(held), value_of(node)
        self._held[node] = held
        if isinstance(example, int | torch.SymInt) and self._sizes.can_express(example):
            self._values[node] = self._sizes(example)
        elif declared is not OBJECT:
            is_scalar = declared.passing is Passing.SCALAR
            self._values[node] = Value(self._body, held, declared.dtype, is_scalar)

    def _add(self, op: Operation) -> list[SSAValue]:
        op.location = self._body.location
        self._body.block.add_op(op)
        return list(op.results)

    def _value(self, node: fx.Node) -> Any:
        """Views are written on first use, since most are read only by calls."""
        if node not in self._values:
            match self._roles.of[node]:
                case Role.SIZE:
                    return self._sizes(value_of(node))
                case Role.VIEW:
                    self._within(node, self._compute)
                case _:
                    self._define(node, self._on_host(node))  # type: ignore[arg-type]
        return self._values[node]

    def _compute(self, node: fx.Node) -> None:
        if is_item(node):
            value = self._value(node.all_input_nodes[0])[node.args[1]]
        else:
            value = apply_rule(node, self._body, self._types, self._value)
        if node in self._roles.awaiting_fence and isinstance(value, Value):
            value = self._body.add(BoundaryOp.get(value.rounded().ssa))
        is_stored = node in self._roles.stored
        # A value with one user stays in f32. Others may be stored between kernels, and so are
        # rounded: that halves their bytes, and all users see what torch's would.
        if isinstance(value, Value) and (is_stored or len(node.users) > 1):
            value = value.rounded()
        self._values[node] = value
        if isinstance(value, Value) and is_stored:
            self._define(node, *self._add(CopyOp.of([value.ssa], [self._layout_of(node)])))

    def _update(self, node: fx.Node) -> None:
        target, source = node.all_input_nodes[0], node.all_input_nodes[-1]
        old = self._held[target]
        new = self._value(source).to(tensor(old).dtype).expand(tensor(old).shape).rounded()
        (updated,) = self._add(UpdateOp.of([old, new.ssa], [tensor(old)]))
        self._held[target] = self._held[node] = updated
        self._forget_aliases(target)

    def _return_inputs_for_their_values(self) -> None:
        """A result that is an input's new value, or a view of it, stands for a view of that input.
        So it needs no memory of its own, as a tensor that is saved for backward would."""
        for node in [node for node, role in self._roles.of.items() if role is Role.UPDATE]:
            source, updated = node.all_input_nodes[-1], self._held[node]
            base, new = self._roles.base(source), value_of(source)
            is_alike = self._types.of(new) == self._types.of(value_of(node))
            is_whole = base is source or aten.fills_storage(new)
            if is_alike and is_whole and self._roles.of[base] is not Role.GIVEN:
                shift = self._sizes(value_of(base).storage_offset() - new.storage_offset())
                offset = tensor(updated).offset + shift
                layout = replace(self._types.of(value_of(base)), offset=offset)
                (self._held[base],) = self._add(AliasOp.of([updated], [layout]))
                self._forget_aliases(base)

    def _forget_aliases(self, node: fx.Node) -> None:
        for user in node.users:
            if self._roles.of.get(user) in _VIEWS:
                self._held.pop(user, None)
                self._forget_aliases(user)

    def _call(self, node: fx.Node) -> None:
        if is_item(node) and (items := self._items.get(node.all_input_nodes[0])) is not None:
            if isinstance(item := items[node.args[1]], list):
                self._items[node] = item
            elif item is not None:
                self._define_in_traced_layout(node, item)
            return
        if mutation := self._mutations.of(node):
            self._mutate(node, mutation)
            return
        example = value_of(node)
        unpacks = isinstance(example, list | tuple) and all(map(is_item, node.users))
        if unpacks:
            results = [
                self._types.of_result(each, node in self._roles.unreliable) for each in example
            ]
        else:
            results = [self._layout_of(node)] if node.users else []
        values = self._add(self._writer().of_node(node, results, unpacks and bool(results)))
        if unpacks:
            self._items[node] = values
        elif values:
            self._define(node, *values)

    def _mutate(self, node: fx.Node, mutation: Mutation) -> None:
        is_wrapped, op = isinstance(mutation.new_values, Sequence), cast(Any, mutation.op)
        examples = value_of(node)[: len(schema_of(op).returns)] if is_wrapped else ()
        results = [self._types.of_result(each, node in self._roles.unreliable) for each in examples]
        old: Any = [self._on_host(each) for each in mutation.overwritten]
        call = self._writer().of_mutation(op, mutation.args, mutation.kwargs, old, results)
        values = self._add(call)

        def new(positions: Any) -> Any:
            if isinstance(positions, Sequence):
                return [*map(new, positions)]
            return None if positions is None else values[len(results) + positions]

        if is_wrapped:  # an op without results counts as returning None
            own = values[: len(results)] if results else [None]
            self._items[node] = [*own, *new(mutation.new_values)]
        elif isinstance(mutation.new_values, Mapping):
            self._items[node] = {name: new(each) for name, each in mutation.new_values.items()}
        else:
            self._define_in_traced_layout(node, new(mutation.new_values))

    def _define_in_traced_layout(self, node: fx.Node, value: SSAValue) -> None:
        """An operand's new value has the operand's layout, and the traced one may be dense."""
        traced = self._layout_of(node)
        if node in self._roles.stored and tensor(value).layout != traced.layout:
            (value,) = self._add(CopyOp.of([value], [traced]))
        self._define(node, value)

    def _writer(self) -> CallWriter:
        return CallWriter(self._on_host, self._hold)

    def _layout_of(self, node: fx.Node) -> Tensor:
        return self._types.of_result(value_of(node), node in self._roles.unreliable)

    def _on_host(self, node: fx.Node) -> SSAValue | Expr:
        if self._roles.of[node] is Role.SIZE:
            return self._sizes(value_of(node))
        if node not in self._held:
            if isinstance(value_of(node), list | tuple):
                raise NotImplementedError(f"{node.name} is a list that is used as a whole")
            self._held[node] = self._alias(node)
        return self._held[node]

    def _alias(self, node: fx.Node) -> SSAValue:
        base = self._roles.base(node)
        view, memory = value_of(node), self._held[base]
        shift = self._sizes(view.storage_offset() - value_of(base).storage_offset())
        layout = replace(self._types.of(view), offset=tensor(memory).offset + shift)
        return self._add(AliasOp.of([memory], [layout]))[0]

    def _outputs(self, end: fx.Node) -> list[SSAValue]:
        """What is no tensor in the device's memory leaves as an object."""
        objects: dict[Any, SSAValue] = {}

        def output(result: Any) -> SSAValue:
            value = self._on_host(result) if isinstance(result, fx.Node) else result
            if isinstance(value, SSAValue) and tensor(value).passing is Passing.MEMORY:
                return value
            if (key := (type(value), value)) not in objects:
                (objects[key],) = self._add(self._writer().of_identity(value, OBJECT))
            return objects[key]

        return [*map(output, tree_leaves(end.args[0]))]


_VIEWS = Role.VIEW, Role.ALIAS
