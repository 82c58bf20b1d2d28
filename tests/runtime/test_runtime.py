"""The three tiers of call, their bounds, and calls without data."""

import gc
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, define, randn
from support.programs import centered, check_centered, counting, linear_plus, program_of
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from workloads import WORKLOADS

import fuser
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Condition, apply, as_expr, symbol
from fuser.dialects.common.tensor import Passing, Tensor
from fuser.dialects.text import parse_module
from fuser.passes.scheduling.schedule import SchedulePass
from fuser.runtime import program
from fuser.runtime.cache import plan_cache
from fuser.runtime.common import limits
from fuser.runtime.common.encoding import decode, encode
from fuser.runtime.common.signature import InputError, measure
from fuser.runtime.compile import binaries
from fuser.runtime.compile.plan import Guards, Launch
from fuser.runtime.launch.dispatch import match_function
from fuser.runtime.launch.executable import Executable
from fuser.runtime.measure import profiler
from fuser.runtime.program import Options, Program, clear_caches

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def empty_caches():
    clear_caches()


def meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def test_each_call_takes_the_cheapest_tier():
    fd = define(centered, [randn(40, 64)])
    for shape, tier in [
        ((40, 64), "compiles"),
        ((40, 64), "signature_hits"),
        ((41, 64), "plan_hits"),
        ((41, 1), "compiles"),
        ((41, 64), "signature_hits"),
    ]:
        x = randn(*shape)
        with counting() as grown:
            check_centered(fd.execute([x]), x)
        tiers = ("compiles", "signature_hits", "plan_hits")
        assert [name for name in tiers if getattr(grown, name)] == [tier]


@pytest.mark.slow
def test_equal_definitions_share_plans_and_others_do_not():
    x = randn(5, 8)
    for constant, options, compiles in [
        (0.0, {}, 1),
        (0.0, {}, 0),
        (-0.0, {}, 1),
        (1.0, {}, 1),
        (1.0 + 2**-52, {}, 1),
        (1.0, {"index_bits": 64}, 1),
        (1.0, {"exact": True}, 1),
    ]:
        with counting() as grown:
            fd = define(lambda ops, x, constant=constant: ops.mul(x, constant), [x], **options)
            assert torch.equal(fd.execute([x])[0].signbit(), (x * constant).signbit())
        assert grown.compiles == compiles


def test_a_warm_call_still_tells_layouts_and_alignments_apart():
    with fuser.FusionDefinition() as fd:
        fd.add_output(centered(fd.ops, fd.define_tensor([-1, -1])))
    memory = randn(200)
    views = [memory[:64].view(8, 8), memory[1:65].view(8, 8), memory[:64].view(8, 8).T]
    for x in 2 * [*views, memory[:128].view(8, 16)[:, ::2], memory[:8].expand(8, 8)]:
        check_centered(fd.execute([x]), x)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, n: [x.double(), n],
        lambda x, n: [torch._neg_view(x), n],
        lambda x, n: [x.to_sparse(), n],
        lambda x, n: [TwoTensor(x, x), n],
        lambda x, n: [x, 2**70],
        lambda x, n: [x, 1.5],
        lambda x, n: [x, x],
        lambda x, n: [x, None],
        lambda x, n: [x],
        lambda x, n: [x, n, n],
    ],
)
def test_a_warm_call_still_refuses_bad_inputs(spoil):
    inputs = [randn(4, 4), 3]
    run = program_of(define(lambda ops, x, n: ops.mul(x, n), inputs))
    run(inputs)
    with pytest.raises(InputError, match="input"):
        run(spoil(*inputs))


def test_only_scalars_that_reach_a_shape_join_the_signature():
    x = randn(24)
    fd = define(lambda ops, x, rows, k: ops.mul(ops.reshape(x, [rows, -1]), k), [x, 2, 3])
    fd.execute([x, 2, 3])
    with counting() as grown:
        assert torch.equal(fd.execute([x, 2, 5])[0], x.view(2, -1) * 5)
    assert grown.signature_hits == 1
    assert fd.execute([x, 4, 5])[0].shape == (4, 6)


NAMES = ["a", "b", "__import__('os')\n"]
EXPRS = st.recursive(
    st.sampled_from(NAMES).map(symbol) | st.integers(-4, 9).map(as_expr),
    lambda inner: (
        st.builds(lambda a, b, c: a * b + c, inner, inner, inner)
        | st.builds(apply, st.sampled_from(["min", "max"]), inner, inner)
        | st.builds(
            apply, st.sampled_from(["div", "mod"]), inner, st.sampled_from(NAMES).map(symbol)
        )
    ),
    max_leaves=8,
)


@given(EXPRS, st.booleans(), st.lists(st.integers(0, 4), min_size=3, max_size=3))
@pytest.mark.slow
def test_generated_guards_agree_with_evaluation_after_json(expr, is_equality, numbers):
    kinds = tuple(Tensor(DType.i64, passing=Passing.SCALAR, binds=symbol(name)) for name in NAMES)
    condition, values = Condition(expr, is_equality), dict(zip(NAMES, numbers))
    guards = decode(encode(Guards(kinds, (condition,)), Guards), Guards)
    found = match_function(guards.inputs, guards.conditions)(measure(kinds, numbers))
    assert found == (values if condition.evaluate(values) else None)


@pytest.mark.parametrize(
    "name, shape, most",
    [("rmsnorm", lambda n: (n, 4096), 4), ("softmax", lambda n: (1024, n), 30)],
    ids=["rmsnorm rows", "softmax lengths"],
)
@pytest.mark.sweep
def test_300_sizes_need_few_compiles(name, shape, most):
    workload = WORKLOADS[name]
    run = program_of(workload.define(fuser, workload.make_inputs("meta")))
    with counting() as grown:
        for size in random.Random(0).sample(range(2, 8192), 300):
            run.plan(workload.make_inputs("meta", shape(size)), CPU)
    assert 1 <= grown.compiles <= most


@pytest.mark.slow
def test_memory_stays_flat_over_100_000_calls_with_changing_shapes():
    """Without a GPU the calls stop short of the launch, for which the simulator is too slow."""
    memory = randn(5000, 8)
    run = program_of(define(lambda ops, x: ops.neg(x), [memory]))
    call = run if DEVICE == "cuda" else run.prepare
    inputs = [[memory[:rows]] for rows in range(2500, 5000)]

    def used_after(rounds):
        for each in rounds * inputs:
            call(each)
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated() if DEVICE == "cuda" else 0

    blocks, device_bytes = used_after(1)
    with counting() as grown:
        later_blocks, later_device_bytes = used_after(40)
    assert grown.plan_hits == 100_000
    assert later_blocks - blocks < 1000 and later_device_bytes <= device_bytes


@pytest.mark.slow
def test_the_plans_and_definitions_in_memory_are_bounded(monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_PLANS", 2)
    monkeypatch.setattr(plan_cache, "MAX_DEFINITIONS", 1)
    monkeypatch.setattr(program, "MAX_SIGNATURES", 1)
    run = program_of(define(centered, [randn(4, 8)]))
    for shape in (4, 8), (1, 8), (4, 8), (4, 1):
        run([randn(*shape)])
    assert [run.is_compiled([randn(*s)]) for s in ((4, 8), (1, 8), (4, 1))] == [True, False, True]

    text = run.text
    program_of(define(lambda ops, x: ops.neg(x), [randn(4)]))
    assert Program(parse_module(text)).plans, "a definition in use keeps its plans"
    del run
    program_of(define(lambda ops, x: ops.neg(x), [randn(4)]))
    gc.collect()
    assert not Program(parse_module(text)).plans


def chain(ops, x):
    for _ in range(4):
        x = ops.segment_set(ops.sin(x))
    return ops.sum(x, [0])


def test_equal_segments_are_compiled_once_and_others_side_by_side(monkeypatch):
    plan, _ = program_of(define(chain, [randn(64)])).plan([randn(64)], CPU)
    monkeypatch.setattr(binaries.os, "sched_getaffinity", lambda _: range(2))
    both_started, compile_source = threading.Barrier(2, timeout=20), binaries.compile_source

    def meet_and_compile(*args):
        both_started.wait()
        return compile_source(*args)

    monkeypatch.setattr(binaries, "compile_source", meet_and_compile)
    with counting() as grown:
        assert len(Executable(plan).binaries()) == 2
    assert sum(isinstance(step, Launch) for step in plan.steps) == 5
    assert grown.kernel_compiles == 2


def test_threads_share_one_compile_and_get_their_own_results():
    fds = [define(centered, [randn(40, 64)]) for _ in range(2)]
    inputs = [randn(40 + number % 3, 64) for number in range(24)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with counting() as grown, ThreadPoolExecutor(6) as pool:
            results = list(pool.map(lambda fd, x: fd.execute([x]), 12 * fds, inputs))
    finally:
        sys.setswitchinterval(interval)
    assert grown.compiles == 1
    for outputs, x in zip(results, inputs):
        check_centered(outputs, x)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("place", [(SchedulePass, "apply"), (binaries, "compile_source")])
@pytest.mark.sweep
def test_the_next_call_works_after_a_compile_was_cut_short(monkeypatch, place, error):
    x = randn(6, 40)
    run = program_of(define(centered, [x]))

    def compile_and_run():
        run.prepare([x]).executable.binaries()
        return run([x])

    def fail(*args):
        raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(*place, fail)
        compile_and_run()
    assert gc.isenabled()
    with ThreadPoolExecutor(1) as pool:  # another thread would wait on any lock that was left held
        check_centered(pool.submit(compile_and_run).result(timeout=60), x)


def test_ctrl_c_ends_the_wait_for_nvrtc_and_keeps_its_work(monkeypatch):
    plan, _ = program_of(define(centered, [randn(6, 40)])).plan([randn(6, 40)], CPU)
    is_waiting, was_interrupted = threading.Event(), threading.Event()
    request, compile_source = binaries.request, binaries.compile_source

    def interrupt_and_compile(*args):
        is_waiting.wait(20)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert was_interrupted.wait(20)
        return compile_source(*args)

    monkeypatch.setattr(binaries, "request", lambda *args: (request(*args), is_waiting.set())[0])
    monkeypatch.setattr(binaries, "compile_source", interrupt_and_compile)
    # Ctrl-C's handler on another signal, since a test run in the background ignores SIGINT.
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with counting() as grown:
        try:
            with pytest.raises(KeyboardInterrupt):
                Executable(plan).binaries()
        finally:
            was_interrupted.set()
            signal.signal(signal.SIGUSR1, previous)
        assert len(Executable(plan).binaries()) == 1
    assert grown.kernel_compiles == 1


def test_an_update_in_place_is_seen_by_autograd():
    x = randn(8)
    with fuser.FusionDefinition() as fd:
        handle = fd.from_pytorch(x)
        fd.add_output(fd.ops.neg(handle), alias_input=handle)
    loss = (randn(8).requires_grad_() * x).sum()
    fd.execute([x])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        y = torch.ones(8, device=DEVICE)
        fd.execute([y])
    assert y.tolist() == [-1] * 8


def test_an_update_in_place_is_refused_where_torch_refuses_it():
    with fuser.FusionDefinition() as fd:
        handle = fd.from_pytorch(randn(8))
        fd.add_output(fd.ops.neg(handle), alias_input=handle)
    leaf = torch.ones(8, device=DEVICE, requires_grad=True)
    with torch.no_grad():
        fd.execute([leaf])
    with torch.inference_mode():
        inference = -torch.ones(8, device=DEVICE)
    for x in (leaf, leaf[:], inference):
        with pytest.raises(RuntimeError) as ours:
            fd.execute([x])
        assert x.tolist() == [-1] * 8
        with pytest.raises(RuntimeError, match=str(ours.value)):
            x.neg_()


def views_and_sums(ops, x):
    wide = ops.broadcast_in_dim(ops.sum(x, [1, 2]), [x.size(0), 5], [0])
    return ops.neg(x), ops.permute(x, [2, 0, 1]), ops.slice(x, [1, 0, 0], [2, 3, 4]), wide, x


ABSTRACT_CASES = {
    "views": (views_and_sums, lambda: [randn(4, 3, 6).permute(1, 2, 0)]),
    "linear": (linear_plus, lambda: [randn(2, 3, 8), randn(5, 8), randn(2, 3, 5)]),
    "empty": (centered, lambda: [randn(0, 4)]),
}


@pytest.mark.parametrize("is_fake", [False, True], ids=["meta", "fake"])
@pytest.mark.parametrize("case", ABSTRACT_CASES)
@pytest.mark.sweep
def test_tensors_without_data_give_the_real_layouts_and_compile_nothing(case, is_fake):
    function, make_inputs = ABSTRACT_CASES[case]
    inputs = make_inputs()
    fd, convert = define(function, inputs), FakeTensorMode().from_tensor if is_fake else meta
    with counting() as grown:
        outputs = fd.execute([convert(x) for x in inputs])
    assert grown.compiles == grown.kernel_compiles == 0
    for got, real in zip(outputs, fd.execute(inputs), strict=True):
        assert (got.shape, got.dtype, got.stride()) == (real.shape, real.dtype, real.stride())
        assert isinstance(got, FakeTensor) and got.device == real.device if is_fake else got.is_meta


def test_tensors_without_data_are_checked_like_real_ones():
    fd = define(lambda ops, x, y: ops.add(x, y), [randn(4), randn(4)])
    with pytest.raises(InputError, match="input 1"):
        fd.execute([meta(randn(4)), meta(randn(5))])
    with pytest.raises(InputError, match="input 1"):
        fd.execute([randn(4), meta(randn(4))])


@pytest.mark.parametrize("bits", [32, 64])
def test_the_index_type_can_be_forced(bits):
    x = randn(5, 33)
    run = program_of(define(centered, [x]), index_bits=bits)
    check_centered(run([x]), x)
    assert [kernel.config.index_bits for kernel in run.last_plan.kernels] == [bits]


def test_an_index_type_that_cannot_work_is_refused():
    with pytest.raises(ValueError, match="32 or 64"):
        Options(index_bits=16)
    huge = torch.empty(2**16, 2**16, device="meta")
    with pytest.raises(Exception, match="32") as caught:
        program_of(define(centered, [huge]), index_bits=32).plan([huge], CPU)
    assert "internal" not in str(caught.value)


def test_definitions_past_the_limits_are_refused(monkeypatch):
    def identity(rank):
        kind = f"f32[{', '.join('1' * rank)}]"
        return parse_module(f"fusion.func @f(%x: {kind}) -> ({kind}) {{ fusion.return %x }}")

    x = torch.ones([1] * 64, device=DEVICE)
    assert Program(identity(64))([x])[0].shape == x.shape
    with pytest.raises(limits.LimitError, match="rank 65; the limit is 64"):
        Program(identity(65))
    monkeypatch.setattr(limits, "MAX_OPS", 1)
    with pytest.raises(limits.LimitError, match="more than 1 ops"):
        Program(identity(1))


def test_a_profile_has_each_step_with_its_bytes_and_time():
    inputs = [randn(*shape, dtype=torch.bfloat16) for shape in ((2, 8, 32), (16, 32), (2, 8, 16))]
    run = program_of(define(linear_plus, inputs))
    with profiler.record() as calls:
        (output,), _ = run(inputs), run(inputs)
    assert torch.equal(output, run(inputs)[0])
    first, second = calls
    assert first.compile_ms > 0 and second.compile_ms == 0 and second.host_ms > 0
    assert (second.input_bytes, second.output_bytes) == (2560, 512)
    library, kernel = second.kernels
    assert (library.scheduler, kernel.scheduler) == ("library", "pointwise")
    assert (kernel.input_bytes, kernel.output_bytes) == (1024, 512)
    assert kernel.registers > 0 and kernel.blocks * kernel.threads > 0
    assert kernel.bandwidth_gbs == pytest.approx(1536 / kernel.time_ms / 1e6)
    assert 0 < second.kernel_ms <= second.device_ms
