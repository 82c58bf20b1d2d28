"""A program for one call, compiled up to the point where the heuristics decide."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.sched.body import ContractOp
from fuser.dialects.sched.kernel import kernels_of
from fuser.dialects.sched.params import Settings, add_params
from fuser.passes.analysis.facts import Facts
from fuser.passes.heuristics.problem import Problem
from fuser.passes.products.problem import ProductProblem
from fuser.passes.scheduling.schedule import SchedulePass
from fuser.runtime.common.diagnostics import leaving_repro
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.compile.compiler import Options, run_passes
from fuser.runtime.compile.plan import Plan
from fuser.runtime.compile.reading import plan_of


class Draft:
    """Takes the specialised `module` over."""

    def __init__(self, module: ModuleOp, options: Options) -> None:
        passes = options.pipeline.passes(module)
        stop = [each.name for each in passes].index(SchedulePass.name)
        self.module, self._options = run_passes(module, passes[:stop], options), options
        self._remaining = passes[stop:]
        with working_on_ir():
            scratch = module.clone()  # each question to a problem may leave a guard
            facts = Facts(scratch)
            self.problems: dict[str, Problem] = {}
            self.products: dict[str, ProductProblem] = {}
            for kernel in (each for each in kernels_of(scratch) if not each.is_scheduled):
                if kernel.ops_of(ContractOp):
                    self.products[kernel.sym_name.data] = ProductProblem(kernel, facts)
                else:
                    self.problems[kernel.sym_name.data] = Problem(kernel, facts)

    @property
    def tunable(self) -> dict[str, Problem | ProductProblem]:
        return {**self.products, **self.problems}

    def plan(self, edits: Mapping[str, Settings]) -> Plan:
        """Raises `Refusal` for edits that make no kernel."""

        def edited() -> ModuleOp:
            return add_params(self.module.clone(), edits)

        spec = str(self._options.pipeline.spec())
        with working_on_ir(), leaving_repro(lambda: str(edited()), spec):
            return plan_of(run_passes(edited(), self._remaining, self._options))
