"""Pickles ATen graphs with their example values, through torch's private API.

`tests/runtime/test_torch_private.py` pins what each name does.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, cast

import torch
from torch import UntypedStorage, fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def pickle_graph(module: fx.GraphModule, metadata: Collection[str]) -> bytes:
    """With these keys of each node's `meta`, fake tensors and symbolic sizes included."""
    options = Options(ops_filter=None, node_metadata_key_filter=metadata.__contains__)
    with unset_fake_temporarily():
        return _LayoutPickler.dumps(module, options)


def unpickle_graph(data: bytes) -> fx.GraphModule:
    """Its fake tensors and symbols belong to no trace that is under way."""
    symbols = ShapeEnv()
    with unset_fake_temporarily(), symbols.suppress_guards():
        module = cast(fx.GraphModule, GraphPickler.loads(data, FakeTensorMode(shape_env=symbols)))
    for body in module.modules():
        if body is not module and isinstance(body, fx.GraphModule):
            body.recompile()  # Ops call their bodies, which come back without code.
    return module


class _LayoutPickler(GraphPickler):
    """Keeps a dense fake tensor as a layout over a storage. torch would also rebuild its
    autograd state, which is slow, and size each storage by the first tensor that it meets there."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, UntypedStorage) and obj.device.type == "meta":
            return _meta_storage, (obj.nbytes(),)
        if isinstance(obj, FakeTensor) and obj.layout is torch.strided and not obj.is_nested:
            layout = obj.untyped_storage(), obj.storage_offset(), tuple(obj.shape), obj.stride()
            kind = obj.dtype, obj.device, obj.is_conj(), obj.is_neg()
            return _fake_tensor, (self._unpickle_state, layout, *kind)
        return super().reducer_override(obj)


def _meta_storage(size: int) -> UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device="meta").untyped_storage()


def _fake_tensor(
    state: Any,
    layout: tuple[Any, ...],
    dtype: torch.dtype,
    device: torch.device,
    is_conj: bool,
    is_neg: bool,
) -> FakeTensor:
    meta = torch.empty(0, dtype=dtype, device="meta").set_(*layout)
    torch._C._set_conj(meta, is_conj)
    torch._C._set_neg(meta, is_neg)
    return FakeTensor(state.fake_mode, meta, device)
