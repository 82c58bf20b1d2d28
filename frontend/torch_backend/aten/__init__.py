"""Rules that write ATen's ops in the `fusion` dialect, and rewrites of graphs of those ops."""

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
from fuser.frontend.torch_backend.aten.convolution_biases import split_convolution_biases
from fuser.frontend.torch_backend.aten.decompose import decompositions
from fuser.frontend.torch_backend.aten.kept_whole import keeping_ops_whole
from fuser.frontend.torch_backend.aten.nodes import (
    device_of,
    is_matched_exactly,
    is_view,
    producer_of,
)
from fuser.frontend.torch_backend.aten.norm_saves import save_less_for_norms
from fuser.frontend.torch_backend.aten.objections import fills_storage, objection
from fuser.frontend.torch_backend.aten.patch_convolutions import multiply_patches
from fuser.frontend.torch_backend.aten.pooling_saves import save_less_for_pooling
from fuser.frontend.torch_backend.aten.random import define_op, share_random_keys
from fuser.frontend.torch_backend.aten.residual_saves import save_less_of_residuals
from fuser.frontend.torch_backend.aten.stacked_gradients import stack_gradients
from fuser.frontend.torch_backend.aten.summed_products import find_matrix_products
from fuser.frontend.torch_backend.aten.weight_gradients import compute_weight_gradients_first

__all__ = [
    "compute_weight_gradients_first",
    "decompositions",
    "define_op",
    "device_of",
    "fills_storage",
    "find_matrix_products",
    "is_matched_exactly",
    "is_view",
    "keeping_ops_whole",
    "multiply_patches",
    "objection",
    "producer_of",
    "save_less_for_norms",
    "save_less_for_pooling",
    "save_less_of_residuals",
    "share_random_keys",
    "spell_combiners",
    "split_convolution_biases",
    "stack_gradients",
]
