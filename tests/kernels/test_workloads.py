"""The benchmark's workloads at small sizes, through the schedules that large ones get."""

import pytest
import torch
from support import DEVICE, TOY_DEVICE, checked
from workloads import WORKLOADS, check, exact_outputs

import fuser

MATRICES = [
    (3, 7),
    (40, 64),
    (37, 131),
    (300, 24),
    (531, 7),
    (131, 263),
    (9, 1024),
    (3, 4099),
    (2, 40000),
]
IMAGES = [(3, 64, 4, 8), (2, 32, 7, 7), (6, 32, 24, 24)]


def shapes_for(name):
    if name == "rope":
        return [(2, 3, 5, 32), (1, 2, 7, 6)]
    return IMAGES if len(WORKLOADS[name].shape) == 4 else MATRICES


@pytest.mark.parametrize("device_spec", [None, TOY_DEVICE], ids=["real", "toy"])
@pytest.mark.parametrize(
    "name, shape", [(name, shape) for name in WORKLOADS for shape in shapes_for(name)], ids=str
)
@pytest.mark.sweep
def test_matches_torch_in_float64(name, shape, device_spec):
    workload = WORKLOADS[name]
    dtype = torch.float32 if sum(shape) % 3 == 0 else None
    inputs = workload.make_inputs(DEVICE, shape, dtype)
    outputs = checked(workload.define(fuser, inputs), device_spec).execute(inputs)
    check(outputs, exact_outputs(workload, inputs))
