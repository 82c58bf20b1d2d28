"""A public import path. The code is in `passes/analysis/facts.py`."""

from fuser.passes.analysis.facts import *  # noqa: F403
