"""What the example value in an FX node's `meta` tells about the node."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from operator import attrgetter, getitem
from typing import Any

import sympy
import torch
from torch import fx

from fuser.runtime.common.torch_private import OpOverload, schema_of, storage_key
from fuser.runtime.library.operators import FUNCTIONS

FENCE = "fuser.fence"  # in the metadata of a node that was made one
STORED = "fuser.stored"  # in that of a node which backward would have to store if it computed it
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_STREAM_SWITCHES = FUNCTIONS["stream.enter"], FUNCTIONS["stream.leave"]
_UNKNOWN_SIZE = 1024  # stands for a size that depends on data, where bytes are only compared


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def example_of(node: fx.Node) -> Any:
    """In Dynamo's graph, the node's value as it is at the end of the graph."""
    return node.meta.get("example_value")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = value_of(node)
    value = [*value.values()] if isinstance(value, dict) else value  # from a Triton kernel
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


def hint(number: Any) -> Any:
    """The value that a symbol had while the graph was traced. None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def memory_order(x: torch.Tensor) -> list[int]:
    """From the outermost dimension on, by the traced strides."""
    return sorted(range(x.ndim), key=lambda dim: -hint(x.stride(dim)))


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def bytes_of(node: fx.Node) -> int:
    def size_of(tensor: torch.Tensor) -> int:
        strides = tensor.stride() if is_dense(tensor) else [1] * tensor.ndim
        stored = (hint(size) for size, stride in zip(tensor.shape, strides) if hint(stride) != 0)
        sizes = (_UNKNOWN_SIZE if size is None else size for size in stored)
        return int(prod(sizes)) * tensor.dtype.itemsize

    return sum(map(size_of, tensors_of(node)))


def is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def is_static(value: Any) -> bool:
    """Whether `value` is a tensor whose sizes, strides and offset are all numbers."""
    return is_dense(value) and all(
        type(number) is int for number in (*value.shape, *value.stride(), value.storage_offset())
    )


def storages_of(node: fx.Node) -> set[int]:
    """Values that alias each other have a storage in common."""
    return {storage_key(each) for each in tensors_of(node) if is_dense(each)}


def overlaps_itself(value: Any) -> bool:
    """Whether a tensor, or one of a list, is expanded."""
    if isinstance(value, list | tuple):
        return any(map(overlaps_itself, value))
    if not is_dense(value) or 0 not in (strides := [*map(hint, value.stride())]):
        return False
    return any(
        stride == 0 and hint(size) not in (0, 1) for size, stride in zip(value.shape, strides)
    )


def numbers_in(value: Any) -> Iterator[torch.SymInt]:
    """The symbolic integers of an example value: sizes first, and then strides."""
    if isinstance(value, torch.SymInt):
        yield value
    elif is_dense(value):
        yield from numbers_in([*value.shape, *value.stride()])
    elif isinstance(value, list | tuple):
        for item in value:
            if type(item) is not int:
                yield from numbers_in(item)


def expressions_in(value: Any) -> Iterator[sympy.Expr]:
    return (number.node.expr for number in numbers_in(value))


def symbols_of(node: fx.Node) -> set[sympy.Symbol]:
    return {each for expr in expressions_in(value_of(node)) for each in expr.free_symbols}


def attribute_of(module: fx.GraphModule, node: Any) -> Any:
    """What a `get_attr` node names."""
    return attrgetter(str(node.target))(module)


def stream_of(node: fx.Node) -> int | None:
    """Dynamo's number for the stream that the user chose."""
    stream: int | None = node.meta.get("custom", {}).get("stream")
    return stream


def has_single_result(graph: fx.Graph) -> bool:
    """Whether it returns a value by itself, and not in a list or tuple."""
    return not isinstance(graph.output_node().args[0], list | tuple)


def is_item(node: fx.Node) -> bool:
    return node.target is getitem


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def is_fence(node: fx.Node) -> bool:
    """Whether it may have an effect that the graph's edges do not show."""
    if node.meta.get(FENCE):
        return True
    if isinstance(node.target, OpOverload):
        is_for_its_effect = value_of(node) is None and node.target.namespace != "aten"
        return is_mutation(node) or is_for_its_effect
    return op_name(node) == "with_effects" or node.target in _STREAM_SWITCHES


def returns_fresh_memory(node: fx.Node) -> bool:
    """Only ATen's ops are known to keep no reference to an operand or a result."""
    return (
        isinstance(node.target, OpOverload)
        and node.target.namespace == "aten"
        and not is_mutation(node)
    )


def written_arguments(op: OpOverload) -> dict[str, int]:
    """The name and position of each argument that the op's schema declares as written."""
    return {
        formal.name: position
        for position, formal in enumerate(schema_of(op).arguments)
        if formal.alias_info and formal.alias_info.is_write
    }


def mutated_by(node: fx.Node) -> Iterator[fx.Node]:
    if isinstance(node.target, OpOverload) and is_mutation(node):
        for name, position in written_arguments(node.target).items():
            found: list[fx.Node] = []
            fx.map_arg((node.args[position : position + 1], node.kwargs.get(name)), found.append)
            yield from found


def op_name(node: fx.Node) -> str:
    """As in `aten.add`, without the overload."""
    if isinstance(node.target, OpOverload):
        return str(node.target.overloadpacket)
    return str(getattr(node.target, "__name__", node.target))
