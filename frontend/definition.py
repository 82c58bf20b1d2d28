"""`FusionDefinition`: records a tensor program, and runs it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from fuser.dialects.dtypes import Number
from fuser.dialects.expr import ZERO
from fuser.dialects.tensor import Passing, Tensor
from fuser.frontend.data_type import DataType, from_torch, to_dtype
from fuser.frontend.graph import Graph
from fuser.frontend.handles import TensorView, Val
from fuser.frontend.layouts import compute_tensor_descriptor, declare_tensor
from fuser.frontend.ops import Operators
from fuser.runtime import reference
from fuser.runtime.comparison import compare
from fuser.runtime.devices import SIMULATOR, DeviceLike, choose_device
from fuser.runtime.program import Options, Program
from fuser.runtime.torch_types import TORCH_DTYPES, Input

Inputs = Iterable[Input | Sequence[Input]]


@dataclass(frozen=True)
class KernelReport:
    scheduler: str
    source: str


@dataclass(frozen=True)
class Explanation:
    kernels: list[KernelReport]
    """In the order of their launches."""


class FusionDefinition:
    """Define inputs, ops and outputs in a `with` block, and then call `execute`.

    With `exact=True`, kernels do not use the hardware's quick `exp` and division, which otherwise
    serve values that are rounded to 16 bits anyway.
    """

    def __init__(self, *, exact: bool = False) -> None:
        self._graph = Graph()
        self._options = Options(exact=exact)
        self._compiled: tuple[int, Program] | None = None
        self.ops = Operators(self._graph)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """Adds an input, in one of two forms:

        `(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`
        `(sizes, strides, dtype=Float, static_sizes=False, is_cpu=False)`
        """
        second = args[1] if len(args) > 1 and isinstance(args[1], Sequence) else ()
        has_strides = any(type(item) is int for item in second)
        if has_strides or {"sizes", "strides", "static_sizes"} & kwargs.keys():
            return self._tensor_from_strides(*args, **kwargs)
        return self._tensor_from_shape(*args, **kwargs)

    def _tensor_from_shape(
        self,
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> TensorView:
        if is_cpu and len(shape):
            raise RuntimeError(f"define_tensor: is_cpu needs a 0-dim shape, got {list(shape)}")
        kind = declare_tensor(self._graph, to_dtype(dtype), shape, contiguity, stride_order)
        kind = replace(kind, passing=Passing.HOST, offset=ZERO) if is_cpu else kind
        return self._graph.tensor(self._graph.add_input(kind))

    def _tensor_from_strides(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> TensorView:
        contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
        shape = [size if static_sizes or size == 1 or size < -1 else -1 for size in sizes]
        return self._tensor_from_shape(shape, contiguity, dtype, is_cpu, stride_order)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        """Adds an input with the dtype, rank and layout of `tensor`."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"from_pytorch: expected a tensor, got {type(tensor).__name__}")
        dtype = from_torch(tensor.dtype)
        return self._tensor_from_strides(tensor.shape, tensor.stride(), dtype, static_sizes)

    def define_scalar(
        self, value: Number | DataType | None = None, dtype: DataType | None = None
    ) -> Val:
        """Adds a constant or, without a value, an input."""
        graph = self._graph
        if isinstance(value, DataType):
            value, dtype = None, value
        dtype = None if dtype is DataType.Null else dtype
        if value is None:
            element = to_dtype(dtype or DataType.Double)
            size = graph.new_symbol("n", is_signed=True) if element.is_integer else None
            return Val(
                graph, graph.add_input(Tensor(element, passing=Passing.SCALAR, binds=size)), size
            )
        if dtype is None:
            return graph.handle(value, "define_scalar")
        exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        return graph.constant(exact.to(TORCH_DTYPES[to_dtype(dtype)]).item(), to_dtype(dtype))

    def add_output(self, output: TensorView, alias_input: TensorView | None = None) -> None:
        """Returns `output` from each call or, given `alias_input`, writes it over that input."""
        if not self._graph.handle(output, "add_output").is_tensor():
            raise RuntimeError("add_output: expected a tensor, got a scalar")
        if alias_input is None:
            self._graph.add_output(output._value, output._type.logical())
        else:
            target = self._graph.tensor_operand(alias_input, "add_output")
            self._graph.add_update(target._value, output._value)

    def execute(self, inputs: Inputs, *, device: DeviceLike = None) -> list[torch.Tensor]:
        """Runs on the GPU that holds the inputs, or on the simulator if they are CPU tensors."""
        return self._program()(_flatten(inputs), device)

    def validate(
        self,
        inputs: Inputs,
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: DeviceLike = None,
    ) -> list[torch.Tensor]:
        """Executes, and raises `AssertionError` unless the outputs match the references. Without
        those, the graph is evaluated op by op in torch."""
        program, values = self._program(), _flatten(inputs)
        if reference_outputs is None:
            program.bind(values)
            reference_outputs = reference.evaluate(
                program.module, values, choose_device(values, device)
            )
        outputs = program(values, device)
        compare(program.module, program.bind(values), outputs, reference_outputs)
        return outputs

    def explain(self, inputs: Inputs) -> Explanation:
        """The kernels that these inputs would get. Without a CUDA input, those for an H100."""
        program, values = self._program(), _flatten(inputs)
        program.bind(values)
        on_gpu = (v.device for v in values if isinstance(v, torch.Tensor) and v.is_cuda)
        plan, _ = program.plan(values, next(on_gpu, SIMULATOR))
        return Explanation([KernelReport(k.scheduler, k.source) for k in plan.kernels])

    def _program(self) -> Program:
        graph = self._graph
        if self._compiled is None or self._compiled[0] != graph.version:
            if not (graph.outputs or graph.updates):
                raise NotImplementedError("the definition has no outputs; call add_output first")
            self._compiled = graph.version, Program(graph.module(), self._options)
        return self._compiled[1]


def _flatten(inputs: Inputs) -> list[Input]:
    if isinstance(inputs, torch.Tensor):
        raise TypeError("expected a list of inputs, got one tensor; put it in a list")
    values: list[Any] = []
    for item in inputs:
        values += item if isinstance(item, list | tuple) else (item,)
    return values
