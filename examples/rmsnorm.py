"""RMSNorm, from Python to CUDA to a result that is checked against torch."""

import inspect

import torch

from fuser import DataType, FusionDefinition

ROWS, COLUMNS = 512, 64


def rmsnorm(ops, x, weight):
    mean_square = ops.div(ops.sum(ops.mul(x, x), [1], keepdim=True), x.size(1))
    scale = ops.rsqrt(ops.add(mean_square, 1e-5))
    return ops.cast(ops.mul(ops.mul(x, scale), weight), DataType.BFloat16)


# CPU tensors run on the simulator, through the kernel that an H100 would get.
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(ROWS, COLUMNS, dtype=torch.bfloat16, device=device)
weight = torch.randn(COLUMNS, dtype=torch.bfloat16, device=device)

# Constant sizes keep the listing short. By default, sizes are arguments of the kernel.
with FusionDefinition() as fd:
    handles = [fd.from_pytorch(tensor, static_sizes=True) for tensor in (x, weight)]
    fd.add_output(rmsnorm(fd.ops, *handles))

(kernel,) = fd.explain([x, weight]).kernels
(result,) = fd.execute([x, weight])
expected = torch.nn.functional.rms_norm(x, [COLUMNS], weight, eps=1e-5)
torch.testing.assert_close(result, expected)

# The source starts with the device functions that the kernel calls, which are left out here.
source = kernel.plain_source
place = torch.cuda.get_device_name() if device == "cuda" else "the simulator"
print(f"== The program, for {ROWS} x {COLUMNS} bfloat16 values")
print(inspect.getsource(rmsnorm))
print(f"== Its one kernel: {kernel.blocks} blocks of {kernel.threads} threads")
print(source[source.index('extern "C"') :].rstrip(), end="\n\n")
print("== The check")
print(f"The kernel ran on {place}, and its result matches torch.")
