"""Takes a graph from Dynamo through AOTAutograd, and compiles the ATen graphs that come out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch import config as functorch_config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves

from fuser.frontend.torch_backend import aten, unused_outputs
from fuser.frontend.torch_backend.cse import merge_equal_nodes
from fuser.frontend.torch_backend.cuda_graphs import with_cuda_graphs
from fuser.frontend.torch_backend.host import Boxed, HostWriter
from fuser.frontend.torch_backend.options import Options
from fuser.frontend.torch_backend.partition import partition
from fuser.frontend.torch_backend.regions import Region, Split, split
from fuser.frontend.torch_backend.runner import Runner
from fuser.runtime import workers
from fuser.runtime.common.diagnostics import traced
from fuser.runtime.common.ir_lock import garbage_collector_paused

# Tracing a graph of this many nodes takes about as long as a worker takes to start.
_LARGE_GRAPH = 50
_AOT_SETTINGS = {
    "cse": False,  # we have merged equal nodes by then
    "donated_buffer": False,  # we overwrite no saved tensor, so backward may always keep its graph
    "recompute_views": True,  # a saved weight then keeps its version counter, and views fold
}
_hidden_from_dynamo: Callable[[Any], Any] = torch.compiler.disable


class Compiler:
    """For one graph from Dynamo."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self.backward: fx.GraphModule | None = None
        self._module, self._options = module, options
        examples = [n.meta.get("example_value", n.meta.get("val")) for n in module.graph.nodes]
        self._examples = [each for each in tree_leaves(examples) if isinstance(each, torch.Tensor)]
        self._device_type = "cuda" if any(each.is_cuda for each in self._examples) else "cpu"
        self._runners: dict[Hashable, Runner] = {}

    def compile(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        if self._device_type == "cpu" and not self._options.simulate:
            return self._module.forward
        if any(isinstance(each, list | tuple | dict) for each in inputs):  # from compiled autograd
            return flatten_graph_inputs(self._module, inputs, self._trace)
        return self._trace(self._module, inputs)

    def objection(self, node: fx.Node) -> str | None:
        """Why `node` stays with ATen, if it does."""
        try:
            reason = aten.objection(node)
        except Exception:  # the node's region will fail alike, and report it with a repro
            reason = None
        if reason is None and (place := aten.device_of(node).type) != self._device_type:
            return f"its result is on the {place} device"
        return reason

    def write_host(self, module: fx.GraphModule, kind: str) -> Boxed:
        steps, runners = self.compile_regions(module)
        run = HostWriter(module, steps, runners).compile()
        if self._options.cuda_graphs:
            return with_cuda_graphs(run, steps.flow, is_backward=kind == "backward")
        return run

    def compile_regions(self, module: fx.GraphModule) -> tuple[Split, dict[Region, Runner]]:
        steps = split(module.graph, self._is_fusible)
        runners: dict[Region, Runner] = {}
        for region in steps.regions:
            if (key := region.key()) not in self._runners:
                self._runners[key] = Runner(region, self._options.strict)
            runners[region] = self._runners[key]
        return steps, runners

    def _trace(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if self._device_type == "cuda" and len(module.graph.nodes) >= _LARGE_GRAPH:
            workers.start()
        # By this count DDP's graph splitter knows that our first call will return fake tensors.
        counters["aot_autograd"]["total"] += 1
        with functorch_config.patch(_AOT_SETTINGS), garbage_collector_paused():
            run = aot_module_simplified(
                module,
                inputs,
                fw_compiler=lambda graph, _: _boxed(self._compile_graph(graph, "forward")),
                bw_compiler=self._compile_backward,
                inference_compiler=self._compile_inference,
                partition_fn=self._partition,
                decompositions=aten.decompositions(),
                keep_inference_input_mutations=True,
            )
        if backward := self.backward:
            can_omit = unused_outputs.can_omit_gradients(backward.graph, self._examples)
            run = unused_outputs.omitting_gradients(run) if can_omit else run
            if workers.are_ready():  # they can work on backward while forward runs
                omitted = unused_outputs.likely_omitted(backward.graph) if can_omit else []
                with _compiling("backward"):
                    self.compile_regions(unused_outputs.with_zero_gradients(backward, omitted))
        hidden: Callable[..., Any] = _hidden_from_dynamo(run)
        return hidden

    def _partition(
        self, joint: fx.GraphModule, inputs: Any, **settings: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        _prepare(joint.graph)
        with traced("partitioning the joint graph"):
            forward, self.backward = partition(joint, inputs, self._is_fusible, **settings)
        return forward, self.backward

    def _compile_inference(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        _prepare(gm.graph)
        return _boxed(self._compile_graph(gm, "inference"))

    def _compile_backward(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        compile_graph = partial(self._compile_graph, kind="backward")
        run = unused_outputs.for_given_gradients(gm, compile_graph)
        return _boxed(_hidden_from_dynamo(run))

    def _compile_graph(self, module: fx.GraphModule, kind: str) -> Boxed:
        with _compiling(kind):
            return self.write_host(module, kind)

    def _is_fusible(self, node: fx.Node) -> bool:
        return self.objection(node) is None


@contextmanager
def _compiling(kind: str) -> Iterator[None]:
    with traced(f"the {kind} graph"), unset_fake_temporarily(), garbage_collector_paused():
        yield


def _prepare(graph: fx.Graph) -> None:
    aten.share_random_keys(graph)
    merge_equal_nodes(graph)


def _boxed(run: Boxed) -> Boxed:
    run._boxed_call = True  # type: ignore[attr-defined]
    return run
