"""Gives each value a sharding, and reshards those that an op cannot take as they are.

    (%x: f32[m, n] sharded [split 1])         %s = fusion.sum %x ... : f32[m] sharded [partial sum]
    %s = fusion.sum %x dims [1]          ->   %whole = fusion.reshard %s : f32[m]
    %r = fusion.sqrt %s                       %r = fusion.sqrt %whole

The arguments, the `fusion.reshard` ops and the declared results fix their shardings. The axes of
the mesh are settled one after the other.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from xdsl.ir import Operation, SSAValue, Use
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.attributes import format_list
from fuser.dialects.common.base import retype
from fuser.dialects.common.expr import equal
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.sharding import REPLICATED, Sharding, splits_of
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.distributed import ReshardOp
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.ops import CastOp, GraphOp, ProdOp, SumOp
from fuser.dialects.fusion.program import AllocOp, CheckOp, FuncOp, ReturnOp, TensorsAttr
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.graph_pass import GraphPass, erase_dead_ops
from fuser.passes.sharding.mesh import Mesh
from fuser.passes.sharding.search import Choices, Search


@dataclass(frozen=True)
class PropagateShardingsPass(GraphPass):
    """Shard every value of a module with a mesh, for the cheapest collectives."""

    name = "propagate-shardings"

    def rewrite(self, func: FuncOp, facts: Facts) -> None:
        mesh = Mesh(facts)
        require_plain_graph(func)
        erase_dead_ops(func)
        for what, type_ in _fixed_types(func):
            _check_sharding(what, type_, mesh)
        _return_values_of_updates(func)
        _widen_reductions(func)
        choices: list[Choices] = []
        for _ in mesh.axes:
            choices.append(Search(func, mesh, tuple(choices)).run())
        _apply(func, mesh, choices)


def require_plain_graph(func: FuncOp) -> None:
    for op in func.block.ops:
        if not isinstance(op, GraphOp | LibraryOp | UpdateOp | AllocOp | ReturnOp):
            raise PassFailedException(f"{op.name} cannot be sharded; give the graph unsegmented")


def _fixed_types(func: FuncOp) -> Iterator[tuple[str, Tensor]]:
    yield from ((f"input {n}", type_) for n, type_ in enumerate(func.inputs))
    yield from ((f"output {n}", type_) for n, type_ in enumerate(func.outputs.data))
    yield from (("a resharded value", op.type) for op in func.walk() if isinstance(op, ReshardOp))


def _check_sharding(what: str, type_: Tensor, mesh: Mesh) -> None:
    if not mesh.allows(type_.sharding):
        raise PassFailedException(
            f"{what} cannot be {format_list(type_.sharding)}: its partial placements must be of "
            "one kind, and a second split of a dimension needs the first's shards as its blocks"
        )
    facts = mesh.facts
    for axis, split in splits_of(type_.sharding):
        size, parts = type_.shape[split.dim], split.blocks * mesh.shape[axis]
        reason = f"{what}: dimension {split.dim} does not split evenly into {parts} parts"
        if not facts.known.proves(is_even := equal(size % parts, 0)):
            if facts.estimate(is_even.expr):
                raise PassFailedException(
                    f"{reason}, since its size is {facts.estimate(size)}; pad or replicate it"
                )
            facts.state(CheckOp.of(condition=is_even, otherwise=reason))


def _return_values_of_updates(func: FuncOp) -> None:
    """An updated input keeps its sharding, so it cannot serve as a result with another."""
    end = func.terminator
    for position, declared in enumerate(func.outputs.data):
        update = end.operands[position].owner
        if isinstance(update, UpdateOp) and declared.sharding not in (
            (),
            tensor(update.target).sharding,
        ):
            end.operands[position] = update.value


def _widen_reductions(func: FuncOp) -> None:
    """Narrow floats accumulate in f32, and so must their partial results."""
    for op in list(func.block.ops):
        if isinstance(op, SumOp | ProdOp) and op.type.dtype.is_narrow_float:
            wide = CastOp.get(op.input, op.type.dtype.widened)
            total = op.get(wide.result, op.dims.data)
            narrow = CastOp.get(total.results[0], op.type.dtype)
            Rewriter.replace_op(op, [inherit(new, op) for new in (wide, total, narrow)])


def _apply(func: FuncOp, mesh: Mesh, choices: Sequence[Choices]) -> None:
    ops = list(func.block.ops)
    wanted: dict[Operation, list[Sharding]] = {}
    for op in ops:
        wanted[op] = list(zip(*(axis[op].operands for axis in choices)))
        made = zip(*(axis[op].results for axis in choices))
        if isinstance(op, UpdateOp):
            continue
        for result, sharding in zip(op.results, made):
            retype(result, replace(tensor(result), sharding=_unless_replicated(sharding)))
    asked = [op for op in ops if isinstance(op, ReshardOp)]
    place = {op: position for position, op in enumerate(ops)}
    for value in (*func.block.args, *(result for op in ops for result in op.results)):
        uses = sorted(value.uses, key=lambda use: (place[use.operation], use.index))
        _reshard(value, [(use, wanted[use.operation][use.index]) for use in uses], mesh)
    for op in asked:
        if isinstance(op.input.owner, ReshardOp):
            Rewriter.replace_op(op, (), (op.input,))
    outputs = zip(func.outputs.data, wanted[func.terminator])
    func.outputs = TensorsAttr(tuple(replace(type_, sharding=each) for type_, each in outputs))


def _unless_replicated(sharding: Sharding) -> Sharding:
    """A type leaves out a sharding that is replicated along every axis."""
    return () if set(sharding) == {REPLICATED} else sharding


def _reshard(value: SSAValue, demands: Sequence[tuple[Use, Sharding]], mesh: Mesh) -> None:
    """Gives each reader, in order, the sharding that it wants, made from the nearest other one."""
    type_ = tensor(value)
    forms = {mesh.sharding(type_): value}
    sources: dict[Sharding, Sharding] = {}

    def price(want: Sharding, have: Sharding) -> float:
        return sum(mesh.price(type_, *change) for change in zip(have, want, mesh.axes))

    # The most replicated forms come first, since the others can be cut from them.
    for _, want in sorted(demands, key=lambda demand: -demand[1].count(REPLICATED)):
        if want not in (known := (*forms, *sources)):
            sources[want] = min(known, key=partial(price, want))

    def form(want: Sharding, reader: Operation) -> SSAValue:
        if want not in forms:
            op = inherit(
                ReshardOp.to(form(sources[want], reader), _unless_replicated(want)), reader
            )
            Rewriter.insert_op(op, InsertPoint.before(reader))
            forms[want] = op.result
        return forms[want]

    for use, want in demands:
        use.operation.operands[use.index] = form(want, use.operation)
