"""Runs the passes for the runtime: traced, dumped, and by one thread at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.base import retype
from fuser.dialects.common.expr import ZERO, as_expr
from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.program import HintOp, entry_of
from fuser.dialects.sched.device import DeviceSpec, DeviceSpecOp
from fuser.dialects.text import IRError, make_context, verify
from fuser.lowering.pipeline import FusionToGpuPass
from fuser.passes.analysis.facts import Facts
from fuser.passes.pipeline import graph_passes
from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.diagnostics import Dump, dump_root, leaving_repro, traced
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.compile.identity import digest
from fuser.runtime.compile.plan import Hint, Plan, abstract_plan_of, plan_of


class Refusal(PassFailedException, RuntimeError):
    """A pass cannot do what the IR asks for, and says why."""


@dataclass(frozen=True)
class Options:
    exact: bool = False
    index_bits: int | None = None
    """32 or 64 forces the index type. Otherwise the sizes decide."""
    device_spec: DeviceSpec | None = None
    """Schedules for these limits and not the device's. Tests use a small device."""
    verify_each: bool = False

    def __post_init__(self) -> None:
        if self.index_bits not in (None, 32, 64):
            raise ValueError(f"the index type has 32 or 64 bits, got {self.index_bits!r}")

    @property
    def pipeline(self) -> FusionToGpuPass:
        return FusionToGpuPass(self.index_bits, self.exact)


def specialize(
    module: ModuleOp, values: Mapping[str, int], device_spec: DeviceSpec, by_value: Sequence[int]
) -> ModuleOp:
    with working_on_ir():
        module = module.clone()
        block = module.body.block
        for op in [op for op in module.ops if isinstance(op, HintOp | DeviceSpecOp)]:
            block.erase_op(op)
        hints = [(name, as_expr(value)) for name, value in values.items()]
        assert block.first_op is not None
        block.insert_ops_before(
            [DeviceSpecOp.get(device_spec), HintOp.of(values=hints)], block.first_op
        )
        for position in by_value:
            argument = entry_of(module).block.args[position]
            retype(argument, replace(tensor(argument), passing=Passing.HOST, offset=ZERO))
        return module


def run_passes(
    module: ModuleOp, passes: Sequence[ModulePass], options: Options, dump: Dump | None = None
) -> ModuleOp:
    with working_on_ir():
        context = make_context()
        for each in passes:
            with traced(f"pass {each.name}"):
                try:
                    each.apply(context, module)
                except PassFailedException as error:
                    raise Refusal(*error.args) from None
            if dump:
                dump.write_ir(each.name, str(module))
            try:
                if options.verify_each:
                    verify(module)
            except IRError as error:
                raise AssertionError(f"{each.name} left bad IR: {error}") from error
    return module


def compile_plan(specialized: Callable[[], ModuleOp], options: Options) -> Plan:
    """`specialized` gives a fresh module each time, since a repro needs one that no pass saw."""
    spec = str(options.pipeline.spec())
    with working_on_ir():
        module, dump, start = specialized(), None, time.perf_counter()
        hints = tuple(Hint(*pair) for pair in Facts(module).hints.items())
        if root := dump_root():
            text = str(module)
            dump = Dump(root / f"fusion-{digest(text, spec)[:12]}", text, spec)
        with leaving_repro(lambda: str(specialized()), spec):
            run_passes(module, options.pipeline.passes(module), options, dump)
            with traced("printing CUDA"):
                plan = replace(plan_of(module), hints=hints)
        if dump:
            for kernel in plan.kernels:
                dump.write(f"{kernel.name}.cu", kernel.source)
        COUNTERS.compiles += 1
        COUNTERS.compile_seconds += time.perf_counter() - start
    return plan


def infer_outputs(specialized: Callable[[], ModuleOp], options: Options) -> Plan:
    """A plan that only lays the outputs out. The graph passes settle that; no kernel is made."""
    names = {each.name for each in graph_passes()}
    with working_on_ir():
        module = specialized()
        passes = [each for each in options.pipeline.passes(module) if each.name in names]
        with leaving_repro(lambda: str(specialized()), str(options.pipeline.spec())):
            return abstract_plan_of(run_passes(module, passes, options))
