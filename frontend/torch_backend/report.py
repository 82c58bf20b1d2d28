"""`fuser.report`: what the backend makes of a model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._ops import HigherOrderOperator, OpOverload

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.compiler import Compiler
from fuser.frontend.torch_backend.dataflow import Dataflow, Role
from fuser.frontend.torch_backend.host import Boxed, HostWriter
from fuser.frontend.torch_backend.nodes import bytes_of, is_item, is_mutation, op_name
from fuser.frontend.torch_backend.options import Options
from fuser.frontend.torch_backend.regions import Region
from fuser.frontend.torch_backend.runner import Runner
from fuser.runtime.explain.explanation import Explanation
from fuser.runtime.explain.wording import size

_GATHERING_OP = re.compile(r"(embedding|gather|index|index_select|take)$")
_LIBRARY_OP = re.compile(r"^aten\.\w*(mm$|mv$|convolution|attention)")


@dataclass(frozen=True)
class RegionReport:
    count: int
    """How often the graph runs it. The other figures are for one run."""
    ops: tuple[str, ...]
    kernels: tuple[str, ...]
    """Their schedulers. Empty if sizes depend on data, since then nothing is compiled ahead."""
    unfused_bytes: int
    fused_bytes: int


@dataclass(frozen=True)
class AtenReport:
    count: int
    op: str
    reason: str


@dataclass(frozen=True)
class GraphReport:
    kind: str
    """One of forward, backward and inference."""
    regions: tuple[RegionReport, ...]
    left_to_aten: tuple[AtenReport, ...]

    @property
    def bytes_saved(self) -> int:
        return sum(each.count * (each.unfused_bytes - each.fused_bytes) for each in self.regions)

    def __str__(self) -> str:
        ops = sum(each.count * len(each.ops) for each in self.regions)
        kernels = sum(each.count * len(each.kernels) for each in self.regions)
        calls = sum(each.count for each in self.left_to_aten)
        lines = [
            f"{self.kind} graph: {_counted(ops, 'op')} fused into {_counted(kernels, 'kernel')}, "
            f"{calls} left to ATen, {size(self.bytes_saved)} of memory traffic saved"
        ]
        for region in self.regions:
            names = Counter(name.removeprefix("aten.") for name in region.ops)
            listing = ", ".join(f"{name} x{n}" if n > 1 else name for name, n in names.items())
            traffic = f"{size(region.unfused_bytes)} -> {size(region.fused_bytes)}"
            made = " + ".join(region.kernels) or "compiled at its first run"
            lines.append(f"  fused {region.count:3} x {made} ({traffic}): {listing}")
        lines += (
            f"  ATen  {each.count:3} x {each.op}: {each.reason}" for each in self.left_to_aten
        )
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class Report:
    graphs: tuple[GraphReport, ...]

    @property
    def bytes_saved(self) -> int:
        return sum(graph.bytes_saved for graph in self.graphs)

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.graphs)) or "Dynamo captured no graph"


def report(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Report:
    """What `torch.compile(model, backend="fuser")` fuses, what it leaves to ATen and why, and the
    bytes that this saves. CPU tensors get the kernels of an H100.

    It calls the model once, in ATen, and then restores a module's buffers and the random state.
    """
    if not callable(model):
        raise TypeError(f"expected a module or a function, got {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)
    graphs: list[GraphReport] = []
    traced: set[CodeType] = set()

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        traced.add(InstructionTranslator.current_tx().f_code)
        return _Reporter(module, graphs).compile(examples)

    buffers = model.buffers() if isinstance(model, torch.nn.Module) else ()
    saved = [(buffer, buffer.detach().clone()) for buffer in buffers]
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices):
            torch.compile(model, backend=backend, dynamic=False)(*inputs, **keywords)
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)
        for code in traced:  # or reports would use up Dynamo's limit on recompiles
            reset_code(code)
    return Report(tuple(graphs))


class _Reporter(Compiler):
    def __init__(self, module: fx.GraphModule, graphs: list[GraphReport]) -> None:
        super().__init__(module, Options(simulate=True))
        self._graphs = graphs

    def write_host(self, module: fx.GraphModule, kind: str) -> Boxed:
        split, runners = self.compile_regions(module)
        if kind != "backward":
            self._describe(kind, split.flow, runners)
        if kind == "forward" and self.backward is not None:  # which may never be called
            later, later_runners = self.compile_regions(self.backward)
            self._describe("backward", later.flow, later_runners)
        for runner in set(runners.values()):
            runner.use_aten()
        return HostWriter(module, split, runners).compile()

    def _describe(self, kind: str, flow: Dataflow, runners: dict[Region, Runner]) -> None:
        left = Counter(
            (op_name(node), self._reason(node))
            for node in flow.having(Role.CALL)
            if _does_work(node)
        )
        regions, examples = [], {runner: region for region, runner in runners.items()}
        for runner, count in Counter(runners.values()).items():
            ops = [node for node in examples[runner].nodes if _does_work(node)]
            if runner.failure:
                reason = f"the compiler failed: {runner.failure.splitlines()[0]}"
                left.update([(op_name(node), reason) for node in ops] * count)
            else:
                regions.append(_region_report(examples[runner], ops, runner.explain(), count))
        calls = (AtenReport(count, *pair) for pair, count in left.most_common())
        self._graphs.append(GraphReport(kind, tuple(regions), tuple(calls)))

    def _reason(self, node: fx.Node) -> str:
        if is_mutation(node):
            return "it updates an input in place"
        if node.target is torch.ops.fuser.keys.default:
            return "it draws the seeds from torch's generator"
        if _LIBRARY_OP.search(op_name(node)):
            return "torch's library kernel is kept"
        return self.objection(node) or "the host does it"


def _does_work(node: fx.Node) -> bool:
    is_op = isinstance(node.target, OpOverload | HigherOrderOperator)
    is_size = node.target is torch.ops.aten.sym_size.int
    return is_op and not (is_size or is_item(node) or aten.is_view(node))


def _region_report(
    region: Region, ops: Sequence[fx.Node], explanation: Explanation | None, count: int
) -> RegionReport:
    unfused, names = sum(map(_bytes_alone, ops)), tuple(map(op_name, ops))
    if explanation is None:
        fused = sum(map(bytes_of, (*region.inputs, *region.outputs)))
        return RegionReport(count, names, (), unfused, fused)
    kernels = tuple(kernel.scheduler for kernel in explanation.kernels)
    return RegionReport(count, names, kernels, unfused, explanation.bytes_moved)


def _bytes_alone(node: fx.Node) -> int:
    """An op is taken to move each operand and result once, and to gather only what it returns."""
    written, read = bytes_of(node), [bytes_of(operand) for operand in node.all_input_nodes]
    if _GATHERING_OP.search(op_name(node)):
        read[0] = min(read[0], written)
    return written + sum(read)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
