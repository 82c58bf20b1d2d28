"""Makes whole vectors of a load that an unrolled loop interleaves with the vector loop.

A byte of packed weights holds two values. The vector loop `v` runs over the bytes, and an unrolled
loop `u` over the two values, so the other factor is read at `2*v + u`. Neither loop alone moves
along that in steps of one, but the two together do.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fuser.dialects.common.expr import Expr, as_expr, symbol
from fuser.dialects.sched.nest import Piece
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.emitter import Emitter
from fuser.lowering.kernel.accesses import MemoryAccess
from fuser.lowering.kernel.tiles import Tile


@dataclass(frozen=True)
class Interleaving:
    piece: Piece
    """The two loops are one vector loop here."""
    element: dict[str, Expr]
    """That loop's variable, in terms of the two."""

    @staticmethod
    def of(out: Emitter, piece: Piece, access: MemoryAccess) -> Interleaving | None:
        vector, address = access.vector_loop, access.address
        if not vector or access.mask:
            return None
        tested = {name for limit in piece.limits for name in limit.condition.expr.names}
        for inner in piece.bound_to(Binding.UNROLL):
            is_woven = address.slope(inner.name) == 1 and address.slope(vector.name) == inner.count
            if is_woven and inner.name not in tested:
                length = vector.count * inner.count
                name = out.new_variable("element", length)
                both = replace(
                    vector, name=name, extent=as_expr(length), axes=vector.axes | inner.axes
                )
                parts = {
                    vector.name: symbol(name) // inner.count,
                    inner.name: symbol(name) % inner.count,
                }
                loops = (
                    both if loop is vector else loop for loop in piece.loops if loop is not inner
                )
                merged = replace(piece.substitute(parts), loops=tuple(loops))
                return Interleaving(merged, {name: vector.variable * inner.count + inner.variable})
        return None

    def as_read(self, tile: Tile) -> Tile:
        """A tile that was filled along the one loop, for a reader that runs the two."""
        return replace(tile, element=tile.element.substitute(self.element))
