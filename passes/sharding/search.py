"""Chooses a strategy for each op along one axis of a mesh, for the cheapest collectives.

The search walks the ops in order. Its state is where the values that are still needed lie, and
equal states keep only their cheapest history. So it is exact while the states fit in the beam.

One rule comes before the price: an op keeps the split of one of its operands if it can. A tensor
is therefore never gathered in order to be reduced, however small it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.sharding import REPLICATED, Partial, Placement, Split
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.distributed import ReshardOp
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.ops import WelfordOp
from fuser.dialects.fusion.program import FuncOp, ReturnOp
from fuser.passes.sharding.mesh import LATENCY, Mesh, is_transposition
from fuser.passes.sharding.rules import Rules, Strategy

Choices = dict[Operation, Strategy]
_BEAM_WIDTH = 32


class _Placements(NamedTuple):
    """The placement in which a value was made, and those that collectives have given it since."""

    made: Placement
    received: frozenset[Placement] = frozenset()


_EVERYWHERE = _Placements(REPLICATED)
_State = dict[SSAValue, _Placements]
"""Where each live value lies. The values that were made replicated are left out."""


class _Path(NamedTuple):
    cost: float
    state: _State
    strategy: Strategy | None = None
    before: _Path | None = None


class Search:
    def __init__(self, func: FuncOp, mesh: Mesh, earlier: Sequence[Choices]) -> None:
        """`earlier` holds the choices for the axes before this one."""
        self._func, self._mesh, self._earlier = func, mesh, earlier
        self._axis = len(earlier)
        self._rules = Rules(mesh, self._axis)
        self._ops = list(func.block.ops)
        self._last_use = {value: op for op in self._ops for value in (*op.results, *op.operands)}

    def run(self) -> Choices:
        given = {arg: _Placements(self._declared(arg)) for arg in self._func.block.args if arg.uses}
        paths = [_Path(0, {arg: held for arg, held in given.items() if held != _EVERYWHERE})]
        for op in self._ops:
            best: dict[frozenset[tuple[SSAValue, _Placements]], _Path] = {}
            for path in paths:
                for strategy in self._candidates(op, path.state):
                    longer = self._extend(path, op, strategy)
                    key = frozenset(longer.state.items())
                    if key not in best or longer.cost < best[key].cost:
                        best[key] = longer
            paths = sorted(best.values(), key=self._expected_cost)[:_BEAM_WIDTH]
        choices, path = Choices(), paths[0]
        for op in reversed(self._ops):
            assert path.strategy and path.before
            choices[op], path = path.strategy, path.before
        self._narrow(choices)
        return choices

    def _declared(self, value: SSAValue) -> Placement:
        return self._mesh.sharding(tensor(value))[self._axis]

    def _expected_cost(self, path: _Path) -> float:
        """The cost so far, plus that of the collectives which partial results have put off."""
        owed = (
            isinstance(held.made, Partial) and not held.received for held in path.state.values()
        )
        return path.cost + LATENCY * sum(owed)

    def _candidates(self, op: Operation, state: _State) -> list[Strategy]:
        holdings = [state.get(operand, _EVERYWHERE) for operand in op.operands]
        if isinstance(op, ReshardOp | UpdateOp):
            return [Strategy.uniform(op, self._declared(op.result))]
        if isinstance(op, ReturnOp):
            returned = (self._returned(n, held.made) for n, held in enumerate(holdings))
            return [Strategy(tuple(returned), ())]
        kept = [
            (position, placement)
            for position, held in enumerate(holdings)
            for placement in (held.made, *sorted(held.received, key=str))
        ]
        found = list(self._keeping(op, [pair for pair in kept if isinstance(pair[1], Split)]))
        split = [p for p, held in enumerate(holdings) if isinstance(held.made, Split)]
        stuck = [position for position in split if REPLICATED not in holdings[position].received]
        if stuck and found:
            return list(dict.fromkeys(found))
        found.append(Strategy.uniform(op, REPLICATED))
        found += self._keeping(op, [pair for pair in kept if isinstance(pair[1], Partial)])
        moves = [(p, Split(dim)) for p in stuck for dim in range(tensor(op.operands[p]).rank)]
        return list(dict.fromkeys((*found, *self._keeping(op, moves))))

    def _keeping(self, op: Operation, kept: Sequence[tuple[int, Placement]]) -> Iterator[Strategy]:
        strategies = (self._rules.keeping(op, *pair) for pair in kept)
        return (each for each in strategies if each and self._suits_earlier_axes(op, each))

    def _suits_earlier_axes(self, op: Operation, strategy: Strategy) -> bool:
        strategies = (*(choices[op] for choices in self._earlier), strategy)
        shardings = zip(*((*each.operands, *each.results) for each in strategies))
        return not self._earlier or all(map(self._mesh.allows, shardings))

    def _returned(self, position: int, made: Placement) -> Placement:
        """The placement of a result. Unless it is declared, it is not partial, and it is split in
        blocks only if an input is."""
        end = self._func.terminator
        if declared := self._func.outputs.data[position].sharding:
            return declared[self._axis]
        owner = end.operands[position].owner
        if owner is self._func.block or isinstance(owner, ReshardOp | UpdateOp):
            return made
        if not isinstance(made, Split):
            return REPLICATED
        before = tuple(choices[end].operands[position] for choices in self._earlier)
        given = map(self._declared, self._func.block.args)
        is_given = any(isinstance(each, Split) and each.blocks == made.blocks for each in given)
        is_plain = made.blocks == self._mesh.parts(before, made.dim)
        return made if is_plain or is_given else REPLICATED

    def _extend(self, path: _Path, op: Operation, strategy: Strategy) -> _Path:
        cost, state = path.cost, dict(path.state)
        for operand, want in zip(op.operands, strategy.operands):
            if (held := state.get(operand)) is None:
                continue
            kind, forms = tensor(operand), (held.made, *held.received)
            if price := min(self._mesh.price(kind, have, want, self._axis) for have in forms):
                is_direct = is_transposition(held.made, want) or (
                    isinstance(held.made, Partial) and isinstance(want, Split)
                )
                got = want if is_direct else REPLICATED
                state[operand] = _Placements(held.made, held.received | {got})
            # An extra byte breaks ties in favour of split results and of early collectives.
            cost += price + (isinstance(want, Partial) or want != held.made)
        source = strategy.operands[0] if isinstance(op, WelfordOp) else None
        if isinstance(source, Split) and strategy.results[0] == REPLICATED:
            cost += LATENCY
        made = zip(op.results, strategy.results)
        state |= {result: _Placements(each) for result, each in made if each != REPLICATED}
        for value in (*op.operands, *op.results):
            if self._last_use[value] is op:
                state.pop(value, None)
        return _Path(cost, state, strategy, path)

    def _narrow(self, choices: Choices) -> None:
        """A replicated op whose readers all want one shard of it computes only that. Where this
        reaches a partial result, an all-reduce becomes a reduce-scatter."""
        *ops, end = self._ops
        returned = list(choices[end].operands)
        for op in reversed(ops):
            is_fixed = isinstance(op, ReshardOp | UpdateOp) or len(op.results) != 1
            uses = [] if is_fixed else list(op.results[0].uses)
            if not uses or choices[op] != Strategy.uniform(op, REPLICATED):
                continue
            positions = [use.index for use in uses if use.operation is end]
            reads = (use for use in uses if use.operation is not end)
            demands = {choices[use.operation].operands[use.index] for use in reads}
            want = next(iter(demands)) if demands else returned[positions[0]]
            demands.update(self._returned(position, want) for position in positions)
            if demands != {want} or not isinstance(want, Split):
                continue
            strategy = self._rules.yielding(op, want)
            if strategy and self._suits_earlier_axes(op, strategy):
                choices[op] = strategy
                for position in positions:
                    returned[position] = want
        choices[end] = Strategy(tuple(returned), ())
