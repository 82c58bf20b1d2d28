"""The tokens with which torch keeps ops that have effects in order. Our fences do that for us."""

from __future__ import annotations

from torch import fx

from fuser.frontend.torch_backend.graphs.nodes import is_item, op_name, value_of


def untype_tokens(graph: fx.Graph) -> None:
    """A token is traced as an empty tensor, but may be None when the graph runs."""
    for node in graph.nodes:
        if op_name(node) == "with_effects":
            node.meta["val"] = (None, *value_of(node)[1:])
            results = (user for user in node.users if is_item(user) and user.args[1] == 0)
            for token in (node.args[0], *results):
                token.meta["val"] = None
