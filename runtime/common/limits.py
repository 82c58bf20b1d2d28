"""How large a definition may be. The limits on IR text are in `dialects/text.py`."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.common.tensor import TensorType

MAX_RANK = 64
MAX_OPS = 500_000


class LimitError(ValueError):
    """A definition is larger than the compiler takes."""


def check_limits(module: ModuleOp) -> None:
    for count, op in enumerate(module.walk()):
        if count > MAX_OPS:
            raise LimitError(f"the definition has more than {MAX_OPS:,} ops, which is the limit")
        arguments = (arg for region in op.regions for block in region.blocks for arg in block.args)
        for value in (*op.results, *arguments):
            if isinstance(value.type, TensorType) and (rank := value.type.data.rank) > MAX_RANK:
                raise LimitError(f"{op.name} has a tensor of rank {rank}; the limit is {MAX_RANK}")
