"""The masks just before a softmax, and which scores they leave.

A mask of finite numbers hides only what lies far below the highest number of its row. A row that it
covers wholly is left whole, and still gives the mean of the values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fuser.frontend.torch_backend.attention.nodes import (
    COPIES,
    Hiding,
    is_tensor,
    number_of,
    operand,
    shape_of,
)
from fuser.frontend.torch_backend.attention.patterns import WrittenOut
from fuser.frontend.torch_backend.graphs.constants import computed
from fuser.frontend.torch_backend.graphs.nodes import is_static, op_name, value_of
from fuser.runtime.common.torch_private import unset_fake_temporarily

# No moderate score makes up for this much, and the lowest number of float16 is lower still.
_OUT_OF_SIGHT = -6e4
# A larger constant is not computed while compiling. Beside its attention, lists cost nothing.
_MAX_CONSTANT = 2**24


class Band(NamedTuple):
    """The least and the greatest distance from a query to a key that it sees."""

    first: int
    last: int

    def applied_to(self, scores: Tensor) -> Tensor:
        distances = _distances(scores)
        is_seen = (distances >= self.first) & (distances <= self.last)
        return torch.where(is_seen, scores, -math.inf)


@dataclass(frozen=True)
class Masks:
    source: fx.Node
    """The scores before them."""
    steps: dict[fx.Node, fx.Node]
    """The nodes that apply them, in order, each with its wide operand."""
    hidings: dict[fx.Node, Hiding]
    """All of them, if they are boolean and give minus infinity."""
    shape: list[int]
    """That of the scores while they were traced."""
    has_moderate_source: bool

    @staticmethod
    def of(found: WrittenOut, is_moderate: Callable[[fx.Node], bool]) -> Masks | None:
        """Only for scores that end in the queries and the keys."""
        assert found.softmax is not None
        scores, shape = found.softmax.scores, shape_of(found.weights)
        has_sides_last = (found.query_dim + 2, found.key_dim + 1) == (len(shape), len(shape))
        steps = dict(reversed([*_steps_to(scores, found.wide)]))
        if not steps or not has_sides_last:
            return None
        hidings = {node: mask for node in steps if (mask := Hiding.of(node, -math.inf))}
        source, are_plain = next(iter(steps.values())), len(hidings) == len(steps)
        return Masks(source, steps, hidings if are_plain else {}, shape, is_moderate(source))

    @property
    def operands(self) -> list[fx.Node]:
        if self.hidings:
            return [each.condition for each in self.hidings.values()]
        pairs = self.steps.items()
        return [each for node, wide in pairs for each in node.all_input_nodes if each is not wide]

    @property
    def key(self) -> Hashable:
        """Equal for the layers that share their masks."""
        steps = (
            (node.target, *(None if each is wide else each for each in node.args))
            for node, wide in self.steps.items()
        )
        return *steps, str(value_of(self.source).shape), self.has_moderate_source

    def seen(self, *operands: Tensor) -> Tensor:
        """False only where the weight is zero."""
        if self.hidings:
            pairs = zip(operands, self.hidings.values())
            return reduce(torch.bitwise_and, (~x if each.hides else x for x, each in pairs))
        level = self._applied_to_zero(operands)
        is_hidden = level == -math.inf
        if self.has_moderate_source:
            is_hidden = is_hidden | (level - level.amax(-1, keepdim=True) <= _OUT_OF_SIGHT)
        return ~is_hidden

    def band(self) -> Band | None:
        """For constants. None unless minus infinity outside some diagonals does just the same."""
        *_, rows, columns = self.shape
        operands_are_static = all(is_static(value_of(each)) for each in self.operands)
        if not operands_are_static or any(math.prod(shape_of(x)[:-2]) > 1 for x in self.operands):
            return None
        if not is_static(value_of(self.source)) or rows * columns > _MAX_CONSTANT:
            return None
        with unset_fake_temporarily():
            operands = computed(self.operands)
            both = self._applied_to_zero(operands), self.seen(*operands)
            level, is_seen = (x.reshape(x.shape[-2:]).expand(rows, columns) for x in both)
            if not (distances := _distances(level)[is_seen]).numel():
                return None
            band = Band(int(distances.min()), int(distances.max()))
            plain = band.applied_to(torch.zeros_like(level))
            return band if torch.equal(torch.where(is_seen, level, -math.inf), plain) else None

    def _applied_to_zero(self, operands: tuple[Tensor, ...]) -> Tensor:
        values = dict(zip(self.operands, operands))
        level = operands[0].new_zeros((1, 1), dtype=torch.float32)
        for node, wide in self.steps.items():
            step: Any = node.target
            level = step(*fx.map_arg(node.args, (values | {wide: level}).__getitem__))
        return level


def _distances(scores: Tensor) -> Tensor:
    rows, columns = (
        torch.arange(size, dtype=torch.int32, device=scores.device) for size in scores.shape[-2:]
    )
    return columns - rows[:, None]


def _steps_to(node: fx.Node, wide: set[fx.Node]) -> Iterator[tuple[fx.Node, fx.Node]]:
    """From the last."""
    while True:
        while node.target in COPIES:
            node = operand(node)
        sources = [each for each in node.all_input_nodes if each in wide]
        if len(sources) != 1 or not _is_mask(node, sources[0]):
            return
        yield node, sources[0]
        node = sources[0]


def _is_mask(node: fx.Node, scores: fx.Node) -> bool:
    """What is added counts as a mask if all the heads share it, and else as a bias."""
    if node.kwargs or not all(map(is_tensor, node.all_input_nodes)):
        return False
    if not value_of(scores).is_floating_point():
        return False
    others = [each for each in node.args if each is not scores]
    if op_name(node) in ("aten.masked_fill", "aten.where"):
        fill = number_of(others[-1])
        return len(others) == 2 and (fill is None or fill <= _OUT_OF_SIGHT)
    if op_name(node) != "aten.add" or len(others) != 1 or not isinstance(others[0], fx.Node):
        return False
    heads, _, keys = [1, 1, 1, *shape_of(others[0])][-3:]
    return bool(Hiding.of(node, -math.inf)) or (heads == 1 and keys > 1)
