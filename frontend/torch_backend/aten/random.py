"""Random ops, as a draw of a key from torch's generator and a pure function of that key.

    rand(size)   ->   key = randint([2]); fuser.uniform(key, size)

So a kernel holds no state, and the partitioner may store a dropout mask or compute it again.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, product
from fuser.dialects.fusion.values import Value
from fuser.frontend.torch_backend.aten.results import Decomposition, whole
from fuser.frontend.torch_backend.aten.rules import Result, overloads, rule
from fuser.frontend.torch_backend.graphs.nodes import inverse
from fuser.runtime.common.torch_private import keeping_draws
from fuser.runtime.library.operators import KEY_RANGE, draw_keys
from fuser.runtime.library.philox import philox

_WORD_BITS = 32
_PRECISION = {4: 24, 8: 53}
"""The number of random bits in a fraction, by the item size of its dtype."""

_draws_as_eager: ContextVar[bool] = ContextVar("draws_as_eager", default=False)
_library = torch.library.Library("fuser", "FRAGMENT")  # type: ignore[no-untyped-call]


def define_op(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: Any
) -> None:
    name = _library.define(schema, tags=tags)  # type: ignore[no-untyped-call]
    _library.impl(name, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"fuser::{name}", fake, lib=_library)


def _uniform_in_torch(key: Tensor, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    words, bits = dtype.itemsize // 4, _PRECISION[dtype.itemsize]
    first = torch.arange(math.prod(size), device=key.device) * words
    top = philox(key[0], key[1], first)
    if words == 1:
        top = top >> (_WORD_BITS - bits)
    else:
        low = philox(key[0], key[1], first + 1)
        top = (top << (bits - _WORD_BITS)) | (low >> (2 * _WORD_BITS - bits))
    return (top.to(dtype) * 2.0**-bits).view(size)


# An op's results may share no memory, so this one copies. A plan calls `draw_keys` itself.
define_op(
    "keys(int count, Device device) -> Tensor[]",
    lambda count, device: [key.clone() for key in draw_keys(count, device)],
    lambda count, device: [torch.empty(2, dtype=torch.int64, device=device) for _ in range(count)],
    torch.Tag.nondeterministic_seeded,
)
define_op(
    "uniform(Tensor key, SymInt[] size, ScalarType dtype) -> Tensor",
    _uniform_in_torch,
    lambda key, size, dtype: key.new_empty(size, dtype=dtype),
)


@rule("fuser::uniform")
def _uniform(out: Result, key: Value, _: object) -> Value:
    """Fractions in [0, 1), of float32 or float64."""
    seed, offset = (key.narrow(0, start, ONE).reshape(()) for start in (ZERO, ONE))
    words, bits = out.dtype.itemsize // 4, _PRECISION[out.dtype.itemsize]
    # As slices of an iota, the places are known to be neighbours, which share Philox's rounds.
    count = product(out.shape)
    places = out.body.iota(count * words)
    drawn, *low = (
        seed.philox(offset, places.narrow(0, start, count, words).reshape(out.shape))
        for start in (ZERO, ONE)[:words]
    )
    if low:
        drawn = drawn.bitwise_left_shift(_WORD_BITS) | low[0]
    top = drawn.logical_right_shift(_WORD_BITS * words - bits)
    return out.of(top.to(DType.i32) if words == 1 else top) * 2.0**-bits


def share_random_keys(graph: Graph) -> None:
    """Draws all keys of a device in one call, at the start. No key is then drawn again for the
    backward pass, so a checkpointed dropout repeats its mask."""
    draws: dict[torch.device, dict[Node, None]] = {}
    for node in graph.find_nodes(op="call_function", target=torch.ops.fuser.uniform.default):
        if (key := node.args[0]).target is torch.ops.aten.randint.low:
            draws.setdefault(key.meta["val"].device, {})[key] = None
    for device, keys in draws.items():
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            shared = graph.call_function(torch.ops.fuser.keys.default, (len(keys), device))
            shared.meta["val"] = [key.meta["val"] for key in keys]
            items = [graph.call_function(operator.getitem, (shared, i)) for i in range(len(keys))]
        for key, item in zip(keys, items):
            item.meta["val"] = key.meta["val"]
            key.replace_all_uses_with(item)
            graph.erase_node(key)


def _fractions(size: Sequence[int], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    key = torch.randint(*KEY_RANGE, (2,), device=device)
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    fractions: Tensor = torch.ops.fuser.uniform(key, size, wide)
    return fractions


def _fractions_like(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Draws in the memory order of `x`, so that the elements of a vector share a Philox block."""
    order = list(x.dim_order())
    fractions = _fractions([x.shape[dim] for dim in order], dtype, x.device)
    if order == sorted(order):
        return fractions
    return fractions.permute(inverse(order))


def _between(fractions: Tensor, dtype: torch.dtype, low: float = 0, high: float = 1) -> Tensor:
    if (low, high) == (0, 1) and dtype is fractions.dtype:
        return fractions
    # Rounding may reach the upper end, which is not part of the range.
    values = (fractions * (high - low) + low).to(dtype)
    return values.masked_fill(values == high, low)


def _gaussian(fractions: Tensor) -> Tensor:
    """Inverts the distribution function, at the middle of each fraction's step. That needs half as
    many random bits as the Box-Muller transform, of which an element could use only one result."""
    half_step = torch.finfo(fractions.dtype).eps / 2
    return (fractions * 2 - (1 - half_step)).erfinv() * math.sqrt(2)


def _factory(make: Callable[[Tensor, torch.dtype], Tensor]) -> Callable[..., Any]:
    """The decomposition of `rand` and `rand_like`, or of `randn` and `randn_like`."""

    def decompose(
        model: Tensor | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        layout: torch.layout | None = None,
        pin_memory: bool | None = None,
        memory_format: torch.memory_format | None = None,
    ) -> Any:
        if pin_memory or layout not in (None, torch.strided):
            return NotImplemented
        if isinstance(model, Tensor):
            like = torch.empty_like(model, dtype=dtype, device=device, memory_format=memory_format)
        else:
            like = torch.empty(model, dtype=dtype, device=device)
        if not like.is_floating_point():
            return NotImplemented
        return make(_fractions_like(like, like.dtype), like.dtype)

    return decompose


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    is_kept = _fractions_like(x) >= p
    return _dropout_backward(x, is_kept, 0.0 if p == 1 else 1 / (1 - p)), is_kept


def _dropout_backward(grad: Tensor, is_kept: Tensor, scale: float) -> Tensor:
    return grad * is_kept * scale


def _is_descending(low: object, high: object) -> bool:
    """An op with such a parameter stays with ATen, which raises torch's error."""
    return isinstance(low, int | float) and isinstance(high, int | float) and not low <= high


def _bernoulli(x: Tensor, p: Tensor | float | None = None, *, generator: object = None) -> Any:
    if generator is not None or _is_descending(0, p) or _is_descending(p, 1):
        return NotImplemented
    return (_fractions_like(x) < (x if p is None else p)).to(x.dtype)


def _uniform_like(x: Tensor, low: float = 0, high: float = 1, *, generator: object = None) -> Any:
    if generator is not None or not x.is_floating_point() or _is_descending(low, high):
        return NotImplemented
    return _between(_fractions_like(x, x.dtype), x.dtype, low, high)


def _normal_like(x: Tensor, mean: float = 0, std: float = 1, *, generator: object = None) -> Any:
    if generator is not None or not x.is_floating_point() or _is_descending(0, std):
        return NotImplemented
    standard = _gaussian(_fractions_like(x, x.dtype))
    return (standard * std + mean).to(x.dtype)


@contextmanager
def drawing_as_eager(is_on: bool) -> Iterator[None]:
    """While it is on, tracing leaves the random ops to ATen."""
    token = _draws_as_eager.set(is_on)
    try:
        with keeping_draws(is_on):
            yield
    finally:
        _draws_as_eager.reset(token)


def unless_eager(name: str, decomposition: Decomposition) -> Decomposition:
    as_it_is = whole(*overloads(name))

    def decompose(*args: Any, **kwargs: Any) -> Any:
        return (as_it_is if _draws_as_eager.get() else decomposition)(*args, **kwargs)

    return decompose


_DRAWS: dict[str, Decomposition] = {
    "rand.default rand_like.default": _factory(_between),
    "randn.default randn_like.default": _factory(
        lambda fractions, dtype: _gaussian(fractions).to(dtype)
    ),
    "native_dropout.default": _dropout,
    "bernoulli.default bernoulli.p bernoulli.Tensor": _bernoulli,
    "uniform.default": _uniform_like,
    "normal_functional.default": _normal_like,
}
RANDOM_DECOMPOSITIONS: dict[str, Decomposition] = {
    "native_dropout_backward.default": _dropout_backward,
    **{name: unless_eager(name, each) for names, each in _DRAWS.items() for name in names.split()},
}
