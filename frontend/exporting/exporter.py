"""Takes a traced model through the backend of `torch.compile`, and writes what comes out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fuser.frontend.exporting.coverage import plans_for, require_declared_ranges
from fuser.frontend.exporting.tracing import NamedTensor, Traced, require_storable
from fuser.frontend.torch_backend.compiler import Compiler
from fuser.frontend.torch_backend.graphs.nodes import has_single_result, value_of
from fuser.frontend.torch_backend.options import Options
from fuser.frontend.torch_backend.runner import Boxed
from fuser.frontend.torch_backend.translation import Translated
from fuser.runtime.common import torch_private
from fuser.runtime.compile import binaries, compiler
from fuser.runtime.exported import archive
from fuser.runtime.exported.graph import plan_to_bytes
from fuser.runtime.exported.manifest import Body, Graph, Manifest, Operator, Weight
from fuser.runtime.exported.permissions import is_custom, only_computes, operators_of
from fuser.runtime.exported.weights import Storages
from fuser.runtime.planning.definition import Definition


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    path: archive.FilePath,
    dynamic_shapes: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    matmul: str = "auto",
) -> None:
    """Writes a module or a function, with its weights and kernels, as a file for `fuser.load`.

    `args`, `kwargs` and `dynamic_shapes` are those of `torch.export.export`, and each dynamic size
    needs a maximum. The model is traced for inference. It is not run, and it does not change.
    """
    if not callable(model):
        raise TypeError(f"expected a module or a function, got {type(model).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of example arguments, got {type(args).__name__}")
    options = compiler.Options(matmul=matmul)
    with torch.no_grad():
        traced = Traced(torch_private.uncompiled(model), args, kwargs or {}, dynamic_shapes)
        parts = _Translator(traced, options).translate()
    require_declared_ranges(traced.symbols)
    held = [each for part in parts for each in part.constants if isinstance(each, NamedTensor)]
    storages = Storages([each.tensor for each in held])
    devices = tuple(str(each.device) for each in storages.parts)
    manifest = Manifest(traced.interface(), devices, tuple(p.describe(storages) for p in parts))
    plans = [part.compile(traced) for part in parts]
    archive.write(path, archive.Contents(manifest, storages.parts, plans))


@dataclass(frozen=True)
class _Part:
    """The model's graph, or a graph that it calls."""

    definition: Definition
    operators: list[str]
    device: torch.device
    examples: Sequence[Any]
    constants: Sequence[NamedTensor | Body | Operator]

    def describe(self, storages: Storages) -> Graph:
        constants: list[Weight | Body | Operator] = [
            storages.describe(each.tensor, each.names) if isinstance(each, NamedTensor) else each
            for each in self.constants
        ]
        ir, matmul = self.definition.text, self.definition.options.matmul
        return Graph(ir, str(self.device), matmul, tuple(constants), tuple(self.operators))

    def compile(self, traced: Traced) -> list[bytes]:
        """The simulator needs no binaries."""
        constants = [each.tensor if isinstance(each, NamedTensor) else 0 for each in self.constants]
        plans = plans_for(self.definition, self.examples, constants, self.device, traced.symbols)
        stored = []
        for plan in plans:
            kernels = plan.kernels if self.device.type == "cuda" else []
            compiled = binaries.wait_for(kernels, plan.device_spec.arch)
            stored.append(plan_to_bytes(self.definition.inputs, plan, compiled))
        return stored


class _Translator(Compiler):
    """Collects the graphs that the backend would compile, each after those that it calls."""

    def __init__(self, traced: Traced, options: compiler.Options) -> None:
        super().__init__(traced.module, Options(strict=True, simulate=True))
        self._traced, self._compiler_options = traced, options
        self._parts: list[_Part] = []

    def translate(self) -> list[_Part]:
        self.compile(self._traced.examples)
        return self._parts

    def make_runner(
        self, module: fx.GraphModule, translated: Translated, device: torch.device, kind: str
    ) -> Boxed:
        examples = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
        constants = [*map(_as_constant, translated.constants)]
        if kind != "body":
            self._require_same_signature(module.graph)
            weights = self._traced.weights
            examples, constants = examples[: len(examples) - len(weights)], [*weights, *constants]
        operators = operators_of(translated.module)
        for name in (*operators, *(each.name for each in constants if isinstance(each, Operator))):
            if not only_computes(name) and not is_custom(name):
                raise ValueError(f"cannot export a model that calls {name}")
        definition = Definition(translated.module, self._compiler_options)
        self._parts.append(_Part(definition, operators, device, examples, constants))
        return _never_run

    def _as_function(self, body: fx.GraphModule) -> Any:
        is_single = has_single_result(body.graph)
        self.compile_graph(body, "body")
        return Body(len(self._parts) - 1, is_single)

    def _require_same_signature(self, graph: fx.Graph) -> None:
        """AOTAutograd leaves some mutations to a wrapper of its own, which a file cannot hold."""
        traced = self._traced.module.graph
        if len(graph.find_nodes(op="placeholder")) != len(traced.find_nodes(op="placeholder")):
            raise ValueError("cannot export a model that writes to weights which overlap")
        results = (torch_private.tree_leaves(each.output_node().args) for each in (graph, traced))
        if len({*map(len, results)}) != 1:
            raise ValueError(
                "cannot export a model that changes the sizes or strides of an argument or a weight"
            )


def _as_constant(value: object) -> NamedTensor | Body | Operator:
    if isinstance(value, Body):
        return value
    if isinstance(value, torch_private.OpOverload):
        return Operator(str(value))
    if isinstance(value, torch.Tensor):
        return NamedTensor(require_storable(value, "a constant"), [])
    raise ValueError(f"cannot export a model whose graph needs the Python object {value!r}")


def _never_run(args: list[Any]) -> Sequence[Any]:
    raise AssertionError("an export only traces its model")
