"""The search, with made-up times; and on a GPU, with real ones."""

import itertools
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import DEVICE, define, needs_gpu, randn

import fuser
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.sched.params import SETTINGS
from fuser.runtime import saved
from fuser.runtime.autotune.draft import Draft
from fuser.runtime.autotune.report import TuningReport
from fuser.runtime.autotune.search import autotune
from fuser.runtime.cache import plan_cache, tunings
from fuser.runtime.program import clear_caches


@pytest.fixture(autouse=True)
def no_winners():
    clear_caches()
    yield
    clear_caches()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FUSER_CACHE_MB", "64")
    for module in (plan_cache, saved, tunings):
        monkeypatch.setattr(module, "sources_are_unchanged", lambda: True)
    return tmp_path / "cache"


def exp(inputs):
    return define(lambda ops, x: ops.exp(x), inputs)


def threads(fd, inputs):
    fd.validate(inputs)
    return [kernel.config.threads for kernel in fd._program().last_plan.kernels]


def best_at(*wanted):
    """A timer that likes these numbers of threads in the kernels."""

    def timer(bound):
        pairs = zip(bound.plan.kernels, wanted)
        return (1e-6 * sum(100 + abs(kernel.config.threads - n) for kernel, n in pairs),)

    return timer


def tune(fd, inputs, timer, candidates=2, progress=False):
    return autotune(fd._program(), inputs, timer=timer, candidates=candidates, progress=progress)


@pytest.mark.slow
def test_it_climbs_to_the_fastest_and_execute_uses_it(capsys):
    inputs = [randn(2048)]
    fd, equal = exp(inputs), exp(inputs)
    assert threads(fd, inputs) == threads(equal, inputs) == [256]
    report = tune(fd, inputs, best_at(64), candidates=16, progress=True)
    assert report.settings == {"segment0": {"inner_threads": 64}}
    assert (report.default_us, report.tuned_us) == pytest.approx((292, 100))
    assert "2.92 times as fast" in str(report) and "inner_threads = 64" in str(report)
    assert len(report.trials) <= 16 and "16/16" in capsys.readouterr().err
    assert threads(fd, inputs) == threads(equal, inputs) == [64]
    assert "by 64" in fd.fec.get_most_recent_scheduled_ir()
    assert "by 64" in fd.fec.get_scheduled_ir(inputs)
    assert "__launch_bounds__(64" in fd.explain(inputs).kernels[0].source


def test_other_sizes_keep_the_heuristic():
    fd = exp(inputs := [randn(2048)])
    tune(fd, inputs, best_at(128))
    assert threads(fd, [randn(4096)]) == [256]
    assert threads(fd, [randn(2048)]) == [128]


@pytest.mark.slow
def test_each_kernel_gets_its_own_winner():
    inputs = [randn(512)]
    fd = define(lambda ops, x: ops.exp(ops.segment_set(ops.neg(x))), inputs)
    tune(fd, inputs, best_at(128, 512))
    assert threads(fd, inputs) == [128, 512]


@pytest.mark.slow
def test_the_winner_outlives_the_process(disk):
    inputs = [randn(2048)]
    tune(exp(inputs), inputs, best_at(128))
    clear_caches()
    fd, compiles = exp(inputs), fuser.stats().compiles
    assert threads(fd, inputs) == [128] and fuser.stats().compiles == compiles

    clear_caches()
    assert threads(fd, [randn(4096)]) == [256]  # a plan whose guards the tuned sizes meet too
    assert threads(fd, inputs) == [128]

    assert not tune(fd, inputs, best_at(256)).settings
    clear_caches()
    assert threads(fd, inputs) == [256]


@pytest.mark.slow
def test_a_damaged_winner_is_dropped(disk):
    fd = exp(inputs := [randn(2048)])
    tune(fd, inputs, best_at(128))
    for path in disk.glob("*/*"):
        path.write_bytes(path.read_bytes().replace(b"128", b"127"))
    clear_caches()
    assert threads(fd, inputs) == [256]


@pytest.mark.slow
def test_a_saved_file_keeps_the_winner(disk, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_MB", "0")
    fd = exp(inputs := [randn(2048)])
    tune(fd, inputs, best_at(128))
    fd.save(tmp_path / "tuned.fuser")
    clear_caches()
    compiles = fuser.stats().compiles
    assert threads(fuser.load(tmp_path / "tuned.fuser"), inputs) == [128]
    assert fuser.stats().compiles == compiles


def is_default(bound):
    return bound.plan.kernels[0].config.threads == 256


def noisy():
    draw = random.Random(0)
    return lambda bound: (draw.uniform(0.8, 1.2),)


def drifting():
    ticks = itertools.count()
    return lambda bound: (0.98 ** next(ticks),)


def lucky_at_first():
    ticks = itertools.count()
    return lambda bound: (1.0 if is_default(bound) else 0.5 if next(ticks) < 10 else 1.1,)


@pytest.mark.parametrize(
    "timer",
    [
        noisy(),
        drifting(),
        lucky_at_first(),
        lambda bound: (1.0 if is_default(bound) else 0.995,),
        lambda bound: (1.0, 1.0) if is_default(bound) else (0.5, 1.02),
    ],
    ids=["noise", "drift", "luck", "within the margin", "slower with a cold cache"],
)
@pytest.mark.sweep
def test_only_a_sure_gain_displaces_the_heuristic(timer):
    fd = exp(inputs := [randn(512)])
    report = tune(fd, inputs, timer)
    assert not report.settings and report.speedup == 1 and "none of 2" in str(report)
    assert threads(fd, inputs) == [256]


def test_a_fast_but_wrong_candidate_is_dropped(monkeypatch, caplog):
    inputs = [randn(2048)]
    fd, other = exp(inputs), define(lambda ops, x: ops.neg(x), inputs)._program()
    wrong = Draft(other.specialize_call(inputs, inputs[0].device), other.options)
    plan = Draft.plan
    monkeypatch.setattr(Draft, "plan", lambda self, edits: plan(wrong if edits else self, edits))
    report = tune(fd, inputs, best_at(128))
    assert not report.settings and "output 0 differs" in caplog.text
    assert ["differs" in trial.failure for trial in report.trials] == [True, True]


@pytest.mark.slow
def test_other_rounding_is_no_failure():
    fd = define(lambda ops, x: ops.sum(x, [1]), inputs := [randn(3, 500)])
    report = tune(fd, inputs, best_at(32), candidates=4)
    assert report.settings and not any(trial.failure for trial in report.trials)


def dropout_in_place(x):
    with fuser.FusionDefinition() as fd:
        handle = fd.from_pytorch(x)
        dropped = fd.ops.mul(handle, fd.ops.rand_like(handle))
        fd.add_output(dropped, alias_input=handle)
        fd.add_output(fd.ops.sum(dropped, [1]))
    return fd


def random_state():
    return torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()


@pytest.mark.slow
def test_tensors_and_random_state_stay_as_they_were():
    x = randn(4, 301)[:, 1:].requires_grad_()
    before, version, state = x.detach().clone(), x._version, random_state()
    report = tune(dropout_in_place(x), [x], best_at(32), candidates=3)
    assert len(report.trials) == 3 and not any(trial.failure for trial in report.trials)
    assert torch.equal(x, before) and x._version == version
    assert torch.equal(random_state(), state)


@pytest.mark.parametrize("calls", [0, 20, 60])
@pytest.mark.sweep
def test_ctrl_c_changes_nothing(calls, disk):
    fd, ticks = exp(inputs := [randn(512)]), itertools.count()

    def interrupted(bound):
        torch.rand(1, device=DEVICE)
        if next(ticks) == calls:
            raise KeyboardInterrupt
        return best_at(128)(bound)

    state = random_state()
    with pytest.raises(KeyboardInterrupt):
        tune(fd, inputs, interrupted)
    assert torch.equal(random_state(), state)
    clear_caches()
    assert threads(fd, inputs) == [256]
    tune(fd, inputs, best_at(128))
    assert threads(fd, inputs) == [128]


def test_bad_calls():
    fd = exp(inputs := [randn(64)])
    with pytest.raises(ValueError, match="positive integer"):
        fd.autotune(inputs, candidates=0)
    with pytest.raises(RuntimeError, match="expected dtype"):
        fd.autotune([inputs[0].half()])
    with pytest.raises(RuntimeError, match="tensors with data"):
        fd.autotune([inputs[0].to("meta")])
    with pytest.warns(UserWarning, match="needs a GPU") as caught:
        assert str(fd.autotune([inputs[0].cpu()])) == "nothing was timed"
    assert caught[0].filename == __file__


def test_nothing_to_tune():
    view = define(lambda ops, x: ops.permute(x, [1, 0]), inputs := [randn(4, 4)])
    assert tune(view, inputs, best_at()) == TuningReport({})


@needs_gpu
@pytest.mark.parametrize("shape", [(64, 1000), (16384, 4096)])
def test_real_times(shape):
    x = randn(*shape)
    fd, before, state = dropout_in_place(x), x.clone(), random_state()
    report = fd.autotune([x], candidates=6, progress=False)
    assert 1 < report.tuned_us <= report.default_us
    assert any(trial.speedup for trial in report.trials)
    assert torch.equal(x, before) and torch.equal(random_state(), state)
    fd.validate([x])


@needs_gpu
def test_real_times_find_a_gain_where_the_heuristic_is_misled():
    inputs = [randn(1 << 26)]
    fd = exp(inputs)
    fd._options = replace(fd._options, device_spec=DeviceSpec(sms=100_000, block_threads=32))
    report = fd.autotune(inputs, candidates=8, progress=False)
    assert report.speedup > 1.05, report
    fd.validate(inputs)


@pytest.mark.filterwarnings("ignore:autotuning needs a GPU")
def test_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs/tuning.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert all(f"`{name}`" in page for name in SETTINGS)
