"""Runs the passes for the runtime: traced, dumped, and by one thread at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from math import gcd

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.base import retype
from fuser.dialects.common.expr import ZERO
from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.program import HintOp, entry_of
from fuser.dialects.sched.device import DeviceSpec, DeviceSpecOp
from fuser.dialects.text import IRError, make_context, verify
from fuser.lowering.pipeline import FusionToGpuPass
from fuser.passes.kernels.form_kernels import FormKernelsPass
from fuser.passes.pipeline import graph_passes
from fuser.passes.products.modes import check_mode
from fuser.runtime.common.diagnostics import Dump, leaving_repro, traced
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.stack import with_room_for_frames
from fuser.runtime.compile.plan import Plan
from fuser.runtime.compile.reading import abstract_plan_of, plan_of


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
    matmul: str = "auto"

    def __post_init__(self) -> None:
        check_mode(self.matmul)
        if self.index_bits not in (None, 32, 64):
            raise ValueError(f"the index type has 32 or 64 bits, got {self.index_bits!r}")

    @property
    def pipeline(self) -> FusionToGpuPass:
        return FusionToGpuPass(self.index_bits, self.exact, self.matmul)


def specialize(
    module: ModuleOp,
    values: Mapping[str, int],
    device_spec: DeviceSpec,
    by_value: Sequence[int],
    steps: Iterable[tuple[str, int]] = (),
) -> ModuleOp:
    """The symbols in `steps` are hinted to vary, as are those of which `module` says so."""
    with working_on_ir():
        module = module.clone()
        block = module.body.block
        varying = dict(steps)
        for op in [op for op in module.ops if isinstance(op, HintOp | DeviceSpecOp)]:
            varying |= op.steps if isinstance(op, HintOp) else {}
            block.erase_op(op)
        varying = {name: gcd(step, values.get(name, 0)) for name, step in varying.items()}
        assert block.first_op is not None
        block.insert_ops_before(
            [DeviceSpecOp.get(device_spec), HintOp.get(values, varying)], block.first_op
        )
        for position in by_value:
            argument = entry_of(module).block.args[position]
            retype(argument, replace(tensor(argument), passing=Passing.HOST, offset=ZERO))
        return module


def early_passes(passes: Iterable[ModulePass]) -> list[ModulePass]:
    """Up to those that see one kernel at a time."""
    return list(takewhile(lambda each: not isinstance(each, FormKernelsPass), passes))


@with_room_for_frames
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


def lower(source: Callable[[], ModuleOp], options: Options) -> Plan:
    """Runs all the passes that a module still needs. `source` gives a fresh copy each time, since
    a repro needs one that no pass saw."""
    with working_on_ir(), leaving_repro(lambda: str(source()), str(options.pipeline.spec())):
        module = source()
        run_passes(module, options.pipeline.passes(module), options)
        with traced("printing CUDA"):
            return plan_of(module)


def infer_outputs(specialized: Callable[[], ModuleOp], options: Options) -> Plan:
    """A plan that only lays the outputs out. The graph passes settle that; no kernel is made."""
    names = {each.name for each in graph_passes()}
    with working_on_ir():
        module = specialized()
        passes = [each for each in options.pipeline.passes(module) if each.name in names]
        with leaving_repro(lambda: str(specialized()), str(options.pipeline.spec())):
            return abstract_plan_of(run_passes(module, passes, options))
