"""The callable that an exported file is loaded as."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any

import torch

from fuser.runtime.common.diagnostics import traced
from fuser.runtime.common.torch_private import OpOverload, below_autograd
from fuser.runtime.exported import archive
from fuser.runtime.exported.graph import LoadedGraph, reading
from fuser.runtime.exported.interface import Arguments, assemble
from fuser.runtime.exported.manifest import Body, Operator, Weight
from fuser.runtime.exported.permissions import Permissions
from fuser.runtime.exported.weights import view_of
from fuser.runtime.library.operators import in_torch


class ExportedModel:
    """Takes the arguments that the model was exported with, and returns what it did."""

    weights: Mapping[str, torch.Tensor]
    """The parameters, buffers and other tensors that the model uses. Change them only in place."""

    def __init__(self, path: archive.FilePath, custom_ops: Collection[str] = ()) -> None:
        self._permissions = Permissions(path, custom_ops)
        self._weights: dict[str, torch.Tensor] = {}
        self.weights = MappingProxyType(self._weights)
        self._graphs: list[LoadedGraph] = []
        # A buffer that was made in inference mode could not be updated outside it.
        with traced(f"loading {path}"), torch.inference_mode(False):
            contents = archive.read(path)
            manifest, storages = contents.manifest, contents.storages
            with reading(path):
                for graph, plans in zip(manifest.graphs, contents.plans, strict=True):
                    held = [self._constant(each, storages) for each in graph.constants]
                    self._graphs.append(LoadedGraph(graph, held, plans, path, self._permissions))
                self._arguments = Arguments(manifest.interface)
                self._results = manifest.interface.results
                self._device_type = torch.device(manifest.graphs[-1].device).type

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs, place = self._arguments.flatten(args, kwargs), self._device_type
        # The casts that the model needs were traced, and the caller's autocast must add none.
        is_autocast = torch.is_autocast_enabled(place)
        without_autocast = torch.autocast(place, enabled=False) if is_autocast else nullcontext()
        with torch.no_grad(), below_autograd(), without_autocast:
            return assemble(self._results, self._graphs[-1](inputs))

    def _constant(self, kind: Weight | Body | Operator, storages: Sequence[torch.Tensor]) -> Any:
        match kind:
            case Weight():
                tensor = view_of(kind, storages)
                self._weights |= dict.fromkeys(kind.names, tensor)
                return tensor
            case Body(number, is_single):
                graph = self._graphs[number]
                return lambda *args: graph(args)[0] if is_single else tuple(graph(args))
            case Operator(name):
                self._permissions.require([name])
                if not isinstance(op := in_torch(name), OpOverload):
                    raise ValueError(f"{name} is no op of torch's")
                return op
