"""`FusionDefinition` beyond `execute`: printing, cloning, segments, caches, files and errors."""

import math

import numpy as np
import pytest
import torch
from support import DEVICE, define, randn
from support.nvfuser_cases import CASES
from support.nvfuser_cases import define as define_case

import fuser
from fuser import DataType, FusionDefinition
from fuser.dialects.text import parse_module


def rebuilt(fd):
    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), scope)
    with FusionDefinition() as new:
        scope["nvfuser_fusion"](new)
    return new


def cloned(fd):
    fuser.clone(fd, new := FusionDefinition())
    return new


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, equal_nan=True, check_stride=True)


def two_kernels(ops, x):
    return ops.sum(ops.segment_set(ops.exp(x)), [1])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_repr_clone_and_segments_give_equal_values_and_strides(name):
    function, make_inputs = CASES[name]

    def run(fd):
        torch.manual_seed(0)
        inputs = make_inputs()
        return [*fd.execute(inputs), *inputs]

    fd = define_case(fuser, function, make_inputs())
    expected, segmented = run(fd), cloned(fd)
    segmented.segment(make_inputs())
    for copy in (rebuilt(fd), segmented):
        assert copy.fusion == fd.fusion and repr(copy) == repr(fd)
        assert_same(run(copy), expected)


def test_repr_names_values_and_spells_every_number():
    with FusionDefinition() as fd:
        x = fd.define_tensor(sizes=(4, 6), strides=(1, 4))
        (n,) = fd.define_vector(1)
        sizes = x.shape()
        y = fd.ops.clamp(fd.ops.add(x, np.float32(0.5)), -math.inf, math.nan)
        fd.add_output(fd.ops.reshape(fd.ops.mul(y, complex(math.inf, -0.0)), (n, sizes[1])))
        sizes.clear()
    assert repr(fd).splitlines() == [
        "def nvfuser_fusion(fd : FusionDefinition) -> None :",
        "    tv0 = fd.define_tensor(shape=[-1, -1], contiguity=[True, True], "
        "dtype=DataType.Float, is_cpu=False, stride_order=[0, 1])",
        "    [c1] = fd.define_vector(1)",
        "    [c2, c3] = fd.ops.shape(tv0)",
        "    tv4 = fd.ops.add(tv0, 0.5)",
        '    tv5 = fd.ops.clamp(tv4, float("-inf"), float("nan"))',
        '    tv6 = fd.ops.mul(tv5, complex(float("inf"), -0.0))',
        "    tv7 = fd.ops.reshape(tv6, [c1, c3])",
        "    fd.add_output(tv7)",
    ]
    assert rebuilt(fd).fusion == fd.fusion


def test_a_failed_call_leaves_nothing_behind():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 3])
        with pytest.raises(RuntimeError, match="expand"):
            fd.ops.expand(x, [7, 4])  # requires 7 rows before it finds that 3 is not 4
        with pytest.raises(fuser.runtime.common.limits.LimitError):
            fd.ops.uniform(0.0, 1.0, [1] * 65)
        fd.add_output(fd.ops.rand_like(x))
    assert rebuilt(fd).fusion == fd.fusion
    assert fd.validate([randn(5, 3)])[0].shape == (5, 3)


def test_ops_added_after_a_run_take_effect():
    x = randn(5)
    fd = define(lambda ops, a: ops.neg(a), [x])
    fd.execute([x])
    fd.add_output(fd.ops.abs(fd.fusion.inputs()[0]))
    assert_same(fd.execute([x]), [-x, x.abs()])


@pytest.mark.parametrize("pack", [list, tuple, iter])
def test_a_vector_is_passed_whole_or_item_by_item(pack):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.reshape(fd.define_tensor([-1]), fd.define_vector(2)))
    x = randn(12)
    for rest in ([[3, 4]], [3, 4], [torch.Size([3, 4])], [(3, -1)], [[3], (4,)]):
        assert_same(fd.execute(pack([x, *rest])), [x.view(3, 4)])


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]], ids=str)
def test_stride_order_lays_an_output_out(order):
    x = randn(5, 4, 3).permute(2, 0, 1)
    fd = define(
        lambda ops, a: (ops.stride_order(a, order), ops.stride_order(ops.neg(a), order)), [x]
    )
    outputs = fd.execute([x])
    torch.testing.assert_close(outputs, [x, -x])
    for output in outputs:
        assert fuser.compute_tensor_descriptor(output.shape, output.stride()) == ([True] * 3, order)


def test_an_alias_is_cast_and_returned_only_if_also_added_plainly():
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1], dtype=dtype) for dtype in (DataType.Half, DataType.Float))
        fd.add_output(fd.ops.neg(b))
        fd.add_output(twice := fd.ops.mul(b, 2.0))
        fd.add_output(twice, alias_input=b)
        fd.add_output(fd.ops.add(a, 1.0), a)
    a, b = randn(9, dtype=torch.half), randn(9)
    expected = [-b, 2 * b, a + 1]
    outputs = fd.validate([a, b])
    assert_same([*outputs, a], expected)
    assert outputs[1].data_ptr() == b.data_ptr()


def test_an_output_of_host_tensors_alone_is_computed():
    with FusionDefinition() as fd:
        x = fd.define_tensor([], is_cpu=True)
        fd.add_output(x)
        fd.add_output(fd.ops.mul(x, fd.from_pytorch(torch.tensor(1.0))))
    assert [y.item() for y in fd.execute([torch.tensor(3.0), torch.tensor(4.0)])] == [3, 12]


@pytest.mark.parametrize(
    "value, dtype, expected",
    [
        (2.7, DataType.Int, 2),
        (0.1, DataType.Half, torch.tensor(0.1).half().item()),
        (2**62 + 1, DataType.Int, 2**62 + 1),
        (3, DataType.Bool, True),
        (0.1 + 0.2j, DataType.ComplexDouble, 0.1 + 0.2j),
        (1.5 + 2j, DataType.Double, 1.5),
    ],
)
def test_a_constant_is_converted_to_its_dtype(value, dtype, expected):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.full([1], fd.define_scalar(value, dtype), dtype))
    assert rebuilt(fd).execute([], device=DEVICE)[0].item() == expected


def test_validate_follows_the_seed_and_rejects_wrong_references():
    x = randn(40)
    fd = define(lambda ops, a: ops.add(a, ops.rand_like(a)), [x])
    torch.manual_seed(1)
    outputs = fd.validate([x])
    torch.manual_seed(1)
    assert_same(fd.validate([x], outputs, save_repro_inputs=True), outputs)
    with pytest.raises(AssertionError, match="output 0"):
        fd.validate([x], outputs)


def test_validate_checks_updated_inputs(monkeypatch):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.neg(x), x)
    assert fd.validate([randn(4)]) == []
    monkeypatch.setattr(fd, "execute", lambda *args, **kwargs: [])
    with pytest.raises(AssertionError, match="differs"):
        fd.validate([randn(4)])


def test_one_kernel_has_no_segments():
    x = randn(4, 8)
    assert define(lambda ops, a: ops.sum(a, [1]), [x]).segment([x]) == []


def test_segments_run_in_order_and_are_made_again_for_other_facts(monkeypatch):
    x = randn(4, 8)
    fd = define(two_kernels, [x])
    first, second = fd.segment([x])
    assert_same(second.execute(first.execute([x])), [x.exp().sum(1)])
    monkeypatch.setattr(first, "execute", lambda inputs, device: inputs)
    assert_same(fd.execute([x]), [x.sum(1)])
    assert fd.execute([x.to("meta")])[0].is_meta
    row = randn(1, 8)
    assert_same(fd.execute([row]), [row.exp().sum(1)])
    assert first not in fd.segments
    with pytest.raises(RuntimeError, match="input 0"):
        fd.execute([x.double()])


def test_segments_cover_library_calls_aliases_random_ops_and_updates():
    with FusionDefinition() as fd:
        a, state = fd.define_tensor([-1, -1], True), fd.define_tensor([-1, -1], True)
        square = fd.ops.matmul(fd.ops.permute(a, [1, 0]), fd.ops.add(a, fd.ops.rand_like(a)))
        fd.add_output(fd.ops.add(state, square), state)
        fd.add_output(fd.ops.slice(square, [1, 0], [3, 2]))
    results = []
    for copy in (fd, cloned(fd)):
        torch.manual_seed(0)
        inputs = [randn(6, 4), randn(4, 4)]
        assert copy is fd or len(copy.segment(inputs)) > 2
        results.append([*copy.execute(inputs), *inputs, torch.rand(3, device=DEVICE)])
    assert_same(*results)


def test_the_executor_shows_what_was_compiled():
    x = randn(4, 8)
    fd = define(lambda ops, a: two_kernels(ops, ops.mul(a, 1.0625)), [x])
    assert not hasattr(fd, "fec")
    executor = fuser.FusionExecutorCache(fd.fusion)
    assert not executor.is_compiled([x])
    with pytest.raises(RuntimeError, match="not been executed"):
        executor.get_most_recent_scheduled_ir()
    fd.execute([x])
    assert fd.fec.is_compiled([x]) and fd.fec.fusion() is fd.fusion
    assert fd.fec.get_cuda_kernel([x]).count("__global__") == 2
    assert fd.fec.get_most_recent_scheduled_ir() == fd.fec.get_scheduled_ir([x])
    assert "sched.kernel" in str(parse_module(fd.fec.get_scheduled_ir([x])))


def test_a_fusion_lists_its_values_and_prints_ir_that_defines_it():
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1, 1]), fd.define_scalar()
        unused, y = fd.ops.tanh(x), fd.ops.mul(x, scale)
        fd.add_output(z := fd.ops.squeeze(y, [1]))
    fusion = fd.fusion
    assert (fusion.inputs(), fusion.outputs()) == ([x, scale], [z])
    assert fusion.vals() == [x, scale, unused, y, z]
    assert x.definition() is None and [use.output(0) for use in x.uses()] == [unused, y]
    assert y.definition().input(1) is scale and scale.is_symbolic() and not scale.is_tensor()
    assert "tanh" not in fusion.print_math() and "tanh" in fusion.print_math(False)
    (other := FusionDefinition()).define_ir(fusion.print_math())
    column = randn(5, 1)
    assert_same(rebuilt(other).execute([column, 2.0]), [2 * column[:, 0]])
    with pytest.raises(RuntimeError, match="finished"):
        other.define_scalar()


def scaled(factor, late=False, **options):
    with FusionDefinition(**options) as fd:
        constant = factor if late else fd.define_scalar(factor)
        fd.add_output(fd.ops.mul(fd.define_tensor([-1]), constant))
    return fd


def test_the_lru_cache_is_keyed_on_structure_and_drops_the_oldest():
    cache = fuser.LRUCache(max_fusions=3)
    zero, one = (cache.cache_compile(scaled(factor).fusion) for factor in (0.0, 1.0))
    assert cache.cache_compile(scaled(0.0, late=True).fusion) is zero
    assert cache.cache_compile(scaled(-0.0).fusion) is not zero
    assert cache.cache_compile(scaled(0.0, exact=True).fusion) is not zero
    assert cache.cache_compile(scaled(0.0).fusion) is zero
    assert cache.cache_compile(scaled(1.0).fusion) is not one
    assert cache.num_fusions() == 3 and "Cache Hits: 2" in cache.stats()


def test_the_decorator_shares_executors_and_finishes_its_definitions():
    cached = fuser.LruFusionCache(max_fusions=4)(scaled)
    first, second, x = cached(3.0), cached(3.0), randn(7)
    assert first.fec is second.fec and cached.num_fusions() == 1 and "Hits: 1" in cached.stats()
    assert_same(second.validate([x]), rebuilt(second).execute([x]))
    for fd in (first, second):
        with pytest.raises(RuntimeError, match="finished"):
            fd.define_tensor([-1])


def test_a_repro_script_runs_on_tensors_of_the_same_layout():
    inputs = [randn(9, 7)[1:, ::2].T, torch.randint(0, 4, (5,), device=DEVICE), -math.inf]
    fd = define(lambda ops, x, i, s: ops.maximum(ops.index_select(x, i, 0), s), inputs)
    with pytest.raises(AssertionError, match="save_repro_inputs"):
        fd.last_repro_script()
    fd.execute(inputs, save_repro_inputs=True)
    for script in (fd.repro_script_for(inputs), fd.last_repro_script()):
        exec(script, scope := {})
        for ours, theirs in zip(scope["inputs"][:2], inputs):
            layouts = [(t.shape, t.stride(), t.dtype, t.data_ptr() % 16) for t in (ours, theirs)]
            assert layouts[0] == layouts[1] and ours.device == theirs.device
        assert scope["inputs"][2] == -math.inf
    assert "execute" not in fd.repro_script_for()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64], ids=str)
def test_a_repro_script_takes_integers_at_their_limits(dtype):
    limits = torch.iinfo(dtype)
    inputs = [torch.full([2], n, dtype=dtype, device=DEVICE) for n in (limits.min, limits.max)]
    exec(define(lambda ops, a, b: ops.lt(a, b), inputs).repro_script_for(inputs), scope := {})
    assert scope["fd"].execute(scope["inputs"])[0].all()


def test_a_loaded_definition_runs_without_a_compile_and_prints(tmp_path):
    x, fd = randn(33), scaled(1.375, index_type=DataType.Int)
    expected = fd.execute([x])
    fd.save(tmp_path / "scaled.fuser")
    fuser.runtime.program.clear_caches()
    before = fuser.stats()
    loaded = fuser.load(tmp_path / "scaled.fuser")
    assert_same(loaded.execute([x]), expected)
    assert (fuser.stats().compiles, fuser.stats().disk_hits) == (before.compiles, before.disk_hits)
    assert "index_type=DataType.Int)" in loaded.repro_script_for()
    assert_same(rebuilt(loaded).execute([x]), expected)


def test_the_index_type_can_be_forced():
    narrow, wide = (scaled(2.0, index_type=t) for t in (DataType.Int32, DataType.Int))
    assert narrow.explain([randn(9)]) != wide.explain([randn(9)])
    with pytest.raises(ValueError, match="index_type"):
        FusionDefinition(index_type=DataType.Float)


def test_the_profiler_reports_each_kernel():
    x = randn(16, 32)
    fd = define(two_kernels, [x])
    with fuser.PythonProfiler() as profiler:
        with pytest.raises(RuntimeError, match="nothing was profiled"):
            _ = profiler.profile
        fd.execute([x])
    profile = profiler.profile
    assert (profile.segments, profile.input_bytes, profile.output_bytes) == (2, 2048, 64)
    assert [k.scheduler for k in profile.kernel_profiles] == [
        k.scheduler for k in fd.explain([x]).kernels
    ]
    assert profile.kernel_time_ms == sum(k.time_ms for k in profile.kernel_profiles) > 0


def test_options_are_checked():
    x, fd = randn(3), scaled(2.0)
    outputs = fd.execute([x], _enable_options=["fuse_matmul"], _disable_options=["kernel_reuse"])
    assert_same(outputs, [2 * x])
    with pytest.warns(UserWarning, match="no effect"):
        fd.execute([x], _disable_options=["fma"])
    for keyword in ("_enable_options", "_disable_options"):
        with pytest.raises(RuntimeError, match="unknown option 'warp_speed'"):
            fd.execute([x], **{keyword: ["warp_speed"]})


@pytest.mark.parametrize(
    "error, call",
    [
        (TypeError, "fd.define_tensor([2.0])"),
        (TypeError, "fd.define_tensor([2**64])"),
        (TypeError, "fd.define_tensor(3)"),
        (TypeError, "fd.define_tensor([2], colour=1)"),
        (TypeError, "fd.define_tensor([2], dtype=torch.float32)"),
        (TypeError, "fd.define_scalar('1')"),
        (TypeError, "fd.define_vector([1, 2])"),
        (TypeError, "fd.ops.add(x, torch.ones(2))"),
        (TypeError, "fd.add_output(1.0)"),
        (TypeError, "x + x"),
        (RuntimeError, "fd.define_tensor([-2])"),
        (RuntimeError, "fd.define_tensor([2, 2], [True])"),
        (RuntimeError, "fd.define_tensor([1], [True])"),
        (RuntimeError, "fd.define_tensor([2, 2], stride_order=[0, 0])"),
        (RuntimeError, "fd.define_tensor([2, 2], stride_order=[0, 2])"),
        (RuntimeError, "fd.define_tensor([2, 2], stride_order=[0])"),
        (RuntimeError, "fd.define_tensor(sizes=[2, 2], strides=[1])"),
        (RuntimeError, "fd.define_tensor(sizes=[2], strides=[-1])"),
        (RuntimeError, "fd.define_tensor([2], is_cpu=True)"),
        (RuntimeError, "fd.add_output(fd.define_scalar(1.0))"),
        (RuntimeError, "fd.add_output(x, fd.ops.neg(x))"),
        (RuntimeError, "FusionDefinition().add_output(x)"),
        (RuntimeError, "x.size(1)"),
        (RuntimeError, "fuser.clone(fd, fd)"),
        (NotImplementedError, "fd.execute([torch.ones(2)])"),
        (NotImplementedError, "fd.manual_execute([torch.ones(2)])"),
        (NotImplementedError, "x.swizzle(0, 0)"),
        (ValueError, "fd.from_pytorch(torch.ones(2).to_sparse())"),
        (KeyError, "fd.from_pytorch(torch.empty(2, dtype=torch.uint16))"),
    ],
)
def test_errors_have_nvfusers_classes(error, call):
    fd = FusionDefinition()
    with pytest.raises(error) as caught:
        eval(call, {**globals(), "fd": fd, "x": fd.define_tensor([-1])})
    assert caught.type is error
    assert fd.validate_definition()[0] is False and not hasattr(fd, "fec")


def test_recording_stops_at_the_op_that_passes_the_limit(monkeypatch):
    monkeypatch.setattr("fuser.frontend.graph.graph.MAX_OPS", 3)
    with FusionDefinition() as fd:
        x = fd.ops.neg(fd.ops.neg(fd.ops.neg(fd.define_tensor([-1]))))
        with pytest.raises(ValueError, match="neg: a definition may have 3 ops"):
            fd.ops.neg(x)
        fd.add_output(x)
    assert_same(fd.execute([x := randn(4)]), [-x])
