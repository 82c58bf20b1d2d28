"""RMSNorm, from Python to CUDA to a result that is checked against torch."""

import torch

from fuser import DataType, FusionDefinition

EPS = 1e-5

with FusionDefinition() as fd:
    x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.BFloat16)
    weight = fd.define_tensor([-1], contiguity=True, dtype=DataType.BFloat16)
    mean_square = fd.ops.div(fd.ops.sum(fd.ops.mul(x, x), [1]), x.size(1))
    scale = fd.ops.rsqrt(fd.ops.add(mean_square, EPS))
    y = fd.ops.mul(x, fd.ops.broadcast_in_dim(scale, x.shape(), [0]))
    y = fd.ops.mul(y, fd.ops.broadcast_in_dim(weight, x.shape(), [1]))
    fd.add_output(fd.ops.cast(y, DataType.BFloat16))

# CPU tensors run on the simulator, through the kernel that an H100 would get.
device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in [(600, 2048), 2048]]

(kernel,) = fd.explain(inputs).kernels
print(kernel.source)

(result,) = fd.execute(inputs)
torch.testing.assert_close(result, torch.nn.functional.rms_norm(inputs[0], [2048], inputs[1], EPS))
place = torch.cuda.get_device_name() if device == "cuda" else "the simulator"
print(f"One {kernel.scheduler} kernel ran on {place}, and its result matches torch.")
