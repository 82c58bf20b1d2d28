"""The scheduling calls: what they make of a kernel, and what is refused."""

import importlib
import re
import warnings
from contextlib import contextmanager

import pytest
import torch
from support import DEVICE, checked, randn
from torch.testing import assert_close

import fuser
import fuser.compat
from fuser import DataType, LoadStoreOpType, MemoryType, ParallelType, SchedulerType
from fuser.runtime.common.facade import state_of

grid_x, grid_y = ParallelType.grid_x, ParallelType.grid_y
block_x, block_y = ParallelType.block_x, ParallelType.block_y
unroll, vectorize = ParallelType.unroll, ParallelType.vectorize


def bind(tv, *types):
    for at, parallel_type in enumerate(types):
        if parallel_type:
            tv.axis(at).parallelize(parallel_type)


def schedule_of(fd, inputs):
    """The decisions of the first kernel."""
    text = state_of(fd).fec().get_scheduled_ir(inputs).split("sched.kernel")[1]
    steps = "split|merge|bound|loops|place"
    return re.sub(r"%\w+", "%v", "; ".join(re.findall(rf"sched\.((?:{steps}) .*)", text)))


def launches(fd, inputs):
    with fuser.PythonProfiler(auto_scheduled=False) as profiler:
        fd.manual_validate(inputs)
    return [(k.grid_str, k.block_str, k.scheduler) for k in profiler.profile.kernel_profiles]


def chain():
    """x -> exp -> neg."""
    fd = checked(fuser.FusionDefinition())
    x = fd.define_tensor([-1, -1])
    e = fd.ops.exp(x)
    fd.add_output(y := fd.ops.neg(e))
    return fd, x, e, y


def row_sum():
    fd = checked(fuser.FusionDefinition())
    x = fd.define_tensor([-1, -1])
    fd.add_output(total := fd.ops.sum(x, [1]))
    return fd, x, total


def centered():
    fd = checked(fuser.FusionDefinition())
    x = fd.define_tensor([-1, -1])
    fd.add_output(y := fd.ops.sub(x, fd.ops.sum(x, [1], keepdim=True)))
    return fd, x, y


@contextmanager
def imported(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # another test may have imported the real one
        fuser.compat.install()
    try:
        yield importlib.import_module(name)
    finally:
        fuser.compat.uninstall()


@pytest.fixture
def nvfuser():
    with imported("nvfuser") as module:
        yield module


def test_without_calls_one_thread_runs_everything():
    fd, *_ = chain()
    assert launches(fd, [randn(5, 7)]) == [("[1, 1, 1]", "[1, 1, 1]", "user")]
    assert fd.ke.is_compiled() and not hasattr(fd, "fec")


def test_the_launch_has_the_shape_that_was_asked_for():
    fd, _, _, y = chain()
    bind(y.merge(0, 1).split(0, 256), grid_x, block_x)
    assert launches(fd, [randn(30, 40)]) == [("[5, 1, 1]", "[256, 1, 1]", "user")]
    before = fuser.stats().compiles
    fd.manual_validate([randn(17, 19)])
    assert fuser.stats().compiles == before


def test_x_varies_fastest_wherever_it_stands():
    fd, _, _, y = chain()
    bind(y.split(1, 4).split(0, 8), grid_x, block_x, grid_y, block_y)
    assert schedule_of(fd, [randn(20, 12)]).endswith(
        "loops [j_grid_y: grid, i_grid_x: grid, j_block_y: thread, i_block_x: thread]"
    )
    fd.manual_validate([randn(20, 12)])


@pytest.mark.slow
def test_an_axis_of_any_size_can_be_bound_to_threads():
    fd, _, total = row_sum()
    bind(total, grid_x, block_x)
    for n in (100, 7, 1024):
        assert launches(fd, [randn(3, n)]) == [("[3, 1, 1]", f"[{n}, 1, 1]", "user")]


def test_reorder_orders_the_serial_loops():
    fd, _, _, y = chain()
    y.reorder({0: 1})
    assert schedule_of(fd, [randn(3, 4)]) == "loops [j: serial, i: serial]"


def test_an_outer_split_fixes_the_number_of_blocks():
    fd, _, _, y = chain()
    bind(y.outer_split(0, 4), grid_x, None, block_x)
    for m in (2, 9):
        assert launches(fd, [randn(m, 6)]) == [("[4, 1, 1]", "[6, 1, 1]", "user")]


def test_a_factor_may_be_a_scalar():
    fd, _, _, y = chain()
    bind(y.split(1, fd.define_scalar(DataType.Int)), None, None, block_x)
    assert launches(fd, [randn(2, 9), 5])[0][1] == "[5, 1, 1]"
    with pytest.raises(RuntimeError, match="factor must be positive"):
        fd.manual_execute([randn(2, 9), 0])


def test_a_reduction_in_three_steps_is_finished_by_a_second_launch():
    with fuser.FusionDefinition() as fd:
        fd.add_output(total := fd.ops.sum(fd.define_tensor([-1]), [0]))
        total.split(0, 32).split(0, 5)
        per_thread, per_block = total.rfactor([0]), total.rfactor([1])
        bind(per_thread, None, grid_x, block_x)
        fd.sched.parallelize_like(per_thread)
    kinds = [
        [a.is_reduction() for a in tv.get_loop_domain()] for tv in (per_thread, per_block, total)
    ]
    assert kinds == [[True, False, False], [False, True], [True]]
    first, _ = launches(checked(fd), [randn(1000)])
    assert first == ("[5, 1, 1]", "[32, 1, 1]", "user")


def test_blocks_that_share_a_row_form_a_cluster():
    fd, _, y = centered()
    bind(y.split(1, 32), grid_y, grid_x, block_x)
    assert "r_grid_x: cluster" in schedule_of(fd, [randn(3, 100)])
    fd.manual_validate([randn(3, 100)])
    with pytest.raises(RuntimeError, match="this one spans 32 blocks"):
        fd.manual_execute([randn(3, 1024)])


@pytest.mark.parametrize("n, width", [(64, 4), (63, 0)])
def test_packs_are_wide_where_the_sizes_allow(n, width):
    fd, x, _, y = chain()
    cache = x.cache_after()
    bind(y.split(1, 4), grid_x, block_x, unroll)
    fd.sched.transform_like(y)
    cache.axis(-1).parallelize(vectorize)
    fd.manual_validate([randn(3, n)])
    assert ("load_vector<4>(in0" in fd.fusion.print_kernel()) == bool(width)


@pytest.mark.parametrize("memory, place", [("local", "registers"), ("shared", "shared")])
def test_a_cached_row_is_read_once(memory, place):
    fd, x, y = centered()
    x.cache_after().set_memory_type(MemoryType[memory])
    bind(y.split(1, 32), grid_x, None, block_x)
    inputs = [randn(3, 100)]
    assert schedule_of(fd, inputs).endswith(f"r_outer: unroll]; place %v in {place} for row")
    assert fd.explain(inputs).bytes_moved == 2 * inputs[0].nbytes
    fd.manual_validate(inputs)


def test_a_shared_cache_inside_a_long_loop_holds_one_tile():
    fd, x, total = row_sum()
    x.cache_after(LoadStoreOpType.cp_async).set_memory_type(MemoryType.shared)
    bind(total.split(1, 4).split(1, 32), grid_x, None, block_x, vectorize)
    with fuser.PythonProfiler() as profiler:
        fd.manual_validate([randn(2, 4096)])
    assert profiler.profile.kernel_profiles[0].shared_mem_str == "[512, 0]"


def test_a_transpose_goes_through_shared_memory():
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(y := fd.ops.stride_order(fd.ops.permute(x, [1, 0]), [1, 0]))
        tile = x.cache_after()
        tile.set_memory_type(MemoryType.shared)
        y.split(1, 8).split(0, 8).reorder({1: 2})
        fd.sched.transform_like(y)
        bind(y, grid_y, grid_x, block_y, block_x)
        bind(tile, grid_y, grid_x, block_x, block_y)
    assert "for iteration by [j_block_x: thread, i_block_y: thread]" in schedule_of(
        fd, [randn(20, 13)]
    )
    checked(fd).manual_validate([randn(20, 13)])


def test_a_broadcast_axis_stands_for_what_it_is_stretched_to():
    fd, x, _ = centered()
    _, kept, *_ = fd.sched.tensors()
    assert kept.axis(1).is_broadcast()
    fd.sched.transform_like(kept.split(1, 16))
    (reduction,) = filter(fd.sched.is_reduction, fd.sched.tensors())
    bind(reduction.rfactor([1]), grid_x, None, block_x)
    assert launches(fd, [randn(3, 50)]) == [("[3, 1, 1]", "[16, 1, 1]", "user")]
    assert len(x.get_loop_domain()) == 3


def test_a_tensor_that_lacks_an_axis_joins_the_merged_loop():
    with fuser.FusionDefinition() as fd:
        x, bias = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        fd.add_output(y := fd.ops.add(x, bias))
        bind(y.merge(0, 1).split(0, 8), grid_x)
        bind(bias.cache_after().split(0, 8), None, block_x)
    assert launches(checked(fd), [randn(5, 7), randn(7)]) == [("[5, 1, 1]", "[8, 1, 1]", "user")]


def test_unrelated_results_share_the_loops_while_their_sizes_agree():
    with fuser.FusionDefinition() as fd:
        for op in (fd.ops.exp, fd.ops.neg):
            fd.add_output(y := op(fd.define_tensor([-1, -1])))
            bind(y.merge(0, 1).split(0, 8), grid_x, block_x)
    assert launches(checked(fd), [randn(3, 4), randn(3, 4)]) == [("[2, 1, 1]", "[8, 1, 1]", "user")]
    with pytest.raises(RuntimeError, match="does not fit the iteration space"):
        fd.manual_execute([randn(3, 4), randn(3, 5)])


def test_a_schedule_needs_something_to_compute():
    with fuser.FusionDefinition() as fd:
        fd.add_output(x := fd.define_tensor([-1]))
    fd.manual_validate([randn(5)])
    x.split(0, 4)
    with pytest.raises(RuntimeError, match="no kernel to schedule"):
        fd.manual_execute([randn(5)])


def test_tensors_on_both_sides_of_a_reshape_agree():
    with fuser.FusionDefinition() as fd:
        before = fd.ops.exp(fd.define_tensor([4, 6]))
        fd.add_output(after := fd.ops.reshape(before, [3, 8]))
        split = after.get_logical_domain()[0].definition()
        assert [split.outer(), split.inner()] == after.get_logical_domain()
        merge = split.input(0).definition()
        assert [merge.outer(), merge.inner()] == after.get_root_domain()
        assert after.has_root() and not before.has_root()
        for tv in (before, after):
            bind(tv.merge(0, 1).split(0, 5), grid_x, block_x)
    assert launches(checked(fd), [randn(4, 6)]) == [("[5, 1, 1]", "[5, 1, 1]", "user")]


@pytest.mark.parametrize("shape", [[10, 5, 1, 1], [-1, -1, 1, 1], [-1, -1, -1, -1]])
def test_trivial_reductions_may_be_merged_with_other_axes(shape):
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor(shape)
        total = fd.ops.sum(fd.ops.add(x, 1.0), [2, 3])
        fd.add_output(fd.ops.broadcast(total, [False, False, True]))
        x.merge(-2, -1).merge(-2, -1).merge(-2, -1).split(0, 4)
        fd.sched.transform_like(x)
    inputs = [randn(10, 5, 1, 1)]
    assert_close(checked(fd).manual_execute(inputs), [(inputs[0] + 1).sum([2, 3])[..., None]])
    assert re.fullmatch(r"merge \[i, j\] into \w+; split \w+ by 4 .*", schedule_of(fd, inputs))
    assert "sched.reduce" not in state_of(fd).fec().get_scheduled_ir(inputs)
    if shape[-1] == -1:
        with pytest.raises(RuntimeError, match="merges a reduced axis with one that is not"):
            fd.manual_execute([randn(10, 5, 2, 1)])


def test_transforms_reach_only_the_selected_tensors():
    fd, x, e, y = chain()
    bind(y.split(1, 4), grid_x, None, block_x)
    fd.sched.transform_like(y, [e])
    fd.sched.parallelize_like(y, selected_parallel_types={block_x})
    assert (str(x.get_loop_domain()), str(e.get_loop_domain())) == (
        "[i{s0}, i{s1}]",
        "[i{s0}, i{(s1 + 3)/4}, i{4} block_x]",
    )
    fd.sched.bounded_transform_backward(y, -1, [x], propagate_parallel_type=True)
    assert str(x.get_loop_domain()) == str(y.get_loop_domain())


def test_empty_and_meta_tensors_updates_and_random_numbers():
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        noise = fd.ops.uniform(0.0, 1.0, x.shape(), dtype=DataType.Float)
        fd.add_output(y := fd.ops.add(x, noise), alias_input=x)
        fd.add_output(total := fd.ops.sum(y, [1]))
        bind(total.outer_split(1, 4), grid_x, block_x)
    for shape in [(3, 10), (0, 10), (3, 0), (1, 1)]:
        checked(fd).manual_validate([randn(*shape)])
    assert fd.manual_execute([torch.empty(3, 10, device="meta")])[0].shape == (3,)


def test_an_allocation_domain_lays_an_output_out():
    fd, x, _, y = chain()
    x.set_allocation_domain(x.get_loop_domain(), True)
    y.set_allocation_domain(y.get_logical_domain()[::-1], True)
    assert fd.validate([randn(3, 4)])[0].stride() == (1, 3)


def test_the_schedule_survives_printing_cloning_and_saving(tmp_path):
    fd, x, total = row_sum()
    x.cache_after().set_memory_type(MemoryType.shared)
    total.split(1, 8).reorder({0: 1})
    partial = total.rfactor([0])
    bind(partial, None, grid_x, block_x)
    fd.sched.parallelize_like(partial, selected_parallel_types={grid_x, block_x})
    partial.split(0, partial.axis(2).extent())
    inputs = [randn(3, 100)]
    expected = schedule_of(fd, inputs)

    exec(fd.repro_script_for(inputs), script := {})
    fuser.clone(fd, cloned := fuser.FusionDefinition())
    (from_text := fuser.FusionDefinition()).define_ir(fd.fusion.print_math())
    fd.save(tmp_path / "sum.fuser")
    for copy in (script["fd"], cloned, from_text, fuser.load(tmp_path / "sum.fuser")):
        assert schedule_of(copy, inputs) == expected
        copy.manual_validate(inputs)
    assert script["fd"].fusion == cloned.fusion == from_text.fusion != row_sum()[0].fusion


def test_print_kernel_needs_no_inputs():
    fd, _, total = row_sum()
    bind(total, block_y, block_x)
    assert "__launch_bounds__(1024)" in fd.fusion.print_kernel()
    assert "__launch_bounds__(6)" in fd.fusion.print_kernel(inputs=[randn(2, 3)])
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.reshape(fd.define_tensor([-1, -1]), [3, 5]))
    with pytest.raises(RuntimeError, match=r"pass inputs=\[...\]"):
        fd.fusion.print_kernel()


def test_a_kernel_executor_compiles_and_runs():
    fd, _, total = row_sum()
    bind(total, grid_x)
    executor, inputs = fuser.KernelExecutor(), [randn(3, 5)]
    with pytest.raises(RuntimeError, match="call compile first"):
        executor.run(inputs)
    with pytest.raises(NotImplementedError, match="launch_constraints"):
        executor.compile(fd.fusion, inputs, fuser.LaunchParams(bdimx=64))
    assert not executor.is_compiled()
    executor.compile(fd.fusion, inputs, compile_params=fuser.CompileParams(DataType.Int))
    assert_close(executor.run(inputs, fuser.LaunchParams()), [inputs[0].sum(1)])
    assert "typedef i64 Index" in state_of(executor).plan(inputs).kernels[0].source


def test_a_scheduler_takes_the_place_of_the_calls():
    (fd, _, total), inputs = row_sum(), [randn(3, 500)]
    params = fd.sched.schedule(fd.fusion, SchedulerType.reduction, inputs)
    params.lparams.bdimx, params.lparams.bdimy = 64, 1
    assert launches(fd, inputs)[0][1] == "[64, 1, 1]"
    total.split(1, 4)
    with pytest.raises(RuntimeError, match="either scheduling calls or a scheduler's"):
        fd.manual_execute(inputs)


def test_execute_and_manual_execute_do_not_mix():
    inputs = [randn(3, 4)]
    for first, second in [("execute", "manual_execute"), ("manual_execute", "execute")]:
        fd, *_ = chain()
        getattr(fd, first)(inputs)
        with pytest.raises(AssertionError, match="needs its own"):
            getattr(fd, second)(inputs)
    for method in ("execute", "validate", "segment", "autotune"):
        fd, _, _, y = chain()
        y.split(0, 2)
        with pytest.raises(RuntimeError, match=r"manual_execute|scheduled by hand"):
            getattr(fd, method)(inputs)


@pytest.mark.parametrize(
    "error, call, reason",
    [
        (RuntimeError, "total.split(1, 0)", "factor must be positive"),
        (TypeError, "total.split(1, 2.5)", "must be an int"),
        (RuntimeError, "total.split(2, 4)", "no axis 2 in tv1"),
        (RuntimeError, "bind(total, grid_x); total.split(0, 2)", "is parallelized"),
        (RuntimeError, "bind(x, grid_x, block_x); x.merge(0, 1)", "both parallelized"),
        (RuntimeError, "x.merge(0, -2)", "with itself"),
        (RuntimeError, "total.merge(0, 1)", "reduction axis cannot be merged"),
        (RuntimeError, "x.reorder({0: 1, 1: 1})", "repeated"),
        (RuntimeError, "x.rfactor([0])", "not the result of a reduction"),
        (RuntimeError, "total.rfactor([0])", "expected reduction axes"),
        (RuntimeError, "total.rfactor([1])", "must remain"),
        (RuntimeError, "x.cache_before()", "is an input"),
        (RuntimeError, "total.cache_after()", "no op reads"),
        (RuntimeError, "fd.sched.inline_most(); total.split(0, 2)", "is inlined"),
        (RuntimeError, "fd.sched.inline_at(total, 1); total.cache_before()", "before inlining"),
        (RuntimeError, "fd.sched.inline_at(total, 3)", "no position 3"),
        (RuntimeError, "a = x.axis(0); x.split(0, 2); a.parallelize(grid_x)", "has been split"),
        (RuntimeError, "fd.sched.transform_like(row_sum()[1])", "another definition"),
        (RuntimeError, "x.set_allocation_domain([x.axis(0)], True)", "exactly once"),
        (TypeError, "x.axis(0).parallelize(MemoryType.shared)", "expected a ParallelType"),
        (NotImplementedError, "x.axis(0).parallelize(ParallelType.stream)", "one launch"),
        (NotImplementedError, "x.cache_after(LoadStoreOpType.load_matrix)", "ldmatrix"),
        (RuntimeError, "x.circular_buffer(2)", "no cache of an input"),
        (RuntimeError, "x.cache_after().circular_buffer(1)", "2 or more stages"),
        (NotImplementedError, "x.cache_after(cache_op=fuser.CacheOp.streaming)", "cache hints"),
        (NotImplementedError, "x.cache_after().set_memory_type(MemoryType.tensor)", "MMA"),
        (NotImplementedError, "x.swizzle(0, 1)", "shared memory"),
        (NotImplementedError, "fd.sched.warp_specialize(x, 2, 1, block_y)", "TMA"),
        (NotImplementedError, "x.set_allocation_domain(x.get_loop_domain()[::-1])", "stride_order"),
    ],
)
def test_a_bad_call_says_why_and_changes_nothing(error, call, reason):
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(total := fd.ops.sum(x, [1]))
    *setup, last = call.split("; ")
    exec("\n".join(setup), scope := {**globals(), "fd": fd, "x": x, "total": total})
    before = fd.sched.to_string(x), fd.sched.to_string(total)
    with pytest.raises(error, match=reason):
        exec(last, scope)
    assert (fd.sched.to_string(x), fd.sched.to_string(total)) == before


@pytest.mark.parametrize(
    "calls, reason",
    [
        ("e.split(1, 4); y.split(1, 8)", r"tv\d .* and tv\d .* are transformed differently"),
        ("e.merge(0, 1); y.merge(1, 0)", "transformed differently"),
        ("e.reorder({0: 1}).split(0, 2); y.split(1, 2).reorder({1: 2})", "order their loops"),
        ("bind(e, block_x); y.split(0, 2)", "tv1 .* binds an axis that tv2 .* transforms"),
        ("bind(e, block_x); bind(y, grid_x)", "bind one axis twice"),
        ("bind(y, block_x, block_x)", "block_x is bound twice"),
        ("bind(e, grid_x); bind(y, None, grid_x)", "grid_x is bound twice"),
        ("bind(y, vectorize, vectorize)", "vectorize is bound twice"),
        ("bind(y, block_y, block_x)", "2400 iterations; the device allows 1024 threads"),
        ("bind(y, unroll, unroll)", "2400 iterations; a thread can have 1024"),
        (
            "e.set_memory_type(MemoryType.shared); y.split(1, 1024).split(0, 256); "
            "bind(y, None, unroll, None, block_x)",
            "bytes of shared memory",
        ),
        ("y.set_memory_type(MemoryType.shared)", "outputs are in global memory"),
        ("e.set_memory_type(MemoryType['global'])", "no other tensor is"),
        ("x.cache_after(LoadStoreOpType.cp_async)", "cp_async needs shared memory"),
        (
            "fd.add_output(fd.ops.matmul(e, fd.ops.permute(e, [1, 0])))",
            "unless two axes are bound to mma",
        ),
        ("fd.add_output(fd.ops.cumsum(e, 1))", "cannot describe a fusion.scan"),
        ("fd.add_output(fd.ops.neg(fd.ops.segment_set(e)))", "segment_set asks for a cut"),
        ("fd.add_output(fd.ops.sum(fd.ops.sum(e, [0]), [0]))", "to be one kernel"),
    ],
)
def test_a_schedule_that_cannot_run_is_refused_with_the_reason(calls, reason):
    fd, x, e, y = chain()
    exec(calls, {**globals(), "fd": fd, "x": x, "e": e, "y": y})
    with pytest.raises(RuntimeError, match=reason):
        fd.manual_execute([randn(40, 60)])
    assert "fusion.exp" in fd.fusion.print_math()


def test_a_row_too_long_to_cache_is_refused():
    fd, x, _ = centered()
    x.cache_after()
    with pytest.raises(RuntimeError, match="each thread would hold 2000 elements"):
        fd.manual_execute([randn(2, 2000)])


def test_loops_that_count_past_32_bits_get_wide_indices():
    fd, _, _, y = chain()
    y.split(1, 2**20).split(1, 2**20)
    assert "index_bits 64" in state_of(fd).fec().get_scheduled_ir([randn(2, 3)])


def test_the_schedule_module_acts_on_the_current_fusion():
    with imported("nvfuser_direct") as direct:
        with direct.FusionDefinition() as fd:
            e = fd.ops.exp(fd.define_tensor([-1]))
            fd.add_output(y := fd.ops.neg(e))
            y.split(0, 8)
            direct.schedule.transform_like(y)
            direct.schedule.inline_most()
        assert isinstance(e.axis(0).definition(), direct.Split)
        assert "inlined at 2" in fd.sched.to_string(e)
        fd.manual_validate([randn(20)])


@pytest.mark.slow
def test_a_schedule_method_schedules_only_its_own_definition(nvfuser):
    inputs = [randn(5, 300, dtype=torch.bfloat16)]

    class Plain(nvfuser.FusionDefinition):
        def definition(self):
            self.x = self.from_pytorch(inputs[0])
            wide = self.ops.cast(self.x, nvfuser.DataType.Float)
            self.mean = self.ops.broadcast(self.ops.sum(wide, [-1]), [False, True]) / 300.0
            spread = self.ops.sum((wide - self.mean) * (wide - self.mean), [-1], keepdim=True)
            self.add_output((wide - self.mean) / self.ops.sqrt(spread))

    class Scheduled(Plain):
        def schedule(self):
            sched = self.sched
            sched.set_memory_type(cache := sched.cache_after(self.x), nvfuser.MemoryType.shared)
            sched.split(self.mean, dim=-1, factor=32 * 4)
            sched.split(self.mean, dim=-1, factor=4)
            sched.transform_like(tensor=self.mean)
            reductions = list(filter(sched.is_reduction, sched.tensors()))
            assert len([sched.reduction_factor(each, dims=[-1]) for each in reductions]) == 2
            sched.parallelize(self.mean, 0, grid_x)
            sched.parallelize(self.mean, -2, block_x)
            sched.parallelize_like(self.mean)
            sched.parallelize(cache, -1, vectorize)
            sched.inline_most()
            assert "in shared memory" in sched.user_schedule_ir()

    fd, plain = Scheduled(), Plain()
    fd.validate(inputs, profile=True)
    (kernel,) = fd.profile().kernel_profiles
    assert (kernel.scheduler, kernel.block_str) == ("user", "[32, 1, 1]")
    assert "in shared" in fd.last_scheduled_fusion_ir() and "async_copy" in fd.last_cuda_code()
    assert_close(fd.execute(inputs), fd.execute(inputs, override_user_schedule=True))
    assert "scheduler inner_persistent" in fd.last_scheduled_fusion_ir(override_user_schedule=True)
    assert "scheduler inner_persistent" in plain.scheduled_fusion_ir_for(inputs)
    assert plain.id() == fd.id()
    with pytest.raises(RuntimeError, match=r"in the schedule\(\) method"):
        plain.sched.merge(plain.x, 0)


def test_a_schedule_method_can_edit_a_scheduler_or_fork_an_output(nvfuser):
    inputs = [randn(8, 64)]

    class Edited(nvfuser.FusionDefinition):
        def definition(self):
            self.add_output(e := self.ops.exp(self.from_pytorch(inputs[0])))
            self.add_output(self.ops.neg(e))
            self.e = e

        def schedule(self):
            assert self.sched.can_schedule(SchedulerType.pointwise)[0]
            assert SchedulerType.reduction not in self.sched.find_compatible_schedulers()
            self.sched.compute_pointwise_heuristics().vectorization_factor = 2
            self.sched.schedule()

    class Forked(Edited):
        def schedule(self):
            self.sched.merge(fork := self.sched.cache_fork(self.e), 0)
            self.sched.parallelize(fork, 0, block_x)

    for fd, step in [(Edited(), "by 2 into"), (Forked(), "to 512")]:
        fd.validate(inputs, device=DEVICE)
        assert step in fd.last_scheduled_fusion_ir()
