"""Runs a program beside the reference evaluator."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument

from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.program import ReturnOp, TensorsAttr, entry_of
from fuser.runtime.common.devices import DeviceLike, choose_device
from fuser.runtime.common.torch_types import Input
from fuser.runtime.program import Program
from fuser.runtime.reference import comparison
from fuser.runtime.reference.error_bounds import Estimate, estimate


def validate(
    program: Program,
    inputs: Sequence[Input],
    device: DeviceLike,
    run: Callable[[], list[torch.Tensor]],
    expected: Sequence[torch.Tensor] | None,
) -> list[torch.Tensor]:
    """Without `expected`, the inputs that are overwritten are checked too, after the outputs."""
    symbols = program.bind(inputs)
    module = program.reference.clone()
    targets = also_return_updates(module)
    estimates = estimate(module, inputs, choose_device(inputs, device))
    outputs = run()
    if expected is None:
        updated = [value for n in targets if isinstance(value := inputs[n], torch.Tensor)]
        comparison.check_estimates([*outputs, *updated], estimates)
    else:
        comparison.compare(program.reference, symbols, outputs, expected, estimates)
    return outputs


def check(program: Program, inputs: Sequence[Input], outputs: Sequence[torch.Tensor]) -> None:
    """For outputs that were computed already."""
    comparison.check_estimates(outputs, _estimates(program, inputs))


def tolerances(program: Program, inputs: Sequence[Input]) -> list[tuple[float, float]]:
    values = [each.value for each in _estimates(program, inputs)]
    return comparison.tolerances(program.reference, program.bind(inputs), values)


def _estimates(program: Program, inputs: Sequence[Input]) -> list[Estimate]:
    program.bind(inputs)
    return estimate(program.reference, inputs, choose_device(inputs, None))


def also_return_updates(module: ModuleOp) -> list[int]:
    """Gives the positions of the updated inputs."""
    entry = entry_of(module)
    updates = [op for op in entry.block.ops if isinstance(op, UpdateOp)]
    values = [*entry.terminator.operands, *(op.result for op in updates)]
    entry.block.erase_op(entry.terminator)
    entry.block.add_op(ReturnOp.of(values))
    entry.outputs = TensorsAttr(tuple(map(tensor, values)))
    return [op.target.index for op in updates if isinstance(op.target, BlockArgument)]
