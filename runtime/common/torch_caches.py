"""The private API of AOTAutograd's cache, and of the artifacts that carry it to another machine.

`tests/runtime/test_torch_private.py` pins what each name does.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch import aot_autograd, config
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import codecache
from torch._inductor import config as inductor_config
from torch._subclasses.fake_tensor import unset_fake_temporarily


@contextmanager
def caching_aot_autograd(module: fx.GraphModule, key: str | None) -> Iterator[None]:
    """In it, tracing `module` uses the cache with `key` added to torch's own, or else no cache.
    An entry holds what the compilers return, which must be of `output_code_class`."""
    cache = autograd_cache.AOTAutogradCache
    is_on, tag = key is not None, f"{torch.compiler.config.cache_key_tag}{key}"
    # With an id, Dynamo's `caching_precompile` would run the entry without our wrappers.
    module._backend_id = None  # type: ignore[assignment]
    with (
        config.patch(force_autograd_cache=is_on, bundled_autograd_cache=is_on),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        # A constant on the GPU is pickled through a copy, which a fake mode would refuse.
        patch.object(cache, "save", unset_fake_temporarily()(cache.save)),
        patch.object(autograd_cache, "AOTAutogradCacheDetails", _Key),
        # torch 2.11 would hash each part of the key again for its log, even if that is off.
        patch.object(autograd_cache.AOTAutogradCachePickler, "debug_lines", lambda *_: []),
    ):
        yield


@contextmanager
def before_tracing(callback: Callable[[], None]) -> Iterator[None]:
    """In it, AOTAutograd calls `callback` before it traces a graph that its cache did not give."""
    begin = aot_autograd.create_aot_state

    def announced(*args: Any, **kwargs: Any) -> Any:
        callback()
        return begin(*args, **kwargs)

    with patch.object(aot_autograd, "create_aot_state", announced):
        yield


class _WhatTracingReads(codecache.FxGraphHashDetails):
    """Stands in for Inductor's part of the key. That one hashes Triton's binaries and imports
    Inductor's code generators, which takes over a second, and our entries depend on neither."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], *_: object) -> None:
        self.gm, self.example_inputs = module, list(inputs)
        self.cache_key_tag = torch.compiler.config.cache_key_tag
        self.build = codecache.torch_key(), torch.version.cuda
        # The partitioner and some decompositions read Inductor's settings.
        self.inductor_config = inductor_config.save_config_portable(ignore_private_configs=False)
        if torch.cuda.is_available():
            self.card = torch.cuda.current_device(), torch.cuda.get_device_name()
        if symbols := codecache.FxGraphCache._get_shape_env():
            self.hints = sorted(map(str, symbols.var_to_hint_override.items()))


class _Key(autograd_cache.AOTAutogradCacheDetails, _WhatTracingReads):
    """torch hashes its attributes."""

    def get_triton_source_codes_from_gm(self, gm: fx.GraphModule) -> list[str]:
        return []  # A graph with Triton kernels gets no key.


def uncacheable_call(module: fx.GraphModule) -> str | None:
    """Why torch would keep a graph out of its cache. It asks that of the outermost one only."""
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
    return autograd_cache.BypassAOTAutogradCache(reason)


def attention_priorities() -> list[int]:
    return list(torch._C._get_sdp_priority_order())


def is_precompiling() -> bool:
    """Whether `aot_compile` has called the backend."""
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
    folder = Path(autograd_cache.AOTAutogradCache._get_tmp_dir_for_key(key))
    return [path.read_bytes() for path in sorted(folder.glob("[!.]*"))]
