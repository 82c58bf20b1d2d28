"""Takes a graph from Dynamo through AOTAutograd, and compiles the ATen graphs that come out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.cuda_graphs import with_cuda_graphs
from fuser.frontend.torch_backend.host import Boxed, HostWriter
from fuser.frontend.torch_backend.nodes import is_item, kind_of
from fuser.frontend.torch_backend.options import Options
from fuser.frontend.torch_backend.partition import partition
from fuser.frontend.torch_backend.regions import Region, Split, split
from fuser.frontend.torch_backend.runner import Runner
from fuser.runtime.diagnostics import traced
from fuser.runtime.ir_lock import working_on_ir


class Compiler:
    """For one graph from Dynamo."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self._module, self._options = module, options
        self._device_type = "cuda" if _uses_cuda(module) or not options.simulate else "cpu"
        self._objections: dict[Hashable, str | None] = {}

    def compile(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        if not self._options.simulate and not _uses_cuda(self._module):
            return self._module.forward
        backend = aot_autograd(
            fw_compiler=partial(self._compile_graph, kind="forward"),
            bw_compiler=partial(self._compile_graph, kind="backward"),
            inference_compiler=self._compile_inference,
            partition_fn=self.partition,
            decompositions=aten.decompositions(),
            keep_inference_input_mutations=True,
        )
        # We overwrite no saved tensor, so a backward pass may always keep its graph.
        with functorch_config.patch(donated_buffer=False):
            return backend(self._module, inputs)

    def objection(self, node: fx.Node) -> str | None:
        """Why `node` stays with ATen, if it does."""
        if is_item(node):
            return self.objection(node.all_input_nodes[0])
        # Asking means translating the node, and a model's layers repeat the same few.
        key = node.target, kind_of(node), repr(fx.map_arg((node.args, node.kwargs), kind_of))
        if key not in self._objections:
            reason = aten.objection(node)
            if reason is None and (place := aten.device_of(node).type) != self._device_type:
                reason = f"its result is on the {place} device"
            self._objections[key] = reason
        return self._objections[key]

    def partition(
        self, joint: fx.GraphModule, inputs: Any, **settings: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        with traced("partitioning the joint graph"):
            return partition(joint, inputs, self._is_fusible, **settings)

    def write_host(self, module: fx.GraphModule, kind: str) -> Boxed:
        steps, runners = self.compile_regions(module)
        run = HostWriter(module, steps, runners).compile()
        if self._options.cuda_graphs:
            return with_cuda_graphs(run, steps.flow, is_backward=kind == "backward")
        return run

    def compile_regions(self, module: fx.GraphModule) -> tuple[Split, dict[Region, Runner]]:
        steps = split(module.graph, self._is_fusible)
        distinct: dict[Hashable, Runner] = {}
        runners: dict[Region, Runner] = {}
        for region in steps.regions:
            if (key := region.key()) not in distinct:
                distinct[key] = Runner(region, self._options.strict)
            runners[region] = distinct[key]
        return steps, runners

    def _compile_graph(self, module: fx.GraphModule, inputs: Sequence[Any], kind: str) -> Boxed:
        with traced(f"the {kind} graph"), unset_fake_temporarily(), working_on_ir():
            run = self.write_host(module, kind)
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _compile_inference(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Boxed:
        aten.share_random_keys(module.graph)
        return self._compile_graph(module, inputs, "inference")

    def _is_fusible(self, node: fx.Node) -> bool:
        return self.objection(node) is None


def _uses_cuda(module: fx.GraphModule) -> bool:
    examples = (node.meta.get("example_value", node.meta.get("val")) for node in module.graph.nodes)
    return any(isinstance(v, torch.Tensor) and v.is_cuda for v in tree_leaves(list(examples)))
