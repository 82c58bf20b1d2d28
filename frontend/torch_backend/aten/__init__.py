"""Rules that write ATen's ops in the `fusion` dialect, with torch's semantics."""

from fuser.frontend.torch_backend.aten import (  # noqa: F401  (they register their rules)
    factories,
    indexing,
    norms,
    pointwise,
    reductions,
    views,
    writes,
)
from fuser.frontend.torch_backend.aten.decompose import decompositions
from fuser.frontend.torch_backend.aten.nodes import (
    device_of,
    is_matched_exactly,
    is_view,
    producer_of,
)
from fuser.frontend.torch_backend.aten.objections import fills_storage, objection
from fuser.frontend.torch_backend.aten.random import define_op, share_random_keys

__all__ = [
    "decompositions",
    "define_op",
    "device_of",
    "fills_storage",
    "is_matched_exactly",
    "is_view",
    "objection",
    "producer_of",
    "share_random_keys",
]
