"""Takes a graph from Dynamo through AOTAutograd, and compiles the ATen graphs that come out."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from fuser.dialects.fusion.program import DonatedOp, entry_of
from fuser.frontend.torch_backend import aten, tracing_faults, unused_outputs, version_checks
from fuser.frontend.torch_backend.aten.random import drawing_as_eager
from fuser.frontend.torch_backend.cuda_graphs import with_cuda_graphs
from fuser.frontend.torch_backend.graphs import effects, streams, subgraphs
from fuser.frontend.torch_backend.graphs.cse import merge_equal_nodes
from fuser.frontend.torch_backend.graphs.nodes import has_single_result, op_name, tensors_of
from fuser.frontend.torch_backend.options import Options
from fuser.frontend.torch_backend.partition import partition
from fuser.frontend.torch_backend.runner import Boxed, Runner, in_aten, report_failure
from fuser.frontend.torch_backend.translation import Translated, translate
from fuser.runtime.common import torch_private
from fuser.runtime.common.diagnostics import traced
from fuser.runtime.common.ir_lock import garbage_collector_paused
from fuser.runtime.compile import workers
from fuser.runtime.launch.overlap import InputsOverlap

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
        self._examples = [x for x in torch_private.tree_leaves(examples) if torch.is_tensor(x)]
        self._device_type = "cuda" if any(each.is_cuda for each in self._examples) else "cpu"
        self._variants: unused_outputs.Variants | None = None
        self._version_checks: list[version_checks.VersionCheck] = []
        self._can_start_again = True
        self._faulty_rules: dict[object, str] = {}
        self._compile_part = cache(self._as_function)

    def compile(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        if self._device_type == "cpu" and not self._options.simulate:
            return self._module.forward
        if reason := tracing_faults.untraceable_update(self._module.graph):
            warnings.warn(f"fuser: a graph runs in ATen: {reason}.", RuntimeWarning, stacklevel=1)
            return self._module.forward
        tracing_faults.keep_layouts_of_updates(self._module)
        if any(isinstance(each, list | tuple | dict) for each in inputs):  # from compiled autograd
            self._can_start_again = False  # it empties those lists
            return torch_private.with_flat_inputs(self._module, inputs, self._trace)
        return self._trace(self._module, inputs)

    def objection(self, node: fx.Node) -> str | None:
        """Why `node` stays with ATen, if it does."""
        op = aten.producer_of(node)
        if op.target in self._faulty_rules:
            return self._faulty_rules[op.target]
        try:
            reason = aten.objection(node)
        except Exception as error:
            report_failure(f"the op {op_name(op)}", error, self._options.strict)
            return self._faulty_rules.setdefault(op.target, f"the compiler failed: {error!r}")
        if reason is None and (place := aten.device_of(node).type) != self._device_type:
            return f"its result is on the {place} device"
        return reason

    def compile_graph(self, module: fx.GraphModule, kind: str) -> Boxed:
        """`kind` is forward, backward or inference, or body for a part of another graph."""
        with (
            traced(f"the {kind} graph"),
            torch_private.unset_fake_temporarily(),
            garbage_collector_paused(),
        ):
            device = self._main_device(module.graph)
            effects.untype_tokens(module.graph)
            streams.unwrap_synchronization(module)
            if self._options.eager_random:
                effects.keep_draws_in_order(module.graph)
            has_streams = kind != "body" and streams.switch_streams(module.graph)
            subgraphs.compile_bodies(module, self._compile_part)
            subgraphs.outline_spans(module, device, self._is_fusible, self._compile_part)
            try:
                translated = translate(module, device, self._is_fusible, kind == "inference")
            except Exception as error:
                report_failure("a graph", error, self._options.strict)
                run = in_aten(module)
            else:
                if kind == "backward":  # Nothing else holds what forward saved.
                    translated.module.body.block.insert_op_before(
                        DonatedOp.of(), entry_of(translated.module)
                    )
                run = self.make_runner(module, translated, device, kind)
        if has_streams:
            run = _restoring_the_stream(run, device)
        if self._options.cuda_graphs and kind != "body":
            return with_cuda_graphs(run, module.graph, is_backward=kind == "backward")
        return run

    def make_runner(
        self, module: fx.GraphModule, translated: Translated, device: torch.device, kind: str
    ) -> Boxed:
        strict, matmul = self._options.strict, self._options.matmul
        refuses = self._can_start_again and kind in ("forward", "inference")
        runner = Runner(module, translated, device, strict, matmul, refuses_overlap=refuses)
        if self._options.autotune:
            runner.autotune()
        runner.compile_ahead()
        return runner

    def _trace(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if self._device_type == "cuda" and len(module.graph.nodes) >= _LARGE_GRAPH:
            workers.start()
        is_eager = self._options.eager_random
        with garbage_collector_paused(), drawing_as_eager(is_eager), aten.keeping_ops_whole():
            run = torch_private.trace_with_aot_autograd(
                module,
                inputs,
                _AOT_SETTINGS,
                fw_compiler=self._compile_forward,
                bw_compiler=self._compile_backward,
                inference_compiler=self._compile_inference,
                partition_fn=self._partition,
                decompositions=aten.decompositions(),
                keep_inference_input_mutations=True,
            )
        if backward := self.backward:
            can_omit = unused_outputs.can_omit_gradients(backward.graph, self._examples)
            run = unused_outputs.omitting_gradients(run) if can_omit else run
            run = version_checks.recording_versions(run, self._version_checks)
            if workers.are_ready():  # they can work on backward while forward runs
                omitted = unused_outputs.likely_omitted(backward.graph) if can_omit else []
                self._backward_variants(backward)(tuple(omitted))
        hidden: Callable[..., Any] = _hidden_from_dynamo(_eager_on_overlap(run, module))
        return hidden

    def _partition(
        self, joint: fx.GraphModule, inputs: Any, **settings: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        with traced("partitioning the joint graph"):
            parts = partition(joint, inputs, _prepare, self._is_fusible, **settings)
        forward, self.backward, self._version_checks = parts
        return forward, self.backward

    def _compile_forward(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        return torch_private.boxed(partial(self.compile_graph(gm, "forward")))

    def _compile_inference(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        _prepare(gm.graph)
        return torch_private.boxed(partial(self.compile_graph(gm, "inference")))

    def _compile_backward(self, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Boxed:
        run = unused_outputs.for_given_gradients(gm, self._backward_variants(gm))
        run = version_checks.checking_versions(run, gm.graph)
        return torch_private.boxed(_hidden_from_dynamo(run))

    def _backward_variants(self, backward: fx.GraphModule) -> unused_outputs.Variants:
        if self._variants is None:
            compile_graph = partial(self.compile_graph, kind="backward")
            self._variants = unused_outputs.variants(backward, compile_graph)
        return self._variants

    def _as_function(self, body: fx.GraphModule) -> Callable[..., Any]:
        """Takes its arguments one by one, and gives its results as the graph's own code would."""
        is_single = has_single_result(body.graph)
        run = self.compile_graph(body, "body")
        return lambda *args: run([*args])[0] if is_single else tuple(run([*args]))

    def _main_device(self, graph: fx.Graph) -> torch.device:
        places = Counter(x.device for node in graph.nodes for x in tensors_of(node))
        ours = (place for place, _ in places.most_common() if place.type == self._device_type)
        return next(ours, None) or next(
            (x.device for x in self._examples if x.device.type == self._device_type),
            torch.device("cpu"),
        )

    def _is_fusible(self, node: fx.Node) -> bool:
        return self.objection(node) is None


def _prepare(graph: fx.Graph) -> None:
    aten.share_random_keys(graph)
    merge_equal_nodes(graph)
    aten.save_less_for_pooling(graph)


def _eager_on_overlap(run: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """Tracing removes mutation for inputs that overlap as the examples did, and torch has no guard
    against more overlap. Dynamo's graph still has its ops in the program's own order."""

    def guarded(*args: Any) -> Any:
        try:
            return run(*args)
        except InputsOverlap as overlap:
            message = f"fuser: {overlap}, unlike when it was traced. Such calls run in ATen."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return module(*args)

    return guarded


def _restoring_the_stream(run: Boxed, device: torch.device) -> Boxed:
    """An error must not leave the caller on a stream that the graph entered."""

    def restoring(args: list[Any]) -> Sequence[Any]:
        stream = torch.accelerator.current_stream(device)
        try:
            return run(args)
        except BaseException:
            torch.accelerator.set_stream(stream)
            raise

    return restoring
