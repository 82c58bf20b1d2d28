"""Validates a sharded call: each rank gathers the tensors, and evaluates the whole graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from fuser.dialects.common.sharding import Sharding
from fuser.runtime.common.torch_types import Input
from fuser.runtime.distributed.dtensors import is_dtensor, local_part, sharding_of
from fuser.runtime.distributed.partitions import with_dense_inputs
from fuser.runtime.distributed.sharded import shards_of
from fuser.runtime.distributed.shards import whole_of
from fuser.runtime.program import Program
from fuser.runtime.reference import validation


def validate(
    program: Program,
    inputs: Sequence[Input],
    run: Callable[[], list[torch.Tensor]],
    expected: Sequence[torch.Tensor] | None,
) -> list[torch.Tensor]:
    """A reference may be a whole tensor, this rank's shard of it, or a DTensor."""
    call, outputs = program.sharded.agreed_call(inputs), list[torch.Tensor]()
    if call is None:
        return run()

    def gathered(shard: torch.Tensor, sharding: Sharding) -> torch.Tensor:
        with call.seat.communicating():
            return whole_of(shard.detach(), sharding).clone(memory_format=torch.contiguous_format)

    def whole_input(position: int, shard: Input) -> Input:
        if not isinstance(shard, torch.Tensor):
            return shard
        whole = gathered(shard, call.inputs[position])
        expanded = program.inputs[position].expanded
        stored = whole[tuple(slice(1 if d in expanded else None) for d in range(whole.ndim))]
        return stored.contiguous().expand(whole.shape)

    def whole_reference(position: int, given: torch.Tensor) -> torch.Tensor:
        if is_dtensor(given):
            return gathered(local_part(given), sharding_of(given, position))
        is_whole = position >= len(call.shapes) or given.shape == call.shapes[position]
        return given if is_whole else gathered(given, call.outputs[position])

    def run_and_gather() -> list[torch.Tensor]:
        outputs.extend(run())
        for position in call.partition.updated:
            old, new = wholes[position], whole_input(position, shards[position])
            assert isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
            old.copy_(new)
        return [
            gathered(local_part(v) if is_dtensor(v) else v, s)
            for v, s in zip(outputs, call.outputs)
        ]

    shards = shards_of(inputs)
    wholes = [whole_input(*pair) for pair in enumerate(shards)]
    references = None if expected is None else [whole_reference(*p) for p in enumerate(expected)]
    whole = Program(with_dense_inputs(program.module), program.options)
    validation.validate(whole, wholes, None, run_and_gather, references)
    return outputs
