"""What the example value in an FX node's `meta` tells about the node."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_NUMBERS = (*SYMBOLIC, int, float)
_UNKNOWN_SIZE = 1024  # stands for a size that depends on data, where bytes are only compared


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = value_of(node)
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


def hint(number: Any) -> Any:
    """The value that a symbol had while the graph was traced. None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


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
    return {each.untyped_storage()._cdata for each in tensors_of(node) if is_dense(each)}


def kind_of(node: fx.Node) -> str:
    """Equal for values that differ only in their data."""

    def kind(value: Any) -> object:
        if not isinstance(value, torch.Tensor):
            return type(value).__name__, value if isinstance(value, _NUMBERS) else None
        layout = value.stride() if is_dense(value) else value.layout
        return value.dtype, value.device, value.shape, layout, value.is_conj(), value.is_neg()

    value = value_of(node)
    return repr([*map(kind, value)] if isinstance(value, tuple | list) else kind(value))


def is_item(node: fx.Node) -> bool:
    return node.target is getitem


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def mutated_by(node: fx.Node) -> Iterator[fx.Node]:
    if isinstance(node.target, OpOverload) and is_mutation(node):
        for position, formal in enumerate(node.target._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                given = node.args[position : position + 1], node.kwargs.get(formal.name)
                found: list[fx.Node] = []
                fx.map_arg(given, found.append)
                yield from found


def op_name(node: fx.Node) -> str:
    """As in `aten.add`, without the overload."""
    if isinstance(node.target, OpOverload):
        return str(node.target.overloadpacket)
    return str(getattr(node.target, "__name__", node.target))
