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
from graph_generator import INEXACT_STEPS, generate

from fuser.dialects.expr import as_expr
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.program import TensorsAttr, entry_of
from fuser.dialects.sharding import REPLICATED, Partial, Split, map_blocks
from fuser.runtime.compiler import Options
from fuser.runtime.distributed.partitions import Partitions
from fuser.runtime.distributed.shards import shard_of
from fuser.runtime.distributed.world import Grid
from fuser.runtime.program import Program
from fuser.runtime.reference import Evaluator
from fuser.runtime.signature import Binding

MESHES = [(2,), (2,), (3,), (4,), (1,), (2, 2), (2, 2), (2, 3), (2, 1, 2)]
_FOLDS = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}


def random_sharding(shape, mesh, rng, partial=None):
    """Splits of one dimension nest in either order, and some leave blocks."""
    sharding, parts = [REPLICATED] * len(mesh), [1] * len(shape)
    for axis in rng.sample(range(len(mesh)), len(mesh)):
        skip = rng.choice((1, 1, 1, 2))
        dims = [d for d, n in enumerate(shape) if n and n % (parts[d] * skip * mesh[axis]) == 0]
        if partial and rng.random() < 0.2:
            sharding[axis] = partial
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


def in_lockstep(program, grid, inputs):
    """Each rank's results, with the updated inputs in place, from the reference evaluator."""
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
    return [[values[rank][value] for value in end.operands] for rank in ranks]


def _collect(op, stack, place):
    stack = stack[:, place] if op.TAKES_STACK else stack
    return stack if op.GIVES_STACK else _FOLDS[op.kind.data](stack, 0).to(stack.dtype)


def partitioned(module, mesh, shardings, wholes):
    """The partition, and the shardings of its outputs."""
    options = Options(verify_each=True)
    kinds, metas = entry_of(module).inputs, []
    for kind, whole in zip(kinds, wholes):
        stored = [1 if dim in kind.expanded else n for dim, n in enumerate(whole.shape)]
        metas.append(torch.empty(stored, dtype=whole.dtype, device="meta").expand(whole.shape))
    partition = Partitions(module, mesh, shardings, options).find(
        metas, lambda part: Program(part, options)
    )
    sizes = Binding(partition.guards.inputs, metas).values
    outputs = [
        map_blocks(kind.sharding, lambda blocks: as_expr(blocks.evaluate(sizes)))
        for kind in partition.outputs
    ]
    return partition, outputs


def is_safe_to_split_up(whole):
    return whole.dtype in (torch.float32, torch.float64, torch.int64) and whole.isfinite().all()


def check(seed):
    """Gives the number of collectives."""
    rng, graph = random.Random(seed), generate(seed)
    mesh = rng.choice(MESHES)
    grid = Grid(mesh, tuple(range(math.prod(mesh))))
    wholes = [each.clone() for each in graph.tensors(0, "cpu")[1]]
    values = graph.apply(fuzz_graphs.OnTorch(), wholes)
    shardings = [
        random_sharding(
            whole.shape,
            mesh,
            rng,
            Partial() if is_safe_to_split_up(whole) and number not in graph.updates else None,
        )
        for number, whole in zip(graph.inputs, wholes)
    ]
    module = fuzz_graphs.define(graph)._program().module.clone()
    entry = entry_of(module)
    entry.outputs = TensorsAttr(
        tuple(
            replace(kind, sharding=random_sharding(values[number].shape, mesh, rng))
            for kind, number in zip(entry.outputs.data, graph.outputs)
        )
        if seed % 2
        else entry.outputs.data
    )
    partition, output_shardings = partitioned(module, mesh, shardings, wholes)
    inputs = [[local_input(*pair, grid, r) for pair in zip(wholes, shardings)] for r in grid.ranks]
    results = in_lockstep(partition.program, grid, inputs)

    def compare(shards, number, sharding):
        is_exact = getattr(graph.nodes[number], "name", None) not in INEXACT_STEPS
        for rank in grid.ranks:
            want = local_input(values[number], sharding, grid, rank)
            tolerance = 0 if is_exact else 1e-4
            torch.testing.assert_close(
                shards[rank], want, rtol=tolerance, atol=tolerance, equal_nan=True
            )

    for position, (number, sharding) in enumerate(zip(graph.outputs, output_shardings)):
        compare([each[position] for each in results], number, sharding)
    for position, (number, sharding) in enumerate(zip(graph.inputs, shardings)):
        if number in graph.updates:
            compare([each[position] for each in inputs], graph.updates[number], sharding)
    return len(partition.collectives)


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
