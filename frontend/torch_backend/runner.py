"""Compiles one ATen graph to a plan, and runs it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.tensor import Passing
from fuser.dialects.fusion.program import DonatedOp
from fuser.frontend.torch_backend.donations import make_private
from fuser.frontend.torch_backend.graphs.nodes import hint, value_of
from fuser.frontend.torch_backend.translation import Translated
from fuser.runtime.autotune.whole_graph import autotune_graph
from fuser.runtime.common.diagnostics import InternalError
from fuser.runtime.common.signature import InputError
from fuser.runtime.common.torch_private import below_autograd, tree_leaves
from fuser.runtime.compile import workers
from fuser.runtime.compile.plan import Plan
from fuser.runtime.launch.executable import BoundPlan
from fuser.runtime.launch.written_inputs import written_inputs
from fuser.runtime.library.layouts import in_declared_layouts
from fuser.runtime.program import Options, Program
from fuser.runtime.reference import reference

T = TypeVar("T")
Boxed = Callable[[list[Any]], Sequence[Any]]
"""Takes its arguments in a list and empties it, so that it can free each after its last use."""


def report_failure(what: str, error: Exception, strict: bool) -> None:
    message = f"fuser failed on {what}. {type(error).__name__}: {error}"
    if strict:
        raise InternalError(message) from error
    warnings.warn(f"{message}\nIt runs in ATen.", RuntimeWarning, stacklevel=1)


def in_aten(module: fx.GraphModule) -> Boxed:
    """Runs the graph node by node."""

    def run(args: list[Any]) -> Sequence[Any]:
        with torch.no_grad():
            results: list[Any] = tree_leaves(fx.Interpreter(module).boxed_run(args))
        return results

    return run


class Runner:
    def __init__(
        self,
        module: fx.GraphModule,
        translated: Translated,
        device: torch.device,
        strict: bool,
        matmul: str = "auto",
        refuses_overlap: bool = False,
    ) -> None:
        options = Options(matmul=matmul)
        self.program = Program(
            translated.module,
            options,
            recover=self._recover,
            is_boxed=True,
            refuses_overlap=refuses_overlap,
        )
        self.device = device
        self._module, self._constants, self._strict = module, translated.constants, strict
        self._examples = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
        self._has_failed = False
        donated = (op.overwritable for op in translated.module.ops if isinstance(op, DonatedOp))
        self._overwritable = {position for each in donated if each for position in each.data}
        self._last_plan: tuple[Plan | None, Collection[int]] = None, ()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        args += self._constants
        if (bound := self._prepare(args)) is None:
            del args[len(self._examples) :]
            return in_aten(self._module)(args)
        if self._overwritable:
            make_private(args, self._overwritten_by(bound.plan))
        # AOTAutograd has done the work of autograd, and counts the versions of inputs too.
        with below_autograd():
            return bound.run(args)

    def _overwritten_by(self, plan: Plan) -> Collection[int]:
        last, positions = self._last_plan
        if plan is not last:
            positions = self._overwritable.intersection(written_inputs(plan))
            self._last_plan = plan, positions
        return positions

    def autotune(self) -> None:
        """For the traced sizes, if there are any."""
        if (inputs := self.example_inputs()) is None:
            return
        try:
            autotune_graph(self.program, inputs, self.device)
        except Exception as error:
            if self._strict:
                raise
            message = f"fuser failed to autotune a graph. {type(error).__name__}: {error}"
            warnings.warn(f"{message}\nIt runs untuned.", RuntimeWarning, stacklevel=1)

    def compile_ahead(self) -> None:
        """For the traced sizes, if there are any. With workers, it goes on in the background."""
        if (inputs := self.example_inputs()) is None:
            return
        plan = partial(self.program.plan, inputs, self.device, for_gpu=self.device.type == "cuda")
        if workers.are_ready():
            # The first call meets any error again, and reports it.
            workers.in_background(_ignoring_errors(plan))
        else:
            self._surviving(plan)

    def plan(self, inputs: Sequence[Any]) -> Plan | None:
        """None if the compiler fails on the graph as a whole."""
        return self._surviving(lambda: self.program.plan(inputs, self.device)[0])

    def example_inputs(self) -> list[Any] | None:
        """Meta tensors and numbers like the inputs. None if some depend on data."""
        examples: list[Any] = []
        for declared, value in zip(self.program.inputs, (*self._examples, *self._constants)):
            if declared.passing is Passing.OBJECT:
                examples.append(0)
            elif declared.passing is Passing.HOST:
                examples.append(torch.zeros((), dtype=value.dtype, device="cpu"))
            else:
                examples.append(hint(value) if declared.passing is Passing.SCALAR else _meta(value))
        return None if any(example is None for example in examples) else examples

    def _prepare(self, args: list[Any]) -> BoundPlan | None:
        if self._has_failed:
            return None
        try:
            return self._surviving(lambda: self.program.prepare(args, self.device))
        except InputError:
            # A hook on saved tensors, or a loop's body, may give another layout than was traced.
            args[:] = in_declared_layouts(self.program.inputs, args)
        return self._surviving(lambda: self.program.prepare(args, self.device))

    def _surviving(self, compile_graph: Callable[[], T]) -> T | None:
        try:
            return compile_graph()
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if self._strict and isinstance(error, InternalError):
                raise
            report_failure("a graph", error, self._strict)
            self._has_failed = True
            return None

    def _recover(self, segment: ModuleOp, error: Exception) -> Callable[[list[Any]], Sequence[Any]]:
        report_failure("a segment", error, self._strict)
        return lambda inputs: reference.evaluate(segment, inputs, self.device)


def _ignoring_errors(function: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        with suppress(Exception):
            function()

    return run


def _meta(value: torch.Tensor) -> torch.Tensor | None:
    sizes, strides = [*map(hint, value.shape)], [*map(hint, value.stride())]
    if None in (*sizes, *strides, offset := hint(value.storage_offset())):
        return None
    example = torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
    return example.as_strided(sizes, strides, offset) if offset else example
