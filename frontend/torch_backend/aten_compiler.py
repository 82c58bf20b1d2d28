"""Compiles the ATen graphs that AOTAutograd has made of one graph from Dynamo."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from fuser.dialects.fusion.products import AllowTf32Op
from fuser.dialects.fusion.program import DonatedOp, entry_of
from fuser.frontend.torch_backend import aten, donations, unused_outputs, version_checks
from fuser.frontend.torch_backend.autograd_nodes import Observer, observed
from fuser.frontend.torch_backend.cuda_graphs import with_cuda_graphs
from fuser.frontend.torch_backend.graphs import effects, streams, subgraphs
from fuser.frontend.torch_backend.graphs.nodes import has_single_result, op_name, tensors_of
from fuser.frontend.torch_backend.options import Options
from fuser.frontend.torch_backend.runner import Boxed, Runner, in_aten, report_failure
from fuser.frontend.torch_backend.translation import Translated, translate
from fuser.frontend.torch_backend.version_checks import VersionCheck
from fuser.runtime.cache import bundles
from fuser.runtime.cache.plan_cache import PlanCache
from fuser.runtime.common import torch_caches, torch_private
from fuser.runtime.common.devices import allows_tf32
from fuser.runtime.common.diagnostics import traced
from fuser.runtime.common.ir_lock import garbage_collector_paused
from fuser.runtime.compile import disk_cache

hidden_from_dynamo: Callable[[Any], Any] = torch.compiler.disable


class AtenCompiler:
    def __init__(
        self,
        options: Options,
        home: torch.device,
        has_subclasses: bool,
        packed: Mapping[str, bytes] | None = None,
    ) -> None:
        """`home` is the device of a graph that names none. `packed` is from `packed_plans`."""
        self.options, self.home, self.has_subclasses = options, home, has_subclasses
        self.backward: fx.GraphModule | None = None
        self._packed = packed or {}
        self._plans: list[PlanCache] = []
        self._variants: unused_outputs.Variants
        self._version_checks: Sequence[VersionCheck] = ()
        self._private: set[str] = set()
        self._allows_tf32 = allows_tf32()
        """Dynamo compiles again if this changes."""
        self._can_start_again = True
        self._faulty_rules: dict[object, str] = {}
        self._compile_part = cache(self._as_function)

    def compile_whole(
        self, module: fx.GraphModule, kind: str, checks: Sequence[VersionCheck]
    ) -> Boxed:
        """For a graph that AOTAutograd calls. Backward waits to see which gradients it gets."""
        # A captured graph holds its inputs, and could not check each replay.
        if kind == "forward" and not self.options.cuda_graphs:
            self._private = donations.private_results(module.graph)
        if kind != "backward":
            return self.compile_graph(module, kind)
        self.backward, self._version_checks = module, checks
        self._variants = unused_outputs.variants(module, partial(self.compile_graph, kind=kind))
        run = unused_outputs.for_given_gradients(module, self._variants)
        hidden: Boxed = hidden_from_dynamo(version_checks.checking_versions(run, module.graph))
        return hidden

    def for_autograd(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Adds to AOTAutograd's function what our backward pass needs of each call."""
        if self.backward is None:
            return run
        observers: list[Observer] = []
        if self._can_omit_gradients():
            observers.append(unused_outputs.omit_gradients)
        if self._version_checks:
            observers.append(version_checks.version_recorder(self._version_checks))
        return observed(run, observers)

    def compile_backward_ahead(self) -> None:
        if self.backward is not None:
            omitted = unused_outputs.likely_omitted(self.backward.graph)
            self._variants(tuple(omitted) if self._can_omit_gradients() else ())

    def packed_plans(self) -> dict[str, bytes]:
        return {each.name: bundles.pack(each, self.home.type == "cuda") for each in self._plans}

    def _can_omit_gradients(self) -> bool:
        """A subclass needs a real gradient to take apart."""
        assert self.backward is not None
        return not self.has_subclasses and unused_outputs.can_omit_gradients(self.backward.graph)

    def objection(self, node: fx.Node) -> str | None:
        """Why `node` stays with ATen, if it does."""
        op = aten.producer_of(node)
        if op.target in self._faulty_rules:
            return self._faulty_rules[op.target]
        try:
            reason = aten.objection(node)
        except Exception as error:
            report_failure(f"the op {op_name(op)}", error, self.options.strict)
            return self._faulty_rules.setdefault(op.target, f"the compiler failed: {error!r}")
        if reason is None and (place := aten.device_of(node).type) != self.home.type:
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
            if self.options.eager_random:
                effects.keep_draws_in_order(module.graph)
            has_streams = kind != "body" and streams.switch_streams(module.graph)
            subgraphs.compile_bodies(module, self._compile_part)
            subgraphs.outline_spans(module, device, self._is_fusible, self._compile_part)
            try:
                translated = translate(module, device, self._is_fusible, kind == "inference")
            except Exception as error:
                report_failure("a graph", error, self.options.strict)
                run = in_aten(module)
            else:
                if kind == "backward":  # Nothing else holds what forward saved.
                    positions = donations.overwritable_inputs(module.graph, self._private)
                    translated.module.body.block.insert_op_before(
                        DonatedOp.of(overwritable=positions or None), entry_of(translated.module)
                    )
                if self._allows_tf32:
                    translated.module.body.block.insert_op_before(
                        AllowTf32Op.of(), entry_of(translated.module)
                    )
                run = self.make_runner(module, translated, device, kind)
        if has_streams:
            run = _restoring_the_stream(run, device)
        if self.options.cuda_graphs and kind != "body":
            return with_cuda_graphs(run, module.graph, is_backward=kind == "backward")
        return run

    def make_runner(
        self, module: fx.GraphModule, translated: Translated, device: torch.device, kind: str
    ) -> Boxed:
        strict, matmul = self.options.strict, self.options.matmul
        refuses = self._can_start_again and kind in ("forward", "inference")
        runner = Runner(module, translated, device, strict, matmul, refuses_overlap=refuses)
        self._share_plans(runner.program.cache)
        if self.options.autotune:
            runner.autotune()
        runner.compile_ahead()
        return runner

    def _share_plans(self, plans: PlanCache) -> None:
        """Takes those that came from another machine, and offers ours for the way there."""
        self._plans.append(plans)
        if bundle := self._packed.get(plans.name):
            bundles.unpack(bundle, plans)
        if disk_cache.capacity():
            for bundle in torch_caches.loaded_artifacts(plans.name):
                bundles.unpack(bundle, plans)
            pack = partial(bundles.pack, with_binaries=self.home.type == "cuda")
            torch_caches.offer_artifact(plans.name, plans, pack)

    def _as_function(self, body: fx.GraphModule) -> Callable[..., Any]:
        """Takes its arguments one by one, and gives its results as the graph's own code would."""
        is_single = has_single_result(body.graph)
        run = self.compile_graph(body, "body")
        return lambda *args: run([*args])[0] if is_single else tuple(run([*args]))

    def _main_device(self, graph: fx.Graph) -> torch.device:
        places = Counter(x.device for node in graph.nodes for x in tensors_of(node))
        ours = (place for place, _ in places.most_common() if place.type == self.home.type)
        return next(ours, self.home)

    def _is_fusible(self, node: fx.Node) -> bool:
        return self.objection(node) is None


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
