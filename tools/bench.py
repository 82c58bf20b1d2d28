"""`fuser-run --bench`: what each kernel takes of the device, and the time of a call."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

import torch

from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile.nvrtc import HAS_NVRTC
from fuser.runtime.compile.plan import Launch
from fuser.runtime.launch.gpu import peak_bandwidth
from fuser.runtime.measure.timing import Stopwatch, floor_bytes
from fuser.runtime.program import Program
from fuser.runtime.reference.input_copies import InputCopies
from fuser.tools.command import CommandError

_ROUNDS = 15


def print_times(program: Program, inputs: Sequence[Input], device: torch.device) -> None:
    if program.is_sharded_for(inputs):
        raise CommandError("--bench takes no sharded program")
    bound = program.prepare(inputs, device)
    for step in bound.plan.steps:
        if isinstance(step, Launch):
            kernel, config = step.kernel, step.kernel.config
            clusters = f" in clusters of {config.cluster}" if config.cluster > 1 else ""
            storage = ""
            if HAS_NVRTC:
                binary = bound.executable.binaries()[kernel.name]
                storage = f", {binary.registers} registers"
                if binary.local_bytes:
                    storage += f", {binary.local_bytes} bytes of local memory"
            print(
                f"@{kernel.name}: {step.blocks.evaluate(bound.values)} blocks of {config.threads} "
                f"threads{clusters}{storage}, "
                f"{config.shared_bytes} bytes of shared memory"
            )
    if device.type != "cuda":
        print("not timed: the simulator's speed says nothing about a GPU's")
        return
    copies = InputCopies(inputs)
    bound.run(copies.values)
    stopwatch = Stopwatch(bound, copies.values, copies.reset if copies.have_changed() else None)
    times = zip(*(stopwatch(bound) for _ in range(_ROUNDS)))
    for state, seconds in zip(("", " with a cold L2 cache"), map(median, times)):
        rate = floor_bytes(bound) / seconds
        share = rate / peak_bandwidth(device.index)
        print(f"{1e6 * seconds:.1f} us{state}: {rate / 1e9:.0f} GB/s, {share:.0%} of the peak")
