"""Small matrix products that run as generated kernels."""

from dataclasses import replace

import pytest
import torch

from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.sched.params import add_params
from fuser.runtime.common.facade import state_of
from fuser.runtime.program import Program
from support import DEVICE, define

SMALL_HOPPER = replace(DeviceSpec(), sms=2)
"""With two multiprocessors, a block takes several tiles of a small product."""

needs_wgmma = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0),
    reason="needs compute capability 9.0",
)


def integers(*shape, dtype=torch.bfloat16, transposed=False):
    """Small whole numbers, whose sums are exact. A matrix's rows start on 16-byte boundaries."""
    *others, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    whole = torch.randint(-2, 3, (*others, (columns + 7) // 8 * 8), device=DEVICE).to(dtype)
    return whole[..., :columns].mT if transposed else whole[..., :columns]


def generated(function, inputs, **options):
    return define(function, inputs, SMALL_HOPPER, matmul="generated", **options)


def program_with(fd, **settings):
    """The definition's program, with these settings for its first generated product."""
    program = state_of(fd._state.automatic()).program()
    return Program(add_params(program.module.clone(), {"product0": settings}), program.options)


def tile(rows, columns, teams=1, cluster=(1, 1)):
    sides = {"tile_rows": rows, "tile_columns": columns}
    return {**sides, "teams": teams, "cluster_rows": cluster[0], "cluster_columns": cluster[1]}


def steps_of(plan):
    """The scheduler of each kernel, and the function of each library call."""
    names = (
        getattr(getattr(s, "kernel", s), "scheduler", None) or getattr(s, "function", None)
        for s in plan.steps
    )
    return [name for name in names if name]
