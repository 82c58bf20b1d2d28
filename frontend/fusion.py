"""`fd.fusion`: the graph of a definition, apart from what runs it."""

from __future__ import annotations

from collections.abc import Hashable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.fusion.ops import ConstantOp, SizeOp
from fuser.dialects.fusion.program import FuncOp, entry_of
from fuser.frontend.builder import Builder
from fuser.frontend.graph import Graph
from fuser.frontend.handles import TensorView, Val
from fuser.frontend.unsupported import refused_function
from fuser.passes.graph_pass import erase_dead_ops
from fuser.runtime.program import Options


class Fusion:
    """Two are equal if they have the same inputs, ops and outputs, however those were spelled."""

    def __init__(self) -> None:
        self._graph = Graph()
        self._builder = Builder(self._graph)
        self._options = Options()

    def inputs(self) -> list[Val]:
        return list(self._graph.inputs)

    def outputs(self) -> list[Val]:
        return [handle for handle, _ in self._graph.outputs]

    def vals(self) -> list[Val]:
        return list(self._graph.recording.numbers)

    def add_input(self, input: Val) -> None:
        """Makes `input`, from `define_tensor` or `define_scalar`, the last of the inputs."""
        if self._graph.inputs[-1:] != [input]:
            self._graph.recording.call("fusion.add_input", self._graph.move_input_last, input)

    def add_output(self, output: Val, alias_input: TensorView | None = None) -> None:
        self._builder.add_output(output, alias_input)

    def print_math(self, from_outputs_only: bool = True) -> str:
        """The `fusion` IR, which `fuser-opt` and `define_ir` read."""
        module = self._graph.module()
        if from_outputs_only:
            erase_dead_ops(entry_of(module))
        return f"{module!s}\n"

    print_kernel = refused_function(
        "Fusion.print_kernel", "kernels depend on the inputs; use fd.explain(inputs)"
    )

    def _structure(self) -> Hashable:
        return _structure(self._graph.module()), self._options

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fusion):
            return NotImplemented
        return self._structure() == other._structure()

    def __hash__(self) -> int:
        return hash(self._structure())


def _structure(module: ModuleOp) -> Hashable:
    """Constants and sizes count where they are used, so the place of their definition does not."""
    names: dict[SSAValue, Hashable] = {}
    parts: list[Hashable] = []
    for op in module.walk():
        operands = tuple(names[operand] for operand in op.operands)
        part = op.name, operands, tuple(op.properties.items()), tuple(op.result_types)
        if isinstance(op, ConstantOp | SizeOp):
            names[op.result] = part
            continue
        defined = op.block.args if isinstance(op, FuncOp) else op.results
        names.update({value: (len(parts), value.index) for value in defined})
        parts.append((part, tuple(value.type for value in defined)))
    return tuple(parts)
