"""Generated products. Their data are small integers, so a wrong index shows as a wrong value."""

import pytest
import torch
from support import DEVICE, define, randn, slow_except
from support.products import generated, integers, needs_wgmma, program_with, steps_of, tile

import fuser
from fuser import DataType
from fuser.passes.products.choose import shapes
from fuser.runtime.compile.nvrtc import compile_source

pytestmark = needs_wgmma
F32, BF16 = DataType.Float, DataType.BFloat16
SMALL = tile(64, 64, teams=2)


def check(function, expected, inputs, steps=("matmul",), **settings):
    """`expected` takes the inputs in float32, where all of its arithmetic is exact."""
    program = program_with(generated(function, inputs), **settings)
    outputs = program(inputs)
    assert steps_of(program.last_plan)[: len(steps)] == list(steps)
    wanted = expected(*(x.float() if x.is_floating_point() else x for x in inputs))
    for output, want in zip(outputs, wanted if type(wanted) is tuple else [wanted], strict=True):
        torch.testing.assert_close(output, want.to(output.dtype), rtol=0, atol=0)
    return program.last_plan


def matmul(ops, a, b):
    return ops.matmul(a, b)


def residual(ops, a, b, c):
    return ops.cast(ops.add(ops.matmul(a, b), c), BF16)


MAJORS = [(False, False), (False, True), (True, False), (True, True)]


@pytest.mark.parametrize("majors", slow_except(MAJORS, MAJORS[1:3]))
@pytest.mark.sweep
def test_both_majors_of_both_factors(majors):
    a, b = integers(72, 72, transposed=majors[0]), integers(72, 104, transposed=majors[1])
    check(matmul, torch.matmul, [a, b], **tile(128, 128))


@pytest.mark.slow
@pytest.mark.parametrize(
    "number, shape", [*enumerate(shapes())][:: 1 if DEVICE == "cuda" else 4], ids=str
)
def test_each_tile_with_ragged_edges(number, shape):
    rows, columns = shape.rows * shape.cluster_rows + 8, shape.columns * shape.cluster_columns + 8
    majors = MAJORS[number // 4 % 4]
    a, b = integers(rows, 136, transposed=majors[0]), integers(136, columns, transposed=majors[1])
    cluster = shape.cluster_rows, shape.cluster_columns
    settings = tile(shape.rows, shape.columns, shape.teams, cluster)
    (kernel,) = check(matmul, torch.matmul, [a, b], **settings).kernels
    binary = compile_source(kernel.unit, 90)
    assert not binary.is_serialized and not binary.local_bytes
    # `setmaxnreg` waits for ever unless the block starts with all of its registers.
    assert binary.registers == 65536 // kernel.config.threads // 8 * 8


NARROW = [(128, 48, 1), (64, 112, 2), (128, 96, 1), (192, 80, 1), (128, 272, 1), (128, 160, 2)]


@pytest.mark.parametrize("sides", slow_except(NARROW, NARROW[:1]), ids=str)
def test_tiles_with_narrow_panels(sides):
    number = NARROW.index(sides)
    rows, columns, (left, right) = sides[0] + 8, sides[1] + 8, MAJORS[number % 4]
    factors = integers(rows, 72, transposed=left), integers(72, columns, transposed=right)
    inputs = [*factors, integers(rows, columns, transposed=number > 2)]
    settings = tile(*sides, cluster=(1 + number % 2, 1))
    plan = check(residual, lambda a, b, c: a @ b + c, inputs, **settings, split_k=1)
    assert len(plan.kernels[0].tensor_maps) == 4


@pytest.mark.parametrize("depth", slow_except([8, 64, 520, 1100], [8]))
@pytest.mark.slow
def test_a_ring_with_fewer_steps_than_stages_or_many_laps(depth):
    check(matmul, torch.matmul, [integers(130, depth), integers(depth, 72)], **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [tile(128, 128), tile(64, 128, 2, (1, 2))], ids=["one", "two"])
def test_a_residual_comes_by_tma(settings):
    inputs = [integers(200, 72), integers(72, 264), integers(200, 264)]
    plan = check(residual, lambda a, b, c: a @ b + c, inputs, **settings)
    assert len(plan.kernels[0].tensor_maps) == 4


@pytest.mark.slow
def test_odd_sizes_are_stored_without_tma():
    inputs = [integers(35, 33), integers(33, 67), integers(35, 67).contiguous()]
    plan = check(residual, lambda a, b, c: a @ b + c, inputs, **SMALL)
    assert len(plan.kernels[0].tensor_maps) == 2


@pytest.mark.parametrize("width", slow_except([67, 70, 76], [67]))
def test_rows_that_tma_cannot_store_share_its_staging(width):
    def function(ops, a, b):
        y = ops.matmul(a, b)
        return y, ops.gt(y, 0), ops.stride_order(ops.cast(ops.neg(y), BF16), [2, 0, 1])

    inputs, columns = [integers(2, 72, 24), integers(2, 24, width)], {67: 64, 70: 48, 76: 96}[width]
    plan = check(function, lambda a, b: (a @ b, a @ b > 0, -a @ b), inputs, **tile(64, columns, 2))
    assert len(plan.kernels[0].tensor_maps) == 3


@pytest.mark.slow
def test_float16_with_a_bias_and_a_batch_that_joins_the_rows():
    inputs = [integers(*shape, dtype=torch.float16) for shape in ((3, 20, 24), (40, 24), (40,))]
    plan = check(lambda ops, *x: ops.linear(*x), torch.nn.functional.linear, inputs, **SMALL)
    assert [len(each.box) for each in plan.kernels[0].tensor_maps] == [2, 2, 2]


@pytest.mark.slow
def test_batches_with_a_broadcast_and_heads_that_interleave():
    a, b = integers(2, 20, 2, 16).permute(0, 2, 1, 3), integers(2, 1, 16, 24)
    check(matmul, torch.matmul, [a, b], **SMALL)


@pytest.mark.slow
def test_outputs_of_several_dtypes_and_layouts():
    def function(ops, a, b, scale):
        y = ops.matmul(a, b)
        scaled = ops.mul(y, ops.broadcast(scale, [False, True]))
        turned = ops.stride_order(ops.cast(ops.neg(y), BF16), [0, 1])
        return y, scaled, ops.gt(y, 0), ops.cast(ops.relu(y), DataType.Float8_e5m2), turned

    def expected(a, b, scale):
        return (y := a @ b), y * scale[:, None], y > 0, y.relu(), -y

    inputs = [integers(40, 24), integers(24, 56), integers(40, dtype=torch.float32)]
    check(function, expected, inputs, **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [48, 96, 64])
def test_tma_stores_elements_of_each_size_and_a_transposed_result(columns):
    def function(ops, a, b):
        y = ops.matmul(a, b)
        turned = ops.stride_order(ops.cast(ops.neg(y), BF16), [0, 1])
        byte = ops.cast(ops.relu(y), DataType.Float8_e5m2)
        return y, ops.cast(ops.abs(y), F32), byte, ops.gt(y, 0), turned

    inputs = [integers(72, 24), integers(24, 112)]
    expected = lambda a, b: ((y := a @ b), y.abs(), y.relu(), y > 0, -y)  # noqa: E731
    plan = check(function, expected, inputs, **tile(64, columns, 2))
    assert len(plan.kernels[0].tensor_maps) == 7


@pytest.mark.slow
def test_float32_is_rounded_to_tf32_only_while_torch_allows_it(restoring_precision, tmp_path):
    x, w = inputs = [1 + torch.rand(37, 40, device=DEVICE), torch.eye(40, device=DEVICE)]
    fd = generated(matmul, inputs)
    for precision in ("highest", "high", "highest", "high"):
        torch.set_float32_matmul_precision(precision)
        error = (fd.validate(inputs)[0] - x).abs().max()
        assert 2**-12 < error <= 2**-11 if precision == "high" else error == 0
    fd.save(tmp_path / "saved.fuser")
    torch.set_float32_matmul_precision("highest")
    assert torch.equal(fuser.load(tmp_path / "saved.fuser").execute([x, w])[0], x)


@pytest.mark.slow
@pytest.mark.parametrize("majors, copies", [(MAJORS[1], 0), (MAJORS[0], 1), (MAJORS[2], 2)])
def test_a_float32_factor_that_is_summed_across_its_rows_is_copied(
    majors, copies, restoring_precision
):
    torch.set_float32_matmul_precision("high")
    shapes = (2, 40, 37), (37, 24)
    inputs = [integers(*s, dtype=torch.float32, transposed=t) for s, t in zip(shapes, majors)]
    *before, product = check(matmul, torch.matmul, inputs, ()).kernels
    assert len(before) == copies and "tf32" in product.source


def test_a_gather_in_the_epilogue_checks_only_the_rows_that_exist():
    def function(ops, a, b, table, index):
        return ops.add(ops.matmul(a, b), ops.index_select(table, index, 0))

    inputs = [
        integers(20, 24),
        integers(24, 40),
        integers(5, 40),
        torch.arange(20, device=DEVICE) % 5,
    ]
    plan = check(function, lambda a, b, table, index: a @ b + table[index], inputs, **SMALL)
    assert not compile_source(plan.kernels[0].unit, 90).is_serialized


@pytest.mark.slow
def test_products_with_a_common_factor_load_it_once():
    def gated(ops, x, gate, up):
        return (g := ops.linear(x, gate)), ops.mul(g, ops.linear(x, up))

    inputs = [integers(40, 72), integers(56, 72), integers(56, 72)]
    plan = check(gated, lambda x, g, u: (x @ g.T, (x @ g.T) * (x @ u.T)), inputs, **SMALL)
    assert sorted(each.argument for each in plan.kernels[0].tensor_maps) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("scale", [1.0, 0.5])
@pytest.mark.sweep
def test_products_that_are_added_share_their_accumulators(scale):
    def function(ops, a, b, c, d):
        return ops.add(ops.matmul(a, b), ops.mul(ops.matmul(c, d), scale))

    inputs = [integers(40, 72), integers(72, 56), integers(40, 16), integers(16, 56)]
    plan = check(function, lambda a, b, c, d: a @ b + c @ d * scale, inputs, **SMALL)
    assert plan.kernels[0].source.count("float sums") == 1


REDUCTIONS = [(0, "sum", 2), (0, "max", 1), (1, "sum", 1), (1, "max", 2)]


@pytest.mark.slow
@pytest.mark.parametrize("dim, kind, teams", REDUCTIONS)
def test_a_reduction_ignores_what_lies_past_the_edges(dim, kind, teams):
    def function(ops, a, b):
        y = ops.sub(ops.matmul(a, b), 100.0)
        return y, getattr(ops, kind)(y, [dim])

    def expected(a, b):
        y = a @ b - 100
        return y, y.sum(dim) if kind == "sum" else y.amax(dim)

    check(function, expected, [integers(300, 24), integers(24, 136)], **tile(128, 64, teams))


@pytest.mark.slow
@pytest.mark.parametrize("dim", [0, 1])
def test_a_log_sum_exp_is_found_tile_by_tile(dim):
    def function(ops, a, b):
        y = ops.matmul(a, b)
        wide = ops.cast(y, F32)
        top = ops.max(wide, [dim], keepdim=True)
        return y, ops.add(ops.log(ops.sum(ops.exp(ops.sub(wide, top)), [dim], keepdim=True)), top)

    a, b = inputs = [integers(136, 24), integers(24, 200)]
    program = program_with(generated(function, inputs), **tile(128, 64, 2))
    y, total = program(inputs)
    assert steps_of(program.last_plan)[0] == "matmul" and torch.equal(y, a @ b)
    torch.testing.assert_close(total, y.float().logsumexp(dim, keepdim=True))


@pytest.mark.parametrize("parts", slow_except([2, 3, 4], [2]))
def test_split_k_with_a_ragged_or_an_empty_last_part(parts):
    depth = {2: 200, 3: 520, 4: 136}[parts]
    a, b = integers(40, depth, transposed=parts == 3), integers(depth, 67)
    inputs, steps = [a, b, integers(40, 67)], ("matmul", "pointwise")
    check(residual, lambda a, b, c: a @ b + c, inputs, steps, **SMALL, split_k=parts)


@pytest.mark.slow
def test_split_k_on_mma_sync():
    inputs = [integers(40, 137)[:, 1:], integers(136, 24)]
    plan = check(matmul, torch.matmul, inputs, **tile(128, 64), split_k=4)
    assert "mma_sync(" in plan.kernels[0].source


@pytest.mark.slow
@pytest.mark.parametrize("name, accumulators", [("positive", 1), ("relu", 2)])
def test_split_k_adds_the_parts_before_any_other_op(name, accumulators):
    def function(ops, a, b, c, d):
        first = ops.matmul(a, b)
        return ops.add(ops.relu(first) if name == "relu" else first, ops.matmul(c, d))

    inputs = [integers(40, 136), integers(136, 24), integers(40, 72), integers(72, 24)]
    expected = lambda a, b, c, d: getattr(torch, name)(a @ b) + c @ d  # noqa: E731
    plan = check(function, expected, inputs, **SMALL, split_k=2)
    assert plan.kernels[0].source.count("float sums") == accumulators


@pytest.mark.slow
def test_after_split_k_a_reader_can_have_whole_rows():
    def function(ops, a, b):
        y = ops.matmul(a, b)
        return ops.sub(y, ops.max(y, [1], keepdim=True))

    inputs, steps = [integers(40, 520), integers(520, 56)], ("matmul", "inner_persistent")
    check(function, lambda a, b: a @ b - (a @ b).amax(1, keepdim=True), inputs, steps)


def test_one_kernel_serves_a_range_of_row_counts():
    fd = generated(matmul, inputs := [integers(40, 24), integers(24, 40)])
    for rows in (40, 36, 64):
        inputs[0] = integers(rows, 24)
        assert torch.equal(fd.execute(inputs)[0], inputs[0] @ inputs[1])
    assert len(program_with(fd).plans) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [tile(64, 64, 2), tile(128, 64, 1, (2, 1))], ids=["one", "two"]
)
def test_the_last_tile_moves_back_and_stores_only_its_own_rows(settings):
    def function(ops, a, b, c):
        y = ops.cast(ops.add(ops.matmul(a, b), c), BF16)
        return y, ops.sum(ops.cast(y, F32), [1]), ops.cast(y, DataType.Double)

    inputs = [integers(277, 24), integers(24, 72), integers(277, 72)]
    check(function, lambda a, b, c: ((y := a @ b + c), y.sum(1), y), inputs, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("left, right", MAJORS)
def test_swapped_sides_give_narrow_tiles_along_the_rows_of_the_result(left, right):
    factors = integers(104, 24, transposed=left), integers(24, 136, transposed=right)
    inputs = [*factors, integers(104, 136)]
    plan = check(residual, lambda a, b, c: a @ b + c, inputs, **tile(128, 48), swap_sides=1)
    assert f"wgmma_n48_bf16<{not right}, {left}>".lower() in plan.kernels[0].source


HALF_ROWS = [(96, (1, 1)), (160, (2, 1)), (288, (1, 2))]


@pytest.mark.parametrize("case", slow_except(HALF_ROWS, HALF_ROWS[:1]), ids=str)
def test_a_transposed_factor_comes_in_half_rows_if_whole_ones_do_not_fit_the_tile(case):
    columns, cluster = case
    inputs = [integers(136, 72), integers(72, 2 * columns + 8)]
    plan = check(matmul, torch.matmul, inputs, **tile(128, columns, cluster=cluster), split_k=1)
    assert "matrix_descriptor<true>" in plan.kernels[0].source


def test_64_bit_indices():
    inputs = [integers(40, 24), integers(24, 40), integers(40, 40)]
    (output,) = generated(residual, inputs, index_bits=64).execute(inputs)
    assert torch.equal(output, inputs[0] @ inputs[1] + inputs[2])


def test_an_update_of_the_residual_is_right():
    a, b, c = inputs = [integers(40, 24), integers(24, 40), integers(40, 40)]
    wanted = a @ b + c
    with fuser.FusionDefinition(matmul="generated") as fd:
        handles = [fd.from_pytorch(each) for each in inputs]
        fd.add_output(residual(fd.ops, *handles), alias_input=handles[2])
    fd.execute(inputs)
    assert torch.equal(c, wanted)


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.sweep
def test_an_unstored_product_is_rounded_only_under_exact(is_exact):
    a, b = randn(16, 64, dtype=torch.bfloat16), randn(64, 16, dtype=torch.bfloat16)
    fd = generated(lambda ops, a, b: ops.cast(ops.matmul(a, b), F32), [a, b], exact=is_exact)
    (output,) = fd.validate([a, b])
    assert torch.equal(output, output.bfloat16().float()) == is_exact


def test_the_quick_erf_of_a_gelu_is_as_good_as_float32():
    def error(ops, x, exact):
        return ops.cast(ops.sub(ops.add(ops.erf(x), 1.0), exact), BF16)

    special = torch.tensor([0.0, -0.0, 30, -30, 1e30, torch.inf, -torch.inf])
    x = torch.cat([torch.linspace(-6, 6, 4001), special]).to(DEVICE)
    inputs = [x, (x.double().erf() + 1).float()]
    fd = define(error, inputs)
    assert "erff" not in fd.explain(inputs).kernels[0].source
    assert fd.execute(inputs)[0].abs().max() < 3e-7
    assert fd.execute([x * torch.nan, x])[0].isnan().all()
