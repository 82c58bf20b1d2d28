"""A public import path. The code is in `passes/graph/fold_casts.py`."""

from fuser.passes.graph.fold_casts import *  # noqa: F403
