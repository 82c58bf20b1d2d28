"""What the pipeline ends in: conditions on the inputs, and a list of steps for the host.

Steps name their values by slot. The inputs fill the first slots.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue

from fuser.dialects import cuda
from fuser.dialects.expr import Condition, Expr
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.program import AliasOp, AllocOp, CheckOp, GuardOp, entry_of
from fuser.dialects.sched.card import Card, card_of
from fuser.dialects.tensor import Tensor, tensor
from fuser.dialects.text import IRError
from fuser.lowering.printer import print_source
from fuser.lowering.spelling import type_name
from fuser.runtime.signature import Binding, InputError
from fuser.runtime.torch_types import Input


@dataclass(frozen=True)
class Kernel:
    name: str
    scheduler: str
    source: str = field(repr=False)
    config: cuda.KernelConfig
    size_types: tuple[str, ...]
    """The C++ types of the parameters that follow the tensors."""
    func: gpu.FuncOp = field(repr=False, compare=False)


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


@dataclass(frozen=True)
class LibraryCall:
    function: str
    args: tuple[int, ...]
    sizes: tuple[Expr, ...]
    options: str
    results: tuple[int, ...]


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
class Plan:
    card: Card
    input_count: int
    slots: tuple[Tensor, ...]
    conditions: tuple[Condition, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    def match(self, inputs: Sequence[Input]) -> dict[str, int] | None:
        """The symbols' values, if this plan is right for `inputs`."""
        try:
            values = Binding(self.slots[: self.input_count], inputs).values
        except InputError:
            return None
        return values if all(condition.evaluate(values) for condition in self.conditions) else None


def plan_of(module: ModuleOp) -> Plan:
    """Reads the plan off a module at the GPU level."""
    entry = entry_of(module)
    *ops, end = entry.block.ops
    values = [*entry.block.args, *(result for op in ops for result in op.results)]
    slots: dict[SSAValue, int] = {value: slot for slot, value in enumerate(values)}
    last_use = {operand: op for op in (*ops, end) for operand in op.operands}
    steps: list[Step] = []
    for op in ops:
        steps.append(_step(op, slots))
        done = (
            v
            for v in dict.fromkeys(op.operands)
            if last_use[v] is op and v.owner is not entry.block
        )
        if released := tuple(slots[value] for value in done):
            steps.append(Release(released))
    return Plan(
        card=card_of(module),
        input_count=len(entry.block.args),
        slots=tuple(map(tensor, values)),
        conditions=tuple(
            op.condition.data for op in module.ops if isinstance(op, GuardOp | CheckOp)
        ),
        steps=tuple(steps),
        outputs=tuple(slots[value] for value in end.operands),
    )


def _step(op: Operation, slots: dict[SSAValue, int]) -> Step:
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
            return LibraryCall(op.function.data, args, sizes, options, results)
        case cuda.LaunchOp():
            args = tuple(slots[arg] for arg in op.args)
            sizes = op.sizes.data if op.sizes else ()
            return Launch(_kernel(op.func, len(args)), args, op.blocks.data, sizes)
    raise IRError.at(op, "the host cannot run this op")


def _kernel(func: gpu.FuncOp, tensor_count: int) -> Kernel:
    scheduler = func.attributes.get(cuda.SCHEDULER)
    return Kernel(
        name=func.sym_name.data,
        scheduler=scheduler.data if isinstance(scheduler, StringAttr) else "user",
        source=print_source(func),
        config=cuda.KernelConfig.of(func),
        size_types=tuple(map(type_name, func.body.block.arg_types[tensor_count:])),
        func=func,
    )
