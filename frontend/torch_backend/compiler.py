"""Takes a graph from Dynamo through AOTAutograd, or through its cache."""

from __future__ import annotations

import secrets
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from fuser.frontend.torch_backend import aten, cache_keys, tracing_faults
from fuser.frontend.torch_backend.aten.random import drawing_as_eager
from fuser.frontend.torch_backend.aten_compiler import AtenCompiler
from fuser.frontend.torch_backend.attention import fuse_attention, prepare_attention
from fuser.frontend.torch_backend.graphs.cse import merge_equal_nodes
from fuser.frontend.torch_backend.input_views import InputViews
from fuser.frontend.torch_backend.options import Options
from fuser.frontend.torch_backend.partition import partition
from fuser.frontend.torch_backend.precompiled import Precompiled
from fuser.frontend.torch_backend.stored_graphs import CompiledGraph, StoredGraph, compiling_with
from fuser.runtime.common import torch_caches, torch_private
from fuser.runtime.common.diagnostics import trace, traced
from fuser.runtime.common.ir_lock import garbage_collector_paused
from fuser.runtime.common.stack import with_room_for_frames
from fuser.runtime.compile import disk_cache, workers
from fuser.runtime.launch.overlap import InputsOverlap

# Tracing a graph of this many nodes takes about as long as a worker takes to start.
_LARGE_GRAPH = 50
_AOT_SETTINGS = {
    "cse": False,  # we have merged equal nodes by then
    "recompute_views": True,  # a saved weight then keeps its version counter, and views fold
    # Our backward waits by itself, and an entry is stored only once it has both graphs.
    "force_non_lazy_backward_lowering": True,
    "guess_tangent_strides_as_outputs": True,  # Else ATen copies the gradient of a transpose.
    "unlift_effect_tokens": True,  # A function that comes from the cache passes no tokens.
}


@with_room_for_frames
def compile_for_dynamo(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    compiler, is_saved = Compiler(module, options), torch_caches.is_precompiling()
    if compiler.runs_as_captured:
        return torch_caches.serializable_module(module) if is_saved else module.forward
    prepare_attention(module, options.matmul, options.eager_random)
    views = InputViews.taken_from(module)
    key = _cache_key(module, inputs, options)
    if not is_saved:
        return views.added_to(compiler.compile(inputs, key))
    # Only a graph with a key is stored. A random one never meets another's entry.
    run = compiler.trace(module, inputs, key or secrets.token_hex())
    compiler.compile_backward_ahead()
    return Precompiled(run, compiler, views)


class Compiler(AtenCompiler):
    """For one graph from Dynamo."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        examples = _examples_of(module)
        has_subclasses = any(map(torch_private.is_traceable_wrapper_subclass, examples))
        home = next((x.device for x in examples if x.is_cuda), torch.device("cpu"))
        super().__init__(options, home, has_subclasses)
        self._module = module

    @cached_property
    def runs_as_captured(self) -> bool:
        if self.home.type == "cpu" and not self.options.simulate:
            return True
        if reason := tracing_faults.untraceable_update(self._module.graph):
            warnings.warn(f"fuser: a graph runs in ATen: {reason}.", RuntimeWarning, stacklevel=1)
        return reason is not None

    def compile(self, inputs: Sequence[Any], key: str | None = None) -> Callable[..., Any]:
        """Without a `key`, it leaves AOTAutograd's cache alone."""
        if self.runs_as_captured:
            return self._module.forward
        if any(isinstance(each, list | tuple | dict) for each in inputs):  # from compiled autograd
            self._can_start_again = False  # it empties those lists
            return torch_private.with_flat_inputs(self._module, inputs, self._compile_flat)
        return self._compile_flat(self._module, inputs, key)

    def trace(
        self, module: fx.GraphModule, inputs: Sequence[Any], key: str | None
    ) -> Callable[..., Any]:
        """Gives AOTAutograd's function."""
        tracing_faults.keep_layouts_of_updates(self._module)
        wants_workers = self.home.type == "cuda" and len(module.graph.nodes) >= _LARGE_GRAPH
        compile_traced = partial(self._compile_traced, is_stored=key is not None)
        with (
            garbage_collector_paused(),
            drawing_as_eager(self.options.eager_random),
            aten.keeping_ops_whole(),
            # We overwrite no saved tensor, so backward may always keep its graph.
            torch_private.donating_nothing(),
            torch_caches.caching_aot_autograd(module, key),
            compiling_with(self.compile_whole),
            _with_workers() if wants_workers else nullcontext(),
        ):
            return torch_private.trace_with_aot_autograd(
                module,
                inputs,
                _AOT_SETTINGS,
                fw_compiler=partial(compile_traced, "forward"),
                bw_compiler=partial(compile_traced, "backward"),
                inference_compiler=partial(compile_traced, "inference"),
                partition_fn=self._partition,
                decompositions=aten.decompositions(),
                keep_inference_input_mutations=True,
            )

    def _compile_flat(
        self, module: fx.GraphModule, inputs: Sequence[Any], key: str | None = None
    ) -> Callable[..., Any]:
        run = self.for_autograd(self.trace(module, inputs, key))
        if workers.are_ready():  # they can work on backward while forward runs
            self.compile_backward_ahead()
        return _eager_on_overlap(run, module)

    def _prepare(self, module: fx.GraphModule) -> None:
        aten.share_random_keys(module.graph)
        aten.spell_combiners(module)
        merge_equal_nodes(module.graph)
        aten.split_convolution_biases(module.graph)
        aten.multiply_patches(module.graph)
        aten.stack_gradients(module.graph)
        aten.find_matrix_products(module.graph)
        aten.save_less_for_pooling(module.graph)
        aten.save_less_for_norms(module.graph)
        aten.save_less_of_residuals(module.graph)
        aten.compute_weight_gradients_first(module.graph)
        fuse_attention(module, self._is_fusible, self.options.matmul)

    def _partition(
        self, joint: fx.GraphModule, inputs: Any, **settings: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        with traced("partitioning the joint graph"):
            parts = partition(joint, inputs, self._prepare, self._is_fusible, **settings)
        self._version_checks = parts.version_checks
        return parts.forward, parts.backward

    def _compile_traced(
        self, kind: str, module: fx.GraphModule, examples: Sequence[Any], is_stored: bool
    ) -> CompiledGraph:
        if kind == "inference":
            self._prepare(module)
        checks = self._version_checks if kind == "backward" else ()
        stored = StoredGraph.of(module, kind, checks) if is_stored else None  # Compiling edits it.
        if stored and torch_caches.is_precompiling():
            stored.restore()  # A file has no way to trace again, so it must fail here if at all.
        return CompiledGraph(self.compile_whole(module, kind, checks), stored)


def _with_workers() -> AbstractContextManager[None]:
    """A graph from AOTAutograd's cache mostly has its plans too, and then needs no workers."""
    workers.start_on_demand()
    return torch_caches.before_tracing(workers.start)


def _examples_of(module: fx.GraphModule) -> list[torch.Tensor]:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in module.graph.nodes]
    return [x for x in torch_private.tree_leaves(values) if torch.is_tensor(x)]


def _cache_key(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str | None:
    if not disk_cache.capacity():
        return None
    if reason := cache_keys.objection(module, inputs):
        trace(f"a graph is traced without AOTAutograd's cache: {reason}")
        return None
    return cache_keys.key(module, inputs, options)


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
