"""Sharded fusions in one process. tests/integration/test_distributed.py has the real ranks."""

from functools import partial
from itertools import product

import fuzz_shardings
import pytest
import torch
from fuzz_shardings import grid_of, in_lockstep, local_input, on_mesh
from support import define, randn, slow_except

import fuser
from fuser import DataType, FusionDefinition, ParallelType, multidevice
from fuser.dialects.common.expr import as_expr
from fuser.dialects.common.sharding import REPLICATED, Split
from fuser.runtime.compile.plan import LibraryCall
from fuser.runtime.reference.reference import evaluate


@pytest.mark.parametrize("seed", slow_except(range(24), range(6)))
@pytest.mark.sweep
def test_random_graph(seed):
    fuzz_shardings.check(seed)


def attention_and_gradients(ops, q, kv):
    output, rows, seed, offset = ops.sdpfa_fwd(q, kv, kv, is_causal=True)
    return output, *ops.sdpfa_bwd(q, q, kv, kv, output, rows, None, True, seed, offset, None)


def indices(*shape):
    return torch.rand(shape).argsort(0)


LIBRARY_CALLS = {
    "matmul": (lambda ops, a, b: ops.matmul(a, b), lambda r: [r(2, 1, 2, 4), r(2, 4, 2)]),
    "matrix by vector": (lambda ops, a, b: ops.matmul(a, b), lambda r: [r(2, 4), r(4)]),
    "vector by stack": (lambda ops, a, b: ops.matmul(a, b), lambda r: [r(4), r(2, 4, 6)]),
    "linear": (lambda ops, *each: ops.linear(*each), lambda r: [r(2, 4), r(6, 4), r(6)]),
    "attention": (attention_and_gradients, lambda r: [r(2, 2, 4, 2), r(2, 2, 4, 2)]),
    "attention with a bias": (
        lambda ops, q, bias: ops.sdpfa_fwd(q, q, q, bias)[:2],
        lambda r: [r(1, 2, 4, 2), r(4, 4)],
    ),
    "topk": (lambda ops, x: ops.topk(x, 2, 1, sorted=True), lambda r: [r(4, 4)]),
    "argsort": (lambda ops, x: ops.argsort(x, 0), lambda r: [r(4, 4)]),
    "scan and argmax": (lambda ops, x: ops.argmax(ops.cumsum(x, 1), 1), lambda r: [r(4, 4)]),
    "scatter": (
        lambda ops, x, index: ops.scatter(x, index, ops.neg(x), 0),
        lambda r: [r(4, 4), indices(4, 4)],
    ),
    "index_put_accumulate": (
        lambda ops, *each: ops.index_put_accumulate(*each),
        lambda r: [r(4, 2), indices(4) // 2, r(4, 2)],
    ),
    "welford": (lambda ops, x: ops.welford(x, [0, 2]), lambda r: [r(4, 2, 6)]),
}


@pytest.mark.parametrize("name", slow_except(LIBRARY_CALLS, ["linear"]))
@pytest.mark.slow
def test_every_split_of_the_operands(name):
    function, make = LIBRARY_CALLS[name]
    wholes, grid = make(torch.randn), grid_of((2,))
    fd = define(function, wholes)
    expected = evaluate(fd._program().module, wholes, torch.device("cpu"))
    choices = [
        [(REPLICATED,), *((Split(dim),) for dim, size in enumerate(x.shape) if size > 1)]
        for x in wholes
    ]
    for shardings in product(*choices):
        inputs = [[local_input(*each, grid, r) for each in zip(wholes, shardings)] for r in (0, 1)]
        call, results = in_lockstep(on_mesh(fd, (2,), shardings), inputs)
        for rank, outputs in enumerate(results):
            for got, whole, sharding in zip(outputs, expected, call.outputs, strict=True):
                torch.testing.assert_close(got, local_input(whole, sharding, grid, rank))


def test_index_outside_a_split_table_is_an_error():
    table, index = torch.randn(8), torch.tensor([1, 8])
    fd = define(lambda ops, *each: ops.gather(*each, 0), [table, index])
    program = on_mesh(fd, (2,), [(Split(0),), ()])
    with pytest.raises(IndexError):
        in_lockstep(program, [[part, index] for part in table.chunk(2)])


@pytest.mark.slow
def test_segmentation_keeps_the_collectives_in_order():
    """The readers of `x` could share a kernel if the second collective were to come first."""

    def function(ops, x, y):
        least = ops.neg(ops.min(x, [1]))
        return least, ops.mul(x, ops.max(y, [1], keepdim=True))

    x = torch.empty(4, 8, device="meta")
    program, inputs = on_mesh(define(function, [x, x]), (2,), [(Split(1),)] * 2).on_this_rank(
        [x, x]
    )
    written = [op.options for op in program.module.walk() if op.name == "fusion.all_reduce"]
    steps = program.plan(inputs, torch.device("cpu"))[0].steps
    assert [step.options for step in steps if isinstance(step, LibraryCall)] == written
    assert len(written) == 2


def test_the_cheaper_operand_travels_at_each_size():
    meta = partial(torch.empty, device="meta")
    fd = define(lambda ops, x, w: ops.linear(x, w), [meta(2, 2), meta(2, 2)])
    program = on_mesh(fd, (2,), [(Split(0),)] * 2)
    calls = [program.sharded.describe([meta(rows, 8), meta(64, 8)]) for rows in (3, 4, 8, 999)]
    assert [call.outputs for call in calls] == [((Split(1),),)] * 3 + [((Split(0),),)]
    assert calls[0].partition is calls[1].partition
    assert calls[0].partition.program.key == calls[2].partition.program.key


def row_sums(declare, shape=(-1, -1)):
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape, dtype=DataType.Float)
        fd.add_output(y := fd.ops.sum(x, [1]))
        declare(x, y)
    return fd


def split(tensor, dim, ranks, factor=None, kind=ParallelType.mesh_x):
    tensor.set_device_mesh(mesh := multidevice.DeviceMesh(ranks))
    tensor.outer_split(dim, factor or mesh.size)
    tensor.axis(dim).parallelize(kind)


def test_a_process_without_a_group_is_a_mesh_of_one():
    communicator = multidevice.Communicator.instance()
    communicator.barrier()
    assert (communicator.rank(), communicator.size(), communicator.local_rank()) == (0, 1, 0)
    x = randn(3, 5)
    torch.testing.assert_close(row_sums(lambda x, y: split(x, 1, [0])).execute([x])[0], x.sum(1))
    with pytest.raises(RuntimeError, match="world size is 1; start the processes with torchrun"):
        row_sums(lambda x, y: split(x, 1, [0, 1])).execute([x])


def test_shapes_and_plans_need_no_other_rank():
    fd = row_sums(lambda x, y: (split(x, 1, range(4)), split(y, 0, range(4))))
    shard = torch.empty(8, 6, device="meta")
    assert fd.execute([shard])[0].shape == (2,)
    assert fd.fec.get_output_shardings()[0].axis_sharded_on(ParallelType.mesh_x) == 0
    assert "reduce_scatter" in str(fd.explain([shard]))
    with pytest.raises(RuntimeError, match="dimension 0 does not split evenly into 4 parts"):
        fd.execute([shard[:7]])


def test_shardings_are_part_of_the_definition():
    fd = row_sums(lambda x, y: split(x, 1, [[0, 1], [2, 3]], 2, ParallelType.mesh_y))
    text = fd.fusion.print_math()
    assert "fusion.mesh [2, 2]" in text and "sharded [split 1, replicated]" in text
    scope = {
        "FusionDefinition": FusionDefinition,
        "DataType": DataType,
        "ParallelType": ParallelType,
    }
    exec(repr(fd), scope)
    scope["nvfuser_fusion"](replayed := FusionDefinition())
    fuser.clone(fd, cloned := FusionDefinition())
    (parsed := FusionDefinition()).define_ir(text)
    assert fd.fusion == replayed.fusion == cloned.fusion
    assert parsed.fusion.print_math() == text
    assert fd.fusion != row_sums(lambda x, y: None).fusion


def test_a_split_within_blocks():
    with FusionDefinition() as fd:
        qkv = fd.define_tensor([12], dtype=DataType.Int)
        fd.add_output(fd.ops.neg(qkv))
        qkv.set_device_mesh(multidevice.DeviceMesh([1, 0]))
        qkv.outer_split(0, 3).outer_split(1, 2).axis(1).parallelize(ParallelType.mesh_x)
    assert fd._program().inputs[0].sharding == (Split(0, as_expr(3)),)
    assert multidevice.shard_tensor(torch.arange(12), qkv).tolist() == [2, 3, 6, 7, 10, 11]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda x, y: split(x, 1, [0, 1], factor=4), "extent 4, but the mesh has 2 ranks"),
        (lambda x, y: split(x, 1, [0, 1], kind=ParallelType.mesh_y), "has no such axis"),
        (lambda x, y: x.axis(0).parallelize(ParallelType.mesh_x), "call set_device_mesh"),
        (lambda x, y: (split(x, 1, [0, 1]), split(y, 0, [1, 2])), "runs on one mesh"),
        (lambda x, y: (split(x, 1, [0, 1]), split(x, 0, [0, 1])), "only one axis|already"),
        (lambda x, y: split(x.merge(0, 1), 0, [0, 1]), "must be a dimension, or split from one"),
    ],
)
def test_bad_declarations(declare, message):
    with pytest.raises(RuntimeError, match=message):
        row_sums(declare).execute([torch.empty(4, 4, device="meta")])


def test_a_static_size_that_does_not_split():
    fd = row_sums(lambda x, y: split(x, 1, [0, 1]), shape=(4, 5))
    with pytest.raises(RuntimeError, match="dimension 1 does not split evenly into 2 parts"):
        fd.execute([torch.empty(4, 3, device="meta")])


def test_a_whole_tensor_in_place_of_its_shard():
    fd = row_sums(lambda x, y: split(x, 1, [0, 1]), shape=(4, 6))
    with pytest.raises(RuntimeError, match=r"to be 6, got 12; input 0 is this rank's shard \[4, 6"):
        fd.execute([torch.empty(4, 6, device="meta")])


@pytest.mark.parametrize("ranks", [[], 3, [0, 0], [-1], [0.5], [[0, 1], [2]], "01"])
def test_bad_meshes(ranks):
    with pytest.raises((RuntimeError, TypeError), match="mesh"):
        multidevice.DeviceMesh(ranks)
