"""Translates ATen graphs into the `fusion` dialect, with torch's semantics."""

from fuser.frontend.torch_backend.aten import (  # noqa: F401  (each fills the table of rules)
    factories,
    indexing,
    norms,
    pointwise,
    reductions,
    views,
)
from fuser.frontend.torch_backend.aten.decompose import decompositions
from fuser.frontend.torch_backend.aten.nodes import device_of, is_matched_exactly, is_view
from fuser.frontend.torch_backend.aten.objections import objection
from fuser.frontend.torch_backend.aten.random import draw_keys, share_random_keys
from fuser.frontend.torch_backend.aten.translation import (
    translate,
    unbound_symbols,
)

__all__ = [
    "decompositions",
    "device_of",
    "draw_keys",
    "is_matched_exactly",
    "is_view",
    "objection",
    "share_random_keys",
    "translate",
    "unbound_symbols",
]
