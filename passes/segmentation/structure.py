"""Tells which segments are equal, as those of a model's layers are."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from fuser.dialects.common.tensor import Tensor
from fuser.passes.kernels.segment import Segment


class Structure(NamedTuple):
    key: Hashable
    """Equal for segments that compute the same from inputs of the same types."""
    inputs: list[SSAValue]
    """In an order that corresponds between segments with equal keys."""


class Structures:
    """Numbers each distinct op and type once, since hashing them is most of a key's cost."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._ops: dict[Operation, int] = {}
        self._stored: dict[SSAValue, int] = {}

    def of(self, segment: Segment) -> Structure:
        """Walks back from the outputs, so the order of the ops in their block does not matter."""
        places: dict[SSAValue, int] = {}
        inputs: list[SSAValue] = []
        words: list[Hashable] = []
        pending: list[SSAValue] = [value for value, _ in reversed(segment.outputs)]
        while pending:
            value = pending[-1]
            if value in places:
                pending.pop()
            elif value in segment.inputs:
                places[value] = len(places)
                inputs.append(value)
                words.append(self._stored_number(value, segment.inputs[value]))
            else:
                assert isinstance(value, OpResult)
                op = value.op
                if missing := [operand for operand in op.operands if operand not in places]:
                    pending += reversed(missing)
                    continue
                words.append((self._op_number(op), *(places[operand] for operand in op.operands)))
                for result in op.results:
                    places[result] = len(places)
        stores = [(places[v], self._stored_number(v, stored)) for v, stored in segment.outputs]
        return Structure((tuple(words), tuple(stores)), inputs)

    def _op_number(self, op: Operation) -> int:
        if op not in self._ops:
            self._ops[op] = self._number((op.name, *op.properties.values(), *op.result_types))
        return self._ops[op]

    def _stored_number(self, value: SSAValue, stored: Tensor) -> int:
        if value not in self._stored:
            self._stored[value] = self._number(stored)
        return self._stored[value]

    def _number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))
