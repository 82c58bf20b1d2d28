"""A transformer's MLP with its weights split over the ranks, which takes one all-reduce.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

With a GPU for each rank it runs on NCCL, and else on gloo and the simulator.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fuser import FusionDefinition

if "RANK" not in os.environ:
    sys.exit(f"start it with: torchrun --standalone --nproc-per-node 2 {sys.argv[0]}")
has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = "cuda" if has_gpus else "cpu"
if has_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if has_gpus else "gloo")
mesh = DeviceMesh.from_group(dist.group.WORLD, device)

torch.manual_seed(0)
hidden = 128 * mesh.size()
x = torch.randn(16, 64, device=device)
up, down = torch.randn(hidden, 64, device=device) / 8, torch.randn(64, hidden, device=device) / 16
inputs = [
    distribute_tensor(x, mesh, [Replicate()]),
    distribute_tensor(up, mesh, [Shard(0)]),  # each rank makes some of the hidden features
    distribute_tensor(down, mesh, [Shard(1)]),  # and reads only those
]

# The definition is that of one device. The shardings come with the inputs.
with FusionDefinition() as fd:
    tx, t_up, t_down = map(fd.from_pytorch, inputs)
    features = fd.ops.silu(fd.ops.linear(tx, t_up))
    fd.add_output(fd.ops.add(tx, fd.ops.linear(features, t_down)))

(y,) = fd.execute(inputs)
torch.testing.assert_close(y.to_local(), x + F.silu(x @ up.T) @ down.T, rtol=1e-4, atol=1e-4)
if dist.get_rank() == 0:
    print(fd.explain(inputs))
    print(f"{mesh.size()} ranks on {device} match one process; the output is {y.placements[0]!r}")
dist.destroy_process_group()
