"""Calls of a program whose inputs lie on a mesh: DTensors, or the shards that its types declare.

A call finds its partition, makes sure that the other ranks found the same, and then runs this
rank's part as an ordinary program.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.attributes import format_list
from fuser.dialects.common.expr import as_expr
from fuser.dialects.common.sharding import REPLICATED, Sharding, map_blocks, shard_count
from fuser.dialects.common.tensor import Passing, Tensor
from fuser.dialects.fusion.program import entry_of, mesh_of
from fuser.runtime.collectives.seat import Seat
from fuser.runtime.collectives.world import Grid, World, current_world, joined_world
from fuser.runtime.common.devices import DeviceLike, choose_device
from fuser.runtime.common.signature import Binding, InputError, is_abstract
from fuser.runtime.common.torch_types import TORCH_DTYPES, Input
from fuser.runtime.distributed import dtensors
from fuser.runtime.distributed.agreement import agree, announce_failure, note_of
from fuser.runtime.distributed.dtensors import has_dtensors, is_dtensor
from fuser.runtime.distributed.partitions import Partition, Partitions, ProgramT
from fuser.runtime.planning.definition import Definition

_MAX_CALLS = 1024


@dataclass(frozen=True)
class ShardedCall(Generic[ProgramT]):
    """All that calls have in common if their inputs differ only in data and strides."""

    seat: Seat
    partition: Partition[ProgramT]
    inputs: tuple[Sharding, ...]
    outputs: tuple[Sharding, ...]
    shapes: tuple[tuple[int, ...], ...]
    """Of the whole outputs."""
    facts: dict[str, str]
    """What all ranks must agree on."""

    @cached_property
    def note(self) -> str:
        return note_of(self.facts)

    @cached_property
    def placements(self) -> list[tuple[Any, ...]]:
        return [dtensors.placements_of(each, self.seat.grid.shape) for each in self.outputs]

    def arguments(self, shards: Sequence[Input]) -> list[Input]:
        return [*shards, *(self.seat.coordinates or (0,) * len(self.seat.grid.shape))]


class ShardedProgram(Generic[ProgramT]):
    def __init__(self, whole: Definition, compile: Callable[[ModuleOp], ProgramT]) -> None:
        self._whole, self._compile = whole, compile
        mesh = mesh_of(whole.module)
        self._declared = Grid(mesh.shape.data, mesh.members) if mesh else None
        self._seats: dict[Hashable, Seat] = {}
        self._partitions: dict[Hashable, Partitions[ProgramT]] = {}
        self._calls: dict[Hashable, ShardedCall[ProgramT]] = {}
        self.last: ShardedCall[ProgramT] | None = None

    def __call__(self, inputs: Sequence[Input], device: DeviceLike) -> list[torch.Tensor]:
        shards = shards_of(inputs)
        if is_abstract(shards):
            call = self.last = self.describe(inputs)
            return self._wrap(call, call.partition.program(call.arguments(shards), device))
        if (agreed := self._agreed_call(inputs, shards, device)) is None:
            return self._outputs_outside_the_mesh(inputs, shards)
        call = self.last = agreed
        with call.seat.communicating():
            outputs = call.partition.program(call.arguments(shards), device)
        for position in call.partition.updated:
            if is_dtensor(value := inputs[position]):
                torch.autograd.graph.increment_version(value)
        return self._wrap(call, outputs)

    def on_this_rank(self, inputs: Sequence[Input]) -> tuple[ProgramT, list[Input]]:
        call = self.describe(inputs)
        return call.partition.program, call.arguments(shards_of(inputs))

    def agreed_call(self, inputs: Sequence[Input]) -> ShardedCall[ProgramT] | None:
        """All of a call but the running. A rank outside the mesh gets None."""
        return self._agreed_call(inputs, shards_of(inputs), None)

    def describe(self, inputs: Sequence[Input]) -> ShardedCall[ProgramT]:
        """Needs no other rank, and no process group."""
        return self._call(self._seat(inputs, current_world()), inputs, shards_of(inputs))

    def _agreed_call(
        self, inputs: Sequence[Input], shards: Sequence[Input], device: DeviceLike
    ) -> ShardedCall[ProgramT] | None:
        seat = self._seat(inputs, joined_world())
        seat.world.require(seat.grid)
        if seat.coordinates is None:
            seat.connect()
            return None
        try:
            call = self._call(seat, inputs, shards)
            call.partition.program.prepare(call.arguments(shards), device)
        except Exception as error:
            announce_failure(seat.world, seat.grid, error, seat.timeout)
            raise
        note = call.note
        if call.partition.draws_dropout:
            topic = "the state of the generator, which attention with dropout needs to be equal"
            note = note_of({**call.facts, topic: _generator_state(choose_device(shards, device))})
        agree(seat.world, seat.grid, note, seat.timeout)
        seat.connect()
        return call

    def _outputs_outside_the_mesh(
        self, inputs: Sequence[Input], shards: Sequence[Input]
    ) -> list[torch.Tensor]:
        device = next((v.device for v in shards if isinstance(v, torch.Tensor)), None)
        kinds = entry_of(self._whole.module).outputs.data
        empty = [torch.empty(0, dtype=TORCH_DTYPES[kind.dtype], device=device) for kind in kinds]
        return self._wrap(self.describe(inputs), empty) if has_dtensors(inputs) else empty

    def _wrap(self, call: ShardedCall[ProgramT], outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if (mesh := call.seat.mesh) is None:
            return outputs
        described = zip(outputs, call.placements, call.shapes)
        return [dtensors.from_local(local, mesh, *rest) for local, *rest in described]

    def _seat(self, inputs: Sequence[Input], world: World) -> Seat:
        mesh = next((value.device_mesh for value in inputs if is_dtensor(value)), None)
        seat = self._seats.get(mesh)
        if seat is None or seat.world is not world:
            grid = Grid.of(mesh.mesh) if mesh else self._declared
            assert grid is not None
            seat = self._seats[mesh] = Seat(world, grid, mesh)
        return seat

    def _call(
        self, seat: Seat, inputs: Sequence[Input], shards: Sequence[Input]
    ) -> ShardedCall[ProgramT]:
        kinds = self._whole.inputs
        if len(inputs) != len(kinds):
            raise InputError(f"expected {len(kinds)} inputs, got {len(inputs)}")
        key = seat, *map(_signature, kinds, inputs, shards)
        if (call := self._calls.get(key)) is None:
            call = self._new_call(seat, inputs, shards)
            if len(self._calls) >= _MAX_CALLS:
                self._calls.clear()
            self._calls[key] = call
        return call

    def _new_call(
        self, seat: Seat, inputs: Sequence[Input], shards: Sequence[Input]
    ) -> ShardedCall[ProgramT]:
        grid, kinds = seat.grid, self._whole.inputs
        if self._declared not in (None, grid):
            raise InputError(
                f"the definition's mesh is {self._declared}, but the inputs' is {grid}"
            )
        shardings = tuple(_sharding(n, *pair, grid) for n, pair in enumerate(zip(kinds, inputs)))
        wholes = [_whole(*each, grid) for each in zip(kinds, inputs, shardings)]
        key = grid.shape, shardings
        if key not in self._partitions:
            self._partitions[key] = Partitions(self._whole.module, *key, self._whole.options)
        try:
            partition = self._partitions[key].find(wholes, self._compile)
        except InputError as error:
            raise InputError(f"{error}{_note_on_shards(inputs, wholes)}") from None

        sizes = Binding(partition.guards.inputs, wholes).values
        given, made = (
            tuple(_evaluated(kind, sizes, grid) for kind in types)
            for types in (partition.guards.inputs, partition.outputs)
        )
        shapes = tuple(tuple(size.evaluate(sizes) for size in k.shape) for k in partition.outputs)
        call = ShardedCall(seat, partition, given, made, shapes, {"the mesh": str(grid)})
        if seat.coordinates is not None or seat.mesh is None:
            call.facts.update(_facts(call, wholes, shards))
        return call


def shards_of(inputs: Sequence[Input]) -> list[Input]:
    return [dtensors.local_part(value) if is_dtensor(value) else value for value in inputs]


def _signature(kind: Tensor, value: Input, shard: Input) -> Hashable:
    if not isinstance(shard, torch.Tensor):
        is_size = kind.binds is not None and isinstance(value, int)
        return type(value).__name__, value if is_size else None
    local = tuple(map(int, shard.shape)), shard.dtype
    return (local, value.shape, value.placements, value.device_mesh) if is_dtensor(value) else local


def _sharding(position: int, kind: Tensor, value: Input, grid: Grid) -> Sharding:
    """A plain tensor is a shard if its type declares a sharding, and else replicated."""
    if not is_dtensor(value) or kind.passing is not Passing.MEMORY:
        return kind.sharding
    if (other := Grid.of(value.device_mesh.mesh)) != grid:
        raise InputError(f"input {position}: expected a DTensor on the mesh {grid}, got {other}")
    if value.ndim != kind.rank:
        raise InputError(f"input {position}: expected rank {kind.rank}, got rank {value.ndim}")
    sharding = dtensors.sharding_of(value, position)
    if kind.sharding not in ((), sharding):
        raise InputError(
            f"input {position}: expected a DTensor that is {format_list(kind.sharding)}, as the "
            f"definition declares, got {format_list(sharding)}; redistribute it"
        )
    return sharding


def _whole(kind: Tensor, value: Input, sharding: Sharding, grid: Grid) -> Input:
    """A meta tensor of the global shape, with the dense layout that partitions are made for."""
    if not isinstance(value, torch.Tensor):
        return value
    shape = [*map(int, value.shape)]
    if not is_dtensor(value):
        shape = [size * shard_count(sharding, d, grid.shape) for d, size in enumerate(shape)]
    stored = [1 if dim in kind.expanded else size for dim, size in enumerate(shape)]
    return torch.empty(stored, dtype=value.dtype, device="meta").expand(shape)


def _note_on_shards(inputs: Sequence[Input], wholes: Sequence[Input]) -> str:
    """Errors give the sizes of whole tensors, which the caller may never have seen."""
    return "".join(
        f"; input {n} is this rank's shard {list(value.shape)} of a tensor {list(whole.shape)}"
        for n, (value, whole) in enumerate(zip(inputs, wholes))
        if isinstance(value, torch.Tensor)
        and isinstance(whole, torch.Tensor)
        and value.shape != whole.shape
    )


def _evaluated(kind: Tensor, sizes: dict[str, int], grid: Grid) -> Sharding:
    sharding = kind.sharding or (REPLICATED,) * len(grid.shape)
    return map_blocks(sharding, lambda blocks: as_expr(blocks.evaluate(sizes)))


def _facts(
    call: ShardedCall[ProgramT], wholes: Sequence[Input], shards: Sequence[Input]
) -> dict[str, str]:
    facts = {}
    for n, (whole, shard, sharding) in enumerate(zip(wholes, shards, call.inputs)):
        if isinstance(whole, torch.Tensor) and isinstance(shard, torch.Tensor):
            mesh = call.seat.grid.shape
            shape = [size // shard_count(sharding, d, mesh) for d, size in enumerate(whole.shape)]
            if shape != list(shard.shape):
                raise InputError(
                    f"input {n}: expected a shard of shape {shape}, got {list(shard.shape)}"
                )
            facts[f"input {n}"] = f"a {shard.dtype} shard of shape {shape}, {format_list(sharding)}"
    sizes = call.partition.program.bind(call.arguments(shards))
    for n, (words, operands) in enumerate(call.partition.collectives):
        types = (
            replace(kind.logical(), shape=tuple(as_expr(s.evaluate(sizes)) for s in kind.shape))
            for kind in operands
        )
        facts[f"collective {n}"] = f"{words} of {format_list(types)}"
    return facts | {f"output {n}": format_list(each) for n, each in enumerate(call.outputs)}


def _generator_state(device: torch.device) -> str:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return hashlib.sha256(state.numpy().tobytes()).hexdigest()[:12]
