"""`fd.fec`: runs a fusion, and shows what it was compiled to."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.frontend import multidevice
from fuser.frontend.fusion import Fusion
from fuser.frontend.tuning import CompileParams, HeuristicParams, LaunchParams
from fuser.runtime.common.devices import SIMULATOR, DeviceLike, device_spec_for, parse_device
from fuser.runtime.common.signature import InputError
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile.compiler import run_passes
from fuser.runtime.compile.plan import Plan
from fuser.runtime.program import Program

Inputs = Iterable[Input | Sequence[Input]]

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


class FusionExecutorCache:
    """A kernel's text always has its device functions, and scheduled IR its loop transforms,
    whatever `intrinsic_code` and `tensor_transforms` say. With `auto_schedule=False`, it runs the
    fusion as `manual_execute` does."""

    def __init__(self, fusion: Fusion, fusion_id: int = 0, auto_schedule: bool = True) -> None:
        if not isinstance(fusion, Fusion):
            raise TypeError(f"expected a Fusion, such as fd.fusion, got {type(fusion).__name__}")
        self.fusion_id = fusion_id
        self._fusion, self._graph = fusion, fusion._graph
        self._version = self._input_count = -1
        self._compiled: Program
        self._auto_schedule = auto_schedule
        self._params: HeuristicParams | None = None
        self._index_bits: int | None = None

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
        self._apply_options(_enable_options, _disable_options)
        return self._run(inputs, device)

    def is_compiled(self, inputs: Inputs, device: DeviceLike = None) -> bool:
        program, values = self._program().on_this_rank(flatten(inputs))
        return program.is_compiled(values, device)

    def get_cuda_kernel(
        self, inputs: Inputs, intrinsic_code: bool = False, device: DeviceLike = None
    ) -> str:
        return cuda_source(self._plan(flatten(inputs), device))

    def get_scheduled_ir(
        self, inputs: Inputs, tensor_transforms: bool = False, device: DeviceLike = None
    ) -> str:
        program, values = self._program().on_this_rank(flatten(inputs))
        return _scheduled_ir(program, program.specialize_call(values, target_of(values, device)))

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        program = self._last_program()
        return _scheduled_ir(program, program.specialize_for(self._last_plan()))

    def get_output_shardings(self) -> list[multidevice.Sharding]:
        """Those of the last call. Empty, as in nvFuser, for a fusion on one device."""
        return multidevice.output_shardings(self._program())

    def _run(self, inputs: Any, device: DeviceLike) -> list[torch.Tensor]:
        """Every warm call passes here, so it looks at no single input."""
        program = self._compiled if self._version == self._graph.version else self._program()
        if (type(inputs) is list or type(inputs) is tuple) and len(inputs) == self._input_count:
            try:
                return program(inputs, device)
            except InputError:
                if not any(isinstance(item, list | tuple) for item in inputs):
                    raise
        return program(flatten(inputs), device)

    def _program(self) -> Program:
        graph, fusion = self._graph, self._fusion
        if self._version == graph.version:
            return self._compiled
        self._input_count = len(graph.inputs)
        if not self._auto_schedule:  # parameters may be edited between calls, so ask each time
            return fusion._manual_program(self._params, self._index_bits)
        if reason := graph.incompleteness():
            raise NotImplementedError(reason)
        if fusion._is_scheduled:
            raise RuntimeError(
                "execute chooses its own schedule, and would ignore this definition's scheduling "
                "calls; use manual_execute"
            )
        self._compiled, self._version = Program(fusion._module(), fusion._options), graph.version
        return self._compiled

    def _apply_options(self, enable: Sequence[str] | None, disable: Sequence[str] | None) -> None:
        _check_options(enable, disable)
        if "kernel_lineinfo" in (enable or ()):
            self._program().keep_line_tables()

    def _constrain(self, launch: LaunchParams | None, compiling: CompileParams | None) -> None:
        if launch is not None or compiling is not None:
            bits = self._fusion._index_bits(self._params, launch, compiling)
            self._index_bits = bits or self._index_bits

    def _plan(self, inputs: Sequence[Input], device: DeviceLike = None) -> Plan:
        program, values = self._program().on_this_rank(inputs)
        return program.plan(values, target_of(values, device))[0]

    def _last_program(self) -> Program:
        program = self._program()
        return call.partition.program if (call := program.sharded.last) else program

    def _last_plan(self) -> Plan:
        plan = self._last_program().last_plan
        if plan is None:
            raise RuntimeError("the fusion has not been executed; call execute first")
        return plan

    def _specialize(self, inputs: Sequence[Input], device: DeviceLike = None) -> ModuleOp:
        device_spec = device_spec_for(target_of(inputs, device), self._fusion._options.device_spec)
        return self._program().specialize(inputs, device_spec)


def _scheduled_ir(program: Program, module: ModuleOp) -> str:
    *passes, _lowering = program.options.pipeline.passes(module)
    return f"{run_passes(module, passes, program.options)!s}\n"


def cuda_source(plan: Plan) -> str:
    return "\n".join(kernel.source for kernel in plan.kernels)


def target_of(inputs: Sequence[Input], device: DeviceLike = None) -> torch.device:
    """Whose device to compile for. Meta and CPU tensors get the simulator's."""
    if device is not None:
        return parse_device(device)
    return next((v.device for v in inputs if isinstance(v, torch.Tensor) and v.is_cuda), SIMULATOR)


def flatten(inputs: Inputs) -> list[Input]:
    """A nested list or tuple gives one input for each of its items."""
    if isinstance(inputs, torch.Tensor):
        raise TypeError("expected a list of inputs, got one tensor; put it in a list")
    values: list[Any] = []
    for item in inputs:
        values += item if isinstance(item, list | tuple) else (item,)
    return values


def _check_options(enable: Sequence[str] | None, disable: Sequence[str] | None) -> None:
    for keyword, names, known in (
        ("_enable_options", enable, _ENABLE_OPTIONS),
        ("_disable_options", disable, _DISABLE_OPTIONS),
    ):
        if isinstance(names, str):
            raise TypeError(f"{keyword}: expected a list of names, got the string {names!r}")
        for name in names or ():
            if name not in known:
                choices = ", ".join(sorted(known))
                raise RuntimeError(f"{keyword}: unknown option {name!r}; expected one of {choices}")
            if name in _OPTIONS_THAT_CHANGE_VALUES:
                warnings.warn(f"{keyword}: {name!r} has no effect in fuser", stacklevel=5)
