"""Compiles each distinct call of a segmented module by itself, and links the plans.

So thirty equal layers cost one layer's kernels, segments compile side by side, a failure costs one
segment, and a module that is planned again for other sizes lowers only the kernels that change.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from fuser.dialects.common.locations import NO_ORIGIN, defining_ops, mark_origins, origin
from fuser.dialects.fusion.program import CallOp, FuncOp, HintOp, entry_of
from fuser.dialects.sched.params import ParamsOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.analysis.guards import necessary
from fuser.passes.segmentation.standalone import Extractor
from fuser.runtime.common.forking import free_after_fork
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.compile import workers
from fuser.runtime.compile.compiler import Options, lower
from fuser.runtime.compile.plan import Fallback, Kernel, Launch, Plan, Step, Update
from fuser.runtime.compile.reading import plan_of

Recover = Callable[[ModuleOp, Exception], Callable[[list[Any]], Sequence[Any]]]
"""From a segment's module and what went wrong, a function to run in its place. It may raise."""
Build = Callable[[Sequence[Kernel]], Sequence[Future[Any]]]
"""Starts to make binaries."""

_MAX_SEGMENTS = 1024
_MAX_PLANS = 16
"""For one segment."""
_lock = free_after_fork(threading.Lock())
_compiled: OrderedDict[Hashable, list[Plan]] = OrderedDict()


def can_link(module: ModuleOp) -> bool:
    """Not if some of its kernels came formed or scheduled, or its settings name no segment."""
    bodies = [op for op in module.ops if op.regions]
    names = {op.sym_name.data for op in bodies if isinstance(op, FuncOp)}
    named = {op.kernel.root_reference.data for op in module.ops if isinstance(op, ParamsOp)}
    return len(names) == len(bodies) > 1 and named <= names


def compile_and_link(
    module: ModuleOp, options: Options, build: Build | None, recover: Recover | None
) -> Plan:
    with working_on_ir():
        facts = Facts(module)
        extractor = Extractor(module, facts)
        distinct: dict[Hashable, _Part] = {}
        parts: dict[Operation, _Part] = {}
        for op in entry_of(module).block.ops:
            if isinstance(op, CallOp):
                key = *op.properties.items(), op.operand_types, op.result_types
                if key not in distinct:
                    distinct[key] = _Part(extractor.extract(op), facts, options, build)
                parts[op] = distinct[key]
    for part in distinct.values():
        part.finish(recover)
    if recover:
        for part in distinct.values():
            part.check_binaries(recover)
    with working_on_ir():
        plan = plan_of(module, {op: part.plan for op, part in parts.items()})
        asked = (each for part in distinct.values() for each in part.plan.conditions)
        conditions = necessary(dict.fromkeys((*plan.conditions, *asked)), (), facts.signed)
        return replace(plan, conditions=tuple(conditions))


def forget() -> None:
    with _lock:
        _compiled.clear()


class _Part:
    """One call, as a module of its own. Its plan is kept with the guards that it asked for."""

    plan: Plan

    def __init__(
        self, module: ModuleOp, facts: Facts, options: Options, build: Build | None
    ) -> None:
        self._module, self._options, self._build = module, options, build
        self._binaries: Sequence[Future[Any]] = ()
        # A kept plan serves other definitions too, so its origins count in this module alone.
        self._origins = {NO_ORIGIN: NO_ORIGIN} | dict(enumerate(map(origin, defining_ops(module))))
        mark_origins(module)
        code = (op for op in module.ops if op.regions or isinstance(op, ParamsOp))
        steps = tuple(
            pair for op in module.ops if isinstance(op, HintOp) for pair in op.steps.items()
        )
        self._key = "\n".join(map(str, code)), options, facts.device, steps
        with _lock:
            kept = list(_compiled.get(self._key, ()))
        self._known = next((plan for plan in kept if _holds(plan, facts)), None)
        self._job = None if self._known else workers.start_lowering(module, options)
        if self._job:
            self._job.add_done_callback(self._start_binaries)

    def finish(self, recover: Recover | None) -> None:
        try:
            plan = self._known or (self._job and self._job.result())
            plan = plan or lower(self._module.clone, self._options)
        except MemoryError:
            raise
        except Exception as error:
            if not recover:
                raise
            self.plan = _fallback(self._module, recover(self._module, error))
            return
        _keep(self._key, plan)
        self.plan = self._relocated(plan)
        self._binaries = self._build(self.plan.kernels) if self._build else ()

    def check_binaries(self, recover: Recover) -> None:
        error = next(filter(None, (future.exception() for future in self._binaries)), None)
        if isinstance(error, Exception):
            self.plan = _fallback(self._module, recover(self._module, error))

    def _start_binaries(self, job: Future[Plan | None]) -> None:
        if self._build and (plan := job.result()):
            self._build(self._relocated(plan).kernels)

    def _relocated(self, plan: Plan) -> Plan:
        def relocate(step: Launch) -> Launch:
            origins, checks = (
                tuple(map(self._origins.__getitem__, own))
                for own in (step.kernel.origins, step.kernel.checks)
            )
            return replace(step, kernel=replace(step.kernel, origins=origins, checks=checks))

        steps = (relocate(step) if isinstance(step, Launch) else step for step in plan.steps)
        return replace(plan, steps=tuple(steps))


def _holds(plan: Plan, facts: Facts) -> bool:
    values = facts.hints
    return all(c.expr.names <= values.keys() and c.evaluate(values) for c in plan.conditions)


def _keep(key: Hashable, plan: Plan) -> None:
    with _lock:
        others = (each for each in _compiled.pop(key, ()) if each is not plan)
        _compiled[key] = [plan, *others][:_MAX_PLANS]
        if len(_compiled) > _MAX_SEGMENTS:
            _compiled.popitem(last=False)


def _fallback(module: ModuleOp, run: Callable[[list[Any]], Sequence[Any]]) -> Plan:
    entry = entry_of(module)
    call, inputs, outputs = next(iter(entry.block.ops)), entry.inputs, entry.outputs.data
    assert isinstance(call, CallOp)
    count = len(call.operands)
    sizes = tuple(scalar.binds for scalar in inputs[count:] if scalar.binds is not None)
    results = tuple(range(len(inputs), len(inputs) + len(outputs)))
    step = Fallback("fallback", tuple(range(count)), sizes, "", results, run=run)
    slots, steps, returned = [*inputs, *outputs], list[Step]([step]), list(results)
    for operand, result in call.ties.items():  # `run` gives new tensors, and writes to none
        steps.append(Update(len(slots), target=operand, value=results[result.index]))
        returned[result.index] = len(slots)
        slots.append(inputs[operand])
    return Plan(Facts(module).device, len(inputs), tuple(slots), (), tuple(steps), tuple(returned))
