"""Puts one definition's lines into a plan that equal definitions share.

A plan knows only origins. Most plans run as they are, so that their binaries are shared too. One
is copied for a definition if it can fail while it runs, or if a profiler wants line tables.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.locations import NO_ORIGIN, Place, defining_ops, place
from fuser.lowering.cuda.line_marks import with_check_places
from fuser.lowering.cuda.printer import print_source
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.compile.plan import Kernel, Launch, LibraryCall, Plan, Step
from fuser.runtime.launch.executable import Executable

_SET_BY_NSIGHT_COMPUTE = "NV_COMPUTE_PROFILER_PERFWORKS_DIR"


def wants_line_tables() -> bool:
    if choice := os.environ.get("FUSER_LINEINFO"):
        return choice != "0"
    return _SET_BY_NSIGHT_COMPUTE in os.environ


class Lines:
    """The places of a definition's ops."""

    def __init__(self, module: ModuleOp) -> None:
        self._module = module
        self._has_line_tables = wants_line_tables()
        self._copies: WeakKeyDictionary[Executable, Executable] = WeakKeyDictionary()

    @cached_property
    def _places(self) -> dict[int, Place | None]:
        with working_on_ir():
            return {NO_ORIGIN: None} | dict(enumerate(map(place, defining_ops(self._module))))

    def keep_tables(self) -> bool:
        """Turns line tables on, and says whether they were off."""
        was_off, self._has_line_tables = not self._has_line_tables, True
        if was_off:
            self._copies.clear()
        return was_off

    def place(self, origin: int) -> Place | None:
        return self._places.get(origin)

    def marked_source(self, kernel: Kernel) -> str:
        """With a `#line` mark before each statement."""
        with working_on_ir():
            return print_source(kernel.func, self.places_in(kernel).get)

    def places_in(self, kernel: Kernel) -> dict[Operation, Place | None]:
        return dict(zip(kernel.func.walk(), map(self.place, kernel.origins), strict=True))

    def plan(self, shared: Plan) -> Plan:
        if not (self._has_line_tables or shared.can_fail):
            return shared
        kernels = {kernel.name: self.kernel(kernel) for kernel in shared.kernels}
        return replace(shared, steps=tuple(self._step(step, kernels) for step in shared.steps))

    def executable(self, shared: Executable) -> Executable:
        if not (self._has_line_tables or shared.plan.can_fail):
            return shared
        if (copy := self._copies.get(shared)) is None:
            # Binaries from a saved file are worth more than a line in an assertion's message.
            binaries = None if self._has_line_tables else shared.binaries_at_hand
            copy = self._copies[shared] = Executable(self.plan(shared.plan), binaries)
        return copy

    @contextmanager
    def locating_refusals(self) -> Iterator[None]:
        """A pass that refuses a whole kernel has no op to blame, so name the definition."""
        try:
            yield
        except PassFailedException as error:
            first = next(filter(None, self._places.values()), None)
            if first and not first.column:  # the commands place errors in a file of IR themselves
                error.args = (f"{error} (in the fusion that starts at {first})",)
            raise

    def _step(self, step: Step, kernels: Mapping[str, Kernel]) -> Step:
        if type(step) is LibraryCall:
            return replace(step, place=self.place(step.origin))
        if isinstance(step, Launch) and (kernel := kernels[step.kernel.name]) is not step.kernel:
            return replace(step, kernel=kernel)
        return step

    def kernel(self, kernel: Kernel) -> Kernel:
        if not (self._has_line_tables or kernel.checks):
            return kernel
        places = tuple(map(self.place, kernel.checks))
        if self._has_line_tables:
            source = self.marked_source(kernel)
        else:
            source = with_check_places(kernel.source, places)
        return replace(kernel, source=source, check_places=places)
