"""Shards random graphs at random, and compares all ranks' parts, run in lockstep, with torch.

python tests/fuzz_shardings.py --first 0 --count 2000
"""

import argparse
import math
import random
import traceback
from dataclasses import replace

import fuzz_graphs
import torch
from support import checked
from support.graph_generator import INEXACT_STEPS, generate

from fuser.dialects.common.expr import as_expr
from fuser.dialects.common.sharding import REPLICATED, Partial, Split
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.program import MeshOp, TensorsAttr, entry_of
from fuser.runtime.collectives.world import Grid
from fuser.runtime.distributed.partitions import retype_inputs
from fuser.runtime.distributed.shards import shard_of
from fuser.runtime.program import Program
from fuser.runtime.reference.reference import Evaluator

MESHES = [(2,), (2,), (3,), (4,), (1,), (2, 2), (2, 2), (2, 3), (2, 1, 2)]
_FOLDS = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}


def random_sharding(shape, mesh, rng, may_be_partial=False):
    """Splits of one dimension nest in either order, and some leave blocks."""
    sharding, parts = [REPLICATED] * len(mesh), [1] * len(shape)
    for axis in rng.sample(range(len(mesh)), len(mesh)):
        skip = rng.choice((1, 1, 1, 2))
        dims = [d for d, n in enumerate(shape) if n and n % (parts[d] * skip * mesh[axis]) == 0]
        if may_be_partial and rng.random() < 0.2:
            sharding[axis] = Partial()
        elif dims and rng.random() < 0.85:
            dim = rng.choice(dims)
            sharding[axis] = Split(dim, as_expr(parts[dim] * skip))
            parts[dim] *= skip * mesh[axis]
    return tuple(sharding)


def local_input(whole, sharding, grid, rank):
    """The terms of a partial sum are whole numbers, so that any order gives the same bits."""
    shard = shard_of(whole, sharding, grid, rank).clone()
    for placement, place, ranks in zip(sharding, grid.coordinates(rank), grid.shape):
        if isinstance(placement, Partial):
            shard = torch.ones_like(shard) if place else shard - (ranks - 1)
    return shard


def in_lockstep(whole, inputs):
    """The call, and each rank's results from the reference evaluator. Updates change `inputs`."""
    call = whole.sharded.describe(inputs[0])
    program, grid = call.partition.program, call.seat.grid
    entry, ranks = entry_of(program.module), grid.ranks
    given = [[*inputs[rank], *grid.coordinates(rank)] for rank in ranks]
    evaluators = [Evaluator(program.bind(args), torch.device("cpu")) for args in given]
    values = [dict(zip(entry.block.args, map(torch.as_tensor, args))) for args in given]
    *ops, end = entry.block.ops
    for op in ops:
        for rank in ranks:
            if isinstance(op, CollectiveOp):
                team = next(team for team in grid.teams(op.over.data) if rank in team)
                stacks = [torch.stack([values[r][arg] for r in team]) for arg in op.args]
                results = [_collect(op, stack, team.index(rank)) for stack in stacks]
            else:
                results = evaluators[rank].run(op, [values[rank][v] for v in op.operands])
            values[rank].update(zip(op.results, results))
    for op in (op for op in ops if isinstance(op, UpdateOp)):
        for rank in ranks:
            inputs[rank][op.target.index] = values[rank][op.result]
    return call, [[values[rank][value] for value in end.operands] for rank in ranks]


def _collect(op, stack, place):
    stack = stack[:, place] if op.TAKES_STACK else stack
    return stack if op.GIVES_STACK else _FOLDS[op.kind.data](stack, 0).to(stack.dtype)


def on_mesh(fd, mesh, inputs, outputs=None):
    """The program of `fd`, with these shardings declared."""
    module = fd._program().module.clone()
    entry = entry_of(module)
    pairs = zip(entry.inputs, inputs, strict=True)
    retype_inputs(module, [replace(kind, sharding=sharding) for kind, sharding in pairs])
    if outputs:
        pairs = zip(entry.outputs.data, outputs, strict=True)
        entry.outputs = TensorsAttr(tuple(replace(kind, sharding=each) for kind, each in pairs))
    module.body.block.insert_op_before(MeshOp.of(shape=mesh), entry)
    return Program(module, fd._options)


def grid_of(mesh):
    return Grid(mesh, tuple(range(math.prod(mesh))))


class Case:
    """A random graph on a mesh. Its outputs' shardings are declared for odd seeds."""

    def __init__(self, seed, mesh=None):
        rng = random.Random(seed)
        self.graph = graph = generate(seed)
        self.grid = grid_of(mesh := mesh or rng.choice(MESHES))
        self.wholes = [each.clone() for each in graph.tensors(0, "cpu")[1]]
        self.values = graph.apply(fuzz_graphs.OnTorch(), self.wholes)
        self.shardings = [
            random_sharding(
                whole.shape, mesh, rng, _may_be_partial(whole) and n not in graph.updates
            )
            for n, whole in zip(graph.inputs, self.wholes)
        ]
        outputs = [random_sharding(self.values[n].shape, mesh, rng) for n in graph.outputs]
        fd = checked(fuzz_graphs.define(graph))
        self.program = on_mesh(fd, mesh, self.shardings, outputs if seed % 2 else None)

    def inputs(self, rank):
        return [local_input(*pair, self.grid, rank) for pair in zip(self.wholes, self.shardings)]

    def compare(self, rank, call, inputs, outputs):
        graph = self.graph
        found = list(zip(outputs, graph.outputs, call.outputs, strict=True))
        given = zip(inputs, graph.inputs, self.shardings)
        found += [(got, graph.updates[n], each) for got, n, each in given if n in graph.updates]
        for got, number, sharding in found:
            is_exact = getattr(graph.nodes[number], "name", None) not in INEXACT_STEPS
            want, tolerance = local_input(self.values[number], sharding, self.grid, rank), 1e-4
            tolerances = dict.fromkeys(("rtol", "atol"), 0 if is_exact else tolerance)
            torch.testing.assert_close(got.cpu(), want, equal_nan=True, **tolerances)


def _may_be_partial(whole):
    return whole.dtype in (torch.float32, torch.float64, torch.int64) and whole.isfinite().all()


def check(seed):
    """Gives the number of collectives."""
    case = Case(seed)
    inputs = [case.inputs(rank) for rank in case.grid.ranks]
    call, results = in_lockstep(case.program, inputs)
    for rank in case.grid.ranks:
        case.compare(rank, call, inputs[rank], results[rank])
    return len(call.partition.collectives)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    failures = collectives = 0
    for seed in range(options.first, options.first + options.count):
        try:
            collectives += check(seed)
        except Exception:
            failures += 1
            print(f"seed {seed}: {traceback.format_exc(-2)}")
    print(f"{options.count} graphs, {collectives} collectives, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
