"""Explains the first half of a transformer's MLP block: `python examples/explain.py [PAGE]`."""

import sys

import torch

from fuser import DataType, FusionDefinition

device = "cuda" if torch.cuda.is_available() else "meta"
shapes = (8192, 1024), (1024,), (4096, 1024)
inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]

with FusionDefinition() as fd:
    ops = fd.ops
    x, gain, weight = (fd.from_pytorch(tensor) for tensor in inputs)
    square = ops.sum(ops.mul(x, x), [1], keepdim=True)
    normed = ops.mul(x, ops.rsqrt(ops.div(square, x.size(1))))
    hidden = ops.linear(ops.cast(ops.mul(normed, gain), DataType.BFloat16), weight)
    active = ops.silu(ops.cast(hidden, DataType.Float))
    largest = ops.max(ops.abs(active))
    fd.add_output(ops.cast(ops.div(active, largest), DataType.Float8_e4m3fn))

explanation = fd.explain(inputs)
print(explanation)
if len(sys.argv) > 1:
    explanation.html(sys.argv[1])
