"""A graph whose tensors can be scheduled."""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.ops import ReductionOp
from fuser.frontend.graph.graph import RecordedGraph
from fuser.frontend.graph.handles import Operand, Val, type_of, value_of
from fuser.frontend.scheduling.calls import SchedulingCalls
from fuser.frontend.scheduling.domains import Domain
from fuser.frontend.scheduling.handles import TensorView
from fuser.runtime.common.facade import state_of


class SchedulableGraph(RecordedGraph):
    def __init__(self) -> None:
        super().__init__()
        self.domains: dict[TensorView, Domain] = {}
        """What the scheduling calls have made of each tensor's axes."""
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
        tensors = [*handles, *self.domains]
        shown = {value_of(tensor).owner for tensor in tensors if state_of(tensor).was_reduced}
        for op in self.block.ops:
            if isinstance(op, ReductionOp) and op not in shown:
                tensors.append(hidden := self.tensor(op.results[0]))
                state_of(hidden).was_reduced = True
        return list(dict.fromkeys(tensors))


def graph_of(handle: Val) -> SchedulableGraph:
    graph = state_of(handle).graph
    assert isinstance(graph, SchedulableGraph)
    return graph
