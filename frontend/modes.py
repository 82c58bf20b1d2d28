"""The modes of a `FusionDefinition`, which decide what a call runs.

    Undecided --execute--> Automatic <--segment--> Segmented
        |
        +--manual_execute--> Manual

As in nvFuser, a definition that has run in one branch is refused by the other.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from fuser.frontend.executor import Executor, FusionExecutorCache, ManualExecutor
from fuser.frontend.fusion import Fusion
from fuser.frontend.scheduling.graph import SchedulableGraph
from fuser.frontend.segments import Segmentation
from fuser.runtime.common.facade import state_of

if TYPE_CHECKING:
    from fuser.frontend.definition import FusionDefinition

DEFINITIONS: WeakValueDictionary[int, FusionDefinition] = WeakValueDictionary()
"""By their `id`, which is all that Dynamo can pass on of an object."""


class Mode:
    def __init__(self, fec: FusionExecutorCache) -> None:
        self.fec = fec
        self.executor = state_of(fec)


class Undecided(Mode):
    """Nothing has run. `explain` and `save` may have used the executor, which is automatic."""


class Automatic(Mode):
    """`execute` runs the whole fusion, with the compiler's schedules."""


class Manual(Mode):
    """`manual_execute` runs the fusion as one kernel, with the user's schedule."""

    executor: ManualExecutor

    def __init__(self, fusion: Fusion) -> None:
        super().__init__(FusionExecutorCache(fusion, auto_schedule=False))


class Segmented(Mode):
    """`execute` runs one definition for each step of the fusion."""

    def __init__(
        self, fec: FusionExecutorCache, segmentation: Segmentation, segments: list[FusionDefinition]
    ) -> None:
        super().__init__(fec)
        self.segmentation, self.segments = segmentation, segments
        self.version = self.executor.fusion.graph.version
        """The version of the graph that was segmented."""


@dataclass(slots=True)
class DefinitionState:
    graph: SchedulableGraph
    """What the definition's own calls have recorded. An assigned `fec` runs an equal graph."""
    mode: Mode

    @property
    def is_scheduled_by_hand(self) -> bool:
        return isinstance(self.mode, Manual) or self.mode.executor.fusion.is_scheduled

    def fec(self) -> FusionExecutorCache:
        """The executor that runs the definition, or that would if it ran now."""
        return self.manual().fec if self.is_scheduled_by_hand else self.mode.fec

    def executor(self) -> Executor:
        return state_of(self.fec())

    def automatic(self) -> FusionExecutorCache:
        if isinstance(self.mode, Manual):
            raise AssertionError("manual_execute has run this definition; execute needs its own")
        return self.mode.fec

    def manual(self) -> Manual:
        """The mode that `manual_execute` would run in. It is not entered yet."""
        return self.mode if isinstance(self.mode, Manual) else Manual(self.mode.fec.fusion())
