"""Sizes that keep changing settle on general kernels, and steady ones get kernels of their own."""

import random

import pytest
import torch
from support import DEVICE, TOY_DEVICE, checked, define, needs_gpu, randn, slow_except
from support.programs import centered, check_centered, counting
from workloads import WORKLOADS, check, exact_outputs

import fuser
from fuser import FusionDefinition
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.text import parse_module
from fuser.runtime.compile.compiler import lower
from fuser.runtime.program import Program, clear_caches

# Between them they reach every heuristic.
MATRIX_WORKLOADS = ["bias_gelu", "transpose_add", "sum_all", "cat_sum", "softmax", "layernorm_bwd"]
SWEEPS = {
    "few rows": lambda n: (8, n),
    "many rows": lambda n: (4096, n),
    "odd lengths": lambda n: (600, n | 1),
    "row counts": lambda n: (n, 1024),
    "squares": lambda n: (n, n),
}


@pytest.fixture(autouse=True)
def no_plans():
    clear_caches()


def call(fd, length, times=1):
    """The plan of the last call."""
    x = randn(4, length)
    for _ in range(times):
        check_centered(fd.execute([x]), x)
    return fd._program().last_plan


@pytest.fixture
def settled():
    fd = define(centered, [randn(4, 9)])
    plans = [call(fd, length) for length in (3, 17, 50, 101)]
    assert [plan.is_general for plan in plans] == [False, False, False, True]
    return fd


@pytest.mark.parametrize("sweep", slow_except(SWEEPS, ["many rows"]))
@pytest.mark.parametrize("name", slow_except(MATRIX_WORKLOADS, ["softmax"]))
@pytest.mark.slow
def test_lengths_up_to_8192_need_few_compiles(name, sweep):
    workload = WORKLOADS[name]
    program = workload.define(fuser, workload.make_inputs("meta"))._program()

    def empty(*sizes, dtype=workload.dtype):
        return torch.empty(sizes, dtype=dtype)

    with counting() as grown:
        for length in (*range(2, 40), *(int(40 * 1.2**n) for n in range(30))):
            program.prepare(list(workload.inputs(empty, *SWEEPS[sweep](length))))
    assert grown.compiles <= 10


@pytest.mark.parametrize("device_spec", [None, TOY_DEVICE], ids=["real", "toy"])
@pytest.mark.parametrize("name", slow_except(MATRIX_WORKLOADS, ["sum_all"]))
@pytest.mark.sweep
def test_general_kernels_are_right_at_both_ends_of_their_ranges(name, device_spec):
    workload = WORKLOADS[name]
    examples = workload.make_inputs("meta", dtype=torch.float32)
    fd = checked(workload.define(fuser, examples), device_spec)
    shapes = [(2, 4), (8, 3), (3, 8), (33, 128), (128, 33), (70, 71), (512, 9), (129, 32)]
    shapes += [(9, 513), (32, 2048), (17, 1001)]
    for shape in shapes:
        inputs = workload.make_inputs(DEVICE, shape, torch.float32)
        fd._program()._history._allowance = 0
        check(fd.execute(inputs), exact_outputs(workload, inputs))
    assert fd._program().last_plan.is_general


@pytest.mark.slow
def test_sizes_that_come_again_get_their_own_plan(settled):
    assert call(settled, 77, times=2).is_general
    assert not call(settled, 77).is_general
    assert not call(settled, 120).is_general, "steady sizes earn the next ones a plan"


@pytest.mark.slow
def test_a_series_of_steady_sizes_never_gets_a_general_plan():
    fd = define(centered, [randn(4, 9)])
    for length in (3, 17, 50, 101, 256, 1000):
        assert not call(fd, length).is_general
        call(fd, length, times=2)


@pytest.mark.slow
def test_sizes_that_alternate_are_steady_too(settled):
    rounds = [[call(settled, length).is_general for length in (77, 120)] for _ in range(4)]
    assert rounds[0] == [True, True] and rounds[-1] == [False, False]


@pytest.mark.slow
def test_a_creeping_length_settles_though_each_layer_repeats_it():
    fd = define(centered, [randn(4, 9)])
    with counting() as grown:
        for length in range(2, 33):
            call(fd, length, times=4)
    assert grown.compiles <= 7


@pytest.mark.slow
def test_lengths_that_stay_aligned_keep_whole_vectors():
    fd = define(centered, [randn(4, 9)])
    plan = [call(fd, length) for length in (16, 48, 112, 400)][-1]
    assert [hint.step for hint in plan.hints if hint.value == 400] == [16]
    assert "s1 mod 4 == 0" in map(str, plan.conditions)
    assert call(fd, 144) is plan and call(fd, 145) is not plan


@pytest.mark.slow
def test_an_equal_definition_has_a_history_of_its_own(settled):
    assert not call(define(centered, [randn(4, 9)]), 101).is_general


@pytest.mark.slow
def test_deterministic_mode_gives_no_general_plan(settled):
    torch.use_deterministic_algorithms(True)
    try:
        assert not call(settled, 101).is_general and not call(settled, 77).is_general
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow
def test_the_ir_replays_a_general_plan(settled):
    program = settled._program()
    text = str(program.specialize_for(program.last_plan))
    assert "varying_by" in text
    replayed = lower(lambda: parse_module(text), program.options)
    assert [k.source for k in replayed.kernels] == [k.source for k in program.last_plan.kernels]
    assert program.plan([randn(4, 101)], torch.device(DEVICE))[0] is program.last_plan


def test_a_module_can_say_that_a_size_varies():
    program = Program(
        parse_module("""
        fusion.hint [] varying_by [n = 4]
        fusion.func @main(%x: f32[n]) -> (f32) {
          %y = fusion.sum %x dims [0] : f32
          fusion.return %y
        }""")
    )
    with counting() as grown:
        for length in (*random.Random(0).sample(range(132, 513, 4), 20), 255):
            x = randn(length)
            for _ in range(3):
                torch.testing.assert_close(program([x])[0], x.sum(), atol=1e-4, rtol=1e-4)
    assert grown.compiles == 2


@pytest.mark.slow
def test_a_saved_general_plan_needs_no_compile(settled, tmp_path):
    settled.save(tmp_path / "general.fuser")
    clear_caches()
    with counting() as grown:
        loaded = fuser.load(tmp_path / "general.fuser")
        assert call(loaded, 101, times=4).is_general and not call(loaded, 50).is_general
    assert grown.compiles == 0


@needs_gpu
def test_a_captured_call_gets_its_own_plan(settled):
    x, graph = randn(4, 101), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = settled.execute([x])
    graph.replay()
    check_centered(outputs, x)
    assert not settled._program().last_plan.is_general


def test_a_fused_plan_does_not_serve_rows_too_few_to_fill_the_device():
    workload = WORKLOADS["softmax"]
    program = workload.define(fuser, workload.make_inputs("meta"))._program()
    many, few = (workload.make_inputs("meta", (rows, 2**21)) for rows in (8, 4))
    assert len(program.plan(many, torch.device("cpu"))[0].kernels) == 1
    assert len(program.plan(few, torch.device("cpu"))[0].kernels) > 1


@pytest.mark.slow
def test_the_masks_of_a_cat_of_any_sizes_grow_in_step_with_its_inputs(monkeypatch):
    terms, simplify_mask = [], Simplifier.simplify_mask

    def counting(self, mask):
        mask = tuple(mask)
        terms[-1] += sum(condition.expr.size for condition in mask)
        return simplify_mask(self, mask)

    monkeypatch.setattr(Simplifier, "simplify_mask", counting)
    for count in (65, 130):
        terms.append(0)
        parts = [randn(3, 2 + position % 5) for position in range(count)]
        with FusionDefinition() as fd:
            handles = [fd.define_tensor([-1, -1], contiguity=True) for _ in parts]
            fd.add_output(fd.ops.cat(handles, 1))
        assert fd._program().plan(parts, parts[0].device)[0].kernels
    assert 0 < terms[1] < 3 * terms[0]
