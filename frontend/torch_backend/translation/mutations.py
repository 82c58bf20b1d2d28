"""Finds the calls that can overwrite an operand, where the traced graph would work on a clone.

Tracing makes every op functional. `x.index_add_(...)` becomes `index_add`, which clones `x`, and a
custom op that mutates or a Triton kernel gets a wrapper which does too. We call the mutating op
itself and tie its result to the operand, so that `bufferize` copies only where it has to.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.aten.rules import Untranslatable, overloads
from fuser.frontend.torch_backend.aten.sizes import Sizes
from fuser.frontend.torch_backend.aten.types import Types
from fuser.frontend.torch_backend.graphs.nodes import (
    is_item,
    op_name,
    overlaps_itself,
    value_of,
    written_arguments,
)
from fuser.frontend.torch_backend.translation.calls import Overwritten, Window
from fuser.frontend.torch_backend.translation.roles import Role, Roles
from fuser.runtime.common import torch_private
from fuser.runtime.common.torch_private import HigherOrderOperator, OpOverload

# Each of these is a clone of its first operand, followed by its in-place twin.
_CLONING_OPS = frozenset(
    overloads(
        "index_add index_copy index_fill index_put index_reduce masked_scatter put scatter "
        "scatter_add scatter_reduce"
    )
)
_PUTTING_BACK = frozenset(overloads("select_scatter slice_scatter"))
_TRITON = "triton_kernel_wrapper_functional"

NewValues = int | Sequence["NewValues"] | Mapping[str, "NewValues"] | None
"""Positions among the overwritten operands, nested as the traced node gives their new values."""


@dataclass(frozen=True)
class Mutation:
    op: OpOverload | HigherOrderOperator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    """Here and in `args`, an `Overwritten` stands for each tensor that the op writes to."""
    overwritten: Sequence[fx.Node]
    new_values: NewValues
    """A sequence follows the op's own results. A position or a mapping is the node's value."""


class Mutations:
    def __init__(self, roles: Roles, sizes: Sizes, types: Types) -> None:
        self._roles, self._sizes, self._types = roles, sizes, types
        self._towards_inputs = _writes_to_inputs(roles)

    def of(self, node: fx.Node) -> Mutation | None:
        """None if the node has to be called as it is."""
        try:
            mutation = self._mutation_of(node)
        except Untranslatable:
            return None
        if not mutation or not mutation.overwritten:
            return None
        return mutation if all(self._can_write(node, x) for x in mutation.overwritten) else None

    def _mutation_of(self, node: fx.Node) -> Mutation | None:
        if node.target in _CLONING_OPS:
            return self._of_cloning_op(node)
        if op_name(node) == _TRITON and all(map(is_item, node.users)):
            return _of_triton_kernel(node)
        wraps_an_op = node.args and isinstance(node.args[0], OpOverload)
        if wraps_an_op and all(map(is_item, node.users)):
            match op_name(node):
                case "auto_functionalized":
                    return _with_cloned_arguments(node)
                case "auto_functionalized_v2":
                    return self._with_cloned_bases(node)
        return None

    def _of_cloning_op(self, node: fx.Node) -> Mutation | None:
        target, (destination, *args) = node.target, node.args
        assert isinstance(destination, fx.Node)
        old, new = value_of(destination), value_of(node)
        is_input = self._roles.of[self._roles.base(destination)] is Role.GIVEN
        if is_input and node not in self._towards_inputs:  # it needs its clone
            return None
        if self._types.of(old).shape != self._types.of(new).shape:  # it is broadcast first
            return None
        _, name, overload = str(target).split(".")
        twin = getattr(getattr(torch.ops.aten, f"{name}_"), overload)
        return Mutation(twin, [Overwritten(0), *args], node.kwargs, [destination], 0)

    def _with_cloned_bases(self, node: fx.Node) -> Mutation | None:
        """The second form of the wrapper takes whole tensors, and makes the op's views of them."""
        op: Any = node.args[0]
        bases: Any = node.kwargs.get("_all_bases")
        if not bases or not all(isinstance(base, fx.Node) for base in bases):
            return None

        def overwritten(position: int, view: torch.Tensor) -> Overwritten:
            base = value_of(bases[position])
            shape, strides = ([*map(self._sizes, each)] for each in (view.shape, view.stride()))
            shift = self._sizes(view.storage_offset() - base.storage_offset())
            is_whole = shift == 0 and self._types.of(view) == self._types.of(base)
            return Overwritten(position, None if is_whole else Window(shape, strides, shift))

        examples = fx.map_arg(node.kwargs, value_of)
        written = torch_private.mutated_views(op, examples, overwritten)
        names = (formal.name for formal in torch_private.schema_of(op).arguments)
        kwargs = {name: node.kwargs[name] for name in names if name in node.kwargs} | written
        return Mutation(op, (), kwargs, bases, range(len(bases)))

    def _can_write(self, node: fx.Node, operand: fx.Node) -> bool:
        """A copy of a view would keep the gaps between its elements. So a view is written only on
        the way to an input's update, where it needs no copy."""
        example = value_of(operand)
        if not self._types.is_in_memory(example) or overlaps_itself(example):
            return False
        is_whole = self._roles.base(operand) is operand or aten.fills_storage(example)
        return is_whole or node in self._towards_inputs


def _with_cloned_arguments(node: fx.Node) -> Mutation:
    """The first form of the wrapper gives a new value for each argument that the op writes to."""
    op: Any = node.args[0]
    overwritten: list[fx.Node] = []

    def number(operand: fx.Node) -> Any:
        overwritten.append(operand)
        return Overwritten(len(overwritten) - 1)

    written = {name: fx.map_arg(node.kwargs.get(name), number) for name in written_arguments(op)}
    new_values = [_positions(argument) for argument in written.values()]
    return Mutation(op, (), {**node.kwargs, **written}, overwritten, new_values)


def _of_triton_kernel(node: fx.Node) -> Mutation:
    settings: dict[str, Any] = dict(node.kwargs)
    positions = {name: n for n, name in enumerate(settings.pop("tensors_to_clone"))}
    arguments = settings["kwargs"]
    settings["kwargs"] = {**arguments, **{name: Overwritten(n) for name, n in positions.items()}}
    launch = torch.ops.higher_order.triton_kernel_wrapper_mutation
    return Mutation(launch, (), settings, [arguments[name] for name in positions], positions)


def _positions(argument: Any) -> NewValues:
    if isinstance(argument, list | tuple):
        return [*map(_positions, argument)]
    return argument.position if argument else None


def _writes_to_inputs(roles: Roles) -> set[fx.Node]:
    """The nodes between the inputs and their updates, through views and partial writes."""
    pending = [node.all_input_nodes[-1] for node, role in roles.of.items() if role is Role.UPDATE]
    found: set[fx.Node] = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += _older_values(node)
    return found


def _older_values(node: fx.Node) -> Iterator[fx.Node]:
    arguments: Any = ()
    if node.target in _PUTTING_BACK:
        arguments = node.args[:2]
    elif node.target in _CLONING_OPS or aten.is_view(node) or is_item(node):
        arguments = node.args[0]
    elif op_name(node) == "auto_functionalized_v2":
        arguments = node.kwargs.get("_all_bases")
    elif op_name(node) == _TRITON:
        arguments = _of_triton_kernel(node).overwritten
    elif op_name(node) == "auto_functionalized" and isinstance(op := node.args[0], OpOverload):
        arguments = [node.kwargs.get(name) for name in written_arguments(op)]
    return (each for each in torch_private.tree_leaves(arguments) if isinstance(each, fx.Node))
