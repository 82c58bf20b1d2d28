"""The private API of AOTAutograd's cache, and of the artifacts that carry it to another machine.

`tests/runtime/test_torch_private.py` pins what each name does.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_leaves

from fuser.runtime.common.torch_private import below_autograd, storage_key


@contextmanager
def caching_aot_autograd(module: fx.GraphModule, key: str | None) -> Iterator[None]:
    """In it, tracing `module` uses the cache with `key` added to torch's own, or else no cache.
    An entry holds what the compilers return, which must be of `output_code_class`."""
    from torch._functorch import config
    from torch._functorch._aot_autograd import autograd_cache

    cache = autograd_cache.AOTAutogradCache
    is_on, tag = key is not None, f"{torch.compiler.config.cache_key_tag}{key}"
    # With an id, Dynamo's `caching_precompile` would run the entry without our wrappers.
    module._backend_id = None  # type: ignore[assignment]
    with (
        config.patch(force_autograd_cache=is_on, bundled_autograd_cache=is_on),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        # A constant on the GPU is pickled through a copy, which a fake mode would refuse.
        patch.object(cache, "save", unset_fake_temporarily()(cache.save)),
        patch.object(
            autograd_cache,
            "autograd_cache_key",
            _without_inductors_details()(autograd_cache.autograd_cache_key),
        ),
    ):
        yield


@contextmanager
def _without_inductors_details() -> Iterator[None]:
    """For its key, torch would hash Triton's binaries and import Inductor's code generators. That
    takes over a second in each process, and our entries depend on neither."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
    from torch._inductor import codecache

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    with (
        patch.object(codecache.CacheBase, "get_system", lambda: (card, torch.version.cuda)),
        patch.object(codecache, "init_backend_registration", lambda: None),
        patch.object(codecache, "custom_backend_passes", {}),
        patch.object(codecache, "custom_backend_codegen_configs", {}),
        patch.object(AOTAutogradCacheDetails, "get_triton_source_codes_from_gm", lambda *_: []),
    ):
        yield


def uncacheable_call(module: fx.GraphModule) -> str | None:
    """Why torch would keep a graph out of its cache. It asks that of the outermost one only."""
    from torch._functorch._aot_autograd import autograd_cache

    try:
        for node in module.graph.nodes:
            autograd_cache.check_node_safe(node)
    except autograd_cache.BypassAOTAutogradCache as reason:
        return str(reason).partition("\n")[0]
    return None


def output_code_class() -> type:
    from torch._inductor.output_code import OutputCode

    return OutputCode


def cache_bypass(reason: str) -> Exception:
    """Raised while an entry is made, it means that none is stored."""
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

    return BypassAOTAutogradCache(reason)


def attention_priorities() -> list[int]:
    return list(torch._C._get_sdp_priority_order())


def pickle_graph(module: fx.GraphModule, metadata: Collection[str]) -> bytes:
    """With these keys of each node's `meta`, fake tensors and symbolic sizes included."""
    from torch.fx._graph_pickler import GraphPickler, Options

    options = Options(ops_filter=None, node_metadata_key_filter=metadata.__contains__)
    with unset_fake_temporarily():
        return GraphPickler.dumps((_whole_storages(module), module), options)


def _whole_storages(module: fx.GraphModule) -> list[Tensor]:
    """The pickler takes a storage to be as large as the first tensor that it meets in it."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    first: dict[int, FakeTensor] = {}
    for x in tree_leaves([node.meta.get("val") for graph in graphs for node in graph.nodes]):
        if isinstance(x, FakeTensor) and x.layout is torch.strided:
            first.setdefault(storage_key(x), x)
    lengths = ((x, x.untyped_storage().nbytes() // x.itemsize) for x in first.values())
    with below_autograd():
        parts = ((x, n) for x, n in lengths if not statically_known_true(x.numel() == n))
        return [x.as_strided([length], [1], 0) for x, length in parts]


def unpickle_graph(data: bytes) -> fx.GraphModule:
    """Its fake tensors and symbols belong to no trace that is under way."""
    from torch.fx._graph_pickler import GraphPickler
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with unset_fake_temporarily():
        loaded: Any = GraphPickler.loads(data, FakeTensorMode(shape_env=ShapeEnv()))
    module: fx.GraphModule = loaded[1]
    for body in module.modules():
        if body is not module and isinstance(body, fx.GraphModule):
            body.recompile()  # Ops call their bodies, which come back without code.
    return module


def is_precompiling() -> bool:
    """Whether `aot_compile` has called the backend."""
    from torch._functorch import config

    return bool(config.bypass_autograd_cache_key)


def serializable_class() -> type:
    """What `aot_compile` wants from a backend."""
    from torch._dynamo.aot_compile_types import SerializableCallable

    return SerializableCallable


def serializable_module(module: fx.GraphModule) -> Callable[..., Any]:
    from torch._dynamo.aot_compile_types import GraphModuleSerializableCallable

    return GraphModuleSerializableCallable(module)


def save_aot_function(function: Any) -> bytes:
    """`function` must have been traced with a key. Triton's kernels are saved by their names."""
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Bundled

    if function.serialize is None:
        raise RuntimeError("a compiled function cannot be saved while torch's caches are disabled")
    return Bundled.serialize_compile_artifacts(Bundled(function))


def load_aot_function(data: bytes) -> Callable[..., Any]:
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Bundled

    function: Callable[..., Any] = Bundled.deserialize_compile_artifacts(data).compiled_fn
    return function


class _LateArtifact:
    """Its content is made only if it is saved. It passes for an entry of AOTAutograd's, since a
    process that has not imported fuser yet would refuse all artifacts for one of a new type."""

    def __init__(self, key: str, source: Any, pack: Callable[[Any], bytes]) -> None:
        self.key, self._source, self._pack = key, weakref.ref(source), pack

    @staticmethod
    def type() -> str:
        return "aot_autograd"

    @property
    def content(self) -> bytes:
        source = self._source()
        return b"" if source is None else self._pack(source)


def offer_artifact(key: str, source: Any, pack: Callable[[Any], bytes]) -> None:
    """`torch.compiler.save_cache_artifacts` will add `pack(source)`, if `source` is still alive."""
    from torch.compiler._cache import CacheArtifactManager

    waiting: list[Any] = CacheArtifactManager._new_cache_artifacts[_LateArtifact.type()]
    waiting[:] = [*(each for each in waiting if each.key != key), _LateArtifact(key, source, pack)]


def loaded_artifacts(key: str) -> list[bytes]:
    """What `torch.compiler.load_cache_artifacts` has put on this machine under `key`."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    folder = Path(AOTAutogradCache._get_tmp_dir_for_key(key))
    return [path.read_bytes() for path in sorted(folder.glob("[!.]*"))]
