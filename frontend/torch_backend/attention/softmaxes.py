"""A softmax and its gradient, perhaps with a sink: one more score, whose weight is thrown away.

softmax(cat([scores, sink], -1), -1)[..., :-1]
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fuser.frontend.torch_backend.aten.rules import overloads
from fuser.frontend.torch_backend.attention.nodes import COPIES, is_size, operand, shape_of
from fuser.frontend.torch_backend.graphs.nodes import hint, op_name, value_of

_PLAIN, SAFE_SOFTMAX, _GRADIENT = overloads(
    "_softmax.default _safe_softmax.default _softmax_backward_data.default"
)
SOFTMAXES = _PLAIN, SAFE_SOFTMAX


@dataclass
class Softmax:
    scores: fx.Node
    weights: fx.Node
    dim: int
    is_safe: bool
    """Whether a row that is all minus infinity gets weights of zero."""
    weights_gradient: fx.Node | None = None
    scores_gradient: fx.Node | None = None
    sink: fx.Node | float | None = None
    sink_gradient: fx.Node | None = None
    inside: set[fx.Node] = field(default_factory=set)
    """The nodes that hold the sink too."""

    @staticmethod
    def of(node: fx.Node) -> Softmax | None:
        dim: Any = node.args[1]
        gradients = [user for user in _readers(node) if user.target is _GRADIENT]
        if len(shape_of(node)) < 2 or len(gradients) > 1:
            return None
        found = Softmax(operand(node), node, dim % len(shape_of(node)), node.target is SAFE_SOFTMAX)
        for gradient in gradients:
            found.weights_gradient, found.scores_gradient = operand(gradient), gradient
        return _with_sink(found) or found


def _with_sink(longer: Softmax) -> Softmax | None:
    joined, dim = _source(longer.scores), longer.dim
    if dim != len(shape_of(joined)) - 1 or not (parts := _parts_of(joined)):
        return None
    scores, sink, start = parts
    span = range(start, start + shape_of(scores)[-1])
    kept = [each for each in _readers(longer.weights) if each is not longer.scores_gradient]
    if [*map(_span_of, kept)] != [span] or [*_readers(joined)] != [longer.weights]:
        return None
    found = Softmax(scores, kept[0], dim, longer.is_safe, sink=sink)
    found.inside = {*_copies(joined), *_copies(longer.weights)}
    if longer.weights_gradient and longer.scores_gradient:
        padded, cuts = _source(longer.weights_gradient), [*_readers(longer.scores_gradient)]
        spans = dict(zip(map(_span_of, cuts), cuts))
        found.scores_gradient = spans.pop(span, None)
        found.sink_gradient = spans.pop(
            range(1) if start else range(span.stop, span.stop + 1), None
        )
        is_all = len(cuts) == 1 + bool(found.sink_gradient)
        if op_name(padded) != "aten.slice_backward" or not found.scores_gradient or not is_all:
            return None
        found.weights_gradient = operand(padded)
        found.inside |= {*_copies(padded), *_copies(longer.scores_gradient)}
    return found


def _parts_of(joined: fx.Node) -> tuple[fx.Node, fx.Node | float, int] | None:
    """The scores, the sink, and the column at which the scores start."""
    args: Any = joined.args
    if op_name(joined) == "aten.constant_pad_nd" and list(args[1]) in ([1, 0], [0, 1]):
        return args[0], args[2] if len(args) > 2 else 0, args[1][0]
    if op_name(joined) == "aten.cat" and len(args[0]) == 2:
        for start, (scores, sink) in enumerate((args[0], args[0][::-1])):
            if shape_of(sink)[-1] == 1 and shape_of(scores)[-1] == shape_of(joined)[-1] - 1:
                return scores, sink, start
    return None


def _span_of(cut: fx.Node) -> range | None:
    """The columns that a node keeps, if that is all that it does."""
    args: Any = cut.args
    if op_name(cut) == "aten.constant_pad_nd" and list(args[1]) in ([-1, 0], [0, -1]):
        return range(-args[1][0], shape_of(cut)[-1] - args[1][0])
    if op_name(cut) != "aten.slice" or len(args) != 4:
        return None
    if shape_of(cut)[:-1] != shape_of(args[0])[:-1]:
        return None
    ends = (hint(value_of(end)) if isinstance(end, fx.Node) else end for end in args[2:])
    return range(shape_of(args[0])[-1])[slice(*ends)]


def _source(node: fx.Node) -> fx.Node:
    return _source(operand(node)) if node.target in COPIES else node


def _copies(node: fx.Node) -> Iterator[fx.Node]:
    """Among them the node itself."""
    yield node
    for user in node.users:
        if user.target in COPIES:
            yield from _copies(user)


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    users = (user for each in _copies(node) for user in each.users)
    return (user for user in users if user.target not in COPIES and not is_size(user))
