"""A graph whose tensors can be scheduled."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import ReductionOp
from fuser.frontend.graph.graph import RecordedGraph
from fuser.frontend.graph.handles import Operand, Val, type_of, value_of
from fuser.frontend.graph.recording import handles_in
from fuser.frontend.scheduling.calls import SchedulingCalls
from fuser.frontend.scheduling.domains import Domain
from fuser.frontend.scheduling.handles import TensorView
from fuser.runtime.common.facade import state_of


class SchedulableGraph(RecordedGraph):
    def __init__(self) -> None:
        super().__init__()
        self.domains: dict[TensorView, Domain] = {}
        """What the scheduling calls have made of each tensor's axes."""
        self._hidden: dict[ReductionOp, TensorView] = {}
        self.sched = SchedulingCalls(self)

    @property
    def is_scheduled(self) -> bool:
        return any(domain.is_scheduled for domain in self.domains.values())

    def tensor(self, value: SSAValue) -> TensorView:
        return TensorView(self, value)

    def tensor_operand(self, operand: Operand, op: str) -> TensorView:
        if not isinstance(operand, TensorView):
            raise TypeError(f"{op}: expected a tensor of this definition, got {operand!r}")
        self.handle(operand, op)
        return operand

    def operand_type(self, operand: Operand, op: str) -> Tensor:
        """The type of an operand that must be a tensor of this graph."""
        return type_of(self.tensor_operand(operand, op))

    def domain(self, tensor: TensorView, op: str) -> Domain:
        if self.tensor_operand(tensor, op) not in self.domains:
            self.domains[tensor] = Domain(self, tensor)
            self.domains[tensor].find_root()
        return self.domains[tensor]

    def tensors(self) -> list[TensorView]:
        """All that the user has got, and the reductions that ops such as `var_mean` hide."""
        handles = (each for each in self.recording.numbers if isinstance(each, TensorView))
        return list(dict.fromkeys([*handles, *self.domains, *self.hidden_reductions()]))

    def hidden_reductions(self) -> list[TensorView]:
        """Those that an op, such as `sum` with `keepdim`, has computed and not returned."""
        known = (*self.recording.numbers, *self.domains)
        shown = {value_of(each).owner for each in known if state_of(each).was_reduced}
        for op in self.block.ops:
            if isinstance(op, ReductionOp) and op not in shown and op not in self._hidden:
                self._hidden[op] = self.tensor(op.results[0])
                state_of(self._hidden[op]).was_reduced = True
        return list(self._hidden.values())

    def number_hidden(self, args: Sequence[object]) -> None:
        if self._hidden:
            unnumbered = {each for each in handles_in(args) if each not in self.recording.numbers}
            if not unnumbered.isdisjoint(self._hidden.values()):
                self.sched.tensors()


def graph_of(handle: Val) -> SchedulableGraph:
    graph = state_of(handle).graph
    assert isinstance(graph, SchedulableGraph)
    return graph
