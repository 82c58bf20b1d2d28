"""Rules that write ATen's ops in the `fusion` dialect, with torch's semantics."""

from fuser.frontend.torch_backend.aten import (  # noqa: F401  (they register their rules)
    accumulation,
    depthwise,
    factories,
    indexing,
    max_pooling,
    norms,
    padding,
    pointwise,
    pooling,
    reductions,
    resampling,
    rows,
    unfolding,
    views,
    writes,
)
from fuser.frontend.torch_backend.aten.associative_scan import spell_combiners
from fuser.frontend.torch_backend.aten.decompose import decompositions
from fuser.frontend.torch_backend.aten.kept_whole import keeping_ops_whole
from fuser.frontend.torch_backend.aten.nodes import (
    device_of,
    is_matched_exactly,
    is_view,
    producer_of,
)
from fuser.frontend.torch_backend.aten.objections import fills_storage, objection
from fuser.frontend.torch_backend.aten.pooling_saves import save_less_for_pooling
from fuser.frontend.torch_backend.aten.random import define_op, share_random_keys

__all__ = [
    "decompositions",
    "define_op",
    "device_of",
    "fills_storage",
    "is_matched_exactly",
    "is_view",
    "keeping_ops_whole",
    "objection",
    "producer_of",
    "save_less_for_pooling",
    "share_random_keys",
    "spell_combiners",
]
