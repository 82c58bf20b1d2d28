"""`fd.ops`, with nvFuser's names and signatures."""

from fuser.frontend.ops.attention import AttentionOps
from fuser.frontend.ops.normalization import NormalizationOps
from fuser.frontend.ops.random import RandomOps


class Operators(RandomOps, NormalizationOps, AttentionOps):
    pass
