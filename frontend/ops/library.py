"""Ops that run as calls to torch: products of matrices."""

from __future__ import annotations

from typing import Any

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, equal
from fuser.dialects.common.tensor import Tensor
from fuser.frontend.graph.unsupported import refusal, refused_function
from fuser.frontend.ops.factories import FactoryOps
from fuser.frontend.scheduling.handles import TensorView

_BLOCK_SCALING = "cast to DataType.BFloat16, and apply the scales with mul"


def _block_scaled(name: str) -> Any:
    return staticmethod(refused_function(name, _BLOCK_SCALING))


class LibraryOps(FactoryOps):
    scaled_mm = _block_scaled("scaled_mm")
    cutlass_nvfp4_grouped_mm = _block_scaled("cutlass_nvfp4_grouped_mm")
    nv_block_quantize = _block_scaled("nv_block_quantize")
    nv_grouped_block_quantize = _block_scaled("nv_grouped_block_quantize")
    preprocess_grouped_matmul_input_sf = _block_scaled("preprocess_grouped_matmul_input_sf")

    def matmul(self, arg1: TensorView, arg2: TensorView) -> TensorView:
        a, b = self._factors("matmul", arg1, arg2)
        self._contract(a.shape[-1], b.shape[-2] if b.rank > 1 else b.shape[0], "matmul")
        batch = self._common_shape([a.shape[:-2], b.shape[:-2]])
        for own in (a.shape[:-2], b.shape[:-2]):
            self._require_stretch(own, batch, "matmul", "the batch dimensions")
        rows = a.shape[-2:-1]  # a vector operand adds no dimension to the result
        columns = b.shape[-1:] if b.rank > 1 else ()
        shape = (*batch, *rows, *columns)
        return self._call("matmul", [arg1, arg2], [Tensor(a.dtype, shape)])[0]

    def linear(
        self, arg1: TensorView, arg2: TensorView, bias: TensorView | None = None
    ) -> TensorView:
        operands = [arg1, arg2] if bias is None else [arg1, arg2, bias]
        x, weight, *biases = self._factors("linear", *operands)
        if weight.rank > 2:
            raise RuntimeError(f"linear: expected a weight [out, in], got rank {weight.rank}")
        self._contract(x.shape[-1], weight.shape[-1], "linear")
        shape = (*x.shape[:-1], *weight.shape[:-1])
        for each in biases:
            self._require_stretch(each.shape, shape, "linear", "the bias and the result")
        return self._call("linear", [arg1, arg2], [Tensor(x.dtype, shape)], bias=bias)[0]

    def grouped_mm(
        self, mat1: TensorView, mat2: TensorView, offsets: TensorView, *scales: Any, **scaling: Any
    ) -> TensorView:
        """`offsets` holds the end of each group, along the ragged dimension."""
        op = "grouped_mm"
        if scales or scaling:
            raise refusal("grouped_mm with scales", _BLOCK_SCALING)
        a, b = self._factors(op, mat1, mat2)
        ends = self._graph.operand_type(offsets, op)
        if (ends.dtype, ends.rank) != (DType.i32, 1):
            raise RuntimeError(f"{op}: offsets must be DataType.Int32 of rank 1, got {offsets}")
        if (a.rank, b.rank) not in ((2, 2), (2, 3), (3, 2)):
            raise RuntimeError(
                f"{op}: expected a matrix, and a matrix or a stack of them; "
                f"got ranks {a.rank} and {b.rank}"
            )
        self._contract(a.shape[-1], b.shape[-2], op)
        groups = a.shape[:-2] + b.shape[:-2]
        self._require_equal(groups, ends.shape, op, "the groups and the offsets")
        shape = (*(() if groups else ends.shape), a.shape[-2], b.shape[-1])
        return self._call(op, [mat1, mat2, offsets], [Tensor(a.dtype, shape)])[0]

    def _factors(self, op: str, *operands: TensorView) -> list[Tensor]:
        types = [self._graph.operand_type(operand, op) for operand in operands]
        if not all(type_.rank for type_ in types):
            raise RuntimeError(f"{op}: an operand has no dimensions; use mul for a 0-dim tensor")
        if len({type_.dtype for type_ in types}) > 1:
            dtypes = ", ".join(repr(operand.dtype()) for operand in operands)
            raise RuntimeError(f"{op}: expected equal dtypes, got {dtypes}; cast them first")
        return types

    def _contract(self, a: Expr, b: Expr, op: str) -> None:
        message = f"{op}: the contracted sizes {a} and {b} differ"
        if 1 in (a, b) and not all(map(self._graph.may_stretch, (a, b))):
            raise RuntimeError(f"{message}; declare size 1 in both operands or in neither")
        self._graph.require(equal(a, b), message)
