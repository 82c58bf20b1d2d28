"""Traces a model with `torch.export`, to a graph of symbols, inputs and weights in that order."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from fuser.frontend.exporting.symbols import Symbols
from fuser.frontend.torch_backend.graphs.nodes import value_of
from fuser.runtime.common import torch_private
from fuser.runtime.exported.interface import is_plain
from fuser.runtime.exported.manifest import (
    Constant,
    Container,
    IntegerInput,
    Interface,
    Leaf,
    TensorInput,
    Tree,
)
from fuser.runtime.exported.weights import name_of_dtype

_WEIGHTS = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR


@dataclass(frozen=True)
class NamedTensor:
    tensor: torch.Tensor
    names: list[str]


class Traced:
    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        dynamic_shapes: Any,
    ) -> None:
        module = model if isinstance(model, torch.nn.Module) else _as_module(model)
        args, kwargs = _with_own_memory((args, dict(kwargs)))
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
        self.module: fx.GraphModule = program.graph_module
        _drop_metadata_checks(self.module)
        self._inputs: list[fx.Node] = []
        self._weights: dict[fx.Node, NamedTensor] = {}
        self._arguments = self._read_inputs(program)
        self._results = self._read_results(program)
        examples = {node.name: value_of(node) for node in self._inputs}
        self.symbols = Symbols(examples, program.range_constraints)
        self._order_placeholders()
        self.module.recompile()

    @property
    def examples(self) -> list[Any]:
        return [value_of(node) for node in self.module.graph.find_nodes(op="placeholder")]

    @property
    def weights(self) -> list[NamedTensor]:
        return list(self._weights.values())

    def interface(self) -> Interface:
        """Complete only once the graph is compiled, which may assume more about the sizes."""
        positional, keywords = self._arguments.items
        assert isinstance(positional, Container) and isinstance(keywords, Container)
        inputs = tuple(self._describe(value_of(node)) for node in self._inputs)
        ranges, assumptions = self.symbols.ranges, self.symbols.assumptions()
        return Interface(positional, keywords, inputs, ranges, assumptions, self._results)

    def _describe(self, example: Any) -> TensorInput | IntegerInput:
        if not isinstance(example, torch.Tensor):
            return IntegerInput(self.symbols.sizes(example))
        shape = tuple(map(self.symbols.sizes, example.shape))
        return TensorInput(name_of_dtype(example.dtype), str(example.device), shape)

    def _read_inputs(self, program: torch.export.ExportedProgram) -> Container:
        graph, state = self.module.graph, {**program.state_dict, **program.constants}
        leaves: list[Tree] = []
        first_with: dict[object, fx.Node] = {}
        specs = program.graph_signature.input_specs
        for node, spec in zip(graph.find_nodes(op="placeholder"), specs, strict=True):
            if spec.kind in _WEIGHTS:
                name = str(spec.target)
                tensor = require_storable(state[name], f"the weight {name}")
                first = first_with.setdefault(_identity(tensor), node)
                self._weights.setdefault(first, NamedTensor(tensor, [])).names.append(name)
                if first is not node:
                    node.replace_all_uses_with(first)
                    graph.erase_node(node)
            elif spec.kind is not InputKind.USER_INPUT:
                raise ValueError(f"cannot export {node.name}, which is no tensor or plain value")
            elif isinstance(spec.arg, ConstantArgument):
                leaves.append(_constant(spec.arg.value))
                for user in list(node.users):
                    _substitute(user, node, spec.arg.value)
                graph.erase_node(node)
            else:
                leaves.append(Leaf(len(self._inputs)))
                self._inputs.append(node)
        for node in [node for node in self._weights if not node.users]:
            del self._weights[node]
            graph.erase_node(node)
        arguments = _tree(program.call_spec.in_spec.unflatten(leaves))
        assert isinstance(arguments, Container)
        return arguments

    def _read_results(self, program: torch.export.ExportedProgram) -> Tree:
        if any(s.kind is not OutputKind.USER_OUTPUT for s in program.graph_signature.output_specs):
            raise ValueError("cannot export a model that assigns to its buffers; use `copy_`")
        end = self.module.graph.output_node()
        results = torch_private.tree_leaves(end.args[0])
        nodes = list(dict.fromkeys(each for each in results if isinstance(each, fx.Node)))
        leaves = [Leaf(nodes.index(x)) if isinstance(x, fx.Node) else _constant(x) for x in results]
        end.args = (tuple(nodes),)
        return _tree(program.call_spec.out_spec.unflatten(leaves))

    def _order_placeholders(self) -> None:
        """A size such as `2 * n` does not bind `n`, so each symbol is an argument of its own."""
        graph = self.module.graph
        body = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(body):
            for number, example in enumerate(self.symbols.examples):
                graph.placeholder(f"symbol_{number}").meta["val"] = example
            for old in (*self._inputs, *self._weights):
                old.replace_all_uses_with(graph.node_copy(old))
                graph.erase_node(old)


def require_storable(value: object, what: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or not is_plain(value):
        raise ValueError(f"cannot export {what}, which is no plain dense tensor")
    if value.device.type not in ("cpu", "cuda"):
        raise ValueError(f"cannot export {what}, which is on the {value.device.type} device")
    return value.detach()


def _as_module(function: Callable[..., Any]) -> torch.nn.Module:
    """`dynamic_shapes` goes by the signature of `forward`, which must be the function's."""
    methods = {"forward": staticmethod(function)}
    module: torch.nn.Module = type("Function", (torch.nn.Module,), methods)()
    return module


def _drop_metadata_checks(module: fx.GraphModule) -> None:
    """`torch.export` asserts the dtype of each tensor that is converted. The checks of the inputs
    imply that, and as a call it would force the tensor into memory."""
    check = torch.ops.aten._assert_tensor_metadata.default  # noqa: SLF001
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=check):
                part.graph.erase_node(node)
            part.recompile()


def _with_own_memory(arguments: Any) -> Any:
    """The file must not depend on where the examples lie, or on the memory that they share."""
    seen: set[int] = set()

    def own(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        key = torch_private.storage_key(require_storable(value, "an argument"))
        is_dense = torch.empty_like(value, device="meta").stride() == value.stride()
        is_own = is_dense and not value.storage_offset() and key not in seen
        seen.add(key)
        return value if is_own and torch_private.view_base(value) is value else value.clone()

    return torch_private.tree_map(own, arguments)


def _identity(tensor: torch.Tensor) -> object:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return torch_private.storage_key(tensor), tensor.dtype, layout


def _substitute(user: fx.Node, node: fx.Node, value: Any) -> None:
    user.args, user.kwargs = fx.map_arg(
        (user.args, user.kwargs), lambda each: value if each is node else each
    )


def _constant(value: Any) -> Constant:
    if value is not None and type(value) not in (bool, int, float, str):
        raise ValueError(f"cannot export an argument or a result of type {type(value).__name__}")
    return Constant(value)


def _tree(value: Any) -> Tree:
    """`value` is a structure of the model's own classes, with our leaves in it."""
    if isinstance(value, Leaf | Constant):
        return value
    if not isinstance(value, Mapping | Sequence) and not dataclasses.is_dataclass(value):
        return _constant(value)
    if isinstance(value, str):
        return Constant(value)
    kind, pairs = _kind_of(value), dict(_fields_of(value))
    if not all(type(key) in (int, str) for key in pairs):
        raise ValueError(f"cannot export a dict with the keys {list(pairs)}; use strings or ints")
    return Container(kind, tuple(pairs), tuple(map(_tree, pairs.values())))


def _kind_of(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        return "record"
    if isinstance(value, tuple):
        return "namedtuple" if hasattr(value, "__match_args__") else "tuple"
    return "dict" if isinstance(value, Mapping) else "list"


def _fields_of(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, Sequence):
        yield from zip(getattr(value, "__match_args__", range(len(value))), value)
    else:
        yield from ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
