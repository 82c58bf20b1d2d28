"""Compiles a region and runs it. After a fault of the compiler, it runs in ATen."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from threading import Event
from typing import Any

import torch

from fuser.dialects.common.tensor import ALIGNMENT
from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.host import assert_layout, with_plain_memory, with_strides
from fuser.frontend.torch_backend.nodes import hint, is_static, value_of
from fuser.frontend.torch_backend.regions import Region
from fuser.frontend.torch_backend.repro import write_repro
from fuser.runtime import workers
from fuser.runtime.common.diagnostics import InternalError
from fuser.runtime.common.python_source import Source, integer, listed
from fuser.runtime.common.signature import InputError
from fuser.runtime.compile import binaries
from fuser.runtime.explain.explanation import Explanation
from fuser.runtime.program import Program

Run = Callable[[Sequence[Any]], Sequence[torch.Tensor]]


class Runner:
    """Serves all the regions that have the same key."""

    def __init__(self, region: Region, strict: bool) -> None:
        self.run: Run = self._run_first
        self.failure: str | None = None
        self._region, self._strict, self._device = region, strict, region.device
        self._program: Program
        self._compiled: Event | None = None
        try:
            definition = aten.translate(region.inputs, region.nodes, region.outputs)
            self._program = definition._program()
            self._compile_ahead()
        except Exception as error:
            self._fail(error)

    def use_aten(self) -> None:
        module = self._region.module()
        values = map(value_of, self._region.outputs)
        layouts = [value.stride() if is_static(value) else None for value in values]

        def run(inputs: Sequence[Any]) -> list[torch.Tensor]:
            results = zip(module.forward(*inputs), layouts)
            return [with_strides(each, strides) if strides else each for each, strides in results]

        self.run = run

    def explain(self) -> Explanation | None:
        """For the inputs that were traced, unless their sizes depend on data."""
        if self._compiled:
            self._compiled.wait()
        examples = example_inputs(self._region)
        return None if examples is None else Explanation(self._program, examples, self._device)

    def _compile_ahead(self) -> None:
        """Starts the passes now, so that all of a graph's regions compile side by side."""
        if (examples := example_inputs(self._region)) is None:
            return
        self._compiled = workers.compile_ahead(self._program, examples, self._device)
        if not self._compiled:
            plan, _ = self._program.plan(examples, self._device)
            if self._device.type == "cuda":
                binaries.request(self._program.lines.plan(plan).kernels, plan.device_spec.arch)
                plan.ir.keep_only_text()

    def _run_first(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        if self._compiled:
            self._compiled.wait()
        results = self._run_any(inputs := list(map(with_plain_memory, inputs)))
        if self.failure is None:
            self.run = self._run_any
            values = map(value_of, self._region.inputs)
            if all(is_static(value) and not value.is_complex() for value in values):
                bound = self._program.prepare(inputs, self._device)
                self.run = _guarded(inputs, bound.run, self._run_any)
        return results

    def _run_any(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        try:
            bound = self._program.prepare(inputs, self._device)
        except InputError:
            if all(with_plain_memory(each) is each for each in inputs):
                raise
            return self._run_any(list(map(with_plain_memory, inputs)))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self._fail(error)
            return self.run(inputs)
        return bound.run(inputs)

    def _fail(self, error: Exception) -> None:
        self.failure = f"{type(error).__name__}: {error}"
        message = f"fuser failed on a region. {self.failure}\n{write_repro(self._region)}"
        if self._strict:
            raise InternalError(message) from error
        warnings.warn(f"{message}\nThe region runs in ATen.", RuntimeWarning, stacklevel=1)
        self.use_aten()


def example_inputs(region: Region) -> list[Any] | None:
    """Meta tensors and numbers like the region's inputs. None if some depend on data."""
    examples: list[Any] = []
    for value in map(value_of, region.inputs):
        if not isinstance(value, torch.Tensor):
            examples.append(hint(value))
            continue
        sizes, strides = [*map(hint, value.shape)], [*map(hint, value.stride())]
        if None in (*sizes, *strides, offset := hint(value.storage_offset())):
            return None
        if value.device != region.device:  # a CPU scalar that goes along
            examples.append(torch.zeros(sizes, dtype=value.dtype, device="cpu"))
        else:
            example = torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
            examples.append(example.as_strided(sizes, strides, offset))
    return None if any(example is None for example in examples) else examples


def _guarded(examples: Sequence[torch.Tensor], fast: Run, general: Run) -> Run:
    """Calls `fast` for tensors that are laid out like `examples`, which is quicker to check than a
    signature is to build. Dynamo's guards cover neither alignment nor what ATen returns."""
    if any(example.data_ptr() % ALIGNMENT for example in examples):
        return general
    source = Source()
    names = [f"a{position}" for position in range(len(examples))]
    check = source.constant("check", assert_layout)
    fallback = f"return {source.constant('general', general)}(inputs)"
    with source.block("def run(inputs)"):
        if names:
            source.line(f"{listed(names)} = inputs")
            with source.block("try"):
                for name, example in zip(names, examples):
                    sizes = listed(map(integer, example.shape))
                    strides = listed(map(integer, example.stride()))
                    source.line(f"{check}({name}, {sizes}, {strides})")
            source.line(f"except AssertionError: {fallback}")
            addresses = " | ".join(f"{name}.data_ptr()" for name in names)
            source.line(f"if ({addresses}) % {ALIGNMENT}: {fallback}")
        source.line(f"return {source.constant('fast', fast)}(inputs)")
    return source.compile("run")
