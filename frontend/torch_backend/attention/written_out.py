"""Chooses the attention that is written out and should become chains."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from torch import fx

from fuser.frontend.torch_backend.aten.nodes import readers_of
from fuser.frontend.torch_backend.attention import ops
from fuser.frontend.torch_backend.attention.nodes import (
    BMM,
    Factor,
    factors_of,
    is_size,
    is_tensor,
    numel,
    operand,
    shape_of,
)
from fuser.frontend.torch_backend.attention.patterns import WrittenOut
from fuser.frontend.torch_backend.attention.rewrite import Rewrite
from fuser.frontend.torch_backend.attention.sizes import detach_factories, detach_sizes
from fuser.frontend.torch_backend.attention.softmax_rewrite import KnownMasks, SoftmaxRewrite
from fuser.frontend.torch_backend.attention.softmaxes import SOFTMAXES, Softmax
from fuser.frontend.torch_backend.graphs.nodes import is_dense, value_of
from fuser.passes.chains import worth
from fuser.runtime.common import torch_private
from fuser.runtime.common.devices import device_spec_for


def fuse_written_out(graph: fx.Graph, is_fusible: Callable[[fx.Node], bool], matmul: str) -> None:
    """The softmaxes go first, since each leaves two products fewer to look at."""
    starts = [node for kinds in (SOFTMAXES, [BMM]) for node in graph.nodes if node.target in kinds]
    if not starts:
        return
    detach_factories(graph)
    is_joint = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
    backward = torch_private.backward_nodes(graph) if is_joint else set()
    known: KnownMasks = {}
    for node in starts:
        if node in backward or not node.users or not all(map(_has_elements, node.all_input_nodes)):
            continue
        if node.target is BMM:
            found = WrittenOut.before(node, backward, is_fusible)
        else:
            softmax = Softmax.of(node)
            found = WrittenOut.around(softmax, backward, is_fusible) if softmax else None
        if not found or not _can_fuse(found, matmul) or not _is_worth_it(found, matmul):
            continue
        detach_sizes(found.wide | found.softmax.inside if found.softmax else found.wide)
        if not any(map(is_size, found.readers)):
            rewrite = partial(SoftmaxRewrite, known=known) if found.softmax else Rewrite
            backward.update(rewrite(found, is_fusible).run())


def _has_elements(node: fx.Node) -> bool:
    """Not if a size depends on data."""
    return is_tensor(node) and numel(node) > 0


def _head_sizes(found: WrittenOut) -> list[int]:
    """Last that of the values."""
    depths = (shape_of(operand(each, -1))[-2] for each in found.products)
    return [*depths, shape_of(found.values)[-2 if found.is_turned else -1]]


def _can_fuse(found: WrittenOut, matmul: str) -> bool:
    inner = (x for each in (*found.products, *found.gradients) for x in factors_of(each))
    factors = [Factor.of(node) for node in (found.values, *inner)]
    if not all(factors) or value_of(found.weights).ndim > worth.MAX_RANK:
        return False
    if value_of(found.values).dtype not in ops.NARROW and not _is_from_sdpa(found):
        return False
    return not ops.objection([value_of(x.source) for x in factors if x], _head_sizes(found), matmul)


def _is_from_sdpa(found: WrittenOut) -> bool:
    """Its slow path widens 16-bit operands, and rounds the result as its quick ones would. Any
    other product in float32 keeps its precision."""
    readers = (each for each in readers_of(found.result) if is_dense(value_of(each)))
    is_rounded = all(value_of(each).dtype in ops.NARROW for each in readers)
    return is_rounded and found.softmax is not None and found.softmax.is_safe


def _is_worth_it(found: WrittenOut, matmul: str) -> bool:
    *batch, rows, length = shape_of(found.path.nodes[-1])
    rows, length = (length, rows) if found.is_turned else (rows, length)
    sizes, device = (math.prod(batch), rows, length), device_spec_for(value_of(found.result).device)
    if found.softmax:
        return matmul == "generated" or worth.is_worth_it(*sizes, device)
    return worth.is_worth_it_without_softmax(*sizes, max(_head_sizes(found)), device)
