"""Reads shardings off the loop domains that `set_device_mesh` and `parallelize` have changed."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.base import retype
from fuser.dialects.common.expr import ONE, Expr
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.sharding import REPLICATED, Placement, Sharding, Split
from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.distributed import ReshardOp
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.ops import ReductionOp
from fuser.dialects.fusion.program import MeshOp, TensorsAttr, entry_of
from fuser.frontend.graph.graph import Graph
from fuser.frontend.scheduling.domains import TensorDomain
from fuser.frontend.scheduling.terms import Dim, Part, Term
from fuser.frontend.scheduling.types import ParallelType
from fuser.runtime.collectives.world import Grid

_FROM_LAST_AXIS = ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.mesh_z


def mesh_axis(parallel_type: ParallelType, grid: Grid) -> int | None:
    """As in nvFuser, `mesh_x` is the last axis of a mesh."""
    axis = len(grid.shape) - 1 - _FROM_LAST_AXIS.index(parallel_type)
    return axis if axis >= 0 else None


def grid_of(ranks: object) -> Grid:
    try:
        array = np.asarray(ranks)
    except ValueError:
        raise RuntimeError(f"the rows of a mesh must be equally long, got {ranks!r}") from None
    if not array.size or not array.ndim:
        raise RuntimeError(f"a mesh needs a list of at least one rank, got {ranks!r}")
    if array.dtype.kind not in "iu":
        raise TypeError(f"the ranks of a mesh must be ints, got {ranks!r}")
    if array.min() < 0 or len(np.unique(array)) < array.size:
        raise RuntimeError(f"the ranks of a mesh must differ and not be negative, got {ranks!r}")
    return Grid(array.shape, tuple(array.flatten().tolist()))


def declared_grid(graph: Graph) -> Grid | None:
    """A definition has one mesh, so a tensor that is split need not name it again."""
    domains = [domain for domain in graph.recording.domains.values() if domain.is_sharding]
    grids = list(dict.fromkeys(grid_of(each.mesh) for each in domains if each.mesh is not None))
    if len(grids) > 1:
        raise NotImplementedError(
            f"a definition runs on one mesh, got {grids[0]} and {grids[1]}; "
            "make a definition for each"
        )
    if domains and not grids:
        raise RuntimeError(f"{domains[0].tensor} is split over a mesh; call set_device_mesh on it")
    return next(iter(grids), None)


def declared_sharding(domain: TensorDomain, grid: Grid) -> Sharding:
    """A reduced axis is left out. The compiler splits it if it is split in the operand."""
    placements: list[Placement] = [REPLICATED] * len(grid.shape)
    for loop in domain.loop:
        kind = loop.parallel_type
        if not kind.is_mesh or loop.is_reduction():
            continue
        where = f"{kind.name} on {domain.tensor}"
        if (axis := mesh_axis(kind, grid)) is None:
            raise RuntimeError(f"{where}: the mesh {grid} has no such axis")
        if placements[axis] != REPLICATED:
            raise RuntimeError(f"{where}: only one axis of a tensor can have it")
        dim, blocks = _locate(loop.term, where)
        if isinstance(loop.term, Part) and loop.term.extent != grid.shape[axis]:
            raise RuntimeError(
                f"{where}: the axis has extent {loop.term.extent}, but the mesh has "
                f"{grid.shape[axis]} ranks along it; use outer_split(axis, {grid.shape[axis]})"
            )
        if domain.value is not domain.tensor._value:  # its terms name the operand's dimensions
            dim = cast(ReductionOp, domain.tensor._value.owner).kept_dims.index(dim)
        size, parts = domain.tensor._type.shape[dim], blocks * grid.shape[axis]
        if (size % parts).constant:
            raise RuntimeError(
                f"{where}: dimension {dim} does not split evenly into {parts} parts, since its "
                f"size is {size}; pad or replicate it"
            )
        placements[axis] = Split(dim, blocks)
    return tuple(placements)


def _locate(term: Term | None, where: str) -> tuple[int, Expr]:
    """The dimension that a loop is part of, and the product of the parts outside it."""
    if isinstance(term, Dim):
        return term.index, ONE
    if not isinstance(term, Part):
        raise RuntimeError(f"{where}: the axis must be a dimension, or split from one")
    dim, blocks = _locate(term.cut.source, where)
    return dim, blocks * term.cut.parts[0].extent if term.is_inner else blocks


def declare_shardings(module: ModuleOp, graph: Graph) -> None:
    """`module` is fresh from `graph`. An input gets its sharding as a type, and any other tensor
    as a `fusion.reshard`."""
    if (grid := declared_grid(graph)) is None:
        return
    if not graph.block.args and not graph.block.first_op:
        raise RuntimeError("a definition made from IR takes its shardings from the text")
    entry = entry_of(module)
    copies: dict[SSAValue, SSAValue] = {h._value: a for h, a in zip(graph.inputs, entry.block.args)}
    for original, copy in zip(graph.block.ops, entry.block.ops):
        copies.update(zip(original.results, copy.results))
    # The partial results of an `rfactor` are no value of the graph.
    domains = (d for d in graph.recording.domains.values() if d.is_sharding and not d.is_factored)
    for value, domain in {copies[each.tensor._value]: each for each in domains}.items():
        if isinstance(value, OpResult):
            _reshard_after(value, declared_sharding(domain, grid))
        elif isinstance(value, BlockArgument) and tensor(value).passing is Passing.MEMORY:
            _shard_input(value, declared_sharding(domain, grid))
    returned = zip(entry.outputs.data, map(tensor, entry.terminator.operands))
    entry.outputs = TensorsAttr(tuple(replace(a, sharding=b.sharding) for a, b in returned))
    ranks = None if grid.ranks == tuple(range(len(grid.ranks))) else grid.ranks
    Rewriter.insert_op(MeshOp.of(shape=grid.shape, ranks=ranks), InsertPoint.before(entry))


def _shard_input(argument: SSAValue, sharding: Sharding) -> None:
    kind = replace(tensor(argument), sharding=sharding)
    for use in list(retype(argument, kind).uses):
        if isinstance(use.operation, UpdateOp) and use.index == 0:
            retype(use.operation.result, kind)


def _reshard_after(value: OpResult, sharding: Sharding) -> None:
    op = inherit(ReshardOp.to(value, sharding), value.op)
    Rewriter.insert_op(op, InsertPoint.after(value.op))
    value.replace_uses_with_if(op.result, lambda use: use.operation is not op)
