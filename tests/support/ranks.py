"""Runs checks in a group of real processes on the loopback interface."""

import math
import multiprocessing
import os
import time
import traceback
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from multiprocessing.connection import wait
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from support import DEVICE

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_DEADLINE_SECONDS = 900
_COLLECTIVES = {
    "all_reduce": ("all_reduce",),
    "all_gather": ("all_gather_single", "all_gather_into_tensor"),
    "reduce_scatter": ("reduce_scatter_single", "reduce_scatter_tensor"),
    "all_to_all": ("all_to_all_single",),
}


def run_ranks(size, checks, backend="gloo", timeout=120, dying=()):
    """Each rank runs each check. The ranks in `dying` are expected to end without a report."""
    # Forking spares each rank the import of torch, but CUDA does not survive it.
    context = multiprocessing.get_context("spawn" if DEVICE == "cuda" else "forkserver")
    context.set_forkserver_preload(["torch.distributed.tensor", "fuser.frontend.definition"])
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pending, processes, failures = {}, [], []
    for rank in range(size):
        receiver, sender = context.Pipe(duplex=False)
        args = rank, size, backend, timeout, store.port, checks, sender
        processes.append(context.Process(target=_serve, args=args))
        processes[-1].start()
        sender.close()
        pending[receiver] = rank
    try:
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while pending and (ready := wait(pending, deadline - time.monotonic())):
            for receiver in ready:
                rank = pending.pop(receiver)
                try:
                    failures += receiver.recv()
                except EOFError:
                    failures += [] if rank in dying else [f"rank {rank} died"]
    finally:
        for process in processes:
            process.join(0 if pending else 10)
            process.kill()
    failures += [f"rank {rank} hangs" for rank in pending.values()]
    assert not failures, "\n".join(failures)


def _serve(rank, size, backend, timeout, port, checks, report):
    os.environ.update(LOOPBACK, LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    store = dist.TCPStore("127.0.0.1", port)
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    failures = []
    for check in checks:
        torch.manual_seed(0)
        try:
            check()
        except BaseException:  # pytest's failures are no `Exception`
            failures.append(f"rank {rank}, {check}:\n{traceback.format_exc()}")
    report.send(failures)
    dist.destroy_process_group()


@cache
def mesh_of(*shape):
    """From groups of the default backend. For gloo on a GPU, torch would choose NCCL."""
    shape = shape or (dist.get_world_size(),)
    ranks = torch.arange(math.prod(shape)).view(shape)
    if len(shape) == 1:
        return DeviceMesh.from_group(dist.group.WORLD, DEVICE, mesh_dim_names=("all",))
    lines = [ranks.movedim(axis, -1).flatten(0, -2).tolist() for axis in range(len(shape))]
    groups = [dist.new_subgroups_by_enumeration(each)[0] for each in lines]
    return DeviceMesh.from_group(groups, DEVICE, ranks, mesh_dim_names=("dp", "tp"))


def shard(whole, mesh, placements):
    for placement, ranks, place in zip(placements, mesh.shape, mesh.get_coordinate()):
        if isinstance(placement, Shard):
            whole = whole.chunk(ranks, placement.dim)[place]
    return whole.clone(memory_format=torch.contiguous_format)


def spread(whole, *placements, mesh=None):
    """Every rank has `whole`, so this needs no collective."""
    mesh = mesh or mesh_of()
    return DTensor.from_local(shard(whole, mesh, placements), mesh, placements)


def assert_holds(dtensor, whole, *placements, **tolerances):
    if placements:
        assert dtensor.placements == placements
    assert not any(placement.is_partial() for placement in dtensor.placements)
    assert dtensor.shape == whole.shape
    own = shard(whole, dtensor.device_mesh, dtensor.placements)
    torch.testing.assert_close(dtensor.to_local(), own, equal_nan=True, **tolerances)


@contextmanager
def collectives():
    """Lists the calls to torch.distributed, each as its kind and the bytes of its result."""
    calls = []

    def spy(kind, function):
        def call(result, *args, **kwargs):
            calls.append((kind, result.nbytes))
            return function(result, *args, **kwargs)

        return call

    with ExitStack() as patches:
        for kind, names in _COLLECTIVES.items():
            name = next(name for name in names if hasattr(dist, name))
            patches.enter_context(patch.object(dist, name, spy(kind, getattr(dist, name))))
        yield calls
