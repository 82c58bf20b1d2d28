"""From a specialised module to its plan."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from fuser.passes.analysis.facts import Facts
from fuser.passes.segmentation.segment import SegmentPass
from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.diagnostics import Dump, InternalError, dump_root, leaving_repro, traced
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.stack import with_room_for_frames
from fuser.runtime.compile import workers
from fuser.runtime.compile.compiler import Options, early_passes, run_passes
from fuser.runtime.compile.identity import digest
from fuser.runtime.compile.plan import Hint, Plan
from fuser.runtime.compile.reading import plan_of
from fuser.runtime.compile.segments import Build, Recover, can_link, compile_and_link


@with_room_for_frames
def compile_plan(
    source: Callable[[], ModuleOp],
    options: Options,
    build: Build | None = None,
    recover: Recover | None = None,
) -> Plan:
    """`source` gives a fresh module each time, since a repro needs one that no pass saw."""
    start = time.perf_counter()
    try:
        plan = _Compilation(source, options).run(build, recover)
    except InternalError:
        if not recover:
            raise
        # The crash may have been a trial's. The segment that is to blame then fails by itself.
        plan = _Compilation(source, options, survives_trials=True).run(build, recover)
    COUNTERS.compiles += 1
    COUNTERS.compile_seconds += time.perf_counter() - start
    return plan


class _Compilation:
    def __init__(
        self, source: Callable[[], ModuleOp], options: Options, survives_trials: bool = False
    ) -> None:
        self._source, self._options, self._spec = source, options, str(options.pipeline.spec())
        with working_on_ir():
            self._module = module = source()
            facts = Facts(module)
            self._hints = tuple(
                Hint(name, value, facts.steps.get(name, 0)) for name, value in facts.hints.items()
            )
            passes = options.pipeline.passes(module)
            self._dump: Dump | None = None
            if root := dump_root():
                text = str(module)
                folder = root / f"fusion-{digest(text, self._spec)[:12]}"
                self._dump = Dump(folder, text, self._spec)
        if survives_trials:
            passes = [SegmentPass(True) if isinstance(p, SegmentPass) else p for p in passes]
        self._early = early_passes(passes)
        self._late = passes[len(self._early) :]

    def run(self, build: Build | None, recover: Recover | None) -> Plan:
        self._run_early_passes()
        module, options, dump = self._module, self._options, self._dump
        if can_link(module):
            plan = compile_and_link(module, options, build, recover)
            if dump and not plan.has_fallbacks:  # it shows the later levels of the whole module
                self._lower_whole()
        else:
            plan = self._lower_whole()
        if dump:
            for kernel in plan.kernels:
                dump.write(f"{kernel.name}.cu", kernel.source)
        return replace(plan, hints=self._hints)

    def _run_early_passes(self) -> None:
        # A thread in the background would only take turns with the one that is tracing.
        is_delegated = workers.is_in_background() and not self._dump
        if is_delegated and (segmented := workers.segment(self._module, self._options)):
            self._module = segmented
            return
        with self._leaving_repro():
            run_passes(self._module, self._early, self._options, self._dump)

    def _lower_whole(self) -> Plan:
        with working_on_ir(), self._leaving_repro():
            run_passes(self._module, self._late, self._options, self._dump)
            with traced("printing CUDA"):
                return plan_of(self._module)

    def _leaving_repro(self) -> AbstractContextManager[None]:
        return leaving_repro(lambda: str(self._source()), self._spec)
