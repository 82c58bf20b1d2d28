"""Autotuning: climbs from the heuristic's choice, one kernel at a time.

Candidates are timed as whole calls, so what a kernel costs its neighbours counts too. The fastest
of many noisy times is flattered by luck, so a winner must then beat the incumbent in a fresh duel.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from statistics import geometric_mean, median
from typing import Any

import torch
from tqdm import tqdm

from fuser.dialects.sched.params import Settings
from fuser.runtime.autotune.draft import Draft
from fuser.runtime.autotune.moves import neighbours, outcome
from fuser.runtime.autotune.report import Trial, TuningReport, spelled
from fuser.runtime.autotune.testbed import Testbed
from fuser.runtime.cache.tunings import edits_of
from fuser.runtime.common.devices import DeviceLike, choose_device
from fuser.runtime.common.diagnostics import InternalError, log, trace
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.signature import InputError, is_abstract
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile import binaries
from fuser.runtime.compile.compiler import Refusal
from fuser.runtime.compile.plan import Plan
from fuser.runtime.launch.executable import BoundPlan, Executable
from fuser.runtime.measure.timing import Stopwatch
from fuser.runtime.program import Program
from fuser.runtime.reference.input_copies import keeping_random_state

Times = tuple[float, ...]
"""The seconds of a call with a warm L2 cache and, where that matters, with a cold one."""
Timer = Callable[[BoundPlan], Times]

CANDIDATES = 32
_STEP = 1.003  # a smaller gain is not worth another round of compiles
_MARGIN = 1.01
_ROUNDS = 5
_DUEL_ROUNDS = 15
_DUEL_WINS = 13  # an equally fast candidate wins this many rounds in one of 270 duels


def autotune(
    program: Program,
    inputs: Sequence[Input],
    *,
    device: DeviceLike = None,
    candidates: int = CANDIDATES,
    progress: bool = True,
    timer: Timer | None = None,
) -> TuningReport:
    """Nothing changes unless it runs to its end. Tests give a `timer` in place of the GPU's."""
    if type(candidates) is not int or candidates < 1:
        raise ValueError(f"candidates must be a positive integer, got {candidates!r}")
    if program.is_sharded_for(inputs):
        raise RuntimeError("a sharded definition cannot be autotuned")
    program.bind(inputs)
    if is_abstract(inputs):
        raise InputError("autotuning runs kernels, so it needs tensors with data")
    place = choose_device(inputs, device)
    if place.type != "cuda" and timer is None:
        warnings.warn("autotuning needs a GPU; on the simulator it does nothing", stacklevel=3)
        return TuningReport({})
    if place.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a definition cannot be autotuned while a CUDA graph is captured")

    draft = Draft(program.specialize_call(inputs, place, is_tuned=False), program.options)
    if not draft.tunable:
        return TuningReport({})
    total = candidates * len(draft.tunable)
    with tqdm(total=total, desc="autotuning", unit="trial", disable=not progress) as bar:
        report = _Search(program, inputs, place, draft, timer, bar).run(candidates)
    program.adopt(inputs, place, edits_of(report.settings))
    program.prepare(inputs, device)  # puts the tuned plan into the disk cache
    return report


@dataclass(frozen=True, eq=False)
class _Candidate:
    edits: dict[str, Settings]
    bound: BoundPlan


class _Search:
    def __init__(
        self,
        program: Program,
        inputs: Sequence[Input],
        device: torch.device,
        draft: Draft,
        timer: Timer | None,
        bar: tqdm[Any],
    ) -> None:
        self._draft, self._device, self._bar = draft, device, bar
        self._values = program.bind(inputs)
        self._trials: list[Trial] = []
        self._default = _Candidate({}, self._bind(self._start({})))
        self._testbed = bed = Testbed(program, inputs, self._default.bound)
        with keeping_random_state(device):
            reset = bed.copies.reset if bed.overwrites_inputs else None
            self._timer = timer or Stopwatch(self._default.bound, bed.copies.values, reset)

    def run(self, candidates: int) -> TuningReport:
        best = self._default
        for number, kernel in enumerate(self._draft.tunable, 1):
            challenger = self._climb(kernel, best, candidates)
            if challenger is not best and _wins(*self._time([best, challenger], _DUEL_ROUNDS)):
                best = challenger
            self._bar.update(number * candidates - self._bar.n)
        before, after = self._time([self._default, best], _DUEL_ROUNDS)
        if best is self._default or not _wins(before, after):
            best, after = self._default, before
        default_us, tuned_us = (1e6 * _medians(times)[0] for times in (before, after))
        return TuningReport(best.edits, default_us, tuned_us, tuple(self._trials))

    def _climb(self, kernel: str, start: _Candidate, budget: int) -> _Candidate:
        problem, best = self._draft.tunable[kernel], start
        gains: list[Settings] = []
        with working_on_ir():
            seen = [None, outcome(problem, {})]

        def is_new(edits: Settings) -> bool:
            seen.append(outcome(problem, edits))
            return seen[-1] not in seen[:-1]

        def proposals() -> list[Settings]:
            with working_on_ir():
                nearby = neighbours(problem, best.edits.get(kernel, {}))
                return list(islice(filter(is_new, chain(_combinations(gains), nearby)), budget))

        while batch := proposals():
            budget -= len(batch)
            rivals = [*dict.fromkeys([start, best]), *self._build(kernel, start, batch)]
            scores = {
                rival: geometric_mean(_medians(times))
                for rival, times in zip(rivals, self._time(rivals, _ROUNDS))
            }
            self._trials += [
                Trial(kernel, rival.edits[kernel], scores[start] / scores[rival])
                for rival in rivals
                if rival not in (start, best)
            ]
            better = [rival for rival in rivals if scores[rival] * _STEP < scores[best]]
            if not better:
                break
            better.sort(key=scores.__getitem__)
            best, gains = better[0], [rival.edits.get(kernel, {}) for rival in better]
            self._bar.set_postfix_str(f"{kernel}: {scores[start] / scores[best]:.2f}x")
        return best

    def _build(self, kernel: str, start: _Candidate, batch: list[Settings]) -> Iterator[_Candidate]:
        """Yields the candidates that compile and are right. NVRTC runs beside the passes."""
        started = []
        for settings in batch:
            edits = start.edits | {kernel: settings}
            try:
                started.append((edits, self._start(edits)))
            except (Refusal, InternalError) as error:
                self._reject(kernel, settings, error)
            self._bar.update()
        for edits, plan in started:
            try:
                bound = self._bind(plan)
                self._testbed.check(bound)
            except AssertionError as error:
                log.warning("autotuning drops %s, whose %s", spelled(edits[kernel]), error)
                self._reject(kernel, edits[kernel], error)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # such as a cluster that the device cannot place
                self._reject(kernel, edits[kernel], error)
            else:
                yield _Candidate(edits, bound)

    def _reject(self, kernel: str, settings: Settings, error: Exception) -> None:
        trace(f"dropping the candidate {spelled(settings)} for {kernel}: {error}")
        self._trials.append(Trial(kernel, settings, failure=str(error)))

    def _start(self, edits: dict[str, Settings]) -> Plan:
        plan = self._draft.plan(edits)
        if self._device.type == "cuda":
            binaries.request(plan.kernels, plan.device_spec.arch)
        return plan

    def _bind(self, plan: Plan) -> BoundPlan:
        return BoundPlan(Executable(plan), self._values, self._device)

    def _time(self, rivals: Sequence[_Candidate], rounds: int) -> list[list[Times]]:
        """Times the rivals in alternating order, so that a drifting clock rate favours none."""
        times: list[list[Times]] = [[] for _ in rivals]
        order = list(zip(rivals, times))
        with keeping_random_state(self._device):
            for _ in range(rounds):
                for rival, own in order:
                    own.append(self._timer(rival.bound))
                order.reverse()
        return times


def _combinations(gains: list[Settings]) -> Iterator[Settings]:
    """The best edits together with the next best, in case their gains add up."""
    for count in range(2, min(len(gains), 4) + 1):
        yield {name: value for edits in reversed(gains[:count]) for name, value in edits.items()}


def _medians(times: Iterable[Times]) -> Times:
    return tuple(map(median, zip(*times)))


def _wins(incumbent: list[Times], challenger: list[Times]) -> bool:
    """Whether the challenger is clearly faster in one state of the cache, and slower in none."""
    states = zip(zip(*incumbent), zip(*challenger))
    speedups = [[old / new for old, new in zip(*state)] for state in states]
    return all(median(each) >= 1 for each in speedups) and any(
        median(each) >= _MARGIN and sum(ratio > 1 for ratio in each) >= _DUEL_WINS
        for each in speedups
    )
