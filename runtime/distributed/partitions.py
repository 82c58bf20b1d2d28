"""Partitions a module for the shardings and the sizes of a call.

The partition must be the same on every rank, so it sees only the whole tensors' shapes. Strides and
alignments, in which the ranks may differ, bear only on how each compiles its part.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.base import retype
from fuser.dialects.common.expr import ZERO, as_expr, symbol
from fuser.dialects.common.sharding import Sharding
from fuser.dialects.common.tensor import Passing, Tensor, tensor
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.program import (
    CheckOp,
    GuardOp,
    HintOp,
    MeshOp,
    entry_of,
)
from fuser.passes.analysis.facts import Facts
from fuser.passes.pipeline import partitioning_passes, whole_program_passes
from fuser.passes.sharding.labels import draws_dropout
from fuser.runtime.common.devices import DeviceLike
from fuser.runtime.common.diagnostics import Dump, dump_root, traced
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.signature import InputError, bind, objection
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile.compiler import Options, run_passes
from fuser.runtime.compile.identity import digest
from fuser.runtime.compile.plan import Guards

_MAX_PARTITIONS = 64


class Runnable(Protocol):
    """What this package needs of a program, which in turn needs this package."""

    def __call__(self, inputs: Sequence[Input], device: DeviceLike) -> list[torch.Tensor]: ...

    def prepare(self, inputs: Sequence[Input], device: DeviceLike) -> object: ...

    def bind(self, inputs: Sequence[Input]) -> dict[str, int]: ...


ProgramT = TypeVar("ProgramT", bound=Runnable)


@dataclass(frozen=True)
class Partition(Generic[ProgramT]):
    guards: Guards
    """Over the whole tensors, as are the types of `outputs`."""
    outputs: tuple[Tensor, ...]
    program: ProgramT
    """What each rank runs. Its last inputs are the rank's coordinates."""
    collectives: tuple[tuple[str, tuple[Tensor, ...]], ...]
    """Each in words, and the types of its operands in `program`."""
    updated: tuple[int, ...]
    draws_dropout: bool


class Partitions(Generic[ProgramT]):
    """Those of one module, for one shape of mesh and one sharding of each input."""

    def __init__(
        self,
        module: ModuleOp,
        shape: Sequence[int],
        shardings: Sequence[Sharding],
        options: Options,
    ) -> None:
        self._options, self._known = options, list[Partition[ProgramT]]()
        with working_on_ir():
            self._module = module = with_dense_inputs(module)
            for op in [op for op in module.ops if isinstance(op, MeshOp | HintOp)]:
                Rewriter.erase_op(op)
            _prepend(module, MeshOp.of(shape=tuple(shape)))
            pairs = zip(entry_of(module).inputs, shardings)
            retype_inputs(module, [replace(kind, sharding=sharding) for kind, sharding in pairs])

    def find(
        self, wholes: Sequence[Input], compile: Callable[[ModuleOp], ProgramT]
    ) -> Partition[ProgramT]:
        """`wholes` are the inputs, with meta tensors of the global shapes."""
        for partition in self._known:
            if objection(partition.guards.inputs, partition.guards.conditions, wholes) is None:
                return partition
        with working_on_ir(), traced("partitioning"):
            try:
                partition = self._partition(bind(self._module, wholes), compile)
            except PassFailedException as error:
                raise InputError(str(error)) from None
        self._known = [partition, *self._known[: _MAX_PARTITIONS - 1]]
        return partition

    def _partition(
        self, values: Mapping[str, int], compile: Callable[[ModuleOp], ProgramT]
    ) -> Partition[ProgramT]:
        module, dump = self._module.clone(), None
        _prepend(module, HintOp.of(values=[(name, as_expr(n)) for name, n in values.items()]))
        if root := dump_root():
            text = str(module)
            dump = Dump(
                root / f"sharded-{digest(text)[:12]}", text, str(self._options.pipeline.spec())
            )
        run_passes(module, whole_program_passes(), self._options, dump)
        whole = entry_of(module)
        conditions = [op.condition.data for op in module.ops if isinstance(op, GuardOp | CheckOp)]
        guards, outputs = Guards(tuple(whole.inputs), tuple(conditions)), whole.outputs.data

        run_passes(module, partitioning_passes(), self._options, dump)
        _free_layouts(module)
        _forget_sizes(module)
        ops = list(entry_of(module).block.ops)
        collectives = tuple(
            (f"{op.function} {op.options}", tuple(map(tensor, op.args)))
            for op in ops
            if isinstance(op, CollectiveOp)
        )
        targets = (op.target for op in ops if isinstance(op, UpdateOp))
        updated = tuple(target.index for target in targets if isinstance(target, BlockArgument))
        has_dropout = any(map(draws_dropout, ops))
        return Partition(guards, outputs, compile(module), collectives, updated, has_dropout)


def with_dense_inputs(module: ModuleOp) -> ModuleOp:
    """A copy that says nothing of how the inputs lie in memory."""
    with working_on_ir():
        module = module.clone()
        kinds = entry_of(module).inputs
        retype_inputs(module, [replace(kind, strides=None, offset=ZERO) for kind in kinds])
        return module


def _prepend(module: ModuleOp, op: MeshOp | HintOp) -> None:
    assert module.body.block.first_op is not None
    module.body.block.insert_op_before(op, module.body.block.first_op)


def retype_inputs(module: ModuleOp, kinds: Sequence[Tensor]) -> None:
    entry = entry_of(module)
    for argument, kind in zip(entry.block.args, kinds):
        retype(argument, kind)
    for op in entry.block.ops:
        if isinstance(op, UpdateOp):
            retype(op.result, tensor(op.target))


def _free_layouts(module: ModuleOp) -> None:
    """Lets the shards have any strides and alignment."""
    fresh, kinds = Facts(module).fresh, entry_of(module).inputs
    for n, kind in enumerate(kinds):
        if kind.passing is Passing.MEMORY:
            strides = tuple(
                ZERO if dim in kind.expanded else symbol(fresh(f"stride_{n}_{dim}"))
                for dim in range(kind.rank)
            )
            kinds[n] = replace(kind, strides=strides or None, offset=symbol(fresh(f"offset_{n}")))
    retype_inputs(module, kinds)


def _forget_sizes(module: ModuleOp) -> None:
    """The partition's guards keep the bounds. Without them, equal parts share their plans."""
    for op in list(module.ops):
        if isinstance(op, HintOp) or (
            isinstance(op, GuardOp) and not op.condition.data.is_equality
        ):
            Rewriter.erase_op(op)
