"""Turns the whole program of a mesh into the one that each rank runs.

    fusion.mesh [2]                                 fusion.mesh [2] at [rank]
    (%x: f32[8] sharded [split 0])             ->   (%x: f32[4], %rank: i64 scalar = rank)
    %s = fusion.sum %x ... sharded [partial]        %s = fusion.sum %x ...
    %t = fusion.reshard %s : f32                    %t = fusion.all_reduce sum %s over [0] : f32

Most ops only get smaller. The coordinates are arguments, so all ranks share one module.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.attributes import BindingsAttr, ExprsAttr
from fuser.dialects.common.base import exprs_of, map_exprs, retype
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, as_expr, at_most, less, product, symbol
from fuser.dialects.common.sharding import splits_of
from fuser.dialects.common.tensor import Passing, Tensor, TensorType, tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.distributed import AllGatherOp, AllReduceOp, ReshardOp
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.program import (
    CheckOp,
    FuncOp,
    GuardOp,
    HintOp,
    MeshOp,
    ReturnOp,
    entry_of,
    mesh_of,
)
from fuser.passes.analysis.facts import Facts, names_in, state_requirements
from fuser.passes.graph.graph_pass import is_seen
from fuser.passes.sharding.local import LocalWriter
from fuser.passes.sharding.mesh import Mesh, placed
from fuser.passes.sharding.propagate import require_plain_graph
from fuser.passes.sharding.rules import Rules, Strategy


@dataclass(frozen=True)
class PartitionPass(ModulePass):
    """Give the values their local shapes, and turn each reshard into collectives and slices."""

    name = "partition"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        whole, mesh = entry_of(op), Mesh(Facts(op))
        require_plain_graph(whole)
        state_requirements(whole, mesh.facts)
        _require_propagated(whole, mesh)
        _name_local_sizes(op, mesh)
        mesh = Mesh(Facts(op))
        names = [mesh.facts.fresh(f"rank_{axis}") for axis in mesh.axes]
        local = _Partitioner(whole, mesh, [symbol(name) for name in names]).function()
        _restate_facts(op, names, mesh, forgotten=names_in(whole) - names_in(local))
        Rewriter.replace_op(whole, local)


def _require_propagated(func: FuncOp, mesh: Mesh) -> None:
    for axis in mesh.axes:
        rules = Rules(mesh, axis)
        for op in func.block.ops:
            operands, results = (
                tuple(mesh.sharding(tensor(value))[axis] for value in values)
                for values in (op.operands, op.results)
            )
            if isinstance(op, ReturnOp):
                declared = (type_.sharding[axis : axis + 1] for type_ in func.outputs.data)
                is_right = all(want in ((), (got,)) for want, got in zip(declared, operands))
            elif isinstance(op, UpdateOp):
                is_right = operands[0] == operands[1]
            else:
                is_right = isinstance(op, ReshardOp) or rules.permits(
                    op, Strategy(operands, results)
                )
            if not is_right:
                raise PassFailedException(
                    f"{op.name} cannot run on these shardings; run propagate-shardings first"
                )


def _name_local_sizes(module: ModuleOp, mesh: Mesh) -> None:
    """A rank is given `n_local` and not `n`, which is a multiple of it."""
    images: dict[str, Expr] = {}
    hints: dict[str, tuple[str, Expr]] = {}
    for type_ in entry_of(module).inputs:
        for dim, size in enumerate(type_.shape):
            parts = mesh.parts(type_.sharding, dim)
            if size.name and size.name not in images and parts > 1:
                name = mesh.facts.fresh(f"{size.name}_local")
                images[size.name] = symbol(name) * parts
                hints[size.name] = name, as_expr(mesh.facts.estimate(size) // parts)
    for op in list(module.walk()):
        map_exprs(op, lambda expr: expr.substitute(images))
        if isinstance(op, HintOp):
            op.values = BindingsAttr(tuple(hints.get(pair[0], pair) for pair in op.values.data))


def _restate_facts(module: ModuleOp, names: list[str], mesh: Mesh, forgotten: set[str]) -> None:
    """`forgotten` are the symbols of strides that the shards do not have."""
    for op in list(module.ops):
        if isinstance(op, GuardOp | CheckOp) and (
            op.condition.data.truth or any(expr.names & forgotten for expr in exprs_of(op))
        ):
            Rewriter.erase_op(op)
    old = mesh_of(module)
    assert old is not None
    hint = HintOp.of(values=[(name, as_expr(0)) for name in names])
    bounds = [
        CheckOp.of(condition=condition, otherwise=f"{name} is no coordinate in the mesh")
        for name, size in zip(names, mesh.shape)
        for condition in (at_most(0, symbol(name)), less(symbol(name), size))
    ]
    Rewriter.replace_op(old, [MeshOp.of(shape=mesh.shape, at=names), hint, *bounds])


class _Partitioner(LocalWriter):
    def __init__(self, whole: FuncOp, mesh: Mesh, coordinates: Sequence[Expr]) -> None:
        super().__init__(Block(), mesh, coordinates)
        self._whole = whole
        self._local: dict[SSAValue, SSAValue] = {}

    def function(self) -> FuncOp:
        whole = self._whole
        for old in whole.block.args:
            self._local[old] = self._argument(self.local_type(tensor(old)), old.name_hint)
        for each in self.coordinates:
            self._argument(Tensor(DType.i64, passing=Passing.SCALAR, binds=each), each.name)
        for op in whole.block.ops:
            self.origin = op
            for old, new in zip(op.results, self._convert(op)):
                self._local[old], new.name_hint = new, new.name_hint or old.name_hint
        outputs = zip(whole.outputs.data, map(tensor, whole.terminator.operands))
        types = (self.local_type(_sharded_like(declared, got)) for declared, got in outputs)
        return FuncOp.get(whole.sym_name.data, self.block, types)

    def _argument(self, type_: Tensor, name: str | None) -> SSAValue:
        argument = self.block.insert_arg(TensorType(type_), len(self.block.args))
        argument.name_hint = name
        return argument

    def _convert(self, op: Operation) -> Sequence[SSAValue]:
        match op:
            case ReshardOp():
                return [self._reshard(op)]
            case ops.GatherOp() if self._axes_along(op.input, [op.dim.data]):
                return [self._gather_own(op)]
            case ops.WelfordOp() if axes := self._axes_along(op.input, op.dims.data):
                return self._merge_moments(op, axes)
            case LibraryOp() if op.function.data == "philox_state":
                # All ranks draw from the first one's generator, however they were seeded.
                state = self.from_first_rank(self._shrink(op)[0], self.mesh.axes)
                return [self.add(AllReduceOp.get(state, self.mesh.axes, 1, kind="sum"))]
        return self._shrink(op)

    def _axes_along(self, value: SSAValue, dims: Sequence[int]) -> list[int]:
        return [axis for axis, split in splits_of(tensor(value).sharding) if split.dim in dims]

    def _shrink(self, op: Operation) -> Sequence[SSAValue]:
        local = op.clone(self._local)
        self.block.add_op(local)
        if isinstance(local, ops.SliceOp):
            sharding, starts = local.type.sharding, enumerate(local.start.data)
            local.start = ExprsAttr(tuple(a // self.mesh.parts(sharding, d) for d, a in starts))
        return [retype(result, self.local_type(tensor(result))) for result in local.results]

    def _reshard(self, op: ReshardOp) -> SSAValue:
        value = self.reshard(self._local[op.input], tensor(op.input), self.mesh.sharding(op.type))
        base = value
        while isinstance(base.owner, ops.ViewOp):
            base = base.owner.input
        if base.owner is self.block and is_seen(op.result):  # A result has memory of its own.
            return self.add(ops.CopyOp.get(value))
        return value

    def _gather_own(self, op: ops.GatherOp) -> SSAValue:
        """Each rank picks the elements that it holds. An index out of range fails on all."""
        source, dim = tensor(op.input), op.dim.data
        given = index = self.add(ops.CastOp.get(self._local[op.index], DType.i64))
        size, done, tests = source.shape[dim], self.mesh.replicated, []
        for axis, split in splits_of(source.sharding):
            if split.dim == dim:
                block = size // self.mesh.local_blocks(split, done)
                shard = block // self.mesh.shape[axis]
                within = self.apply("fmod", index, self.size(block))
                owner = self.apply("div", within, self.size(shard))
                tests.append(self.apply("eq", owner, self.size(self.coordinates[axis])))
                index = self._local_index(index, block, shard, is_one_block=block == size)
                size, done = size // self.mesh.shape[axis], placed(done, axis, split)
        is_negative = self.apply("lt", given, self.size(0))
        is_too_large = self.apply("ge", given, self.size(source.shape[dim]))
        is_wrong = self.apply("bitwise_or", is_negative, is_too_large)
        index = self.add(ops.WhereOp.get(is_wrong, given, index))
        value = self.add(ops.GatherOp.get(self._local[op.input], index, dim))
        for is_own in tests:
            value = self.only_if(is_own, value)
        return value

    def _local_index(
        self, index: SSAValue, block: Expr, shard: Expr, is_one_block: bool
    ) -> SSAValue:
        within = self.apply("fmod", index, self.size(shard))
        if is_one_block:
            return within
        start = self.apply("mul", self.apply("div", index, self.size(block)), self.size(shard))
        return self.apply("add", start, within)

    def _merge_moments(self, op: ops.WelfordOp, axes: Sequence[int]) -> Sequence[SSAValue]:
        """Shards are equally long, so the mean is that of their means. The squared deviations are
        those within the shards, and those of the shards' means for each of their elements."""
        value, dtype = self._local[op.input], op.type.dtype
        if dtype.is_narrow_float:
            value = self.add(ops.CastOp.get(value, dtype.widened))
        count = product(tensor(value).shape[dim] for dim in op.dims.data)
        self.add(local := ops.WelfordOp.get(value, op.dims.data))
        means: SSAValue = local.results[0]
        squares: SSAValue = local.results[1]
        for axis in axes:
            ranks = self.mesh.shape[axis]
            means, squares = (self.add(AllGatherOp.get(v, [axis], ranks)) for v in (means, squares))
        self.add(between := ops.WelfordOp.get(means, range(len(axes))))
        within = self.add(ops.SumOp.get(squares, range(len(axes))))
        weight = self.add(ops.CastOp.get(self.size(count), between.type.dtype))
        total = self.apply("add", within, self.apply("mul", between.results[1], weight))
        results = between.results[0], total
        if dtype.is_narrow_float:
            return [self.add(ops.CastOp.get(result, dtype)) for result in results]
        return results


def _sharded_like(type_: Tensor, other: Tensor) -> Tensor:
    return replace(type_, sharding=other.sharding)
