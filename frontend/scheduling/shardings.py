"""Reads shardings off the loop domains that `set_device_mesh` and `parallelize` have changed."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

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
from fuser.frontend.graph.handles import type_of, value_of
from fuser.frontend.scheduling.domains import Domain
from fuser.frontend.scheduling.graph import SchedulableGraph
from fuser.frontend.scheduling.meshes import grid_of, mesh_axis
from fuser.frontend.scheduling.terms import Dim, SplitPart, Term
from fuser.runtime.collectives.world import Grid


def declared_grid(graph: SchedulableGraph) -> Grid | None:
    """A definition has one mesh, so a tensor that is split need not name it again."""
    domains = [domain for domain in graph.domains.values() if domain.is_sharding]
    grids = list(dict.fromkeys(grid_of(each.mesh) for each in domains if each.mesh is not None))
    if len(grids) > 1:
        raise NotImplementedError(
            f"a definition runs on one mesh, got {grids[0]} and {grids[1]}; "
            "make a definition for each"
        )
    if domains and not grids:
        raise RuntimeError(f"{domains[0].tensor} is split over a mesh; call set_device_mesh on it")
    return next(iter(grids), None)


def declared_sharding(domain: Domain, grid: Grid) -> Sharding:
    """A reduced axis is left out. The compiler splits it if it is split in the operand."""
    placements: list[Placement] = [REPLICATED] * len(grid.shape)
    for loop in domain.loop:
        parallel_type = loop.parallel_type
        if not parallel_type.is_mesh or loop.is_reduction:
            continue
        where = f"{parallel_type.name} on {domain.tensor}"
        if (axis := mesh_axis(parallel_type, grid)) is None:
            raise RuntimeError(f"{where}: the mesh {grid} has no such axis")
        if placements[axis] != REPLICATED:
            raise RuntimeError(f"{where}: only one axis of a tensor can have it")
        dim, blocks = _locate(loop.term, where)
        if isinstance(loop.term, SplitPart) and loop.term.extent != grid.shape[axis]:
            raise RuntimeError(
                f"{where}: the axis has extent {loop.term.extent}, but the mesh has "
                f"{grid.shape[axis]} ranks along it; use outer_split(axis, {grid.shape[axis]})"
            )
        if domain.value is not value_of(domain.tensor):  # its terms name the operand's dimensions
            dim = cast(ReductionOp, value_of(domain.tensor).owner).kept_dims.index(dim)
        size, parts = type_of(domain.tensor).shape[dim], blocks * grid.shape[axis]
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
    if not isinstance(term, SplitPart):
        raise RuntimeError(f"{where}: the axis must be a dimension, or split from one")
    dim, blocks = _locate(term.cut.source, where)
    outer, _ = term.cut.parts
    return dim, (blocks * outer.extent if term.is_inner else blocks)


def declare_shardings(module: ModuleOp, graph: SchedulableGraph) -> None:
    """`module` is fresh from `graph`. An input gets its sharding as a type, and any other tensor
    as a `fusion.reshard`."""
    if (grid := declared_grid(graph)) is None:
        return
    if not graph.block.args and not graph.block.first_op:
        raise RuntimeError("a definition made from IR takes its shardings from the text")
    entry = entry_of(module)
    copies: dict[SSAValue, SSAValue] = dict(zip(map(value_of, graph.inputs), entry.block.args))
    for original, copy in zip(graph.block.ops, entry.block.ops):
        copies.update(zip(original.results, copy.results))
    # The partial results of an `rfactor` are no value of the graph.
    domains = (d for d in graph.domains.values() if d.is_sharding and not d.is_factored)
    for value, domain in {copies[value_of(each.tensor)]: each for each in domains}.items():
        if isinstance(value, OpResult):
            _reshard_after(value, declared_sharding(domain, grid))
        elif isinstance(value, BlockArgument) and tensor(value).passing is Passing.MEMORY:
            _shard_input(value, declared_sharding(domain, grid))
    returned = zip(entry.outputs.data, map(tensor, entry.terminator.operands))
    entry.outputs = TensorsAttr(tuple(replace(a, sharding=b.sharding) for a, b in returned))
    ranks = None if grid.ranks == tuple(range(len(grid.ranks))) else grid.ranks
    Rewriter.insert_op(MeshOp.of(shape=grid.shape, ranks=ranks), InsertPoint.before(entry))


def _shard_input(argument: SSAValue, sharding: Sharding) -> None:
    type_ = replace(tensor(argument), sharding=sharding)
    for use in list(retype(argument, type_).uses):
        if isinstance(use.operation, UpdateOp) and use.index == 0:
            retype(use.operation.result, type_)


def _reshard_after(value: OpResult, sharding: Sharding) -> None:
    op = inherit(ReshardOp.to(value, sharding), value.op)
    Rewriter.insert_op(op, InsertPoint.after(value.op))
    value.replace_uses_with_if(op.result, lambda use: use.operation is not op)
