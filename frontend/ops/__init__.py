"""`fd.ops`, with nvFuser's names and signatures."""

from fuser.frontend.ops.indexing import IndexingOps
from fuser.frontend.ops.reductions import ReductionOps


class Operators(ReductionOps, IndexingOps):
    pass
