"""How the time for the graph passes and segmentation grows when a graph is ten times as large."""

import argparse
import gc
import time

import torch

import fuser
from fuser.dialects.fusion.program import functions_of
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.text import make_context
from fuser.passes.pipeline import graph_passes

ROWS, COLUMNS = 4096, 1024


def chain(fd, ops_count):
    """Layers of ten ops, each with a reduction and a residual connection."""
    ops, x = fd.ops, fd.define_tensor([-1, -1], True)
    for _ in range(ops_count // 10):
        y = ops.tanh(ops.mul(ops.sub(x, ops.max(x, [1], True)), 0.5))
        x = ops.add(x, ops.relu(ops.neg(y)))
    fd.add_output(x)
    return 1


def nested(fd, layers):
    """Each layer adds a rotated copy, so that inlining would double the work at each."""
    ops, x = fd.ops, fd.define_tensor([-1, -1], True)
    rows, columns = ops.shape(x)
    for _ in range(layers):
        parts = [ops.slice(x, [0, 8], [rows, columns]), ops.slice(x, [0, 0], [rows, 8])]
        x = ops.add(x, ops.cat(parts, 1))
    fd.add_output(x)
    return 1


def wide_cat(fd, inputs):
    fd.add_output(fd.ops.cat([fd.define_tensor([-1, -1], True) for _ in range(inputs)], 1))
    return inputs


GRAPHS = {chain: 1000, nested: 20, wide_cat: 100}


def measure(build, size):
    """The CPU seconds that the passes take, and the number of segments."""
    with fuser.FusionDefinition() as fd:
        inputs = [torch.empty(ROWS, COLUMNS, device="meta")] * build(fd, size)
    module, context = fd._program().specialize(inputs, DeviceSpec()), make_context()
    gc.collect()
    gc.disable()  # as a compilation does
    try:
        start = time.process_time()
        for each in graph_passes():
            each.apply(context, module)
        return time.process_time() - start, len(functions_of(module)) - 1
    finally:
        gc.enable()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    repeats = parser.parse_args().repeats
    for build, size in GRAPHS.items():
        (small, few), (large, many) = (
            min(measure(build, n) for _ in range(repeats)) for n in (size, 10 * size)
        )
        print(
            f"{build.__name__:9} {size:5}: {small:5.2f} s, {few:3} segments;"
            f" {10 * size:6}: {large:5.2f} s, {many:3} segments; ratio {large / small:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
