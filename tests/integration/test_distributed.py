"""Sharded fusions in real processes, against the same definitions in one process."""

import os
import time
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fuzz_shardings import Case
from support import DEVICE, define, needs_gpu, randn
from support.ranks import assert_holds, collectives, mesh_of, run_ranks, shard, spread
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import fuser
from fuser import DataType, FusionDefinition, ParallelType, multidevice

R = Replicate()
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def run(function, *inputs, mesh=None, expect=None, **tolerances):
    """Each input is a whole tensor and its placements. Gives the outputs and the collectives."""
    wholes = [whole for whole, *_ in inputs]
    fd = define(function, wholes)
    with collectives() as calls:
        outputs = fd.execute([spread(*each, mesh=mesh) for each in inputs])
    for output, alone in zip(outputs, fd.execute(wholes), strict=True):
        assert_holds(output, alone, **(tolerances or CLOSE))
    assert expect is None or [kind for kind, _ in calls] == expect
    return outputs, calls


def split_over_mesh(tensor, dim, mesh):
    tensor.set_device_mesh(mesh)
    if dim is not None:
        tensor.outer_split(dim, mesh.size)
        tensor.axis(dim).parallelize(ParallelType.mesh_x)


def whole_world():
    return multidevice.DeviceMesh(list(range(dist.get_world_size())))


def linear(ops, *operands):
    return ops.linear(*operands)


def mlp(ops, x, up, up_bias, down, down_bias):
    return ops.add(ops.linear(ops.silu(ops.linear(x, up, up_bias)), down, down_bias), x)


def layer_norm(ops, x, weight):
    variance, mean = ops.var_mean(x, [-1], correction=0, keepdim=True)
    return ops.mul(ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1e-5))), weight)


def cross_entropy(ops, logits, labels):
    top = ops.max(logits, [1], keepdim=True)
    total = ops.sum(ops.exp(ops.sub(logits, top)), [1], keepdim=True)
    picked = ops.take_along_axis(logits, ops.broadcast(labels, [False, True]), 1)
    return ops.squeeze(ops.sub(ops.add(ops.log(total), top), picked), [1])


def column_parallel_linear():
    inputs = (randn(2, 3, 8), R), (randn(16, 8), Shard(0)), (randn(16), Shard(0))
    (y,), _ = run(linear, *inputs, expect=[])
    assert y.placements == (Shard(2),)


def row_parallel_linear():
    inputs = (randn(2, 3, 16), Shard(2)), (randn(8, 16), Shard(1)), (randn(8), R)
    (y,), _ = run(linear, *inputs, expect=["all_reduce"])
    assert y.placements == (R,)


def tensor_parallel_mlp():
    up, down = [(randn(32, 8), Shard(0)), (randn(32), Shard(0))], (randn(8, 32), Shard(1))
    _, calls = run(mlp, (randn(6, 8), R), *up, down, (randn(8), R))
    assert calls == [("all_reduce", 6 * 8 * 4)]


def sequence_parallel_norm():
    (y,), _ = run(layer_norm, (randn(2, 8, 24), Shard(1)), (randn(24), R), expect=[])
    assert y.placements == (Shard(1),)


def norm_over_a_split_dimension():
    _, calls = run(layer_norm, (randn(3, 64) + 100, Shard(1)), (randn(64), R), rtol=0, atol=1e-3)
    assert calls == [("all_gather", dist.get_world_size() * 2 * 3 * 4)]


def cross_entropy_over_a_split_vocabulary():
    logits, labels = randn(6, 128) * 5, torch.tensor([0, 127, 31, 32, 64, 97], device=DEVICE)
    (loss,), calls = run(cross_entropy, (logits, Shard(1)), (labels, R))
    assert calls == [("all_reduce", 2 * 6 * 4)] * 2  # the maxima and their NaN marks; two sums
    assert_holds(loss, F.cross_entropy(logits, labels, reduction="none"), R)


def sequence_parallel_block():
    def block(ops, x, gain, up, down):
        return ops.add(x, ops.linear(ops.relu(ops.linear(layer_norm(ops, x, gain), up)), down))

    inputs = (randn(2, 4, 8), Shard(1)), (randn(8), R), (randn(64, 8), Shard(0))
    (y,), _ = run(block, *inputs, (randn(8, 64), Shard(1)), expect=["all_gather", "reduce_scatter"])
    assert y.placements == (Shard(1),)


def attention_over_split_heads():
    def attention(ops, x, wq, wk, wv, wo):
        q, k, v = (
            ops.permute(ops.reshape(ops.linear(x, w), [2, 6, 4, 8]), [0, 2, 1, 3])
            for w in (wq, wk, wv)
        )
        heads = ops.sdpfa_fwd(q, k, v, is_causal=True)[0]
        return ops.linear(ops.reshape(ops.permute(heads, [0, 2, 1, 3]), [2, 6, 32]), wo)

    weights = [(randn(32, 16) / 4, Shard(0)) for _ in "qkv"]
    run(attention, (randn(2, 6, 16), R), *weights, (randn(16, 32), Shard(1)), expect=["all_reduce"])


def mismatched_splits_meet_by_all_to_all():
    inputs = (randn(8, 12), Shard(0)), (randn(8, 12), Shard(1))
    run(lambda ops, a, b: ops.mul(a, b), *inputs, expect=["all_to_all"])


def embedding_with_a_split_vocabulary():
    tokens = torch.randint(0, 32, (2, 5), device=DEVICE)
    inputs = (tokens, R), (randn(32, 6), Shard(0))
    run(lambda ops, *each: ops.embedding_fwd(*each), *inputs, expect=["all_reduce"], rtol=0, atol=0)


def random_numbers_are_those_of_one_process():
    x = randn(4, 8)

    def dropout(ops, x):
        mask = ops.lt(ops.rand_like(x), 0.5)
        return ops.mul(x, mask), mask, ops.uniform(0, 1, [3])

    fd = define(dropout, [x])
    torch.manual_seed(7)
    expected = fd.execute([x])
    torch.manual_seed(7 + dist.get_rank())
    outputs = fd.execute([spread(x, Shard(1))])
    for output, alone, placement in zip(outputs, expected, (Shard(1), Shard(1), R), strict=True):
        assert_holds(output, alone, placement, rtol=0, atol=0)


def updates_in_place():
    weight, gradient = randn(8, 3), randn(8, 3)
    with FusionDefinition() as fd:
        w, g = fd.from_pytorch(weight), fd.from_pytorch(gradient)
        fd.add_output(fd.ops.sub(w, g), w)
    held = spread(weight, Shard(0))
    version = held._version
    with collectives() as calls:
        assert fd.execute([held, DTensor.from_local(gradient, mesh_of(), [Partial("avg")])]) == []
    assert [kind for kind, _ in calls] == ["reduce_scatter"] and held._version > version
    assert_holds(held, weight - gradient)


def every_dtype_reduces():
    """Against torch, with NaNs on single ranks."""
    size, rank = dist.get_world_size(), dist.get_rank()
    folds = {"sum": torch.sum, "product": torch.prod, "max": torch.amax, "min": torch.amin}
    dtypes = torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float32, torch.complex64
    for dtype in dtypes:
        terms = torch.randint(-2, 3, (size, 2 * size), device=DEVICE).to(dtype)
        if dtype.is_floating_point:
            terms[0, 0] = terms[-1, -1] = torch.nan
        for name in list(folds)[: 2 if dtype.is_complex else None]:
            with FusionDefinition() as fd:
                x = fd.from_pytorch(terms[rank])
                y = fd.ops.set(x)
                fd.add_output(y)
                split_over_mesh(y, 0 if name in ("product", "min") else None, whole_world())
            (y,) = fd.execute([DTensor.from_local(terms[rank], mesh_of(), [Partial(name)])])
            assert_holds(y, folds[name](terms, 0).to(dtype), rtol=0, atol=0)


def new_sizes_and_layouts_reuse_the_partition():
    fd = define(lambda ops, x: (ops.sum(x, [0]), ops.max(x, [0])), [randn(8, 6)])
    for rows in (16, 32, 6):
        x = randn(rows, 6)
        local = shard(x, mesh_of(), [Shard(0)])
        local = local.T.contiguous().T if dist.get_rank() == 1 else local
        inputs = [DTensor.from_local(local, mesh_of(), [Shard(0)])]
        fd.execute(inputs)
        before = fuser.stats().compiles
        total, top = fd.execute(inputs)
        assert_holds(total, x.sum(0))
        assert_holds(top, x.amax(0))
        assert fuser.stats().compiles == before
    (partitions,) = fd._program().sharded._partitions.values()
    assert len(partitions._known) == 1


def nvfuser_interface():
    communicator, mesh = multidevice.Communicator.instance(), whole_world()
    assert (communicator.rank(), communicator.size()) == (dist.get_rank(), mesh.size)
    with FusionDefinition() as fd:
        tx = fd.define_tensor([-1, -1, 16], contiguity=True, dtype=DataType.BFloat16)
        tw = fd.define_tensor([8, 16], contiguity=True, dtype=DataType.BFloat16)
        tr = fd.define_tensor([-1, -1, 8], contiguity=True, dtype=DataType.BFloat16)
        ty = fd.ops.cast(fd.ops.add(fd.ops.linear(tx, tw), tr), DataType.BFloat16)
        fd.add_output(ty)
        for tensor, dim in ((tx, 2), (tw, 1), (tr, None), (ty, 1)):
            split_over_mesh(tensor, dim, mesh)
    x, w, r = (
        torch.randint(-3, 4, shape, device=DEVICE).bfloat16()
        for shape in ((2, 4, 16), (8, 16), (2, 4, 8))
    )
    shards = [multidevice.shard_tensor(x, tx), mesh.shard_tensor(w, 1), r]
    expected = F.linear(x, w) + r
    with collectives() as calls:
        (y,) = fd.execute(shards)
    assert [kind for kind, _ in calls] == ["reduce_scatter"]
    assert torch.equal(y, multidevice.shard_tensor(expected, ty))
    (sharding,) = fd.fec.get_output_shardings()
    assert sharding.mesh == mesh and sharding.axis_sharded_on(ParallelType.mesh_x) == 1

    dtensors = [spread(x, Shard(2)), spread(w, Shard(1)), spread(r, R)]
    assert_holds(fuser.execute_with_dtensors(fd, dtensors)[0], expected, Shard(1))
    executor = multidevice.MultiDeviceExecutor(fd.fusion, multidevice.MultiDeviceExecutorParams())
    assert torch.equal(executor.run(shards)[0], y)
    fd.validate(shards)
    fd.validate(dtensors, [expected])
    with pytest.raises(AssertionError, match="output 0 differs"):
        fd.validate(shards, [y + 50])
    communicator.barrier()


def saved_definitions_keep_their_shardings(folder):
    with FusionDefinition() as fd:
        tx, tw, tr = (fd.define_tensor([-1] * rank, dtype=DataType.Float) for rank in (3, 2, 3))
        fd.add_output(fd.ops.add(fd.ops.linear(tx, tw), tr))
        split_over_mesh(tw, 0, whole_world())
    x, w, r = randn(2, 3, 4), randn(8, 4), randn(2, 3, 8)
    shards = [x, multidevice.shard_tensor(w, tw), r]
    (y,) = fd.execute(shards)
    torch.testing.assert_close(y, whole_world().shard_tensor(F.linear(x, w) + r, 2))
    fd.save(path := folder / f"rank{dist.get_rank()}.fuser")
    assert torch.equal(fuser.load(path).execute(shards)[0], y)


def meshes_of_some_ranks_in_any_order():
    size, x = dist.get_world_size(), randn(4, 6)
    mesh = multidevice.DeviceMesh([size - 1, 0])
    with FusionDefinition() as fd:
        tx = fd.from_pytorch(x)
        outputs = [fd.ops.set(tx), fd.ops.neg(tx), fd.ops.sum(tx, [0])]
        for tensor, dim in zip((tx, *outputs), (0, None, 1, 0)):
            split_over_mesh(tensor, dim, mesh)
        for output in outputs:
            fd.add_output(output)
    results = fd.execute([mesh.shard_tensor(x, 0)])
    for result, whole, tensor in zip(results, (x, -x, x.sum(0)), outputs, strict=True):
        is_member = dist.get_rank() in (0, size - 1)
        own = multidevice.shard_tensor(whole, tensor) if is_member else x.new_empty(0)
        torch.testing.assert_close(result, own)


def mlp_on_a_2x2_mesh():
    x, up, down = (randn(6, 8), Shard(0), R), randn(32, 8), (randn(8, 32), R, Shard(1))
    inputs = x, (up, R, Shard(0)), (randn(32), R, Shard(0)), down, (randn(8), R, R)
    (y,), calls = run(mlp, *inputs, mesh=mesh_of(2, 2))
    assert y.placements == (Shard(0), R) and calls == [("all_reduce", 3 * 8 * 4)]


def reductions_on_a_2x2_mesh():
    mesh, x = mesh_of(2, 2), randn(8, 12)
    run(lambda ops, x: ops.sum(x), (x, Shard(0), Shard(1)), mesh=mesh, expect=["all_reduce"])
    run(layer_norm, (x, Shard(1), Shard(1)), (randn(12), R, R), mesh=mesh)
    labels = torch.tensor([0, 3, 5, 6, 8, 9, 11, 2], device=DEVICE)
    for placements in ((Shard(0), Shard(1)), (Shard(1), Shard(1))):
        run(cross_entropy, (x, *placements), (labels, R, R), mesh=mesh, expect=["all_reduce"] * 2)


def weights_that_fsdp_has_split_again():
    mesh, x = mesh_of(2, 2), randn(8, 3)
    local = shard(shard(x, mesh, (R, Shard(0))), mesh, (Shard(0), R))
    weight = DTensor.from_local(local, mesh, [_StridedShard(0, split_factor=2), Shard(0)])
    with collectives() as calls:
        (y,) = define(lambda ops, x: ops.neg(x), [x]).execute([weight])
    assert calls == [] and y.placements == weight.placements
    assert torch.equal(y.to_local(), -local)
    (y,) = define(lambda ops, x: ops.cumsum(x, 0), [x]).execute([weight])
    assert_holds(y, x.cumsum(0))


def random_graph(seed, mesh):
    case, rank = Case(seed, mesh), dist.get_rank()
    inputs = [each.to(DEVICE) for each in case.inputs(rank)]
    outputs = case.program(inputs, DEVICE)
    case.compare(rank, case.program.sharded.last, inputs, outputs)


def row_sums():
    return define(lambda ops, x: ops.sum(x, [1]), [randn(4, 4)])


def ranks_that_disagree():
    fd, rank, mesh = row_sums(), dist.get_rank(), mesh_of()
    inputs = [spread(randn(rows, 8), Shard(1)) for rows in (4, 6)]
    for each in inputs:  # both shapes are warm on every rank
        fd.execute([each])
    with pytest.raises(RuntimeError, match=r"disagree on input 0: rank 0 .*\[4, .* rank 1 .*\[6, "):
        fd.execute([inputs[rank == 1]])
    with pytest.raises(RuntimeError, match=r"disagree on input 0: .*split 1.*split 0"):
        fd.execute([DTensor.from_local(randn(4, 4), mesh, [Shard(rank != 1)])])
    own = "expected dtype" if rank == 1 else "rank 1 cannot run this call: .*expected dtype"
    with pytest.raises(RuntimeError, match=own):
        fd.execute([inputs[0].double() if rank == 1 else inputs[0]])

    with FusionDefinition() as other:
        x = other.define_tensor([-1, -1], dtype=DataType.Float)
        other.add_output(other.ops.sum(x, [1]))
        ranks = whole_world().tolist()
        split_over_mesh(x, 1, multidevice.DeviceMesh(ranks[::-1] if rank == 1 else ranks))
    with pytest.raises(RuntimeError, match=r"disagree on the mesh: rank 0 has \[0, 1"):
        other.execute([randn(4, 4)])
    x = randn(4, 8)
    assert_holds(fd.execute([spread(x, Shard(1))])[0], x.sum(1))  # and the next call works


def uneven_splits():
    mesh, x = mesh_of(), randn(3, 4 * dist.get_world_size() - 1)
    local = shard(x, mesh, [Shard(1)])
    uneven = DTensor.from_local(local, mesh, [Shard(1)], shape=x.shape, stride=x.stride())
    with pytest.raises(RuntimeError, match="input 0: dimension 1 does not split evenly"):
        row_sums().execute([uneven])


def wrong_meshes_and_placements():
    x, mesh = randn(4, 4), mesh_of()
    fd = define(lambda ops, a, b: ops.add(a, b), [x, x])
    column = DeviceMesh(DEVICE, mesh.mesh[:, None], _init_backend=False)
    with pytest.raises(RuntimeError, match="input 1: expected a DTensor on the mesh"):
        fd.execute([spread(x, R), DTensor.from_local(x, column, [R, R])])
    with pytest.raises(RuntimeError, match="sizes differ"):
        fd.execute([spread(x, Shard(0)), x[:3]])
    with FusionDefinition() as fd:
        tx = fd.from_pytorch(x)
        fd.add_output(fd.ops.neg(tx))
        split_over_mesh(tx, 0, whole_world())
    with pytest.raises(RuntimeError, match=r"is \[split 0\], as the definition declares"):
        fd.execute([spread(x, Shard(1))])


def dropout_in_attention_needs_equal_generators():
    q = randn(1, 4, 3, 8)
    fd = define(lambda ops, q: ops.sdpfa_fwd(q, q, q, dropout_p=0.5)[0], [q])
    torch.manual_seed(3)
    (expected,) = fd.execute([q])
    torch.manual_seed(3)
    assert_holds(fd.execute([spread(q, Shard(1))])[0], expected)
    torch.manual_seed(dist.get_rank())
    with pytest.raises(RuntimeError, match="disagree on the state of the generator"):
        fd.execute([spread(q, Shard(1))])


MODELS = [
    column_parallel_linear,
    row_parallel_linear,
    tensor_parallel_mlp,
    sequence_parallel_norm,
    cross_entropy_over_a_split_vocabulary,
    norm_over_a_split_dimension,
    mismatched_splits_meet_by_all_to_all,
    nvfuser_interface,
]
OPS = [
    attention_over_split_heads,
    embedding_with_a_split_vocabulary,
    random_numbers_are_those_of_one_process,
    updates_in_place,
    every_dtype_reduces,
]
SEVERAL_RANKS = [
    sequence_parallel_block,
    meshes_of_some_ranks_in_any_order,
    ranks_that_disagree,
    uneven_splits,
]


def test_two_ranks(tmp_path):
    others = [
        new_sizes_and_layouts_reuse_the_partition,
        partial(saved_definitions_keep_their_shardings, tmp_path),
        wrong_meshes_and_placements,
        dropout_in_attention_needs_equal_generators,
        *(partial(random_graph, seed, (2,)) for seed in range(6)),
    ]
    run_ranks(2, [*MODELS, *OPS, *SEVERAL_RANKS, *others])


def test_four_ranks():
    square = [mlp_on_a_2x2_mesh, reductions_on_a_2x2_mesh, weights_that_fsdp_has_split_again]
    square += [partial(random_graph, seed, (2, 2)) for seed in (6, 7)]
    run_ranks(4, [*MODELS, *SEVERAL_RANKS, *square])


def replays_in_a_cuda_graph():
    x, fd = spread(randn(4, 8), Shard(1)), row_sums()
    fd.execute([x])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (total,) = fd.execute([x])
    x.to_local().fill_(2)
    graph.replay()
    assert_holds(total, torch.full((4,), 16.0, device=DEVICE))


@needs_gpu
def test_nccl_with_one_rank():
    run_ranks(1, [*MODELS, *OPS, replays_in_a_cuda_graph], backend="nccl")


def outlives_its_process_group():
    fd, x = row_sums(), randn(4, 8)
    split_over_mesh(fd.fusion.inputs()[0], 1, mesh := whole_world())
    torch.testing.assert_close(fd.execute([mesh.shard_tensor(x, 1)])[0], x.sum(1))
    group, rank = weakref.ref(dist.group.WORLD), dist.get_rank()
    store = dist.PrefixStore("again", dist.group.WORLD.get_group_store())
    dist.destroy_process_group()
    assert group() is None
    dist.init_process_group("gloo", store=store, rank=rank, world_size=mesh.size)
    torch.testing.assert_close(fd.execute([mesh.shard_tensor(x, 1)])[0], x.sum(1))


def test_a_second_process_group():
    run_ranks(2, [outlives_its_process_group])


TIMEOUT_SECONDS = 10


def rank_one_dies(is_checked):
    os.environ["FUSER_CHECK_RANKS"] = str(int(is_checked))
    fd, x = row_sums(), spread(randn(4, 8), Shard(1))
    fd.execute([x])
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    start = time.monotonic()
    message = "rank 1 did not join this call" if is_checked else r"all_reduce among the ranks \[0"
    with pytest.raises(RuntimeError, match=message):
        fd.execute([x])
    assert time.monotonic() - start < TIMEOUT_SECONDS


@pytest.mark.parametrize("is_checked", [True, False])
def test_dead_rank(is_checked):
    run_ranks(2, [partial(rank_one_dies, is_checked)], timeout=TIMEOUT_SECONDS, dying=[1])
