"""A module as its author gave it, and its copies for particular inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.locations import mark_origins
from fuser.dialects.fusion.program import entry_of, functions_of
from fuser.dialects.sched.device import DeviceSpec
from fuser.passes.analysis.facts import Facts, state_requirements
from fuser.passes.extensions.registry import apply_extensions
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.limits import check_limits
from fuser.runtime.common.signature import bind
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile import compiler
from fuser.runtime.compile.compiler import Options
from fuser.runtime.compile.identity import digest


class Definition:
    """Takes the module over: the caller must not change it afterwards."""

    def __init__(self, module: ModuleOp, options: Options) -> None:
        self.options = options
        with working_on_ir():
            check_limits(module)
            self._untouched = apply_extensions(module)
            self.inputs = entry_of(module).inputs
            self.text = str(module)
        self.key = digest(self.text, repr(options))
        """Equal for definitions that are structurally equal."""
        self._module, self._has_checks = module, False

    @property
    def module(self) -> ModuleOp:
        """With its ops' requirements as checks. Plans have them too, so a hit never needs this."""
        if not self._has_checks:
            with working_on_ir():
                mark_origins(self._module)
                facts = Facts(self._module)
                for func in functions_of(self._module):
                    state_requirements(func, facts)
                self._has_checks = True
        return self._module

    @property
    def reference(self) -> ModuleOp:
        """What the results are checked against: the module without other packages' passes."""
        return self.module if self._untouched is None else self._untouched

    @property
    def is_rewritten(self) -> bool:
        """Whether a pass of another package changed the module."""
        with working_on_ir():
            return self._untouched is not None and str(self._untouched) != self.text

    def bind(self, inputs: Sequence[Input]) -> dict[str, int]:
        """The symbols' values. Raises `InputError` for inputs that the module does not take."""
        return bind(self.module, inputs)

    def specialize(
        self,
        inputs: Sequence[Input],
        device_spec: DeviceSpec,
        by_value: Sequence[int] = (),
        steps: Iterable[tuple[str, int]] = (),
    ) -> ModuleOp:
        """A copy of the module with the hints and the device that a pipeline needs."""
        return compiler.specialize(self.module, self.bind(inputs), device_spec, by_value, steps)

    def segment(self, module: ModuleOp) -> ModuleOp:
        """Runs the passes up to those that see one kernel at a time."""
        early = compiler.early_passes(self.options.pipeline.passes(module))
        return compiler.run_passes(module, early, self.options)

    def lower(self, module: ModuleOp) -> ModuleOp:
        return compiler.run_passes(module, self.options.pipeline.passes(module), self.options)
