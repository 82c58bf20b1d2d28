"""Lets backward compute every second value of a residual stream again.

    x1 = x0 + gate * branch             x1 = x0 + gate * branch
    y = layer_norm(x1)             ->   y = layer_norm(x1)
    layer_norm_backward(grad, x1)       layer_norm_backward(grad, x0 + gate * branch)

`x0` is saved for its own norm. The branch costs less than `x1` if it is narrower, as under
autocast, and nothing if the gradient of a gate needs it. torch's partitioner saves all of the
stream, since it recomputes nothing that is used on both sides of a product.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from torch.fx import Graph, Node, map_arg

from fuser.frontend.torch_backend.aten.nodes import readers_of, source_of
from fuser.frontend.torch_backend.aten.objections import objection
from fuser.frontend.torch_backend.aten.rules import overloads
from fuser.frontend.torch_backend.graphs.editing import add_node
from fuser.frontend.torch_backend.graphs.nodes import bytes_of, op_name
from fuser.runtime.common.torch_private import assign_to_pass, backward_nodes

_NORMS = overloads("native_layer_norm.default _fused_rms_norm.default")
_ADD, _MUL, _CAST, _CLONE = overloads("add.Tensor mul.Tensor _to_copy.default clone.default")


def save_less_of_residuals(graph: Graph) -> None:
    in_backward = cache(partial(backward_nodes, graph))
    saved: set[Node] = set()
    for norm in [node for node in graph.nodes if node.target in _NORMS]:
        operand = norm.all_input_nodes[0]
        x = operand.all_input_nodes[0] if operand.target is _CAST else operand
        if x.target is _ADD and saved.intersection(x.all_input_nodes):
            steps = _steps_to(x, saved)
            if _is_cheaper(steps, saved, in_backward()):
                again = (user for user in operand.users if op_name(user) == "fuser.normalize_rows")
                _copy_for(in_backward(), [*dict.fromkeys([*steps, operand, *again])])
                continue
        saved.add(x)


def _steps_to(node: Node, saved: set[Node]) -> list[Node]:
    """The ops of the branch that scale, cast or copy it, and then `node`."""
    earlier = (
        source
        for source in node.all_input_nodes
        if source.target in (_MUL, _CAST, _CLONE) and source not in saved and len(source.users) == 1
    )
    return [*(step for source in earlier for step in _steps_to(source, saved)), node]


def _is_cheaper(steps: list[Node], saved: set[Node], backward: set[Node]) -> bool:
    if any(objection(step) or "recompute" in step.meta for step in steps):
        return False
    sources = {source for step in steps for source in step.all_input_nodes} - {*steps, *saved}
    extra = (each for each in sources if backward.isdisjoint(readers_of(source_of(each))))
    return 2 * sum(map(bytes_of, extra)) <= bytes_of(steps[-1])


def _copy_for(backward: set[Node], steps: list[Node]) -> None:
    """The nodes of `backward` that read a step get a copy of it."""
    if not (readers := sorted(backward.intersection(user for n in steps for user in n.users))):
        return
    copies: dict[Node, Node] = {}

    def copied(args: Any) -> Any:
        return map_arg(args, lambda each: copies.get(each, each))

    with readers[0].graph.inserting_before(readers[0]):
        for step in steps:
            copies[step] = add_node(step, step.target, *copied(step.args), **step.kwargs)  # type: ignore[arg-type]
            assign_to_pass(copies[step], is_backward=True)
    for reader in readers:
        reader.args = copied(reader.args)
