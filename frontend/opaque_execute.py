"""Makes `fd.execute` one op of the graph that Dynamo is tracing. Only Dynamo imports this module.

An op of torch's must declare what it writes, and must return new memory. Which inputs a definition
overwrites, and which outputs are views, follows from the call's plan. So Dynamo records `_call` as
it is, and AOTAutograd traces it into the op and those views.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fuser.frontend.inputs import Inputs, flatten
from fuser.frontend.modes import DEFINITIONS
from fuser.frontend.traced_plans import TracedPlan
from fuser.runtime.common.copies import exact_copy
from fuser.runtime.common.devices import DeviceLike, parse_device
from fuser.runtime.common.facade import state_of
from fuser.runtime.common.torch_private import storage_key
from fuser.runtime.launch.written_inputs import require_writable
from fuser.runtime.program import Program

_compiler: Any = torch.compiler  # Its decorators have no annotations.
_library = torch.library.Library("fuser", "FRAGMENT")  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _Site:
    """What the op knows of its call, besides the values of the inputs."""

    definition: int
    """Its `id`. Dynamo drops a graph when a definition that it calls is freed."""
    device: torch.device | None
    groups: tuple[int, ...]
    """For each input, which of the op's three lists it is in."""
    results: tuple[int, ...]
    """The positions of the outputs that the op returns."""

    def inputs(self, *lists: Sequence[Any]) -> list[Any]:
        remaining = [*map(iter, lists)]
        return [next(remaining[group]) for group in self.groups]


_READ, _WRITTEN, _SCALAR = range(3)
_sites: dict[str, _Site] = {}


def execute(definition: Any, inputs: Inputs, device: DeviceLike, **keywords: Any) -> list[Tensor]:
    """Dynamo traces this. It guards on the definition's identity, and on its not growing."""
    values = flatten(inputs)
    identity, version = id(definition), guard_scalar(state_of(definition).graph.version)
    is_plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in values if torch.is_tensor(x))
    if any(keywords.values()) or not is_plain or _is_sharded(identity, version):
        return _outside_the_graph(definition, values, device, keywords)  # type: ignore[no-any-return]
    return list(_call(identity, device, *values))


@_compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_sharded(identity: int, version: int) -> bool:
    return _program_of(identity).is_sharded_for(())


@_compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(definition: Any, values: Any, device: DeviceLike, keywords: Any) -> Any:
    return definition.execute(values, device=device, **keywords)


@_compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(identity: int, device: DeviceLike, *inputs: Any) -> tuple[Tensor, ...]:
    place, program = None if device is None else parse_device(device), _program_of(identity)
    plan = TracedPlan(program, inputs, place)
    groups = [_READ if isinstance(x, Tensor) else _SCALAR for x in inputs]
    for position in plan.written:
        require_writable(inputs[position])
        groups[position] = _WRITTEN
    lists = ([x for x, own in zip(inputs, groups) if own == group] for group in range(3))
    site = _Site(identity, place, tuple(groups), plan.new_outputs)
    op = _operator(len(site.results), bool(plan.written), _draws(program))
    with torch.no_grad():
        results = op(_name(site), *lists)
    return plan.outputs(inputs, [results] if isinstance(results, Tensor) else results or ())


def _program_of(identity: int) -> Program:
    return state_of(state_of(DEFINITIONS[identity]).automatic()).program()


def _draws(program: Program) -> bool:
    return "philox_state" in program.text


@cache
def _name(site: _Site) -> str:
    """It is random, so that a graph which was saved can never reach another process's site."""
    _sites[name := secrets.token_hex(8)] = site
    return name


@cache
def _operator(count: int, writes: bool, draws: bool) -> Callable[..., Any]:
    """torch cannot trace an op that writes and returns a list, so each count has its own."""
    name = f"execute{count}{'_writing' * writes}{'_drawing' * draws}"
    written = "Tensor(a!)[]" if writes else "Tensor[]"
    arguments = f"str site, Tensor[] read, {written} written, Scalar[] scalars"
    tags = [torch.Tag.needs_exact_strides, *[torch.Tag.nondeterministic_seeded] * draws]
    _library.define(f"{name}({arguments}) -> ({', '.join(['Tensor'] * count)})", tags=tags)  # type: ignore[no-untyped-call]
    _library.impl(name, _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"fuser::{name}", _run_fake, lib=_library)
    op: Callable[..., Any] = getattr(torch.ops.fuser, name).default
    return op


def _run(name: str, *lists: Sequence[Any]) -> Any:
    site = _sites[name]
    with torch.no_grad():
        outputs = DEFINITIONS[site.definition].execute(site.inputs(*lists), device=site.device)
    results: dict[int, Tensor] = {}
    for result in map(outputs.__getitem__, site.results):
        # Two outputs may be views of one tensor that is no output itself.
        own = exact_copy(result) if storage_key(result) in results else result
        results[storage_key(own)] = own
    return _as_returned([*results.values()])


def _run_fake(name: str, *lists: Sequence[Any]) -> Any:
    site = _sites[name]
    plan = TracedPlan(_program_of(site.definition), site.inputs(*lists), site.device)
    return _as_returned([*map(plan.allocate, site.results)])


def _as_returned(results: Sequence[Tensor]) -> Any:
    return tuple(results) if len(results) > 1 else next(iter(results), None)
