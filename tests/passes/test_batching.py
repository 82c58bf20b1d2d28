"""Equal kernels in one launch: the values are the reference's, and the peak of memory stays."""

from dataclasses import replace
from itertools import takewhile

import pytest
import torch
from support import DEVICE, TOY_DEVICE, checked, define, randn, slow_except
from support.programs import program_of

import fuser
from fuser.dialects.text import parse_module
from fuser.lowering.kernel import table
from fuser.passes.batching import batch_calls
from fuser.runtime.autotune.search import autotune
from fuser.runtime.compile import segments
from fuser.runtime.compile.compiler import run_passes
from fuser.runtime.compile.plan import Allocate, Launch, Release, plan_from_json, plan_to_json
from fuser.runtime.program import Options, Program
from fuser.runtime.reference import kernel_reference, reference


def for_each(function, inputs, device_spec=None, **options):
    """A definition that applies `function(ops, x, position)` to each input."""

    def apply(ops, *xs):
        return [function(ops, x, position) for position, x in enumerate(xs)]

    return define(apply, inputs, device_spec, **options)


def launches(fd, inputs):
    """Checks the results against the reference, and gives each launch's number of entries."""
    fd.validate(inputs)
    plan, _ = fd._program().plan(inputs, torch.device(DEVICE))
    return [len(step.rows) for step in plan.steps if isinstance(step, Launch)]


def squares(ops, x, _):
    return ops.mul(x, x)


def total(ops, x, _):
    return ops.sum(ops.mul(x, x), list(range(x.ndim)))


def normalized(ops, x, _):
    return ops.div(x, total(ops, x, _))


def column_sums(ops, x, _):
    return ops.sum(x, [0])


INPUTS = {
    "even": lambda: [randn(4), randn(6, 8), randn(2, 1, 4, 4), randn(1200)],
    "odd": lambda: [randn(2), randn(7, 9), randn(3), randn(1025), randn(5, 3)],
    "permuted": lambda: [randn(7, 9).t(), randn(2, 3, 5).permute(1, 2, 0), randn(9), randn(3, 3)],
    "misaligned": lambda: [randn(n + 1 + n % 3)[1 + n % 3 :] for n in (2, 40, 77, 1030)],
    "narrow": lambda: [randn(n, dtype=torch.bfloat16) for n in (3, 64, 100, 2049)],
}


@pytest.mark.parametrize("kind", slow_except(INPUTS, ["odd", "misaligned"]))
@pytest.mark.parametrize("function", [squares, total, normalized])
@pytest.mark.sweep
def test_flat_kernels_of_any_shapes_are_one_launch(function, kind):
    inputs = INPUTS[kind]()
    assert launches(for_each(function, inputs), inputs) == [len(inputs)]


@pytest.mark.parametrize("index_bits", slow_except([32, 64], [32]))
def test_long_sums_spread_over_the_grid_beside_short_ones(index_bits):
    inputs = [randn(3), randn(30011), randn(50, 90), randn(17)]

    def scaled(ops, x, position):
        return ops.mul(total(ops, x, position), position + 1.5)

    assert launches(for_each(scaled, inputs, TOY_DEVICE, index_bits=index_bits), inputs) == [4, 4]


@pytest.mark.slow
def test_an_entry_can_take_a_cluster():
    inputs = [randn(3), randn(90001), randn(129), randn(45000)]
    fd = for_each(normalized, inputs)
    assert launches(fd, inputs) == [4]
    assert fd.explain(inputs).kernels[0].cluster > 1


@pytest.mark.slow
def test_a_batch_can_be_tuned():
    fd = for_each(squares, inputs := INPUTS["odd"]())

    def timer(bound):
        return (1e-6 * (100 + abs(bound.plan.kernels[0].config.threads - 128)),)

    report = autotune(fd._program(), inputs, timer=timer, candidates=8, progress=False)
    assert report.settings == {"batch0": {"inner_threads": 128}}
    assert launches(fd, inputs) == [5]


@pytest.mark.slow
def test_a_plan_serves_other_lengths_only_where_its_guards_hold_for_every_entry():
    fd = for_each(total, [randn(8) for _ in range(4)], TOY_DEVICE)
    for lengths in [(8, 16, 24, 32), (32, 8, 8, 4), (8, 16, 23, 32), (8, 9000, 24, 32)]:
        assert set(launches(fd, [*map(randn, lengths)])) == {4}
    assert len(fd._program().plans) == 3


def test_constants_that_differ_go_into_the_table():
    inputs = INPUTS["odd"]()
    fd = for_each(lambda ops, x, n: ops.add(ops.mul(x, 0.1 * n + 2), 7.0), inputs)
    assert launches(fd, inputs) == [5]
    (plan,) = fd._program().plans
    assert plan_from_json(plan_to_json(plan)).steps == plan.steps


def test_other_kernels_are_batched_where_their_shapes_are_equal():
    shapes = [(300, 8)] * 4 + [(7, 8)]
    with fuser.FusionDefinition() as fd:
        for shape in shapes:
            fd.add_output(column_sums(fd.ops, fd.define_tensor(shape, contiguity=True), 0))
    counts = launches(checked(fd, TOY_DEVICE), [randn(*shape) for shape in shapes])
    assert set(counts) == {4, 1} and counts.count(1) == 1


def test_a_tensor_with_gaps_keeps_its_own_kernel():
    inputs = [*INPUTS["even"](), randn(6, 16)[:, :8]]
    assert sorted(launches(for_each(squares, inputs), inputs)) == [1, 4]


@pytest.mark.slow
def test_operands_in_different_orders_are_not_taken_as_flat():
    inputs = [x for n in range(3, 7) for x in (randn(n, n), randn(n, n).t())]
    fd = define(lambda ops, *xs: [*map(ops.add, xs[::2], xs[1::2])], inputs)
    assert launches(fd, inputs) == [1, 1, 1, 1]


@pytest.mark.slow
def test_a_batch_that_exceeds_the_table_is_several_launches(monkeypatch):
    monkeypatch.setattr(table, "_MAX_PARAMETER_BYTES", 400)
    segments.forget()
    inputs = [randn(4 * n) for n in (*range(1, 14), 4000)]
    fd = for_each(total, inputs, TOY_DEVICE)
    counts, explanation = launches(fd, inputs), fd.explain(inputs)
    segments.forget()
    assert len(counts) > 2 and sum(counts) == 2 * len(inputs)
    assert explanation.floor_bytes == sum(x.nbytes + 4 for x in inputs)
    assert "14 equal calls are batched into" in explanation.kernels[1].reasons[0]


def test_explain_counts_every_entry():
    inputs = INPUTS["even"]()
    explanation = for_each(squares, inputs).explain(inputs)
    (kernel,) = explanation.kernels
    assert explanation.bytes_moved == explanation.floor_bytes == 2 * sum(x.nbytes for x in inputs)
    assert kernel.reasons[0] == "4 equal calls are batched into one launch"
    assert [op.type for op in kernel.ops] == ["f32[1200]"]
    assert {access.widths for access in kernel.accesses} == {(16,)}
    assert "4 times" in explanation.html() and "find_entry" in kernel.source


def test_the_references_evaluate_a_batch_at_each_level():
    inputs = INPUTS["permuted"]()
    fd = for_each(lambda ops, x, n: ops.mul(normalized(ops, x, n), n + 2.0), inputs)
    program, device = program_of(fd), torch.device(DEVICE)
    expected = [x / x.square().sum() * (n + 2) for n, x in enumerate(inputs)]
    module = program.specialize_call(inputs, device)
    passes = program.options.pipeline.passes(module)
    for each in takewhile(lambda each: each.name != "lower-to-gpu", passes):
        run_passes(module, [each], program.options)
        if each.name == "batch-calls":
            assert " batch [" in str(module)
            torch.testing.assert_close(reference.evaluate(module, inputs, device), expected)
    estimates = kernel_reference.estimate(module, inputs, device)
    torch.testing.assert_close([each.value.float() for each in estimates], expected)


def test_a_chain_of_updates_keeps_its_order():
    """Each input takes the old value of the next, so none may be written before that is read."""
    count = 6
    signature = ", ".join(f"%x{n}: f32[40]" for n in range(count + 1))
    body = [f"%y{n} = fusion.exp %x{n + 1} : f32[40]" for n in range(count)]
    body += [f"%z{n} = fusion.update %x{n}, %y{n} : f32[40]" for n in range(count)]
    text = f"fusion.func @main({signature}) -> () {{ {' '.join(body)} fusion.return }}"
    inputs = [randn(40) for _ in range(count + 1)]
    expected = [x.exp() for x in inputs[1:]]
    Program(parse_module(text), Options(verify_each=True))(inputs, DEVICE)
    torch.testing.assert_close(inputs[:-1], expected)


def peak_bytes(fd, inputs):
    plan, values = program_of(fd).plan(inputs, torch.device(DEVICE))
    live, peak = {}, 0
    for step in plan.steps:
        if isinstance(step, Allocate):
            live[step.slot] = plan.slots[step.slot].stored_bytes.evaluate(values)
        for slot in step.slots if isinstance(step, Release) else ():
            live.pop(slot, None)
        peak = max(peak, sum(size for size in live.values() if size > 4))
    return peak


@pytest.mark.slow
def test_temporaries_are_batched_only_within_the_old_peak(monkeypatch):
    inputs = [randn(n) for n in (4000, *[800] * 10)]

    def through_memory(ops, x, n):
        return total(ops, ops.segment_set(ops.exp(x)), n)

    fd = for_each(through_memory, inputs)
    assert launches(fd, inputs) == [1, 1, 5, 5, 5, 5]
    peak = peak_bytes(fd, inputs)
    monkeypatch.setattr(batch_calls, "MIN_ENTRIES", 100)
    unbatched = for_each(through_memory, inputs, replace(TOY_DEVICE, sms=132))
    assert peak == peak_bytes(unbatched, inputs) == inputs[0].nbytes
