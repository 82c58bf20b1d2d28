"""Says in words why each step ends where it does."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import Operation

from fuser.dialects.common.batch import entries_of
from fuser.dialects.fusion.distributed import CollectiveOp
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import AliasOp, CallOp, ReturnOp
from fuser.passes.segmentation.reasons import Cut
from fuser.runtime.compile.plan import Alias, LibraryCall, Update
from fuser.runtime.explain.levels import Levels, Part, Work

Namer = Callable[[Work], str]


class Endings:
    def __init__(self, levels: Levels, name: Namer) -> None:
        self._levels, self._name = levels, name
        self._parts: dict[Operation | None, Part] = {part.op: part for part in levels.parts}
        self._ops = levels.by_position
        self._cuts: dict[Operation | None, list[Cut]] = {}
        for cut in levels.cuts or ():
            self._cuts.setdefault(self._ops[cut.first], []).append(cut)

    def of(self, step: Work) -> list[str]:
        match step:
            case LibraryCall() if isinstance(self._levels.part_of(step).op, CollectiveOp):
                return [f"{step.function} talks to other ranks, through torch.distributed"]
            case LibraryCall() if choice := self._levels.part_of(step).choice:
                return [f"torch runs {step.function}: {choice}"]
            case LibraryCall():
                return [f"{step.function} has no generated kernel, so torch runs it"]
            case Alias():
                return ["it is a view of a tensor in memory, so nothing runs"]
            case Update():
                update = self._levels.part_of(step).op
                assert isinstance(update, UpdateOp)
                why = update.because.data if update.because else "its kernel is as it was given"
                return [f"an input is overwritten by a copy, and not in place: {why}"]
        part = self._levels.part_of(step)
        if isinstance(part.op, CallOp) and part.op.because:
            return [f"it copies the destination of a write, since {part.op.because.data}"]
        own, count = part.own_steps, len(entries_of(part.op))
        starts = part.starting_steps
        if any(step is each for each in starts):
            return [f"a scan spans the grid, so {self._name(own[0])} needs a start for each block"]
        notes = [
            f"a reduction spans the grid, so {self._name(later)} combines the blocks' results"
            for later in (
                part.steps[len(starts) + len(own) :] if any(step is each for each in own) else ()
            )
        ]
        if count > 1:
            launches = "one launch" if len(own) == 1 else f"{len(own)} launches"
            notes.insert(0, f"{count} equal calls are batched into {launches}")
        if part.choice:
            notes.insert(0, f"it computes a product: {part.choice}")
        if self._levels.cuts is None:
            return [*notes, "its ops were chosen by hand, and not by segmentation"]
        reasons = [*map(self._cut, self._cuts.get(part.op, ())), *self._readers(part.op)]
        return [*dict.fromkeys((*notes, *reasons))]

    def _first_name(self, position: int) -> str:
        return self._name(self._parts[self._ops[position]].steps[0])

    def _cut(self, cut: Cut) -> str:
        if cut.between is not None:
            why = f"{self._first_name(cut.between)} must run between them"
        else:
            why = cut.objection or "they are too far apart for the search to have tried it"
        reads = "its result" if cut.is_dependent else "the same tensor"
        return f"not merged with {self._first_name(cut.second)}, which reads {reads}: {why}"

    def _readers(self, op: Operation) -> list[str]:
        """A reason for each reader of the op's results that is not a kernel."""
        reasons = ["it writes in place"] if isinstance(op, CallOp) and op.ties else []
        for user in (use.operation for result in op.results for use in result.uses):
            match user:
                case LibraryOp() | OpaqueOp() | CollectiveOp():
                    name = self._name(self._parts[user].steps[0])
                    reasons.append(f"{name} is a library call, which reads its result from memory")
                case UpdateOp():
                    reasons.append("its result is copied over an input")
                case AliasOp():
                    reasons += self._readers(user)
                case ReturnOp():
                    reasons.append("it writes an output")
        return reasons
