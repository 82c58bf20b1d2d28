"""Packs that may straddle the end of a merged loop's innermost axis.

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
class Step:
    out: Emitter
    lane: Loop
    axis: str
    """The other axes change only where this one starts again."""
    is_ahead: Condition
    """Holds for the elements before that."""

    @staticmethod
    def of(out: Emitter, piece: Piece, lane: Loop) -> Step | None:
        """None unless `axis` is proved to start again at most once in a pack."""
        for axis in sorted(lane.axes) if len(lane.axes) > 1 and lane.count > 2 else ():
            atom = piece.index[axis].atom
            if atom and atom.kind == "mod" and atom.args[0].slope(lane.name) == 1:
                position, extent = atom.args
                if out.known.proves(at_most(lane.count, extent)):
                    first = (position - lane.variable) % extent
                    return Step(out, lane, axis, less(first + lane.variable, extent))
        return None

    def at_both_ends(self, compute: Callable[[], Values]) -> tuple[Values, Values]:
        def at(element: int) -> Values:
            with self.out.scope():
                self.out.bind(self.lane.name, self.out.index(element))
                return compute()

        return at(0), at(self.lane.count - 1)

    def choose(self, first: Values, last: Values) -> Values:
        """For the present element of the pack."""
        is_ahead = self.out.test([self.is_ahead])
        if is_ahead is None:
            return first
        return {key: select(self.out, is_ahead, first[key], last[key]) for key in first}
