"""A public import path. The code is in `passes/graph/graph_pass.py`."""

from fuser.passes.graph.graph_pass import *  # noqa: F403
