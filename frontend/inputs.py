"""The inputs of a call, as the user passes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fuser.runtime.common.devices import SIMULATOR, DeviceLike, parse_device
from fuser.runtime.common.torch_private import FakeTensorMode
from fuser.runtime.common.torch_types import Input

Inputs = Iterable[Input | Sequence[Input]]


def flatten(inputs: Inputs) -> list[Input]:
    """A nested list or tuple gives one input for each of its items."""
    if isinstance(inputs, torch.Tensor):
        raise TypeError("expected a list of inputs, got one tensor; put it in a list")
    values: list[Any] = []
    for item in inputs:
        values += item if isinstance(item, list | tuple) else (item,)
    return values


def target_of(inputs: Sequence[Input], device: DeviceLike = None) -> torch.device:
    """The device to compile for. Meta and CPU tensors get the simulator."""
    if device is not None:
        return parse_device(device)
    return next((v.device for v in inputs if isinstance(v, torch.Tensor) and v.is_cuda), SIMULATOR)


def without_data(inputs: Sequence[Input]) -> list[Input]:
    """Fake tensors with the layouts of `inputs`, which keep no memory alive."""
    mode = FakeTensorMode()
    return [mode.from_tensor(v) if isinstance(v, torch.Tensor) else v for v in inputs]
