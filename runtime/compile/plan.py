"""What the pipeline ends in: conditions on the inputs, and a list of steps for the host.

Steps name their values by slot. The inputs fill the first slots.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects import cuda
from fuser.dialects.common.batch import BatchConstant, by_entry
from fuser.dialects.common.expr import Condition, Expr
from fuser.dialects.common.locations import NO_ORIGIN, Place
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.text import parse_module
from fuser.runtime.common.encoding import STORED, Text, decode, encode
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.compile.tensor_maps import TensorMap

# The printer ends each variable's name in a number. A function's name is followed by a bracket.
_STRING_OR_VARIABLE = re.compile(r'("[^"\n]*")|(?<![.:])\b(?:[A-Za-z]\w*_\d+|v\d+)\b(?![(<])')


class LoweredModule(Text):
    """IR at the GPU level. Files hold its text, and only the simulator needs its ops."""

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
    tensor_maps: tuple[TensorMap, ...] = ()
    """The parameters that follow the sizes."""
    origins: tuple[int, ...] = field(default=(), repr=False)
    """For each op of `func`, the op of the definition that it comes from."""
    checks: tuple[int, ...] = ()
    """The origins of its index checks."""
    check_places: tuple[Place | None, ...] = field(default=(), repr=False, compare=False)
    """Only in one definition's copy of the plan; see `lines.py`."""
    ir: LoweredModule = field(
        default_factory=LoweredModule, repr=False, compare=False, metadata=STORED
    )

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


class Row(NamedTuple):
    """The values of a kernel's parameters, in their order."""

    constants: Sequence[BatchConstant]
    args: Sequence[int]
    sizes: Sequence[Expr]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    args: tuple[int, ...]
    blocks: Expr
    sizes: tuple[Expr, ...]
    written: tuple[int, ...]
    batch: tuple[tuple[BatchConstant, ...], ...] = ()
    """If the kernel has a table, the constants of each entry."""

    @property
    def rows(self) -> list[Row]:
        """A row for each entry. A launch without a batch has one."""
        constants = self.batch or ((),)
        args, sizes = by_entry(self.args, len(constants)), by_entry(self.sizes, len(constants))
        return [*map(Row, constants, args, sizes)]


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
class OperatorCall(LibraryCall):
    """A `fusion.opaque`. Its `function` is the operator's name, and its `options` the arguments."""

    unpacks: bool = False
    into: tuple[int, ...] = ()
    is_fence: bool = False

    @property
    def ties(self) -> dict[int, int]:
        """For each result that is the new value of an operand, the slot of that operand."""
        new_values = self.results[len(self.results) - len(self.into) :]
        return {slot: self.args[position] for slot, position in zip(new_values, self.into)}


@dataclass(frozen=True)
class Fallback(LibraryCall):
    """Stands in for a segment that failed to compile. A plan with one is never stored."""

    run: Callable[[list[Any]], Sequence[Any]] = field(default=list, compare=False)
    """Takes the values of `args` and then those of `sizes`."""


@dataclass(frozen=True)
class Update:
    slot: int
    target: int
    value: int


@dataclass(frozen=True)
class Release:
    slots: tuple[int, ...]


Step = Allocate | Alias | Launch | LibraryCall | OperatorCall | Update | Release


@dataclass(frozen=True)
class Hint:
    name: str
    value: int
    step: int = 0
    """Not 0 for a symbol that was taken to keep changing."""


@dataclass(frozen=True)
class Guards:
    """The inputs that a plan is right for."""

    inputs: tuple[Tensor, ...]
    conditions: tuple[Condition, ...]

    def __post_init__(self) -> None:
        _require_bound(self.inputs, self.inputs, (each.expr for each in self.conditions))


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
    identity: object = field(default_factory=object, repr=False, compare=False)
    """What the copies of a plan have in common."""

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.slots[: self.input_count]

    @cached_property
    def guards(self) -> Guards:
        return Guards(self.inputs, self.conditions)

    @property
    def kernels(self) -> list[Kernel]:
        """Each once, however often it is launched."""
        launches = (step for step in self.steps if isinstance(step, Launch))
        return list({step.kernel.name: step.kernel for step in launches}.values())

    @property
    def is_general(self) -> bool:
        return any(hint.step for hint in self.hints)

    @cached_property
    def has_fences(self) -> bool:
        return any(isinstance(step, OperatorCall) and step.is_fence for step in self.steps)

    @property
    def has_fallbacks(self) -> bool:
        return any(isinstance(step, Fallback) for step in self.steps)

    @cached_property
    def can_fail(self) -> bool:
        """Whether the inputs' data can make a step raise an error that should name a line."""
        has_calls = any(type(step) is LibraryCall for step in self.steps)
        return has_calls or any(kernel.checks for kernel in self.kernels)

    def overwritten_inputs(self, step: Step) -> list[int]:
        written: Iterable[int] = ()
        match step:
            case Launch():
                written = step.written
            case OperatorCall():
                written = step.ties.values()
            case Update():
                written = [step.target]
        roots = (self.roots.get(slot, slot) for slot in written)
        return [root for root in dict.fromkeys(roots) if root < self.input_count]

    @cached_property
    def roots(self) -> dict[int, int]:
        """Maps each slot that has no memory of its own to the slot that owns the memory."""
        roots: dict[int, int] = {}
        for step in self.steps:
            if isinstance(step, Alias | Update):
                base = step.base if isinstance(step, Alias) else step.target
                roots[step.slot] = roots.get(base, base)
            elif isinstance(step, OperatorCall):
                roots |= {new: roots.get(old, old) for new, old in step.ties.items()}
        return roots

    def verify(self) -> None:
        """Raises `ValueError` unless each slot and symbol has a value where it is used."""
        live, exprs = set(range(self.input_count)), list[Expr]()
        for step in self.steps:
            used, defined = slots_of(step)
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


def slots_of(step: Step) -> tuple[Sequence[int], Sequence[int]]:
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


def renumbered(step: Step, slots: Mapping[int, int]) -> Step:
    def each(own: Sequence[int]) -> tuple[int, ...]:
        return tuple(slots[slot] for slot in own)

    match step:
        case Allocate():
            return Allocate(slots[step.slot])
        case Alias():
            return Alias(slots[step.slot], slots[step.base])
        case Launch():
            return replace(step, args=each(step.args), written=each(step.written))
        case LibraryCall():
            return replace(step, args=each(step.args), results=each(step.results))
        case Update():
            return Update(slots[step.slot], slots[step.target], slots[step.value])
        case Release():
            return Release(each(step.slots))


def _require_bound(
    inputs: Sequence[Tensor], kinds: Sequence[Tensor], exprs: Iterable[Expr]
) -> None:
    bound = {expr.name for kind in inputs for expr in kind.exprs()}
    for expr in (*exprs, *(expr for kind in kinds for expr in kind.exprs())):
        if not expr.names <= bound:
            raise ValueError(f"no input binds all the symbols of {expr}")


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return encode(plan, Plan)


def plan_from_json(data: Any) -> Plan:
    """Raises `ValueError`."""
    plan = decode(data, Plan)
    plan.verify()
    return plan
