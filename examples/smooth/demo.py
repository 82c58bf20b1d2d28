import torch
from smooth.torch_ops import squareplus

import fuser

x = torch.randn(8, 100, device="cuda" if torch.cuda.is_available() else "cpu")

with fuser.FusionDefinition() as fd:
    y = fd.ops.smooth.squareplus(fd.from_pytorch(x))
    fd.add_output(fd.ops.sum(fd.ops.relu(y), [1]))
fd.validate([x])
(kernel,) = fd.explain([x]).kernels
print("relu is in the kernel:", "relu" in [op.name for op in kernel.ops])


def model(x):
    return squareplus(x).relu().sum(1)


compiled = torch.compile(model, backend="fuser", options={"simulate": True})
torch.testing.assert_close(compiled(x), model(x))
print("torch.compile agrees with eager")
