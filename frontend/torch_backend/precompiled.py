"""What the backend returns under `torch.compile(...).aot_compile`: a function that can be saved."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, Self

from fuser.frontend.torch_backend.aten_compiler import AtenCompiler, hidden_from_dynamo
from fuser.frontend.torch_backend.cache_keys import release
from fuser.frontend.torch_backend.input_views import InputViews
from fuser.frontend.torch_backend.stored_graphs import compiling_with
from fuser.runtime.common import torch_caches

_Serializable: Any = torch_caches.serializable_class()


class Precompiled(_Serializable):  # type: ignore[misc]
    """`traced` is AOTAutograd's function. torch has named the methods."""

    def __init__(
        self, traced: Callable[..., Any], compiler: AtenCompiler, views: InputViews
    ) -> None:
        self._traced, self._compiler, self._views = traced, compiler, views
        self._run = hidden_from_dynamo(views.added_to(compiler.for_autograd(traced)))

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, function: Self) -> bytes:
        return function.to_bytes()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Self:
        made_by, _, content = data.partition(b"\n")
        if made_by.decode() != release():
            raise ValueError(
                "another version of fuser precompiled this function; run aot_compile again, or "
                "use fuser.export for a file that later versions load"
            )
        settings, traced, views = pickle.loads(content)
        compiler = AtenCompiler(*settings)
        with compiling_with(compiler.compile_whole):
            return cls(torch_caches.load_aot_function(traced), compiler, views)

    def to_bytes(self) -> bytes:
        compiler, traced = self._compiler, torch_caches.save_aot_function(self._traced)
        settings = compiler.options, compiler.home, compiler.has_subclasses, compiler.packed_plans()
        return b"%s\n%s" % (release().encode(), pickle.dumps((settings, traced, self._views)))
