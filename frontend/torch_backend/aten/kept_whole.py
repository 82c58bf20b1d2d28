"""The ops that torch's tracing would break up before autograd sees them.

It writes them as indexing, whose gradients are scatters that accumulate. Those are far slower than
the kernels that eager calls, so we keep each op whole, and with it its own gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuser.frontend.torch_backend.aten import results
from fuser.frontend.torch_backend.aten.results import Decomposition
from fuser.frontend.torch_backend.aten.rules import overloads
from fuser.runtime.common.torch_private import OpOverload, traced_as

_RESAMPLING = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d
""".split()  # noqa: SIM905
_LOSSES = "multi_margin_loss.default multilabel_margin_loss_forward.default"
_GRADIENTS_OF_LOSSES = "multi_margin_loss_backward.default multilabel_margin_loss_backward.default"


def keeping_ops_whole() -> AbstractContextManager[None]:
    """torch never traces their gradients itself, and so cannot give them symbolic sizes."""
    kernels: dict[OpOverload, Decomposition | None] = dict.fromkeys(overloads(_LOSSES))
    fakes: dict[OpOverload, Decomposition]
    fakes = dict.fromkeys(overloads(_GRADIENTS_OF_LOSSES), lambda _, x, *__: x.new_empty(x.shape))
    for name in _RESAMPLING:
        op, by_factors, gradient = overloads(f"{name}.default {name}.vec {name}_backward.default")
        kernels |= {op: None, by_factors: partial(_resample, op)}
        fakes[gradient] = _empty_gradient
    return traced_as(kernels, fakes)


def _resample(op: OpOverload, x: Tensor, size: Sequence[int] | None, *options: Any) -> Any:
    """Takes either a size or factors. Eager's kernel for this step cannot take symbolic sizes."""
    *flags, factors = options
    if (size is None) == (factors is None) or len(size or factors) != x.ndim - 2:
        raise RuntimeError("expected either an output size or a scale factor for each dimension")
    if size is None:
        pairs = zip(x.shape[2:], factors)
        size = [n * int(f) if f == int(f) else torch.sym_int(n * f) for n, f in pairs]  # type: ignore[no-untyped-call]
    return op(x, size, *flags, *(factors or ()))


def _empty_gradient(grad: Tensor, _: object, size: Sequence[int], *__: object) -> Tensor:
    order = results.memory_format(grad, [grad])
    return torch.empty_permuted(size, list(order), dtype=grad.dtype, device=grad.device)
