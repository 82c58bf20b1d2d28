"""What the pipeline ends in: conditions on the inputs, and a list of steps for the host.

Steps name their values by slot. The inputs fill the first slots.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from xdsl.dialects import gpu, memref, vector
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.expr import Condition, Expr
from fuser.dialects.common.locations import NO_ORIGIN, Place, origin
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.program import AliasOp, AllocOp, CheckOp, GuardOp, entry_of
from fuser.dialects.sched.device import DeviceSpec, device_spec_of
from fuser.dialects.text import IRError, parse_module
from fuser.lowering.cuda.printer import print_source
from fuser.lowering.cuda.spelling import type_name
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.signature import Binding, InputError
from fuser.runtime.common.torch_types import Input

# The printer ends each variable's name in a number. A function's name is followed by a bracket.
_STRING_OR_VARIABLE = re.compile(r'("[^"\n]*")|(?<![.:])\b(?:[A-Za-z]\w*_\d+|v\d+)\b(?![(<])')
_STORES = memref.StoreOp, vector.StoreOp


class LoweredModule:
    """A plan's IR at the GPU level. Files hold its text, and only the simulator needs its ops."""

    def __init__(self, module: ModuleOp | str = "") -> None:
        self._text = module if isinstance(module, str) else None
        self._module = None if isinstance(module, str) else module

    @property
    def text(self) -> str:
        with working_on_ir():
            if self._text is None:
                self._text = str(self._module)
            return self._text

    @property
    def module(self) -> ModuleOp:
        with working_on_ir():
            if self._module is None:
                self._module = parse_module(self.text, "<stored plan>")
            return self._module

    def keep_only_text(self) -> None:
        with working_on_ir():
            self._text, self._module = self.text, None


@dataclass(frozen=True)
class Kernel:
    name: str
    scheduler: str
    source: str = field(repr=False)
    config: cuda.KernelConfig
    size_types: tuple[str, ...]
    """The C++ types of the parameters that follow the tensors."""
    origins: tuple[int, ...] = field(default=(), repr=False)
    """For each op of `func`, the op of the definition that it comes from."""
    checks: tuple[int, ...] = ()
    """The origins of its index checks."""
    check_places: tuple[Place | None, ...] = field(default=(), repr=False, compare=False)
    """Only in one definition's copy of the plan; see `lines.py`."""
    ir: LoweredModule = field(default_factory=LoweredModule, repr=False, compare=False)

    @cached_property
    def func(self) -> gpu.FuncOp:
        return next(f for f in cuda.gpu_funcs_of(self.ir.module) if f.sym_name.data == self.name)

    @property
    def symbol(self) -> str:
        """Its name in the binary, which equal kernels share."""
        return "fuser_" + re.sub(r"\W", "_", self.scheduler, flags=re.ASCII)

    @cached_property
    def unit(self) -> str:
        """What NVRTC is given: the source, without the names that tell equal kernels apart."""
        prelude, keyword, kernel = self.source.rpartition('extern "C" __global__')
        names: dict[str, str] = {}

        def rename(found: re.Match[str]) -> str:
            return found[1] or names.setdefault(found[0], f"v{len(names)}")

        kernel = kernel.replace(f" {self.name}(\n", f" {self.symbol}(\n", 1)
        return prelude + keyword + _STRING_OR_VARIABLE.sub(rename, kernel)


@dataclass(frozen=True)
class Allocate:
    slot: int


@dataclass(frozen=True)
class Alias:
    slot: int
    base: int


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    args: tuple[int, ...]
    blocks: Expr
    sizes: tuple[Expr, ...]
    written: tuple[int, ...]


@dataclass(frozen=True)
class LibraryCall:
    function: str
    args: tuple[int, ...]
    sizes: tuple[Expr, ...]
    options: str
    results: tuple[int, ...]
    origin: int = NO_ORIGIN
    place: Place | None = field(default=None, compare=False)
    """Only in one definition's copy of the plan; see `lines.py`."""


@dataclass(frozen=True)
class Update:
    slot: int
    target: int
    value: int


@dataclass(frozen=True)
class Release:
    slots: tuple[int, ...]


Step = Allocate | Alias | Launch | LibraryCall | Update | Release


@dataclass(frozen=True)
class Hint:
    name: str
    value: int


@dataclass(frozen=True)
class Guards:
    """The inputs that a plan is right for."""

    inputs: tuple[Tensor, ...]
    conditions: tuple[Condition, ...]

    def __post_init__(self) -> None:
        _require_bound(self.inputs, self.inputs, (each.expr for each in self.conditions))

    def objection(self, inputs: Sequence[Input]) -> str | None:
        """Why `inputs` do not fit, unless they do."""
        try:
            binding = Binding(self.inputs, inputs)
            for condition in self.conditions:
                binding.check(condition, "a guard fails")
        except InputError as error:
            return str(error)
        return None


@dataclass(frozen=True)
class Plan:
    device_spec: DeviceSpec
    input_count: int
    slots: tuple[Tensor, ...]
    conditions: tuple[Condition, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    hints: tuple[Hint, ...] = ()
    """The sizes of the call that it was compiled for."""
    is_abstract: bool = False
    """If so, it computes nothing: it is for meta and fake tensors."""
    ir: LoweredModule = field(default_factory=LoweredModule, repr=False, compare=False)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.slots[: self.input_count]

    @cached_property
    def guards(self) -> Guards:
        return Guards(self.inputs, self.conditions)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    @cached_property
    def can_fail(self) -> bool:
        """Whether the inputs' data can make a step raise an error."""
        has_calls = any(isinstance(step, LibraryCall) for step in self.steps)
        return has_calls or any(kernel.checks for kernel in self.kernels)

    def overwritten_inputs(self, step: Launch) -> list[int]:
        roots = (self._roots.get(slot, slot) for slot in step.written)
        return [root for root in dict.fromkeys(roots) if root < self.input_count]

    @cached_property
    def _roots(self) -> dict[int, int]:
        roots: dict[int, int] = {}
        for step in self.steps:
            if isinstance(step, Alias):
                roots[step.slot] = roots.get(step.base, step.base)
        return roots

    def with_ir(self, ir: LoweredModule) -> Plan:
        steps = tuple(
            replace(step, kernel=replace(step.kernel, ir=ir)) if isinstance(step, Launch) else step
            for step in self.steps
        )
        return replace(self, steps=steps, ir=ir)

    def verify(self) -> None:
        """Raises `ValueError` unless each slot and symbol has a value where it is used."""
        live, exprs = set(range(self.input_count)), list[Expr]()
        for step in self.steps:
            used, defined = _slots_of(step)
            if not live.issuperset(used) or not all(0 <= s < len(self.slots) for s in defined):
                raise ValueError(f"a step of the kind {type(step).__name__} names a wrong slot")
            live.update(defined)
            if isinstance(step, Release):
                live.difference_update(used)
            exprs += step.sizes if isinstance(step, Launch | LibraryCall) else ()
            exprs += [step.blocks] if isinstance(step, Launch) else ()
        if not live.issuperset(self.outputs) or not 0 <= self.input_count <= len(self.slots):
            raise ValueError("an input or an output names a wrong slot")
        _require_bound(self.guards.inputs, self.slots, exprs)


def _slots_of(step: Step) -> tuple[Sequence[int], Sequence[int]]:
    """Those that a step uses, and those that it defines."""
    match step:
        case Allocate():
            return (), (step.slot,)
        case Alias():
            return (step.base,), (step.slot,)
        case Launch():
            return (*step.args, *step.written), ()
        case LibraryCall():
            return step.args, step.results
        case Update():
            return (step.target, step.value), (step.slot,)
        case Release():
            return step.slots, ()


def _require_bound(
    inputs: Sequence[Tensor], kinds: Sequence[Tensor], exprs: Iterable[Expr]
) -> None:
    bound = {expr.name for kind in inputs for expr in kind.exprs()}
    for expr in (*exprs, *(expr for kind in kinds for expr in kind.exprs())):
        if not expr.names <= bound:
            raise ValueError(f"no input binds all the symbols of {expr}")


def plan_of(module: ModuleOp) -> Plan:
    """Reads the plan off a module at the GPU level."""
    return _read(module, lambda op, slots: [_step(op, slots)]).with_ir(LoweredModule(module))


def abstract_plan_of(module: ModuleOp) -> Plan:
    """Reads the allocations and the views off a module that is segmented, or lower."""

    def steps(op: Operation, slots: Mapping[SSAValue, int]) -> list[Step]:
        if isinstance(op, AliasOp | UpdateOp):
            return [_step(op, slots)]
        return [Allocate(slots[result]) for result in op.results]

    return replace(_read(module, steps), is_abstract=True)


def _read(
    module: ModuleOp, steps_of: Callable[[Operation, Mapping[SSAValue, int]], list[Step]]
) -> Plan:
    entry = entry_of(module)
    *ops, end = entry.block.ops
    values = [*entry.block.args, *(result for op in ops for result in op.results)]
    slots: dict[SSAValue, int] = {value: slot for slot, value in enumerate(values)}
    last_use = {operand: op for op in (*ops, end) for operand in op.operands}
    steps: list[Step] = []
    for op in ops:
        steps += steps_of(op, slots)
        done = (
            v
            for v in dict.fromkeys(op.operands)
            if last_use[v] is op and v.owner is not entry.block
        )
        if released := tuple(slots[value] for value in done):
            steps.append(Release(released))
    return Plan(
        device_spec=device_spec_of(module),
        input_count=len(entry.block.args),
        slots=tuple(map(tensor, values)),
        conditions=tuple(
            op.condition.data for op in module.ops if isinstance(op, GuardOp | CheckOp)
        ),
        steps=tuple(steps),
        outputs=tuple(slots[value] for value in end.operands),
    )


def _step(op: Operation, slots: Mapping[SSAValue, int]) -> Step:
    match op:
        case AllocOp():
            return Allocate(slots[op.result])
        case AliasOp():
            return Alias(slots[op.result], slots[op.base])
        case UpdateOp():
            return Update(slots[op.result], slots[op.target], slots[op.value])
        case LibraryOp():
            args, results = (tuple(slots[v] for v in values) for values in (op.args, op.results))
            sizes, options = (
                op.sizes.data if op.sizes else (),
                op.options.data if op.options else "",
            )
            return LibraryCall(op.function.data, args, sizes, options, results, origin(op))
        case CollectiveOp():
            args, results = (tuple(slots[v] for v in values) for values in (op.args, op.results))
            return LibraryCall(op.function, args, (), op.options, results, origin(op))
        case cuda.LaunchOp():
            args = tuple(slots[arg] for arg in op.args)
            sizes = op.sizes.data if op.sizes else ()
            func = op.func
            written = tuple(s for s, arg in zip(args, func.body.block.args) if _is_written(arg))
            return Launch(_kernel(func, len(args)), args, op.blocks.data, sizes, written)
    raise IRError.at(op, "the host cannot run this op")


def _is_written(parameter: SSAValue) -> bool:
    stores = (use for use in parameter.uses if isinstance(use.operation, _STORES))
    return any(use.index == 1 for use in stores)  # a scalar parameter can be what is stored


def _kernel(func: gpu.FuncOp, tensor_count: int) -> Kernel:
    scheduler = func.attributes.get(cuda.SCHEDULER)
    return Kernel(
        name=func.sym_name.data,
        scheduler=scheduler.data if isinstance(scheduler, StringAttr) else "user",
        source=print_source(func),
        config=cuda.KernelConfig.of(func),
        size_types=tuple(map(type_name, func.body.block.arg_types[tensor_count:])),
        origins=tuple(map(origin, func.walk())),
        checks=tuple(origin(op) for op in func.walk() if isinstance(op, cuda.CheckIndexOp)),
    )
