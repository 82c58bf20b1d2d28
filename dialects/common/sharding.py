"""How a tensor lies on a mesh of ranks: `sharded [split 0, partial sum]`, one placement for each
axis of the mesh. The shape in a sharded type is that of the whole tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from xdsl.parser import AttrParser

from fuser.dialects.common.attributes import ExprMap, parse_expr
from fuser.dialects.common.expr import ONE, Expr

PARTIAL_KINDS = ("sum", "mean", "prod", "max", "min")


@dataclass(frozen=True)
class Replicated:
    """Each rank along the axis holds the same values."""

    def __str__(self) -> str:
        return "replicated"


@dataclass(frozen=True)
class Split:
    """Dimension `dim`, seen as `[blocks, ranks, rest]`, has its middle part spread over the axis.

    With one block, each rank holds one stretch of the dimension. More blocks describe a split
    after a reshape has merged an outer dimension into it, and a second split of one dimension.
    """

    dim: int
    blocks: Expr = ONE

    def __str__(self) -> str:
        return f"split {self.dim}" + ("" if self.blocks == 1 else f" blocks {self.blocks}")


@dataclass(frozen=True)
class Partial:
    """The value is the sum, or the like, of what the ranks along the axis hold."""

    kind: str = "sum"

    def __str__(self) -> str:
        return f"partial {self.kind}"


Placement = Replicated | Split | Partial
Sharding = tuple[Placement, ...]
REPLICATED = Replicated()


def parse_placement(parser: AttrParser) -> Placement:
    if parser.parse_optional_keyword("replicated"):
        return REPLICATED
    if parser.parse_optional_keyword("partial"):
        return Partial(parser.parse_optional_keyword_in(PARTIAL_KINDS) or "sum")
    if not parser.parse_optional_keyword("split"):
        parser.raise_error("expected replicated, split or partial")
    dim = parser.parse_integer(allow_boolean=False, allow_negative=False)
    return Split(dim, parse_expr(parser) if parser.parse_optional_keyword("blocks") else ONE)


def splits_of(sharding: Sharding) -> Iterator[tuple[int, Split]]:
    """Each with its axis of the mesh."""
    return ((axis, each) for axis, each in enumerate(sharding) if isinstance(each, Split))


def shard_count(sharding: Sharding, dim: int, mesh: Sequence[int]) -> int:
    """Into how many shards a mesh of that shape cuts a dimension."""
    return prod(mesh[axis] for axis, split in splits_of(sharding) if split.dim == dim)


def map_blocks(sharding: Sharding, function: ExprMap) -> Sharding:
    return tuple(
        replace(each, blocks=function(each.blocks)) if isinstance(each, Split) else each
        for each in sharding
    )
