"""From a specialised module to its plan."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import takewhile

from xdsl.dialects.builtin import ModuleOp

from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.form_kernels import FormKernelsPass
from fuser.passes.segmentation.segment import SegmentPass
from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.diagnostics import Dump, InternalError, dump_root, leaving_repro, traced
from fuser.runtime.common.forking import free_after_fork
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.compile import workers
from fuser.runtime.compile.compiler import Options, run_passes
from fuser.runtime.compile.identity import digest
from fuser.runtime.compile.plan import Hint, Plan
from fuser.runtime.compile.reading import plan_of
from fuser.runtime.compile.segments import Build, Recover, can_link, compile_and_link

_compiling_here = free_after_fork(threading.Lock())


def compile_plan(
    source: Callable[[], ModuleOp],
    options: Options,
    build: Build | None = None,
    recover: Recover | None = None,
) -> Plan:
    """`source` gives a fresh module each time, since a repro needs one that no pass saw."""
    start = time.perf_counter()
    is_alone = _compiling_here.acquire(blocking=False)
    try:
        compilation = _Compilation(source, options)
        # Threads would take turns, so a model's backward graph is better off in another process.
        plan = None if is_alone else compilation.run_in_a_worker(build)
        plan = plan or compilation.run(build, recover)
    except InternalError:
        if not recover:
            raise
        # The crash may have been a trial's. The segment that is to blame then fails by itself.
        plan = _Compilation(source, options, survives_trials=True).run(build, recover)
    finally:
        if is_alone:
            _compiling_here.release()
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
        self._early = list(takewhile(lambda each: not isinstance(each, FormKernelsPass), passes))
        self._late = passes[len(self._early) :]

    def run(self, build: Build | None, recover: Recover | None) -> Plan:
        module, options, dump = self._module, self._options, self._dump
        with self._leaving_repro():
            run_passes(module, self._early, options, dump)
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

    def run_in_a_worker(self, build: Build | None) -> Plan | None:
        """None if there is no worker, or on any failure, which `run` then traces to its segment."""
        with working_on_ir():
            job = None if self._dump else workers.submit(self._module, self._options)
        if (plan := job.result() if job else None) is None:
            return None
        has_failed = build and any(binary.exception() for binary in build(plan.kernels))
        return None if has_failed else replace(plan, hints=self._hints)

    def _lower_whole(self) -> Plan:
        with working_on_ir(), self._leaving_repro():
            run_passes(self._module, self._late, self._options, self._dump)
            with traced("printing CUDA"):
                return plan_of(self._module)

    def _leaving_repro(self) -> AbstractContextManager[None]:
        return leaving_repro(lambda: str(self._source()), self._spec)
