"""nvFuser's description of a layout, by contiguity and stride order, as sizes and strides."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, as_expr
from fuser.dialects.common.tensor import Tensor
from fuser.frontend.graph.graph import RecordedGraph

Contiguity = list[bool | None]


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[Contiguity, list[int]]:
    """The contiguity, outermost in memory first, and each dimension's rank from the innermost."""
    check_strides(sizes, strides)
    moving = iter(sorted((d for d, s in enumerate(strides) if s), key=lambda d: -strides[d]))
    order = [next(moving) if stride else dim for dim, stride in enumerate(strides)]
    ranks = [len(order) - 1 - order.index(dim) for dim in range(len(order))]
    return contiguity_in(order, sizes, strides), ranks


def check_strides(sizes: Sequence[int], strides: Sequence[int]) -> None:
    if len(sizes) != len(strides):
        raise RuntimeError(f"expected {len(sizes)} strides, one for each size, got {len(strides)}")
    if not all(isinstance(number, Integral) for number in (*sizes, *strides)):
        raise TypeError(f"sizes and strides must be ints, got {list(sizes)} and {list(strides)}")
    if any(stride < 0 for stride in strides):
        raise RuntimeError(f"strides cannot be negative, got {list(strides)}")


def contiguity_in(order: Sequence[int], sizes: Sequence[int], strides: Sequence[int]) -> Contiguity:
    """One flag for each dimension of `order`, which starts with the outermost."""
    contiguity: Contiguity = []
    dense = 1
    for dim in reversed(order):
        is_broadcast = sizes[dim] == 1 or strides[dim] == 0
        contiguity.insert(0, None if is_broadcast else strides[dim] == dense)
        dense = dense if is_broadcast else strides[dim] * sizes[dim]
    return contiguity


def memory_order(stride_order: Sequence[int], rank: int, op: str) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    if not stride_order:
        return list(range(rank))
    if not all(isinstance(value, int) for value in stride_order):
        raise TypeError(f"{op}: stride_order must hold ints, got {list(stride_order)}")
    ranks = [value + rank if value < 0 else value for value in stride_order]
    if sorted(ranks) != list(range(rank)):
        raise RuntimeError(
            f"{op}: stride_order must be a permutation of {rank} ranks, got {list(stride_order)}"
        )
    return sorted(range(rank), key=lambda dim: -ranks[dim])


def declare_tensor(
    graph: RecordedGraph,
    dtype: DType,
    shape: Sequence[int],
    contiguity: bool | Sequence[bool | None],
    stride_order: Sequence[int] = (),
) -> Tensor:
    if not isinstance(shape, Sequence) or not isinstance(contiguity, bool | Sequence):
        raise TypeError("define_tensor: expected a list of sizes, and a bool or a list of flags")
    for size in shape:
        if not isinstance(size, int) or abs(size) >= 2**63:
            raise TypeError(f"define_tensor: a size must be an int of 64 bits, got {size!r}")
        if size < -1:
            raise RuntimeError(f"define_tensor: a size must be -1 or more, got {size}")
    order = memory_order(stride_order, len(shape), "define_tensor")
    if isinstance(contiguity, bool):
        contiguity = [None if shape[dim] == 1 else contiguity for dim in order]
    if len(contiguity) != len(shape):
        raise RuntimeError(
            f"define_tensor: expected {len(shape)} contiguity flags, got {len(contiguity)}"
        )
    sizes = [graph.new_size() if size == -1 else as_expr(size) for size in shape]
    strides, expanded, dense = [ZERO] * len(shape), set(), ONE
    for dim, flag in reversed(list(zip(order, contiguity))):
        if shape[dim] == 1:
            if flag is not None:
                raise RuntimeError(
                    f"define_tensor: dimension {dim} has size 1, so its contiguity must be None"
                )
            strides[dim] = dense
        elif flag is None:
            expanded.add(dim)
        else:
            strides[dim] = dense if flag else graph.new_symbol("stride")
            dense = strides[dim] * sizes[dim]
    offset = graph.new_symbol("offset")
    return Tensor(dtype, tuple(sizes), frozenset(expanded), tuple(strides) or None, offset)
