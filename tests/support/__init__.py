"""What the test modules share."""

from dataclasses import replace

import pytest
import torch

import fuser
from fuser.dialects.sched.device import DeviceSpec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""Tests run on the GPU where there is one, and on the simulator elsewhere."""

TOY_DEVICE = DeviceSpec(
    sms=2, block_threads=64, sm_threads=256, sm_registers=8192, cluster_blocks=4
)
"""So small that tensors of a few thousand elements need clusters, grids and second reads."""

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def slow_except(cases, quick):
    """Parameters for a test, of which `make test` runs only those in `quick`."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def checked(fd, device_spec=None, **options):
    """Makes `fd` verify its IR after each pass, and schedule for `device_spec`."""
    fd._options = replace(fd._options, verify_each=True, device_spec=device_spec, **options)
    return fd


def define(function, inputs, device_spec=None, **options):
    """A definition with symbolic sizes, from `function(fd.ops, *handles)`."""
    with fuser.FusionDefinition() as fd:
        scalar_types = {bool: "Bool", int: "Int", float: "Double", complex: "ComplexDouble"}
        handles = [
            fd.from_pytorch(value)
            if isinstance(value, torch.Tensor)
            else fd.define_scalar(getattr(fuser.DataType, scalar_types[type(value)]))
            for value in inputs
        ]
        outputs = function(fd.ops, *handles)
        for output in outputs if isinstance(outputs, tuple | list) else [outputs]:
            fd.add_output(output)
    return checked(fd, device_spec, **options)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def schedulers(fd, inputs):
    return [kernel.scheduler for kernel in fd.explain(inputs).kernels]
