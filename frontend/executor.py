"""`fd.fec`: runs a fusion, and shows what it was compiled to."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.frontend.fusion import Fusion, checked_state, cuda_source
from fuser.frontend.fusion_state import FusionState
from fuser.frontend.inputs import Inputs, flatten, target_of
from fuser.frontend.meshes import Sharding, output_shardings
from fuser.frontend.tuning import CompileParams, HeuristicParams, LaunchParams
from fuser.lowering.lower_to_gpu import LowerToGpuPass
from fuser.passes.products.calls import has_f32_products
from fuser.runtime.common.devices import DeviceLike, allows_tf32, device_spec_for
from fuser.runtime.common.facade import Facade
from fuser.runtime.common.signature import InputError
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile.compiler import run_passes
from fuser.runtime.compile.plan import Plan
from fuser.runtime.program import Program

# All but `kernel_lineinfo` switch parts of nvFuser that have no counterpart here.
_ENABLE_OPTIONS = frozenset(
    """cutlass_scheduler fast_math fuse_matmul fuse_multiple_matmuls host_ir_jit host_ir_lowering
    id_model id_model_extra_validation infer_contiguity insert_resharding_after
    io_to_lower_precision kernel_db kernel_debug kernel_lineinfo kernel_profile memory_promotion
    multicast_protocol p2p_protocol parallel_serde reuse_zeroed_memory static_fusion_count
    tma_inner_persistent tma_pointwise tma_reduction tma_transpose wait_debugger
    warn_register_spill ws_normalization""".split()  # noqa: SIM905
)
_DISABLE_OPTIONS = frozenset(
    """compile_to_sass contig_indexing expr_simplify fallback fma greedy_scheduler
    grouped_grid_welford_outer_opt id_model index_hoist infer_contiguity kernel_reuse magic_zero
    matmul_expr_eval multidevice nvrtc_caching nvtx parallel_compile parallel_serde
    predicate_elimination python_inline_definitions resize_scheduler
    reuse_mismatched_type_registers var_name_remapping welford_vectorization""".split()  # noqa: SIM905
)
_OPTIONS_THAT_CHANGE_VALUES = frozenset({"fma", "io_to_lower_precision"})


class Executor:
    """Runs a fusion with the compiler's schedules."""

    def __init__(self, fusion: FusionState) -> None:
        self.fusion = fusion
        self._graph = fusion.graph
        self._program: Program
        self._version: int | None = None
        """The version of the graph that `_program` was made from."""
        self._input_count: int | None = None
        self._by_precision: dict[bool, Program] = {}
        """If it has products of float32: the programs with and without tf32."""

    @property
    def has_program(self) -> bool:
        return self._version is not None

    def run(self, inputs: Any, device: DeviceLike) -> list[torch.Tensor]:
        """Every warm call passes here, so inputs are flattened only if they prove to be nested."""
        is_current = self._version == self._graph.version and not self._by_precision
        program = self._program if is_current else self.program()
        if (type(inputs) is list or type(inputs) is tuple) and len(inputs) == self._input_count:
            try:
                return program(inputs, device)
            except InputError:
                if not any(isinstance(item, list | tuple) for item in inputs):
                    raise
        return program(flatten(inputs), device)

    def program(self) -> Program:
        graph = self._graph
        if self._version != graph.version:
            if self.fusion.is_scheduled and not graph.incompleteness():
                raise RuntimeError(
                    "execute chooses its own schedule, and would ignore this definition's "
                    "scheduling calls; use manual_execute"
                )
            self._program = self.fusion.unscheduled_program()
            self._version, self._input_count = graph.version, len(graph.inputs)
            follows_torch = has_f32_products(self._program.module)
            self._by_precision = {allows_tf32(): self._program} if follows_torch else {}
        elif self._by_precision:
            if (is_allowed := allows_tf32()) not in self._by_precision:
                self._by_precision[is_allowed] = self.fusion.unscheduled_program()
            self._program = self._by_precision[is_allowed]
        return self._program

    def apply_options(self, enable: Sequence[str] | None, disable: Sequence[str] | None) -> None:
        _check_options("_enable_options", enable, _ENABLE_OPTIONS)
        _check_options("_disable_options", disable, _DISABLE_OPTIONS)
        if "kernel_lineinfo" in (enable or ()):
            self.program().keep_line_tables()

    def plan(self, inputs: Sequence[Input], device: DeviceLike = None) -> Plan:
        program, values = self.program().on_this_rank(inputs)
        return program.plan(values, target_of(values, device))[0]

    def last_program(self) -> Program:
        """After a sharded call, this is the part that this rank ran."""
        program = self.program()
        return call.partition.program if (call := program.sharded.last) else program

    def last_plan(self) -> Plan:
        plan = self.last_program().last_plan
        if plan is None:
            raise RuntimeError("the fusion has not been executed; call execute first")
        return plan

    def specialize(self, inputs: Sequence[Input]) -> ModuleOp:
        device_spec = device_spec_for(target_of(inputs), self.fusion.options.device_spec)
        return self.program().specialize(inputs, device_spec)


class ManualExecutor(Executor):
    """Runs a fusion as one kernel, with the user's schedule."""

    def __init__(self, fusion: FusionState) -> None:
        super().__init__(fusion)
        self.params: HeuristicParams | None = None
        self._index_bits: int | None = None

    def program(self) -> Program:
        """The user may edit `params` between calls, so each call asks the fusion again."""
        self._input_count = len(self._graph.inputs)
        return self.fusion.manual_program(self.params, self._index_bits)

    def constrain(
        self, launch_params: LaunchParams | None, compile_params: CompileParams | None
    ) -> None:
        if launch_params is not None or compile_params is not None:
            bits = self.fusion.index_bits(self.params, launch_params, compile_params)
            self._index_bits = bits or self._index_bits


class FusionExecutorCache(Facade[Executor]):
    """A kernel's text always has its device functions, and scheduled IR its loop transforms,
    whatever `intrinsic_code` and `tensor_transforms` say. With `auto_schedule=False`, it runs the
    fusion as `manual_execute` does."""

    def __init__(self, fusion: Fusion, fusion_id: int = 0, auto_schedule: bool = True) -> None:
        executor_class = Executor if auto_schedule else ManualExecutor
        self._state = executor_class(checked_state(fusion))
        self._fusion = fusion
        self.fusion_id = fusion_id

    def fusion(self) -> Fusion:
        return self._fusion

    def execute(
        self,
        inputs: Inputs,
        *,
        device: DeviceLike = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        if _enable_options or _disable_options:
            self._state.apply_options(_enable_options, _disable_options)
        return self._state.run(inputs, device)

    def is_compiled(self, inputs: Inputs, device: DeviceLike = None) -> bool:
        program, values = self._state.program().on_this_rank(flatten(inputs))
        return program.is_compiled(values, device)

    def get_cuda_kernel(
        self, inputs: Inputs, intrinsic_code: bool = False, device: DeviceLike = None
    ) -> str:
        return cuda_source(self._state.plan(flatten(inputs), device))

    def get_scheduled_ir(
        self, inputs: Inputs, tensor_transforms: bool = False, device: DeviceLike = None
    ) -> str:
        program, values = self._state.program().on_this_rank(flatten(inputs))
        return _scheduled_ir(program, program.specialize_call(values, target_of(values, device)))

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        program = self._state.last_program()
        return _scheduled_ir(program, program.specialize_for(self._state.last_plan()))

    def get_output_shardings(self) -> list[Sharding]:
        """The shardings of the last call. As in nvFuser, a fusion on one device has none."""
        return output_shardings(self._state.program())


def _scheduled_ir(program: Program, module: ModuleOp) -> str:
    every_pass = program.options.pipeline.passes(module)
    passes = list(takewhile(lambda each: not isinstance(each, LowerToGpuPass), every_pass))
    return f"{run_passes(module, passes, program.options)!s}\n"


def _check_options(keyword: str, names: Sequence[str] | None, known: frozenset[str]) -> None:
    if isinstance(names, str):
        raise TypeError(f"{keyword}: expected a list of names, got the string {names!r}")
    for name in names or ():
        if name not in known:
            choices = ", ".join(sorted(known))
            raise RuntimeError(f"{keyword}: unknown option {name!r}; expected one of {choices}")
        if name in _OPTIONS_THAT_CHANGE_VALUES:
            warnings.warn(f"{keyword}: {name!r} has no effect in fuser", stacklevel=4)
