"""Random legal schedules, written with the Python calls, change no result.

Each is legal by construction, so a refusal fails the test too. For a longer run:
`PYTHONPATH=tests python tests/fuzz/test_manual_random.py FIRST_SEED LAST_SEED [FUSION ...]`.
"""

import random
import sys
from math import prod

import pytest
import torch
from support import DEVICE, checked, randn, slow_except
from support.schedule_cases import CASES

import fuser
from fuser import DataType, MemoryType, ParallelType

GRID = ParallelType.grid_x, ParallelType.grid_y, ParallelType.grid_z
BLOCK = ParallelType.block_x, ParallelType.block_y, ParallelType.block_z
UNROLLED = ParallelType.unroll, ParallelType.unswitch, ParallelType.vectorize
MAX_PADDING = 3


def transform(rng, tv, extents):
    """Splits, merges and reorders `tv`, and keeps `extents` in step."""
    limit = max(prod(extents) * MAX_PADDING, 64)
    for _ in range(rng.randint(0, 6)):
        at, other, move = rng.randrange(len(extents)), rng.randrange(len(extents)), rng.random()
        if move < 0.3:
            other = other if rng.random() < 0.3 else min(at + 1, len(extents) - 1)
            if at != other and tv.axis(at).is_reduction() == tv.axis(other).is_reduction():
                tv.merge(at, other)
                extents[min(at, other)] = extents[at] * extents[other]
                del extents[max(at, other)]
        elif move < 0.45:
            tv.reorder({at: other})
            extents.insert(other, extents.pop(at))
        else:
            factor, is_inner = rng.choice([1, 2, 2, 3, 4, 4, 8, 16, 32]), rng.random() < 0.8
            parts = [-(-extents[at] // factor), factor][:: 1 if is_inner else -1]
            if prod(parts) * prod(extents) <= limit * extents[at]:
                tv.split(at, factor, is_inner)
                extents[at : at + 1] = parts


def parallelize(rng, tv, extents, within_cluster):
    """The axes `within_cluster` get no more blocks than a cluster has."""
    threads = unrolled = cluster = 1
    free = [*GRID, *BLOCK, *BLOCK, *UNROLLED, *[ParallelType.vectorize] * 3, ParallelType.serial]
    for at, extent in reversed(list(enumerate(extents))):
        kind, axis = rng.choice(free), tv.axis(at)
        if kind in BLOCK and threads * extent <= 256:
            threads *= extent
        elif kind in UNROLLED and unrolled * extent <= 16:
            unrolled *= extent
        elif kind in GRID and at in within_cluster:
            if cluster * extent > 4:
                continue
            cluster *= extent
        elif kind not in GRID:
            continue
        axis.parallelize(kind)
        free = [each for each in free if each is not kind or kind is ParallelType.unroll]


def draw(name, seed):
    rng, case = random.Random(f"{name} {seed}"), CASES[name]
    sizes = {
        "m": rng.choice([1, 2, 5, 8, 12]),
        "k": rng.choice([1, 2, 3, 4]),
        "n": rng.choice([1, 3, 8, 13, 16, 32, 40]),
    }
    dtype = rng.choice([torch.float32, torch.bfloat16])
    torch.manual_seed(seed)
    inputs = [randn(*map(sizes.get, shape), dtype=dtype) for shape in case.inputs.split()]
    with fuser.FusionDefinition() as fd:
        is_static = rng.random() < 0.25 and min(sizes.values()) > 1
        shapes = [list(x.shape) if is_static else [-1] * x.ndim for x in inputs]
        element = DataType.Float if dtype is torch.float32 else DataType.BFloat16
        handles = [fd.define_tensor(shape, rng.random() < 0.5, element) for shape in shapes]
        tv, *outputs = case.define(fd.ops, *handles)
        for output in outputs:
            fd.add_output(output)

        loads = [each.cache_after() for each in handles if rng.random() < 0.5]
        stores = [y.cache_before() for y in outputs if y is not tv and rng.random() < 0.3]
        # What follows a reduction across the grid is computed by a second kernel.
        whole = [y for y in stores if y.ndim > 1 and not y.axis(0).is_broadcast()]
        for cache in loads + whole:
            if rng.random() < 0.4:
                cache.set_memory_type(MemoryType.shared)
        extents = [eval(size, sizes.copy()) for size in case.axes.split()]
        transform(rng, tv, extents)
        if propagates := rng.random() < 0.7:
            fd.sched.transform_like(tv)
        reduced = [at for at in range(len(extents)) if tv.axis(at).is_reduction()]
        if len(reduced) > 1 and rng.random() < 0.5:
            tv = tv.rfactor(rng.sample(reduced, rng.randrange(1, len(reduced))))
        parallelize(rng, tv, extents, reduced if case.walks_twice else [])
        if propagates and rng.random() < 0.7:
            fd.sched.parallelize_like(tv)
        if rng.random() < 0.5:
            fd.sched.inline_most()
    return checked(fd), inputs


@pytest.mark.parametrize("seed", slow_except(range(3 if DEVICE == "cpu" else 24), [0]))
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_schedule_changes_no_result(name, seed):
    fd, inputs = draw(name, seed)
    print(fd.repro_script_for(inputs))
    fd.manual_validate(inputs)


if __name__ == "__main__":
    torch.set_num_threads(1)
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        for name in sys.argv[3:] or CASES:
            fd, inputs = draw(name, seed)
            try:
                fd.manual_validate(inputs)
            except Exception as error:
                failures += 1
                print(f"# {name}, seed {seed}: {error!r}\n{fd.repro_script_for(inputs)}")
    sys.exit(f"{failures} schedules failed" if failures else 0)
