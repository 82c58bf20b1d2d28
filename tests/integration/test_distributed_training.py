"""A small transformer, compiled with our backend and trained on two ranks, against eager training
in one process. Also the example script under torchrun."""

import copy
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import DEVICE, needs_gpu
from support.ranks import LOOPBACK, mesh_of, run_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fuser
from fuser.frontend.torch_backend import backend

VOCABULARY, WIDTH, HEAD, STEPS = 32, 16, 8, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.first_norm(x)
        q, k, v = (
            each(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def compile_(module):
    module.compile(backend=backend, options={"simulate": True, "strict": True})
    return module


def under_ddp(model):
    """With buckets so small that Dynamo cuts the graph between them."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
    return compile_(DistributedDataParallel(model, bucket_cap_mb=0.01))


def under_fsdp(model):
    for block in model.blocks:
        fully_shard(compile_(block), mesh=mesh_of())
    return fully_shard(model, mesh=mesh_of())


def under_tensor_parallelism(model):
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    for block in model.blocks:
        compile_(parallelize_module(block, mesh_of(), plan, src_data_rank=None))
    return model


def losses(model, batch):
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.3, foreach=False), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        history.append(loss.detach())
    return torch.stack(history)


def follows_one_process(parallelize):
    torch._dynamo.reset()
    model, size = Transformer().to(DEVICE), dist.get_world_size()
    batch = torch.randint(VOCABULARY, (4, 9), device=DEVICE)
    expected = losses(copy.deepcopy(model), batch)
    own = batch if parallelize is under_tensor_parallelism else batch.chunk(size)[dist.get_rank()]
    before = fuser.stats()
    got = losses(parallelize(model), own)
    dist.all_reduce(got)
    torch.testing.assert_close(got / size, expected, rtol=1e-4, atol=1e-4)
    assert expected[-1] < expected[0] - 0.1
    after = fuser.stats()  # the backend has made regions for the forward and the backward
    assert after.compiles + after.plan_hits >= before.compiles + before.plan_hits + 4


WAYS = under_ddp, under_fsdp, under_tensor_parallelism


# A GPU host has cores to spare. Elsewhere one group of processes does it all.
@pytest.mark.parametrize("ways", [[way] for way in WAYS] if DEVICE == "cuda" else [WAYS])
def test_training_on_two_ranks(ways):
    run_ranks(2, [partial(follows_one_process, way) for way in ways])


@needs_gpu
@pytest.mark.parametrize("parallelize", WAYS)
def test_training_on_nccl_with_one_rank(parallelize):
    run_ranks(1, [partial(follows_one_process, parallelize)], backend="nccl")


def test_example_under_torchrun():
    script, ranks = Path(__file__).parents[2] / "examples/tensor_parallel.py", 2
    ranks = min(ranks, torch.cuda.device_count() or ranks)
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous]
    result = subprocess.run(
        [*command, f"--nproc-per-node={ranks}", str(script)],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert f"{ranks} ranks on {DEVICE} match one process" in result.stdout
    assert "all_reduce" in result.stdout
