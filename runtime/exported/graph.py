"""Runs one graph of an exported model, with a plan from the file wherever one fits."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import torch

from fuser.dialects.common.tensor import Passing, Tensor
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.text import parse_module
from fuser.runtime.common.counters import COUNTERS
from fuser.runtime.common.devices import ClusterTooLarge, device_spec_for, parse_device
from fuser.runtime.common.diagnostics import trace
from fuser.runtime.common.encoding import decode, encode
from fuser.runtime.common.files import SavedFileError
from fuser.runtime.common.ir_lock import garbage_collector_paused, working_on_ir
from fuser.runtime.common.signature import measure, misalignment, require_memory
from fuser.runtime.compile.nvrtc import Binary
from fuser.runtime.compile.plan import Guards, OperatorCall, Plan, plan_from_json, plan_to_json
from fuser.runtime.exported.manifest import Graph
from fuser.runtime.exported.permissions import Permissions, operators_of
from fuser.runtime.exported.weights import spans_meet
from fuser.runtime.launch.dispatch import Matcher, Signature, match_function, signature_function
from fuser.runtime.launch.executable import BoundPlan, Executable
from fuser.runtime.launch.overlap import InputsOverlap
from fuser.runtime.launch.written_inputs import written_inputs
from fuser.runtime.library.layouts import conform, in_declared_layouts

if TYPE_CHECKING:
    from fuser.runtime.program import Program

_MAX_SIGNATURES = 4096


@dataclass(frozen=True)
class _Head:
    """The first line of a stored plan, which is enough to tell whether the plan fits a call."""

    declared: tuple[Tensor, ...]
    """The graph's own input types, so that a call need not parse its IR."""
    device_spec: DeviceSpec
    guards: Guards


def plan_to_bytes(declared: Sequence[Tensor], plan: Plan, binaries: Mapping[str, Binary]) -> bytes:
    head = encode(_Head(tuple(declared), plan.device_spec, plan.guards), _Head)
    compiled = {name: encode(each, Binary) for name, each in binaries.items()}
    return "\n".join(map(json.dumps, (head, [plan_to_json(plan), compiled]))).encode()


class _StoredPlan:
    """A file may have dozens, so each is decoded only as far as calls need it."""

    def __init__(self, data: bytes, path: object, permissions: Permissions) -> None:
        self._head, _, self._body = data.partition(b"\n")
        self._path, self._permissions = path, permissions

    @cached_property
    def head(self) -> _Head:
        with reading(self._path):
            return decode(json.loads(self._head), _Head)

    @cached_property
    def match(self) -> Matcher:
        return match_function(self.head.guards.inputs, self.head.guards.conditions)

    @cached_property
    def executable(self) -> Executable:
        with reading(self._path):
            data, compiled = json.loads(self._body)
            plan = plan_from_json(data)
            if plan.guards != self.head.guards:
                raise ValueError("a plan has other guards than its first line")
            binaries = {name: decode(each, Binary) for name, each in compiled.items()}
        calls = (step for step in plan.steps if isinstance(step, OperatorCall))
        self._permissions.require({call.function for call in calls})
        return Executable(plan, binaries or None)


@contextmanager
def reading(path: object) -> Iterator[None]:
    """For contents that have the right checksum, and may still make no sense."""
    try:
        yield
    except SavedFileError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise SavedFileError(f"{path} has bad contents: {error}") from None


class LoadedGraph:
    def __init__(
        self,
        graph: Graph,
        constants: Sequence[Any],
        plans: Sequence[bytes],
        path: object,
        permissions: Permissions,
    ) -> None:
        permissions.require(graph.operators)
        self._graph, self._constants = graph, constants
        self._path, self._permissions = path, permissions
        self._device = parse_device(graph.device)
        self._plans = [_StoredPlan(data, path, permissions) for data in plans]
        self._declared = self._plans[0].head.declared if plans else self._program.inputs
        self._parameters = self._declared[: len(self._declared) - len(constants)]
        self._signature: Signature = signature_function(self._parameters, trusts_inputs=True)
        self._bound: dict[Hashable, BoundPlan] = {}

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        """The caller has checked the classes, dtypes, devices and sizes of `args`."""
        if bound := self._bound.get(self._signature(args, None)):
            COUNTERS.signature_hits += 1
            return bound.run([*args, *self._constants])
        require_memory(self._parameters, args)
        laid_out = self._laid_out(args)
        inputs, key = [*laid_out, *self._constants], self._signature(laid_out, None)
        if (bound := self._bound.get(key)) is None:
            with garbage_collector_paused():
                bound = self._bind(inputs)
            if len(self._bound) >= _MAX_SIGNATURES:
                self._bound = {}
            if key is not None:
                self._bound[key] = bound
        return _run_on_copies(bound, inputs, [*args, *self._constants])

    def _laid_out(self, args: Sequence[Any]) -> list[Any]:
        """The plans are for aligned tensors with the traced strides. Others are copied."""
        laid_out = in_declared_layouts(self._parameters, args)
        for position, (kind, value) in enumerate(zip(self._parameters, laid_out)):
            if kind.passing is Passing.MEMORY and value.numel() and misalignment(value):
                laid_out[position] = conform(value, value.shape, value.stride(), value.dtype, "")
        return laid_out

    def _bind(self, inputs: Sequence[Any]) -> BoundPlan:
        measures, device_spec = measure(self._declared, inputs), device_spec_for(self._device)
        for plan in self._plans:
            if plan.head.device_spec == device_spec and (found := plan.match(measures)) is not None:
                with suppress(ClusterTooLarge):  # on part of a GPU, which needs its own plan
                    bound = BoundPlan(plan.executable, found, self._device, refuses_overlap=True)
                    COUNTERS.plan_hits += 1
                    return bound
        trace(f"{self._path} has no plan for this device and these sizes")
        return self._program.prepare(inputs, self._device)

    @cached_property
    def _program(self) -> Program:
        from fuser.runtime.program import Options, Program

        with reading(self._path), working_on_ir():
            module = parse_module(self._graph.ir, "<exported graph>")
            self._permissions.require(operators_of(module))
            return Program(module, Options(matmul=self._graph.matmul), refuses_overlap=True)


def _run_on_copies(bound: BoundPlan, inputs: Sequence[Any], originals: Sequence[Any]) -> list[Any]:
    """Some of the `inputs` may be copies, in which the plan's own guard sees no overlap."""
    copied = {n for n, (a, b) in enumerate(zip(inputs, originals)) if a is not b}
    written = written_inputs(bound.plan) if copied else []
    tensors = [n for n, kind in enumerate(bound.plan.inputs) if kind.passing is Passing.MEMORY]
    for a, b in product(written, tensors):
        if a != b and copied & {a, b} and spans_meet(originals[a], originals[b]):
            raise InputsOverlap("an input that is updated overlaps another input")
    results = bound.run(inputs)
    for position in copied.intersection(written):
        originals[position].copy_(inputs[position])
        torch.autograd.graph.increment_version(originals[position])
    return results
