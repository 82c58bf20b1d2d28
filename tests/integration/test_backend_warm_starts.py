"""AOTAutograd's cache, cache artifacts and `aot_compile`."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.backend import OPTIONS, assert_like_eager, compiled, fresh_dynamo  # noqa: F401
from support.programs import run_python
from torch._dynamo.utils import counters
from torch.compiler._cache import CacheArtifactManager
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.frontend.torch_backend import cache_keys, partition, precompiled, stored_graphs
from fuser.runtime.cache import bundles, plan_cache
from fuser.runtime.program import clear_caches


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "cache/fuser"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache/torch"))
    monkeypatch.setenv("FUSER_CACHE_MB", "64")
    for module in (bundles, plan_cache):
        monkeypatch.setattr(module, "sources_are_unchanged", lambda: True)
    with (
        CacheArtifactManager.with_fresh_cache(),
        torch._dynamo.config.patch(enable_aot_compile=True),  # It is off in torch 2.11.
    ):
        restart()
        yield tmp_path / "cache"


def restart():
    torch.compiler.reset()
    clear_caches()
    counters.clear()


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def head(x, w):
    h = F.linear(x, w)
    return h, F.silu(h).softmax(-1).square().sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_warm_start_neither_traces_nor_compiles(dynamic, monkeypatch):
    inputs = [randn(3, 4), randn(5, 4)]
    assert_like_eager(head, inputs, compiled(head, dynamic))
    restart()
    monkeypatch.setattr(partition, "Overwrites", None)
    compiles, run = fuser.stats().compiles, compiled(head, dynamic)
    assert_like_eager(head, inputs, run)
    assert hits() == 1 and fuser.stats().compiles == compiles
    if dynamic:
        assert_like_eager(head, [randn(7, 4), randn(5, 4)], run)
        assert counters["stats"]["unique_graphs"] == 1


def saving_the_result(x):
    return x.exp()[0], x.sum()


def test_a_warm_start_checks_versions_and_omits_gradients():
    for expected_hits in (0, 1):
        restart()
        run, x = compiled(saving_the_result), randn(2, 3).requires_grad_()
        row, total = run(x)
        total.backward(retain_graph=True)
        assert_close(x.grad, torch.ones_like(x))
        row.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            row.sum().backward()
        assert hits() == expected_hits


def test_a_warm_start_keeps_the_effects_of_ops(capfd):
    def noisy(x):
        torch.ops.aten._print("an effect")
        return x.sin()

    for expected_hits in (0, 1):
        restart()
        compiled(noisy)(x := randn(2).requires_grad_()).sum().backward()
        assert_close(x.grad, x.cos())
        assert capfd.readouterr().out == "an effect\n" and hits() == expected_hits


def with_constants(x):
    scales = torch.tensor([2.5, 1.5, 0.5], device=DEVICE)
    return (x * scales).sin() * torch.tensor(3.0, device=DEVICE)


def test_a_graph_whose_backward_has_constants_starts_warm():
    for expected_hits in (0, 1):
        restart()
        assert_like_eager(with_constants, [randn(2, 3)], compiled(with_constants))
        assert hits() == expected_hits


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def attend_causally(q, kv):
    mask = torch.ones(4, 4, dtype=torch.bool, device=DEVICE).tril()
    kv = kv[:, :, None].expand(1, 1, 2, 4, 8).reshape(q.shape)
    return F.scaled_dot_product_attention(q, kv, kv, mask)


def test_a_graph_whose_attention_was_simplified_starts_warm():
    inputs = [randn(1, 2, 4, 8).bfloat16(), randn(1, 1, 4, 8).bfloat16()]
    for expected_hits in (0, 1):
        restart()
        assert_close(compiled(attend_causally)(*inputs), attend_causally(*inputs))
        assert hits() == expected_hits


def test_what_tracing_depends_on_is_in_the_key(monkeypatch):
    memory = randn(65)

    def is_hit(x=memory[:32], **options):
        restart()
        compiled(attend, **options)(x.view(1, 1, 4, 8).detach())
        return hits() == 1

    assert not is_hit() and is_hit()
    assert not is_hit(matmul="library")
    assert not is_hit(memory[32:64])
    with sdpa_kernel(SDPBackend.MATH):
        assert not is_hit()
    try:
        for warn_only in (True, False):
            torch.use_deterministic_algorithms(True, warn_only=warn_only)
            assert not is_hit()
    finally:
        torch.use_deterministic_algorithms(False)
    for owner, flag in [
        (torch.utils.deterministic, "fill_uninitialized_memory"),
        (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    ]:
        try:
            setattr(owner, flag, False)
            assert not is_hit()
        finally:
            setattr(owner, flag, True)
    assert is_hit()
    monkeypatch.setattr(cache_keys, "release", lambda: "the next")
    assert not is_hit()


def test_a_custom_ops_new_gradient_is_used():
    @torch.library.custom_op("warm_starts::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    for factor in (3, 2):
        restart()
        double.register_autograd(lambda ctx, grad, factor=factor: grad * factor)
        x = randn(3).requires_grad_()
        compiled(lambda x: double(x))(x).sum().backward()
        assert x.grad.tolist() == [factor] * 3


def test_a_new_gradient_inside_a_checkpoint_is_used():
    factors = []

    @torch.compiler.allow_in_graph
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * factors[-1]

    for factor in (3, 2):
        restart(), factors.append(factor)
        x = randn(3).requires_grad_()
        run = compiled(lambda x: checkpoint(lambda x: Double.apply(x), x, use_reentrant=False))
        run(x).sum().backward()
        assert x.grad.tolist() == [factor] * 3


def test_inputs_that_overlap_are_traced_for_that():
    def add_both(a, b):
        a.add_(1)
        return a + b

    compiled(add_both)(torch.zeros(2, device=DEVICE), torch.zeros(2, device=DEVICE))
    restart()
    x = torch.zeros(2, device=DEVICE)
    assert compiled(add_both)(x[:], x[:]).tolist() == [2, 2] and not hits()


@pytest.mark.parametrize("fault", ["truncated", "other layouts", "turned off"])
def test_an_entry_that_cannot_serve_is_traced_again(fault, disk, monkeypatch):
    compiled(torch.sin)(x := randn(4))
    restart()
    (entry,) = disk.glob("torch/aotautograd/*/*")
    if fault == "truncated":
        entry.write_bytes(entry.read_bytes()[:-100])
    elif fault == "other layouts":
        monkeypatch.setattr(stored_graphs, "_digest_of_examples", lambda module: "")
    else:
        monkeypatch.setenv("FUSER_CACHE_MB", "0")
    assert_close(compiled(torch.sin)(x), x.sin())
    assert not hits()


def test_artifacts_carry_graphs_and_plans(disk):
    inputs = [randn(3, 4), randn(5, 4)]
    assert_like_eager(head, inputs, compiled(head))
    artifacts, _ = torch.compiler.save_cache_artifacts()
    restart()
    shutil.rmtree(disk)
    torch.compiler.load_cache_artifacts(artifacts)
    compiles = fuser.stats().compiles
    assert_like_eager(head, inputs, compiled(head))
    assert hits() == 1 and fuser.stats().compiles == compiles


def test_a_damaged_or_foreign_bundle_adds_no_plan():
    full, other = plan_cache.PlanCache("one"), plan_cache.PlanCache("other")
    bundle = bundles.pack(full, with_binaries=False)
    bundles.unpack(bundle[:-1], full), bundles.unpack(b"", full), bundles.unpack(bundle, other)
    assert not full.items() and not other.items()


def saved_and_loaded(function, inputs, path, **settings):
    made = compiled(function, **settings).aot_compile((tuple(inputs), {}))
    made.save_compiled_function(str(path))
    restart()
    with path.open("rb") as file:
        return made, torch.compiler.load_compiled_function(file)


def test_a_precompiled_function_trains_without_a_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_MB", "0")
    x, w = inputs = [randn(3, 4).requires_grad_(), randn(5, 4).requires_grad_()]
    made, loaded = saved_and_loaded(head, inputs, tmp_path / "head")
    compiles = fuser.stats().compiles
    expected = torch.autograd.grad(head(x, w)[1], inputs)
    assert_close(torch.autograd.grad(loaded(x, w)[1], inputs), expected)
    assert fuser.stats().compiles == compiles
    assert_like_eager(head, inputs, made)

    monkeypatch.setattr(precompiled, "release", lambda: "the next")
    with (tmp_path / "head").open("rb") as file, pytest.raises(ValueError, match="another version"):
        torch.compiler.load_compiled_function(file)


def clamped(x):
    x.clamp_(-1, 1)
    return x.view(-1), x + 1


@pytest.mark.parametrize("simulate", [True, False])
def test_a_precompiled_function_updates_and_views_its_input(simulate, tmp_path):
    example, x = randn(4, 6)[:, ::2], randn(5, 8)
    _, loaded = saved_and_loaded(
        clamped, [example], tmp_path / "f", dynamic=True, simulate=simulate
    )
    expected = clamped((y := x.clone())[:, ::2])
    assert_close(loaded(x[:, ::2]), expected)
    assert_close(x, y)


def test_another_process_loads_a_precompiled_function(tmp_path, disk):
    saved_and_loaded(lambda x: x.sin() * 2, [randn(4)], tmp_path / "f")
    shutil.rmtree(disk)
    script = f"""
import torch
with open({str(tmp_path / "f")!r}, "rb") as file:
    loaded = torch.compiler.load_compiled_function(file)
import fuser
print(loaded(torch.zeros(4, device={DEVICE!r})).tolist(), fuser.stats().compiles)
"""
    # Dynamo guards the number of threads.
    output = run_python(script, OMP_NUM_THREADS=str(torch.get_num_threads()))
    assert output.strip() == "[0.0, 0.0, 0.0, 0.0] 0"
