"""The tensor type: `bf16[m, 1, expanded n] strides [k, 0, 0] offset o`.

A dimension of extent 1 is a broadcast dimension, and `expanded` marks one along which all elements
are equal.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Self

from xdsl.ir import SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser

from fuser.dialects.common.attributes import BareAttr, ExprMap, format_list, parse_expr, parse_list
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, Expr, product, total
from fuser.dialects.common.sharding import Sharding, map_blocks, parse_placement, splits_of

ALIGNMENT = 16
"""Offsets count from an address that is a multiple of this many bytes, the widest access."""

Shape = tuple[Expr, ...]


class Passing(StrEnum):
    """How an input reaches a kernel."""

    MEMORY = "memory"
    HOST = "host"  # a 0-dim CPU tensor, by value
    SCALAR = "scalar"  # a Python number, by value
    OBJECT = "object"  # any other Python value, which only opaque calls can read


@dataclass(frozen=True)
class Tensor:
    dtype: DType
    shape: Shape = ()
    expanded: frozenset[int] = frozenset()
    strides: Shape | None = None
    """In elements. Only values in memory have them; there, None means row-major."""
    offset: Expr = ZERO
    passing: Passing = Passing.MEMORY
    binds: Expr | None = None
    """What the value of an integer scalar input is called in size expressions."""
    sharding: Sharding = ()
    """Without one, a value is replicated, and a function's result is left to the compiler."""

    # Passes hash types all the time, and the dataclass would hash each field again.
    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self._fields)

    @property
    def _fields(self) -> tuple[object, ...]:
        return tuple(map(self.__dict__.get, self.__dataclass_fields__))

    def __reduce__(self) -> tuple[type[Tensor], tuple[object, ...]]:
        """Leaves out the cached hash, which holds only in this process."""
        return Tensor, self._fields

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def numel(self) -> Expr:
        return product(self.shape)

    @cached_property
    def stored_shape(self) -> Shape:
        """The shape that holds each distinct element once."""
        return tuple(ONE if d in self.expanded else size for d, size in enumerate(self.shape))

    @cached_property
    def stored_bytes(self) -> Expr:
        return product(self.stored_shape) * self.dtype.itemsize

    @property
    def is_empty(self) -> bool:
        return ZERO in self.shape

    @cached_property
    def layout(self) -> Shape:
        """The strides, written out."""
        return self.dense_strides(range(self.rank)) if self.strides is None else self.strides

    @cached_property
    def end(self) -> Expr:
        """The offset just past the last element."""
        return self.address([size - 1 for size in self.shape]) + 1

    def address(self, index: Iterable[Expr]) -> Expr:
        return total((self.offset, *(i * stride for i, stride in zip(index, self.layout))))

    def dense_strides(self, order: Sequence[int]) -> Shape:
        """The strides that leave no gaps, for dimensions in `order` from the outermost."""
        strides, step = [ZERO] * self.rank, ONE
        for dim in reversed(order):
            if dim not in self.expanded:
                strides[dim] = step
                step *= self.shape[dim]
        return tuple(strides)

    def logical(self, dtype: DType | None = None) -> Tensor:
        """The type of a value computed from this one: the same shape, and no place in memory."""
        return Tensor(dtype or self.dtype, self.shape, self.expanded)

    def exprs(self) -> Iterable[Expr]:
        return self._exprs

    @cached_property
    def names(self) -> frozenset[str]:
        """The symbols in the type. A static type has none."""
        return frozenset[str]().union(*[expr.names for expr in self._exprs])

    @cached_property
    def _exprs(self) -> tuple[Expr, ...]:
        bound = () if self.binds is None else (self.binds,)
        blocks = [split.blocks for _, split in splits_of(self.sharding)] if self.sharding else ()
        return (*self.shape, *(self.strides or ()), self.offset, *bound, *blocks)

    def map_exprs(self, function: ExprMap) -> Tensor:
        shape = tuple(map(function, self.shape))
        return replace(
            self,
            shape=shape,
            expanded=frozenset(dim for dim in self.expanded if shape[dim] != 1),
            strides=None if self.strides is None else tuple(map(function, self.strides)),
            offset=function(self.offset),
            binds=None if self.binds is None else function(self.binds),
            sharding=self.sharding and map_blocks(self.sharding, function),
        )

    def __str__(self) -> str:
        if self.passing is Passing.OBJECT:
            return "object"
        dims = [f"expanded {e}" if d in self.expanded else e for d, e in enumerate(self.shape)]
        text = f"{self.dtype}{format_list(dims) if dims else ''}"
        if self.strides:
            text += f" strides {format_list(self.strides)}"
        if self.offset != 0:
            text += f" offset {self.offset}"
        if self.sharding:
            text += f" sharded {format_list(self.sharding)}"
        if self.passing is not Passing.MEMORY:
            text += f" {self.passing}"
        return text if self.binds is None else f"{text} = {self.binds}"


OBJECT = Tensor(DType.i1, passing=Passing.OBJECT)
"""The type of a value that is neither a number nor a dense tensor of our dtypes on our device."""


@irdl_attr_definition
class TensorType(BareAttr[Tensor], TypeAttribute):
    name = "fusion.tensor"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Tensor:
        if parser.parse_optional_keyword("object"):
            return OBJECT
        start = parser.pos
        dtype = parser.parse_optional_keyword_in(DType.__members__)
        if dtype is None:
            parser.raise_error(f"expected a dtype, one of {', '.join(DType.__members__)}")
        dims = parser.parse_optional_comma_separated_list(
            parser.Delimiter.SQUARE,
            lambda: (parser.parse_optional_keyword("expanded"), parse_expr(parser)),
        )
        shape = tuple(extent for _, extent in dims or ())
        expanded = frozenset(d for d, (mark, _) in enumerate(dims or ()) if mark)
        has_strides = parser.parse_optional_keyword("strides")
        strides = parse_list(parser, parse_expr) if has_strides else None
        offset = parse_expr(parser) if parser.parse_optional_keyword("offset") else ZERO
        is_sharded = parser.parse_optional_keyword("sharded")
        sharding = parse_list(parser, parse_placement) if is_sharded else ()
        passing = Passing(parser.parse_optional_keyword_in(("host", "scalar")) or "memory")
        has_name = passing is Passing.SCALAR and parser.parse_optional_punctuation("=")
        binds = parse_expr(parser) if has_name else None

        if any((expr.constant or 0) < 0 for expr in (*shape, *(strides or ()), offset)):
            parser.raise_error("sizes, strides and offsets cannot be negative", start)
        if strides is not None and len(strides) != len(shape):
            parser.raise_error(f"expected {len(shape)} strides, got {len(strides)}", start)
        if passing is not Passing.MEMORY and shape:
            parser.raise_error(f"a '{passing}' value cannot have dimensions", start)
        if binds is not None and not DType[dtype].is_integer:
            parser.raise_error("only an integer scalar can name a size", start)
        if is_sharded and (not sharding or passing is not Passing.MEMORY):
            parser.raise_error("expected a tensor in memory, with at least one placement", start)
        for _, split in splits_of(sharding):
            if split.dim >= len(shape) or (split.blocks.constant or bool(split.blocks.atoms)) < 1:
                parser.raise_error(f"a tensor of rank {len(shape)} cannot be {split}", start)
        return Tensor(
            DType[dtype],
            shape,
            expanded,
            strides=strides or None,
            offset=offset,
            passing=passing,
            binds=binds,
            sharding=sharding,
        )

    def exprs(self) -> Iterable[Expr]:
        return self.data._exprs

    def map_exprs(self, function: ExprMap) -> Self:
        return self.new(self.data.map_exprs(function))


def tensor(value: SSAValue) -> Tensor:
    """The type of a value of the `fusion` or `sched` dialect."""
    data: Tensor = value.type.data  # type: ignore[attr-defined]  # `cast` would be a call
    return data
