"""Gets the graphs of a model, and leaves the model as it was."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from types import CodeType
from typing import Any

import torch
from torch import fx

from fuser.frontend.torch_backend.compiler import Compiler
from fuser.frontend.torch_backend.options import Options
from fuser.frontend.torch_backend.report.describing import GraphDescription
from fuser.frontend.torch_backend.report.meta_tensors import without_meta
from fuser.frontend.torch_backend.report.reports import GraphReport, Report
from fuser.frontend.torch_backend.report.undo import undoable
from fuser.frontend.torch_backend.runner import Boxed, Runner
from fuser.frontend.torch_backend.translation import Translated
from fuser.runtime.common import torch_private
from fuser.runtime.explain import Explanation


class _AllTraced(Exception):
    """Ends the call before it has run anything."""


def report(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Report:
    """What `torch.compile(model, backend="fuser")` fuses, what it leaves to ATen and why, and the
    bytes that this saves. CPU and meta tensors get the kernels of an H100.

    A model without graph breaks is not run. Any other runs once in ATen, and then the tensors that
    its graphs wrote, a module's buffers and the random state are restored.
    """
    if not callable(model):
        raise TypeError(f"expected a module or a function, got {type(model).__name__}")
    model = torch_private.uncompiled(model)
    graphs: list[GraphReport] = []
    traced: set[CodeType] = set()

    def call() -> Any:
        return model(*inputs, **keywords)

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        is_whole = torch_private.code_being_traced() is call.__code__
        traced.add(torch_private.code_being_traced())
        part, examples = without_meta(module, examples)
        graphs.extend(_Reporter(part).describe(examples))
        if is_whole and not torch_private.ends_in_graph_break(module):
            return _stop
        return undoable(module.forward, restoring)

    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    with ExitStack() as restoring, torch.random.fork_rng(devices), suppress(_AllTraced):
        # Otherwise reports would use up Dynamo's limit on recompiles.
        restoring.callback(lambda: [*map(torch_private.forget_compiled, {call.__code__, *traced})])
        for buffer in model.buffers() if isinstance(model, torch.nn.Module) else ():
            restoring.callback(buffer.data.copy_, buffer.detach().clone())
        # `torch.tensor` makes a meta tensor behind the back of tracing.
        restoring.enter_context(torch_private.allowing_real_tensors())
        torch.compile(call, backend=backend, dynamic=False)()
    return Report(tuple(graphs))


def _stop(*args: Any) -> None:
    raise _AllTraced


class _Reporter(Compiler):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, Options(simulate=True))
        self._graphs: list[GraphReport] = []

    def describe(self, examples: Sequence[Any]) -> list[GraphReport]:
        self.compile(examples)
        if self.backward is not None and all(each.kind != "backward" for each in self._graphs):
            self.compile_graph(self.backward, "backward")
        return sorted(self._graphs, key=lambda graph: graph.kind == "body")

    def make_runner(
        self, module: fx.GraphModule, translated: Translated, device: torch.device, kind: str
    ) -> Boxed:
        description = GraphDescription(module.graph, translated, self.objection)
        runner = Runner(module, translated, device, strict=False)
        if (inputs := runner.example_inputs()) is None:
            self._graphs.append(description.without_sizes(kind))
        elif (plan := runner.plan(inputs)) is None or plan.has_fallbacks:
            self._graphs.append(description.of_failure(kind))
        else:
            explanation = Explanation(runner.program, inputs, device)
            self._graphs.append(description.of_plan(kind, explanation))
        return runner
