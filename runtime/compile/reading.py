"""Reads a plan off the entry function of a module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.batch import Batches
from fuser.dialects.common.expr import Condition
from fuser.dialects.common.locations import origin
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import AliasOp, AllocOp, CheckOp, GuardOp, entry_of
from fuser.dialects.sched.device import device_spec_of
from fuser.dialects.text import IRError
from fuser.lowering.cuda.printer import print_source
from fuser.lowering.cuda.spelling import type_name
from fuser.runtime.compile.plan import (
    Alias,
    Allocate,
    Kernel,
    Launch,
    LibraryCall,
    LoweredModule,
    OperatorCall,
    Plan,
    Release,
    Step,
    Update,
    renumbered,
    slots_of,
)
from fuser.runtime.compile.tensor_maps import tensor_maps_of


def plan_of(module: ModuleOp, parts: Mapping[Operation, Plan] | None = None) -> Plan:
    """`module` is at the GPU level, but for the ops that `parts` has a plan for. Such a plan takes
    the op's operands as its first inputs, and gives its results."""
    reader = _Reader(module)
    for op in reader.ops:
        if parts and op in parts:
            reader.splice(op, parts[op])
        else:
            reader.read(op)
    return reader.plan()


def abstract_plan_of(module: ModuleOp) -> Plan:
    """Reads the allocations and the views off a module that is segmented, or lower."""
    reader = _Reader(module)
    for op in reader.ops:
        if isinstance(op, AliasOp | UpdateOp):
            reader.read(op)
        else:
            reader.steps += map(Allocate, reader.define(op.results))
    return replace(reader.plan(), is_abstract=True)


def conditions_of(module: ModuleOp) -> list[Condition]:
    stated = (op.condition.data for op in module.ops if isinstance(op, GuardOp | CheckOp))
    batches = Batches(module)
    return [case for condition in stated for case in batches.for_each_entry(condition)]


class _Reader:
    def __init__(self, module: ModuleOp) -> None:
        self._module, self._entry = module, entry_of(module)
        *self.ops, self._end = self._entry.block.ops
        self.steps: list[Step] = []
        self._slots: dict[SSAValue, int] = {}
        self._types: list[Tensor] = []
        self._shared_types: dict[Tensor, Tensor] = {}
        self._kernels: dict[str, Kernel] = {}
        self._ir = LoweredModule(module)
        self.define(self._entry.block.args)

    def define(self, values: Iterable[SSAValue]) -> tuple[int, ...]:
        slots = {value: self._new_slot(tensor(value)) for value in values}
        self._slots |= slots
        return tuple(slots.values())

    def read(self, op: Operation) -> None:
        args, results = tuple(self._slots[value] for value in op.operands), self.define(op.results)
        self.steps.append(self._step(op, args, results))

    def splice(self, op: Operation, part: Plan) -> None:
        slots = {own: self._slots[operand] for own, operand in enumerate(op.operands)}
        for own in range(part.input_count, len(part.slots)):
            slots[own] = self._new_slot(part.slots[own])
        self.steps += (renumbered(s, slots) for s in part.steps if not isinstance(s, Release))
        self._slots.update(zip(op.results, (slots[own] for own in part.outputs), strict=True))

    def plan(self) -> Plan:
        outputs = tuple(self._slots[value] for value in self._end.operands)
        return Plan(
            device_spec=device_spec_of(self._module),
            input_count=len(self._entry.block.args),
            slots=tuple(self._types),
            conditions=tuple(conditions_of(self._module)),
            steps=tuple(_with_releases(self.steps, outputs)),
            outputs=outputs,
        )

    def _new_slot(self, declared: Tensor) -> int:
        self._types.append(self._shared_types.setdefault(declared, declared))  # stored once
        return len(self._types) - 1

    def _step(self, op: Operation, args: tuple[int, ...], results: tuple[int, ...]) -> Step:
        match op:
            case AllocOp():
                return Allocate(*results)
            case AliasOp():
                return Alias(*results, *args)
            case UpdateOp():
                return Update(*results, *args)
            case LibraryOp():
                sizes = op.sizes.data if op.sizes else ()
                options = op.options.data if op.options else ""
                return LibraryCall(op.function.data, args, sizes, options, results, origin(op))
            case CollectiveOp():
                return LibraryCall(op.function, args, (), op.options, results, origin(op))
            case OpaqueOp():
                return OperatorCall(
                    function=op.operator.data,
                    args=args,
                    sizes=op.sizes.data if op.sizes else (),
                    options=op.arguments.data,
                    results=results,
                    origin=origin(op),
                    unpacks=op.unpacks is not None,
                    into=tuple(op.ties),
                    is_fence=op.fence is not None,
                )
            case cuda.LaunchOp():
                return Launch(
                    kernel=self._kernel(op.func, op.first_size),
                    args=args,
                    blocks=op.blocks.data,
                    sizes=op.sizes.data if op.sizes else (),
                    written=tuple(self._slots[value] for value in op.written),
                    batch=tuple(entry.constants for entry in op.batch.data) if op.batch else (),
                )
        raise IRError.at(op, "the host cannot run this op")

    def _kernel(self, func: gpu.FuncOp, first_size: int) -> Kernel:
        name, scheduler = func.sym_name.data, func.attributes.get(cuda.SCHEDULER)
        if name not in self._kernels:
            sizes = func.body.block.args[first_size:]
            self._kernels[name] = Kernel(
                name=name,
                scheduler=scheduler.data if isinstance(scheduler, StringAttr) else "user",
                source=print_source(func),
                config=cuda.KernelConfig.of(func),
                size_types=tuple(type_name(cuda.value_type(size)) for size in sizes),
                tensor_maps=tensor_maps_of(func, first_size),
                origins=tuple(map(origin, func.walk())),
                checks=tuple(origin(op) for op in func.walk() if isinstance(op, cuda.CheckIndexOp)),
                ir=self._ir,
            )
        return self._kernels[name]


def _with_releases(steps: Sequence[Step], outputs: Sequence[int]) -> list[Step]:
    """Each value goes after its last use, an input too: a backward graph owns what was saved."""
    last_use = {
        slot: position
        for position, step in enumerate(steps)
        for slots in slots_of(step)
        for slot in slots
    }
    dying: dict[int, list[int]] = {}
    for slot in last_use.keys() - set(outputs):
        dying.setdefault(last_use[slot], []).append(slot)
    released: list[Step] = []
    for position, step in enumerate(steps):
        released.append(step)
        if position in dying and position < len(steps) - 1:
            released.append(Release(tuple(sorted(dying[position]))))
    return released
