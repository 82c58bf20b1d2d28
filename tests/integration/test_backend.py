"""`torch.compile(..., backend="fuser")` as a user meets it."""

import copy
import re
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, needs_gpu, randn
from support.backend import (
    OPTIONS,
    assert_like_eager,
    aten_calls,
    compiled,
    fresh_dynamo,  # noqa: F401
)
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.dialects.text import make_context, parse_module
from fuser.frontend.torch_backend import aten, backend
from fuser.lowering.pipeline import FusionToGpuPass
from fuser.passes.scheduling.schedule import SchedulePass
from fuser.passes.segmentation import graph as segmentation
from fuser.passes.segmentation.segment import SegmentPass
from fuser.runtime.program import clear_caches


def mlp(x, w, b):
    return F.layer_norm(F.gelu(x @ w + b), w.shape[1:]).softmax(-1)


def mlp_inputs(rows=6):
    return [randn(rows, 8), randn(8, 16), randn(16)]


def kernel_runs():
    stats = fuser.stats()
    return stats.compiles + stats.plan_hits + stats.signature_hits


def test_only_the_matrix_product_runs_in_aten():
    run, inputs = compiled(mlp), mlp_inputs()
    run(*inputs)
    with aten_calls() as calls:
        result = run(*inputs)
    assert_close(result, mlp(*inputs))
    assert calls["mm"] == 1 and not calls.keys() & {"add", "gelu", "native_layer_norm", "_softmax"}


def test_cpu_graphs_stay_with_aten_by_default():
    inputs, before = [x.cpu() for x in mlp_inputs()], kernel_runs()
    assert torch.equal(torch.compile(mlp, backend="fuser")(*inputs), mlp(*inputs))
    assert kernel_runs() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"cudagraphs": True}}, "no option 'cudagraphs'; it has 'strict', 'simulate'"),
        ({"options": {"strict": "no"}}, "'strict' must be True or False, got 'no'"),
        ({"mode": "autotune"}, "no mode 'autotune'; it has .*'max-autotune'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(mlp, backend="fuser", **settings)(*mlp_inputs())


PROGRAMS = {
    "mlp": (mlp, mlp_inputs),
    "ops without a kernel": (
        lambda x: (x.sin().i0().relu().median(1)[0] * 2, torch.linalg.qr(x + 1)[1].abs()),
        lambda: [randn(5, 5)],
    ),
    "views as results": (
        lambda x: ((y := x.exp()).t(), y[1:, ::2], x[2], y.expand(2, -1, -1), y.unbind()[3]),
        lambda: [randn(4, 6)],
    ),
    "split into products": (
        lambda x: [(a @ b.t()).tanh() * c[:, :4] for a, b, c in [(x * 2).split(5, 1)]],
        lambda: [randn(4, 15)],
    ),
    "channels last": (
        lambda x, w: (y := F.silu(F.conv2d(x.relu(), w)), F.group_norm(y, 2).amax((2, 3))),
        lambda: [randn(2, 4, 5, 5).to(memory_format=torch.channels_last), randn(4, 4, 3, 3)],
    ),
    "constants": (
        lambda x: x * torch.tensor([1.0, 2.0, 3.0], device=DEVICE) + torch.tensor(2.0),
        lambda: [randn(2, 3)],
    ),
    "complex": (lambda x: (torch.fft.rfft(x.sin()).conj() * 2).abs(), lambda: [randn(4, 4)]),
    "views as other dtypes": (
        lambda x: (x.sin(), (x * 2).view(torch.int16)[:, ::2] + 1),
        lambda: [randn(2, 4)],
    ),
    "ops with effects": (
        lambda x: torch.linalg.inv(x.exp()).sin(),
        lambda: [torch.eye(3, device=DEVICE)],
    ),
    "empty": (lambda x: (x.exp().sum(0), x[:, 1:] + 1), lambda: [randn(0, 3)]),
    "cond": (
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1,
        lambda: [randn(3, 4)],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_strides_and_gradients(name):
    function, make_inputs = PROGRAMS[name]
    assert_like_eager(function, make_inputs())


@pytest.mark.parametrize(
    "after",
    [torch.sgn, lambda y: torch.complex(y.detach(), y).conj().imag, torch.exp],
    ids=["zero", "negated", "plain"],
)
def test_gradients_that_torch_keeps_lazily(after):
    run, x = compiled(torch.sin), torch.tensor(0.5, device=DEVICE, requires_grad=True)
    run(x).backward()
    assert_close(*(torch.autograd.grad(after(f(x)), x) for f in (run, torch.sin)))


def test_a_weight_that_changes_before_backward_is_noticed():
    x, weight = (randn(4, 4).requires_grad_() for _ in range(2))
    loss = compiled(lambda x, weight: F.linear(x, weight).sum())(x, weight)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_graph_breaks():
    def function(x):
        y = x.sin() + 1
        return y.cos() if y.sum().item() > 0 else -y

    assert_like_eager(function, [randn(4, 4)], compiled(function, fullgraph=False))


def test_sizes_that_depend_on_data():
    def function(x):
        kept = x[x > 0]
        return (kept * 2).exp() + kept.shape[0]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = compiled(function)
        for x in (randn(20), -randn(20).abs(), randn(20)):
            assert_close(run(x), function(x))


def test_dynamic_shapes_are_traced_once():
    def function(x, w, b):
        rows, length, _ = x.shape
        y = mlp(x.reshape(rows * length, -1), w, b).view(rows, length, -1)
        return torch.cat([y[:, 1:], y.mean(1, keepdim=True)], 1) / length, y.sum()

    counter = CompileCounterWithBackend(lambda *graph: backend(*graph, options=OPTIONS))
    run = torch.compile(function, backend=counter, dynamic=True)
    for rows, length in ((3, 5), (4, 7), (6, 3)):
        assert_like_eager(function, [randn(rows, length, 8), *mlp_inputs()[1:]], run, atol=1e-3)
    assert counter.frame_count == 1


def test_numbers_as_inputs():
    def function(x, scale, count):
        return x[:count] * scale + count

    run, x = compiled(function, dynamic=None), randn(9, 4)
    for numbers in ((0.5, 2), (1.5, 3), (-2.0, 7), (4.0, 5)):
        assert_close(run(x, *numbers), function(x, *numbers))


@pytest.mark.parametrize("first", [0, 7])
def test_inputs_may_change_their_alignment(first):
    def function(x):
        return x.view(4, 8).t() @ (x * 2).view(4, 8)

    run, memory = compiled(function), randn(40)
    for start in (first, 1, 4, 3, 0):
        x = memory[start : start + 32]
        assert_close(run(x), function(x))


@torch.library.custom_op("fuser_tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor, how: torch.Tensor) -> torch.Tensor:
    return [x.clone(), x.t().contiguous().t(), x[1:].clone()][int(how)]


misdescribed.register_fake(lambda x, how: torch.empty_like(x))


def test_an_op_that_returns_other_strides_or_sizes_than_it_promised():
    def function(x, how):
        return misdescribed(x, how) + 1, misdescribed(x, how).view(-1, 2) @ x[:2]

    run, x = compiled(function), randn(4, 6)
    for how in (0, 1, 0):
        assert_close(run(x, torch.tensor(how)), (x + 1, x.view(-1, 2) @ x[:2]))
    with pytest.raises(RuntimeError, match=r"expected .*size"):
        run(x, torch.tensor(2))
    with pytest.raises(RuntimeError, match=r"misdescribed.* expected a result of size \[4, 6\]"):
        compiled(lambda x, how: misdescribed(x, how).t() @ x)(x, torch.tensor(2))


def test_inputs_are_updated_in_place():
    def function(x, y, z):
        old = x.clone()
        x.mul_(2).add_(y)
        y[1:].copy_(old[1:] @ z)
        z.t().sub_(old.sum())
        return old, x[0], y + z

    ours = [randn(4, 4) for _ in range(3)]
    theirs, version = copy.deepcopy(ours), ours[0]._version
    results = compiled(function)(*ours)
    assert_close((results, ours), (function(*theirs), theirs))
    assert results[1].data_ptr() == ours[0].data_ptr() and ours[0]._version > version


def test_equal_results_have_memory_of_their_own():
    x = randn(8)
    results = compiled(lambda x: (x + 1, x + 1, x.clone(), x * 1))(x)
    assert len({each.data_ptr() for each in (x, *results)}) == 5


def test_batch_norm_keeps_its_statistics():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).to(DEVICE)
    reference, run = copy.deepcopy(model), compiled(model)
    for is_training in (True, True, False):
        x = randn(3, 2, 6, 6)
        assert_like_eager(reference.train(is_training), [x], run.train(is_training))
        assert_close(model.state_dict(), reference.state_dict())


def test_autocast():
    def with_autocast(function):
        return torch.autocast(DEVICE, torch.bfloat16)(function)

    inputs = mlp_inputs()
    assert_like_eager(
        with_autocast(mlp), inputs, with_autocast(compiled(mlp)), atol=0.03, rtol=0.05
    )


def test_dropout_follows_the_seed_and_keeps_its_mask_for_backward():
    run = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(4096, device=DEVICE, requires_grad=True)
    torch.manual_seed(1)
    (first, second), (later, _) = run(x), run(x)
    torch.manual_seed(1)
    assert torch.equal(run(x)[0], first)
    assert not torch.equal(first, second) and not torch.equal(first, later)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    first.sum().backward()
    assert_close(x.grad, first)


def saved_bytes(function, *inputs):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.nbytes) or x, lambda x: x
    ):
        function(*inputs)
    return sum(sizes)


def test_checkpointing_saves_less():
    def block(x, w):
        return ((x @ w).tanh() @ w).sigmoid() @ w

    def checkpointed(x, w):
        return checkpoint(block, x, w, use_reentrant=False)

    inputs, run = (
        [randn(64, 8).requires_grad_(), randn(8, 8).requires_grad_()],
        compiled(checkpointed),
    )
    assert_like_eager(block, inputs, run)
    assert 2 * saved_bytes(run, *inputs) < saved_bytes(compiled(block), *inputs)


def test_checkpointing_repeats_a_dropout_mask():
    run = compiled(lambda x: checkpoint(lambda x: F.dropout(x.exp()), x, use_reentrant=False))
    x = randn(256).requires_grad_()
    (y := run(x)).sum().backward()
    assert_close(x.grad, y)


def test_a_pointwise_chain_saves_only_its_input():
    x = randn(1024).requires_grad_()
    assert saved_bytes(compiled(lambda x: F.silu(x.sin().cos()) * x), x) == x.nbytes


def test_gradients_of_unused_outputs_are_not_made():
    def function(x):
        y = x.sin() * 2
        return y.sum(), y.cos(), y[0]

    run, x = compiled(function), randn(5, 7).requires_grad_()
    for used in ([0], [1], [0, 2], [0, 1, 2]):
        ours, theirs = ([f(x)[place].sum() for place in used] for f in (run, function))
        assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))
    loss = run(x)[0]
    with aten_calls() as calls:
        loss.backward()
    assert not calls["zeros"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_twice_and_saved_tensors_are_freed(dynamic):
    x, saved = randn(4, 4).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(weakref.ref(kept := t.clone())) or kept, lambda t: t
    ):
        loss = compiled(lambda x: (x @ x).sin().sum(), dynamic)(x)
    assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
    assert saved and not any(each() is not None for each in saved)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW(p, lr=0.1, foreach=True),
        lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.1, foreach=True),
    ],
    ids=["AdamW", "SGD"],
)
def test_an_optimizer_step(make):
    ours = [nn.Parameter(randn(*shape)) for shape in ((4, 8), (8,), (4, 8), (4, 8))]
    theirs = copy.deepcopy(ours)
    step, reference = compiled(make(ours).step, fullgraph=False), make(theirs)
    for _ in range(3):
        for a, b in zip(ours, theirs):
            a.grad = b.grad = torch.randn_like(a)
        step()
        reference.step()
        assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    with aten_calls() as calls:
        step()
    assert not [name for name in calls if re.search("add|mul|div|sqrt|lerp", name)]


def test_an_index_out_of_range_is_the_callers_error():
    if DEVICE == "cuda":
        pytest.skip("a failed assertion on the device ends the process's use of it")
    run, table = compiled(F.embedding, strict=False), randn(4, 8)
    with pytest.raises((IndexError, RuntimeError), match="index"):
        run(torch.tensor([1, 4]), table)


def fail(*args, **kwargs):
    raise KeyError("planted")


def failing_on_sines(original):
    """A pass that fails on the segments with a sine."""
    return lambda self, ctx, op: fail() if "fusion.sin" in str(op) else original(self, ctx, op)


def break_(monkeypatch, stage, ask=aten.objection):
    if stage == "rule":
        monkeypatch.setattr(aten, "objection", lambda n: fail() if n.name == "sin" else ask(n))
    elif stage == "segment":
        monkeypatch.setattr(SchedulePass, "apply", failing_on_sines(SchedulePass.apply))
    elif stage == "trial":
        build = segmentation.build_kernel

        def build_without_sines(segment, *args, **kwargs):
            has_sine = any(op.name == "fusion.sin" for op in segment.ops)
            return fail() if has_sine else build(segment, *args, **kwargs)

        monkeypatch.setattr(segmentation, "build_kernel", build_without_sines)
        monkeypatch.setattr(SchedulePass, "apply", failing_on_sines(SchedulePass.apply))
    else:
        monkeypatch.setattr(SegmentPass, "apply", fail)


def never_compiled_before(x):
    return (x @ x).t().sin() * 0.8125, x.sum(0) * 0.8125


@pytest.mark.parametrize("stage", ["rule", "segment", "trial", "graph"])
def test_a_failure_warns_and_costs_only_its_own_part(stage, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    clear_caches()
    break_(monkeypatch, stage)
    inputs, run = [randn(5, 5)], compiled(never_compiled_before, strict=False)
    repro = "" if stage == "rule" else r"fuser-repro-\w+\.mlir.*"
    with pytest.warns(RuntimeWarning, match=rf"(?s)planted.*{repro}runs in ATen"):
        assert_like_eager(never_compiled_before, inputs, run)
        run(*inputs)
    with aten_calls() as calls:
        run(*inputs)
    assert calls["sin"] == 1 and calls["sum"] == (stage == "graph")
    with pytest.raises(BackendCompilerFailed, match="planted"):
        compiled(never_compiled_before)(*inputs)
    monkeypatch.undo()
    for file in tmp_path.glob("fuser-repro-*.mlir"):
        module = parse_module(file.read_text())
        FusionToGpuPass().apply(make_context(), module)
        assert "gpu.func" in str(module)


def test_a_failed_segment_still_updates_its_input(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    break_(monkeypatch, "segment")
    x = randn(4, 4)
    expected = (x * 0.8125).sin()
    with pytest.warns(RuntimeWarning, match="planted"):
        result = compiled(lambda x: x.mul_(0.8125).sin_() @ x, strict=False)(x)
    assert_close((x, result), (expected, expected @ expected))


def test_a_models_ir_is_dumped_and_replays(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_DUMP", str(tmp_path))
    clear_caches()
    compiled(mlp)(*mlp_inputs())
    (folder,) = tmp_path.iterdir()
    first, *_, last = sorted(folder.glob("*.mlir"))
    assert 'fusion.opaque "aten.mm.default"' in first.read_text()
    command = [sys.executable, "-m", "fuser.tools.opt", first, "-p", "fusion-to-gpu"]
    assert subprocess.check_output(command, text=True).strip() in last.read_text()


@needs_gpu
def test_cpu_work_beside_gpu_work():
    def function(x, scale, y):
        return x.sin() * (scale + 1), y.cos().to(DEVICE) + x

    assert_like_eager(function, [randn(4, 4), torch.tensor(2.0), torch.randn(4)])


@needs_gpu
def test_checkpointed_attention_repeats_its_dropout():
    def attend(q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    q, v = randn(1, 2, 64, 64), randn(1, 2, 64, 64).requires_grad_()
    y = compiled(lambda q, v: checkpoint(attend, q, v, use_reentrant=False))(q, v)
    y.sum().backward()
    assert_close((v.grad * v).sum(), y.sum(), rtol=1e-2, atol=1e-1)  # y is linear in v
