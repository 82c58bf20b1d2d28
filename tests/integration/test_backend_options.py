"""The modes and options of `torch.compile`. Autotuning gets made-up times."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from support.backend import (  # noqa: F401
    assert_like_eager,
    compiled,
    fresh_dynamo,
    results_and_gradients,
)
from torch.utils.checkpoint import checkpoint

import fuser
from fuser.frontend.torch_backend.options import Options
from fuser.runtime.autotune import search, whole_graph
from fuser.runtime.cache import plan_cache, tunings
from fuser.runtime.launch.executable import BoundPlan
from fuser.runtime.program import Program, clear_caches


@pytest.mark.parametrize(
    ("options", "mode", "expected"),
    [
        (None, "default", Options()),
        (None, "reduce-overhead", Options(cuda_graphs=True)),
        (None, "max-autotune", Options(autotune=True, cuda_graphs=True)),
        (None, "max-autotune-no-cudagraphs", Options(autotune=True)),
        ({"max-autotune": True, "max_autotune_gemm": False}, None, Options(autotune=True)),
        ({"fallback_random": True}, None, Options(eager_random=True)),
        ({"cuda_graphs": False, "triton.cudagraphs": True}, None, Options()),
    ],
)
def test_modes_and_inductors_options_are_mapped(options, mode, expected):
    with warnings.catch_warnings(action="error"):
        assert Options.parse(options, mode) == expected


def test_every_mode_is_taken():
    with warnings.catch_warnings(action="ignore"):
        for mode in torch._inductor.list_mode_options():
            assert torch.compile(torch.sin, backend="fuser", mode=mode)(torch.zeros(())) == 0


def test_inductors_other_options_are_ignored_with_one_warning():
    def two_graphs(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    run = compiled(two_graphs, fullgraph=False, shape_padding=True, **{"trace.enabled": False})
    with pytest.warns(UserWarning, match="Inductor's: shape_padding, trace.enabled") as caught:
        torch.testing.assert_close(run(x := randn(4)), two_graphs(x))
    assert sum("ignores" in str(each.message) for each in caught) == 1


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """The plans that the autotuner times. It finds blocks of 128 threads the fastest."""
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSER_CACHE_MB", "64")
    for module in (plan_cache, tunings):
        monkeypatch.setattr(module, "sources_are_unchanged", lambda: True)
    plans = []

    def timer(bound):
        plans.append(bound.plan)
        return (1e-6 * (100 + abs(bound.plan.kernels[0].config.threads - 128)),)

    monkeypatch.setattr(
        whole_graph, "autotune", partial(search.autotune, timer=timer, candidates=2)
    )
    clear_caches()
    yield plans
    clear_caches()


@pytest.fixture
def threads(monkeypatch):
    """For each run of a graph, the threads of its kernels."""
    runs, prepare = [], Program.prepare

    def noting(self, *args) -> BoundPlan:
        bound = prepare(self, *args)
        if self._is_boxed:
            runs.append([kernel.config.threads for kernel in bound.plan.kernels])
        return bound

    monkeypatch.setattr(Program, "prepare", noting)
    return runs


def layers(x, one):
    for _ in range(3):
        x = torch.linalg.solve_triangular(one, x, upper=True).tanh()
    return x


def test_equal_layers_are_tuned_once_and_the_winner_persists(timed, threads):
    inputs = randn(1, 2048), torch.eye(1, device=DEVICE)
    compiled(layers)(*inputs)
    torch.compiler.reset()
    state = torch.get_rng_state()
    torch.testing.assert_close(compiled(layers, autotune=True)(*inputs), layers(*inputs))
    assert threads == [[256], [128]] and torch.equal(torch.get_rng_state(), state)
    assert len({plan.kernels[0].name for plan in timed}) == 1

    timed.clear(), clear_caches(), torch.compiler.reset()
    compiles = fuser.stats().compiles
    compiled(layers, autotune=True)(*inputs)
    assert threads[-1] == [128] and not timed and fuser.stats().compiles == compiles


def test_backward_is_tuned_and_other_sizes_keep_the_heuristic(timed, threads):
    run = compiled(torch.tanh, dynamic=True, autotune=True)
    assert_like_eager(torch.tanh, [randn(2048)], run)
    assert_like_eager(torch.tanh, [randn(4096)], run)
    assert threads == [[128], [128], [256], [256]]


def test_tuning_repeats_no_effect_and_makes_up_no_index(timed, threads):
    def step(state, table, rows):
        state.add_(1)
        return table[rows - 5]

    state, table = torch.zeros(2048, device=DEVICE), randn(3, 1000)
    rows = torch.tensor([5, 7], device=DEVICE)
    assert torch.equal(compiled(step, autotune=True)(state, table, rows), table[[0, 2]])
    assert state.unique().tolist() == [1] and 128 in threads[0]
    assert not any(kernel.checks for plan in timed for kernel in plan.kernels)


def test_a_graph_that_fails_to_tune_runs_untuned(monkeypatch):
    monkeypatch.setattr(whole_graph, "autotune", lambda *args, **kwargs: 1 / 0)
    with pytest.warns(RuntimeWarning, match="failed to autotune a graph. ZeroDivisionError"):
        torch.testing.assert_close(
            compiled(torch.sinh, autotune=True, strict=False)(x := randn(8)), x.sinh()
        )


def draws(x):
    large = torch.randn(64, 64, device=DEVICE)
    torch.rand_like(x)  # nothing reads it
    y = F.dropout(x.sin(), 0.5) + torch.randint(9, x.shape, device=DEVICE)
    y = checkpoint(lambda y: F.dropout(y, 0.3).cos(), y, use_reentrant=False)
    z = x.detach().t().sigmoid().bernoulli().view(-1) + x.new_empty(1).uniform_(2, 3)
    return y * x.new_empty(x.shape).normal_(), z, large.sum()


def test_eager_random_gives_eagers_numbers_and_leaves_its_state():
    x = randn(4, 6)

    def outcome(function):
        torch.manual_seed(1)
        training = results_and_gradients(function, [x])
        with torch.no_grad():
            return training, function(x), torch.rand(3, device=DEVICE)

    expected = outcome(draws)
    torch.testing.assert_close(outcome(compiled(draws, eager_random=True)), expected)
    assert not torch.equal(outcome(compiled(draws))[1][0], expected[1][0])
