"""Why two kernels that share a tensor are not one. It puts segmentation's own questions again."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.fusion.program import entry_of
from fuser.passes.graph.layouts import Layouts
from fuser.passes.graph.legalize import legalize
from fuser.passes.segmentation.graph import RootedGraph
from fuser.passes.segmentation.segment import steps_of


class Cut(NamedTuple):
    """The numbers are positions in the entry function that `segment` makes."""

    first: int
    second: int
    is_dependent: bool
    """Whether the second reads a result of the first. If not, both read the same tensor."""
    objection: str | None
    between: int | None
    """A step that needs the first, and that the second needs."""


def cuts_of(module: ModuleOp) -> list[Cut]:
    """`module` is what `segment` would be given, and is spoilt."""
    facts, entry = legalize(Context(), module), entry_of(module)
    graph = RootedGraph(entry, Layouts(entry, facts), facts)
    groups = [roots for roots in steps_of(graph) if roots[0] is not entry.terminator]
    inputs = [graph.inputs(graph.body(roots)) for roots in groups]
    followers = _followers(groups, inputs)
    reach = _reach(followers)
    kernels = [n for n, roots in enumerate(groups) if isinstance(roots[0], GraphOp)]
    pairs = {
        (a, b): True for a in kernels for b in followers[a] if isinstance(groups[b][0], GraphOp)
    }
    for pair in _siblings({n: inputs[n] for n in kernels}):
        pairs.setdefault(pair, False)

    cuts = []
    for (first, second), is_dependent in pairs.items():
        between = next((step for step in followers[first] if reach[step] >> second & 1), None)
        objection = graph.objection(groups[first] + groups[second]) if between is None else None
        cuts.append(Cut(first, second, is_dependent, objection, between))
    return cuts


def _followers(groups: list[list[Operation]], inputs: list[list[SSAValue]]) -> list[list[int]]:
    writers: dict[SSAValue, int] = {
        v: n for n, roots in enumerate(groups) for op in roots for v in op.results
    }
    followers: list[list[int]] = [[] for _ in groups]
    for reader, values in enumerate(inputs):
        for writer in dict.fromkeys(writers[value] for value in values if value in writers):
            followers[writer].append(reader)
    for ordered in (CollectiveOp, OpaqueOp):
        steps = (n for n, roots in enumerate(groups) if isinstance(roots[0], ordered))
        for earlier, later in pairwise(steps):
            followers[earlier].append(later)
    return followers


def _reach(followers: list[list[int]]) -> list[int]:
    """For each step, a bit for every step that depends on it."""
    reach = [0] * len(followers)
    for step in reversed(range(len(followers))):
        for follower in followers[step]:
            reach[step] |= 1 << follower | reach[follower]
    return reach


def _siblings(inputs: dict[int, list[SSAValue]]) -> Iterator[tuple[int, int]]:
    readers: dict[SSAValue, list[int]] = {}
    for kernel, values in inputs.items():
        for value in values:
            if tensor(value).rank:
                readers.setdefault(value, []).append(kernel)
    return (pair for kernels in readers.values() for pair in pairwise(kernels))
