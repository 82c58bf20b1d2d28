"""`fd.ops`, with nvFuser's names and signatures."""

from fuser.frontend.graph.ops.attention import AttentionOps
from fuser.frontend.graph.ops.normalization import NormalizationOps
from fuser.frontend.graph.ops.random import RandomOps


class Operators(RandomOps, NormalizationOps, AttentionOps):
    pass
