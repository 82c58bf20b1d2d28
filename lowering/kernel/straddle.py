"""Vectors that may straddle the end of a merged loop's innermost axis.

Eight pixels of a 7x7 image belong to at most two channels. So what depends only on the channel is
computed for the first and for the last of them, and each pixel takes one of the two.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fuser.dialects.common.expr import Condition, at_most, less
from fuser.dialects.sched.nest import Loop, Piece
from fuser.lowering.emit.arithmetic import select
from fuser.lowering.emit.emitter import Emitter

Values = dict[SSAValue, SSAValue]


@dataclass(frozen=True)
class Straddle:
    out: Emitter
    vector_loop: Loop
    axis: str
    """The innermost of the merged axes. The others change only where it wraps around."""
    is_before_wrap: Condition
    """Holds for the elements of a vector that come before `axis` wraps around."""

    @staticmethod
    def of(out: Emitter, piece: Piece, vector_loop: Loop) -> Straddle | None:
        """Returns None unless an axis is proved to wrap around at most once in a vector."""
        if len(vector_loop.axes) <= 1 or vector_loop.count <= 2:
            return None
        for axis in sorted(vector_loop.axes):
            atom = piece.index[axis].atom
            if atom and atom.kind == "mod" and atom.args[0].slope(vector_loop.name) == 1:
                position, extent = atom.args
                if out.known.proves(at_most(vector_loop.count, extent)):
                    first = (position - vector_loop.variable) % extent
                    return Straddle(
                        out, vector_loop, axis, less(first + vector_loop.variable, extent)
                    )
        return None

    def at_both_ends(self, compute: Callable[[], Values]) -> tuple[Values, Values]:
        def at(element: int) -> Values:
            with self.out.scope():
                self.out.bind(self.vector_loop.name, self.out.index(element))
                return compute()

        return at(0), at(self.vector_loop.count - 1)

    def choose(self, first: Values, last: Values) -> Values:
        """Selects, for the current element of the vector, the values of the end that it shares."""
        is_before_wrap = self.out.test([self.is_before_wrap])
        if is_before_wrap is None:
            return first
        return {key: select(self.out, is_before_wrap, first[key], last[key]) for key in first}
