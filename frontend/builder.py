"""The calls that define a fusion: its inputs, its constants and its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.common.expr import ZERO
from fuser.dialects.common.tensor import Passing, Tensor
from fuser.dialects.text import parse_module
from fuser.frontend.graph.data_type import DataType, from_torch, to_dtype
from fuser.frontend.graph.handles import Val, type_of, value_of
from fuser.frontend.graph.layouts import compute_tensor_descriptor, declare_tensor, memory_order
from fuser.frontend.graph.recording import RecordedOps
from fuser.frontend.ops import Operators
from fuser.frontend.scheduling.graph import SchedulableGraph
from fuser.frontend.scheduling.handles import TensorView
from fuser.runtime.common.facade import state_of
from fuser.runtime.common.torch_types import TORCH_DTYPES


class Builder:
    def __init__(self, graph: SchedulableGraph, ops: Operators | None = None) -> None:
        """All builders of one graph must share their `ops`, which count the random draws."""
        self._graph = graph
        self._record = graph.recording.call
        self.ops = ops or cast(Operators, RecordedOps(Operators(graph), graph.recording))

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

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        """Adds an input with the dtype, rank and layout of `tensor`."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"from_pytorch: expected a tensor, got {type(tensor).__name__}")
        if tensor.device.type not in ("cuda", "cpu", "meta") or tensor.layout is not torch.strided:
            raise ValueError(
                "from_pytorch: expected a dense CUDA, CPU or meta tensor, "
                f"got a {tensor.layout} one on {tensor.device}"
            )
        dtype = from_torch(tensor.dtype)
        return self._tensor_from_strides(tensor.shape, tensor.stride(), dtype, static_sizes)

    def define_scalar(
        self, value: Number | DataType | None = None, dtype: DataType | None = None
    ) -> Val:
        """Adds a constant or, without a value, an input."""
        if isinstance(value, DataType):
            if dtype is not None:
                raise TypeError("define_scalar: expected a value and a dtype, got two dtypes")
            value, dtype = None, value
        if dtype is None or dtype is DataType.Null:
            if value is not None:
                return self._record("define_scalar", self._scalar, value)
            dtype = DataType.Double
        return self._record("define_scalar", self._scalar, value, dtype=dtype)

    def define_vector(self, size: int) -> list[Val]:
        """Adds `size` integer inputs, which `execute` takes one by one or as a list."""
        return self._record("define_vector", self._vector, size)

    def define_ir(self, text: str) -> None:
        """Makes a module of `fusion` IR the whole of this definition. Raises `IRError`."""
        self._record("define_ir", lambda ir: self._graph.adopt(parse_module(ir)), text)

    def add_output(self, output: Val, alias_input: TensorView | None = None) -> None:
        """Returns `output` from each call or, given `alias_input`, writes it over that input."""
        if alias_input is None:
            self._record("add_output", self._return, output)
        else:
            self._record("add_output", self._overwrite, output, alias_input)

    def _tensor_from_strides(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> TensorView:
        contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
        shape = [size if static_sizes or size == 1 or size < 0 else -1 for size in sizes]
        return self._tensor_from_shape(shape, contiguity, dtype, is_cpu, stride_order)

    def _tensor_from_shape(
        self,
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> TensorView:
        """Every form of `define_tensor` is recorded as this one."""
        named = {"shape": shape, "contiguity": contiguity, "dtype": dtype, "is_cpu": is_cpu}
        if list(stride_order) not in ([], list(reversed(range(len(shape))))):
            named["stride_order"] = stride_order
        return self._record("define_tensor", self._tensor, **named)

    def _tensor(self, dtype: DataType, is_cpu: bool, **layout: Any) -> TensorView:
        type_ = declare_tensor(self._graph, to_dtype(dtype), **layout)
        if is_cpu and type_.rank:
            raise RuntimeError(f"define_tensor: is_cpu needs a 0-dim shape, got {layout['shape']}")
        type_ = replace(type_, passing=Passing.HOST, offset=ZERO) if is_cpu else type_
        return cast(TensorView, self._graph.add_input(type_))

    def _scalar(self, value: Number | None, dtype: DataType | None = None) -> Val:
        graph = self._graph
        if not isinstance(value, Number | None):
            raise TypeError(f"define_scalar: expected a number, a dtype or None, got {value!r}")
        if value is None:
            element = to_dtype(dtype or DataType.Double)
            size = graph.new_symbol("n", is_signed=True) if element.is_integer else None
            return graph.add_input(Tensor(element, passing=Passing.SCALAR, binds=size))
        if dtype is None:
            return graph.handle(value, "define_scalar")
        element = to_dtype(dtype)
        return graph.constant(_convert(value, element), element)

    def _vector(self, size: int) -> list[Val]:
        if type(size) is not int:
            raise TypeError(f"define_vector: expected the number of items, got {size!r}")
        if size < 0:
            raise RuntimeError(f"define_vector: the size cannot be negative, got {size}")
        return [self._scalar(None, DataType.Int) for _ in range(size)]

    def _return(self, output: Val) -> None:
        output = self._output(output)
        type_ = type_of(output).logical()
        if stride_order := state_of(output).stride_order:
            order = memory_order(stride_order, type_.rank, "stride_order")
            type_ = replace(type_, strides=type_.dense_strides(order))
        self._graph.add_output(output, type_)

    def _overwrite(self, output: Val, alias_input: TensorView) -> None:
        graph = self._graph
        target = graph.tensor_operand(alias_input, "add_output")
        graph.add_update(value_of(target), graph.cast(self._output(output), type_of(target).dtype))

    def _output(self, output: Val) -> TensorView:
        if not isinstance(output, Val):
            raise TypeError(f"add_output: expected a tensor of this definition, got {output!r}")
        if not isinstance(output, TensorView):
            raise RuntimeError("add_output: expected a tensor, got a scalar; make one with full")
        return self._graph.tensor_operand(output, "add_output")


def _convert(value: Number, dtype: DType) -> Number:
    """`value` as a cast would leave it."""
    if dtype.is_integer and isinstance(value, int):
        return dtype.coerce(value)
    exact = torch.tensor(complex(value), dtype=torch.complex128)
    target = TORCH_DTYPES[dtype]
    return (exact if target.is_complex or target is torch.bool else exact.real).to(target).item()
