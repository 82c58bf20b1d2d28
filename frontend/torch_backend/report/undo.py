"""Takes back what a graph writes to its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from fuser.frontend.torch_backend.graphs.nodes import is_dense, written_arguments
from fuser.runtime.common import torch_private
from fuser.runtime.common.torch_private import OpOverload, storage_key, tree_leaves

_UNDECLARED_WRITES = "running_mean", "running_var"  # as in `native_batch_norm`


def undoable(graph: Callable[..., Any], restoring: ExitStack) -> Callable[..., Any]:
    """Closing `restoring` gives the graph's inputs their values and versions back."""

    def run(*args: Any) -> Any:
        tensors = [each for each in tree_leaves(args) if is_dense(each)]
        versioned = [each for each in tensors if not each.is_inference()]
        restoring.enter_context(torch_private.preserving_versions(versioned))
        with _SavingOldValues({storage_key(each) for each in tensors}, restoring):
            return graph(*args)

    return run


class _SavingOldValues(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, storages: set[int], restoring: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages, self._restoring = storages, restoring

    def __torch_dispatch__(
        self,
        op: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        formals = torch_private.schema_of(op).arguments if isinstance(op, OpOverload) else []
        given = dict(zip((formal.name for formal in formals), args)) | dict(kwargs or {})
        declared = written_arguments(op) if formals else {}
        for formal in formals:
            if formal.name in declared or formal.name in _UNDECLARED_WRITES:
                for target in filter(is_dense, tree_leaves(given.get(formal.name))):
                    self._save(target)
        return op(*args, **(kwargs or {}))

    def _save(self, target: torch.Tensor) -> None:
        if (key := storage_key(target)) in self._storages:
            self._storages.remove(key)
            storage = target.untyped_storage()
            self._restoring.callback(storage.copy_, storage.clone())  # type: ignore[no-untyped-call]
