"""Hand schedules that name a tile, for TMA and the tensor cores."""

import pytest
import torch
from support.products import integers, needs_wgmma

import fuser
from fuser import DataType, LoadStoreOpType, MemoryType, ParallelType

pytestmark = needs_wgmma
TMA = LoadStoreOpType.tma


def layer(ops, x, w, r):
    return ops.cast(ops.add(ops.linear(x, w), r), DataType.BFloat16)


def inputs():
    return [integers(136, 72), integers(72, 72), integers(136, 72)]


def define(function, examples, schedule):
    with fuser.FusionDefinition() as fd:
        handles = [fd.from_pytorch(each) for each in examples]
        fd.add_output(y := function(fd.ops, *handles))
        schedule(fd, *handles, y)
    return fd


def tiled(y, rows=128, columns=64, binding=ParallelType.mma):
    y.split(1, columns).split(0, rows)
    for axis in (1, 3):
        y.axis(axis).parallelize(binding)


def shared(cache):
    cache.set_memory_type(MemoryType.shared)
    return cache


def source_of(fd, examples, expected):
    assert torch.equal(fd.manual_execute(examples)[0], expected)
    return fd.explain(examples).kernels[0].source


def check_layer(schedule):
    x, w, r = examples = inputs()
    fd = define(layer, examples, schedule)
    return fd, source_of(fd, examples, x @ w.T + r)


@pytest.mark.slow
def test_factors_that_threads_copy_are_multiplied_by_mma_sync():
    _, source = check_layer(lambda fd, x, w, r, y: tiled(y))
    assert "mma_sync(" in source and "tma_" not in source


def test_tma_moves_just_what_is_cached_so():
    def schedule(fd, x, w, r, y):
        for each in (x, w):
            fd.sched.warp_specialize(shared(each.cache_after(TMA)), 2, 1, ParallelType.block_y)
        tiled(y)

    fd, source = check_layer(schedule)
    assert "wgmma_n64" in source and source.count("__grid_constant__") == 2
    assert "sched.circular_buffer(" in repr(fd) and "depth 2" in str(fd.explain(inputs()))


@pytest.mark.slow
def test_a_cluster_with_a_residual_and_a_store_by_tma():
    def schedule(fd, x, w, r, y):
        for each in (x, w, r):
            shared(each.cache_after(TMA))
        shared(y.cache_before(TMA))
        tiled(y, binding=ParallelType.tma)
        y.split(0, 2).axis(1).parallelize(ParallelType.grid_z)

    _, source = check_layer(schedule)
    assert "__cluster_dims__(2" in source and source.count("__grid_constant__") == 4


@pytest.mark.slow
def test_the_product_itself_can_be_the_output_and_carry_the_calls():
    x, w, _ = inputs()
    fd = define(lambda ops, x, w: ops.linear(x, w), [x, w], lambda fd, x, w, y: tiled(y))
    assert "mma_sync(" in source_of(fd, [x, w], x @ w.T)


@pytest.mark.slow
def test_tma_without_a_product():
    def schedule(fd, a, b, y):
        for each in (a, b):
            shared(each.cache_after(TMA)).circular_buffer(3)
        shared(y.cache_before(TMA))
        tiled(y, 128, 128, ParallelType.tma)

    a, b = examples = [integers(136, 200), integers(136, 200)]
    fd = define(lambda ops, a, b: ops.mul(a, b), examples, schedule)
    source = source_of(fd, examples, (a * b).float())
    assert "tma_load(" in source and "tma_store(" in source and "wgmma_n" not in source


@pytest.mark.parametrize(
    "calls, reason",
    [
        ("shared(x.cache_after(TMA))", "two axes that are bound"),
        ("x.cache_after(TMA); tiled(y)", "tma needs shared memory"),
        ("y.axis(0).parallelize(ParallelType.mma)", "split by a constant"),
        ("tiled(y); y.axis(0).parallelize(ParallelType.block_x)", "the threads follow"),
        ("tiled(y); tiled(r, 256)", "another tile"),
        ("tiled(y, 128, 72)", "must be multiples of"),
        ("tiled(y, 512, 512)", "too many registers"),
        ("shared(x.cache_after(TMA)); tiled(y)", "all factors or none"),
        ("shared(r.cache_after(TMA)); tiled(y)", "the factors do not come by TMA"),
        ("shared(r.cache_after()); tiled(y)", "only factors"),
        ("shared(x.cache_after()).circular_buffer(20); tiled(y)", "too much shared memory"),
    ],
)
@pytest.mark.sweep
def test_a_tile_that_cannot_run_is_refused(calls, reason):
    def schedule(fd, x, w, r, y):
        exec(calls, globals(), {"x": x, "w": w, "r": r, "y": y})

    with pytest.raises(RuntimeError, match=reason):
        define(layer, examples := inputs(), schedule).manual_execute(examples)
