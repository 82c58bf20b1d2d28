"""`fd.ops`, with nvFuser's names and signatures."""

from fuser.frontend.ops.attention import AttentionOps
from fuser.frontend.ops.normalization import NormalizationOps
from fuser.frontend.ops.random import RandomOps
from fuser.frontend.ops.rows import RowOps
from fuser.frontend.ops.scatters import ScatterOps


class Operators(RandomOps, NormalizationOps, AttentionOps, RowOps, ScatterOps):
    pass
