"""Runs `fusion` IR op by op in torch. It is the oracle for the passes and for `validate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.traits import Pure

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.accumulation import CombiningOp
from fuser.dialects.fusion.attention import AttendOp, BlockMaskOp, ChainOp, TensorCoreOp
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.products import ContractOp
from fuser.dialects.fusion.program import (
    AliasOp,
    AllocOp,
    CallOp,
    FuncOp,
    callee_of,
    entry_of,
    with_named_sizes,
)
from fuser.dialects.fusion.rows import ReduceBinsOp, RowOp, ScanOp
from fuser.dialects.fusion.writes import InsertSliceOp, ScatterOp, WriteOp
from fuser.dialects.sched.schedule import ScheduleOp
from fuser.dialects.text import IRError
from fuser.runtime.common.signature import Binding
from fuser.runtime.common.torch_types import BITS, TORCH_DTYPES, Input
from fuser.runtime.library import chains
from fuser.runtime.library.functions import call_library
from fuser.runtime.library.torch_elementwise import (
    as_tensor,
    convert,
    elementwise,
    from_order,
    in_order,
)
from fuser.runtime.reference.accumulation import check_range, combine, into_bins, scatter_reduce
from fuser.runtime.reference.batches import without_batches
from fuser.runtime.reference.rows import along_rows, scan_by

T = TypeVar("T")
Tensors = Sequence[torch.Tensor]
MOVING_OPS = (
    ops.ViewOp,
    ops.IdentityOp,
    ops.PadOp,
    ops.WindowOp,
    ops.CatOp,
    ops.GatherOp,
    ops.WhereOp,
    WriteOp,
    AliasOp,
)
"""These ops only move elements, and compute none."""


def evaluate(module: ModuleOp, inputs: Sequence[Input], device: torch.device) -> list[torch.Tensor]:
    """Changes neither the inputs nor torch's generator, so a later run sees the same data."""
    module = without_batches(module)
    with evaluation(module, inputs, device) as (evaluator, args):
        return evaluator.call(entry_of(module), args)


@contextmanager
def evaluation(
    module: ModuleOp, inputs: Sequence[Input], device: torch.device
) -> Iterator[tuple[Evaluator, Tensors]]:
    types = entry_of(module).inputs
    evaluator = Evaluator(with_named_sizes(module, Binding(types, inputs).values), device)
    args = [as_tensor(value, type_.dtype).to(device) for value, type_ in zip(inputs, types)]
    draws = any(isinstance(op, LibraryOp) for op in module.walk())
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=draws):
        yield evaluator, args


def walk(
    func: FuncOp, args: Sequence[T], run: Callable[[Operation, list[T]], Sequence[T]]
) -> list[T]:
    """Passes values of any kind through `func`, and drops each after its last use."""
    values: dict[SSAValue, T] = dict(zip(func.block.args, args))
    *body, end = (op for op in func.block.ops if not isinstance(op, ScheduleOp))
    # A plan leaves out an op that nothing needs, so its errors, as of a bad index, must not show.
    live = {end}
    for op in reversed(body):
        users = (use.operation for result in op.results for use in result.uses)
        if not op.has_trait(Pure) or any(user in live for user in users):
            live.add(op)
    last_use = {operand: op for op in func.block.ops if op in live for operand in op.operands}
    for op in filter(live.__contains__, body):
        operands = [values[operand] for operand in op.operands]
        if isinstance(op, CallOp):
            callee = callee_of(op, op.callee)
            assert isinstance(callee, FuncOp)
            values.update(zip(op.results, walk(callee, operands, run)))
        else:
            values.update(zip(op.results, run(op, operands)))
        for operand in op.operands:
            if last_use[operand] is op:
                values.pop(operand, None)
    return [values[operand] for operand in end.operands]


class Evaluator:
    def __init__(self, symbols: Mapping[str, int], device: torch.device) -> None:
        self._symbols, self._device = symbols, device

    def call(self, func: FuncOp, args: Tensors) -> list[torch.Tensor]:
        return walk(func, args, self.run)

    def run(self, op: Operation, args: Tensors) -> list[torch.Tensor]:
        dtypes = (TORCH_DTYPES[tensor(result).dtype] for result in op.results)
        return list(map(convert, self.compute(op, args), dtypes))

    def one(self, op: Operation, args: Tensors) -> torch.Tensor:
        return self.run(op, args)[0]

    def compute(self, op: Operation, args: Tensors) -> Tensors:
        """The results before they are rounded to their types. `args` may have other dtypes."""
        if isinstance(op, LibraryOp):
            sizes = self._numbers(op.sizes.data if op.sizes else ())
            options = op.options.data if op.options else ""
            return call_library(op.function.data, args, sizes, options, self._device)
        if isinstance(op, OpaqueOp):
            raise IRError.at(op, "results cannot be checked across an opaque call")
        if isinstance(op, UpdateOp):
            return [args[1].clone()]
        if isinstance(op, ops.ReductionOp):
            return _reduce(op, args[0])
        if isinstance(op, CombiningOp):
            return [combine(op, args)]
        if isinstance(op, ContractOp):
            lhs, rhs = (factor.double() for factor in args[:2])
            if op.ends:
                return call_library("grouped_mm", [lhs, rhs, args[2]], [], "", self._device)
            return [lhs @ rhs]
        if isinstance(op, TensorCoreOp | BlockMaskOp):
            return _of_chain(op, args)
        if not op.results:
            raise IRError.at(op, "the reference evaluates only the fusion dialect")
        shape = self._numbers(tensor(op.results[0]).shape)
        if isinstance(op, ScanOp) and op.by:
            return scan_by(op.by.data, args, op.dim.data, self.one, bool(op.reverse))
        if isinstance(op, ReduceBinsOp):
            return [into_bins(op, args[0], args[1], shape[op.dim.data])]
        if isinstance(op, RowOp):
            return along_rows(op, args[0], shape[op.dim.data])
        if not isinstance(op, MOVING_OPS):
            return [self._value(op, args, shape)]
        # Not all of torch's ops take fp8 or uint64, so those are moved as integers.
        dtype = args[1 if isinstance(op, ops.WhereOp) else 0].dtype
        if dtype not in (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint64):
            return [self._move(op, args, shape)]
        bits = [arg.view(BITS[dtype.itemsize]) if arg.dtype is dtype else arg for arg in args]
        return [self._move(op, bits, shape).view(dtype)]

    def _numbers(self, exprs: Sequence[Expr]) -> list[int]:
        return [expr.evaluate(self._symbols) for expr in exprs]

    def _value(self, op: Operation, args: Tensors, shape: list[int]) -> torch.Tensor:
        device, dtype = self._device, tensor(op.results[0]).dtype
        match op:
            case ops.ElementwiseOp():
                return elementwise(op.ROW.name, args)
            case ops.ConstantOp():
                return as_tensor(op.number, dtype).to(device)
            case ops.SizeOp():
                return torch.tensor(op.value.data.evaluate(self._symbols), device=device)
            case ops.IotaOp():
                return torch.arange(shape[0], device=device)
            case ops.CastOp():
                return args[0].clone()
            case AllocOp():
                return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=device)
        raise IRError.at(op, "the reference evaluates only the fusion dialect")

    def _window(self, op: ops.WindowOp, x: torch.Tensor, shape: list[int]) -> torch.Tensor:
        start, divisor, *steps = self._numbers([op.start.data, op.divisor.data, *op.steps.data])
        places, dim = torch.tensor(start, device=x.device), op.dim.data
        for made, step in zip(op.new_dims, steps):
            places = places[..., None] + step * torch.arange(shape[made], device=x.device)
        places = (places // divisor).clamp(0, x.shape[dim] - 1).flatten()
        return (x.index_select(dim, places) if x.numel() else x).reshape(shape)

    def _move(self, op: Operation, args: Tensors, shape: list[int]) -> torch.Tensor:
        match op:
            case ops.WhereOp():
                return torch.where(args[0], args[1], args[2])
            case ops.BroadcastOp():
                sizes = dict(zip(op.dims.data, args[0].shape))
                return args[0].reshape([sizes.get(d, 1) for d in range(len(shape))]).expand(shape)
            case ops.ReshapeOp():
                return args[0].reshape(shape)
            case ops.PermuteOp():
                return args[0].permute(op.dims.data)
            case ops.SliceOp():
                return args[0][self._slices(op, shape)]
            case InsertSliceOp():
                result = args[0].clone(memory_format=torch.contiguous_format)
                result[self._slices(op, args[1].shape)] = args[1]
                return result
            case ScatterOp():
                memory, places = self.scatter_places(op, args)
                if op.by:
                    flat = places.flatten(), args[1].flatten()
                    memory = scatter_reduce(op.by.data, memory, 0, *flat)
                else:
                    memory[places] = args[1]
                return memory[self._places(_laid_out(op))]
            case ops.PadOp():
                return _pad(args[0], args[1], self._numbers(op.low.data), shape)
            case ops.WindowOp():
                return self._window(op, args[0], shape)
            case ops.CatOp():
                return torch.cat(list(args), op.dim.data)
            case ops.GatherOp():
                return _gather(args[0], op.dim.data, args[1].long())
            case AliasOp():
                return self._alias(op, args[0], shape)
        return args[0].clone()

    def _slices(self, op: ops.SliceOp | InsertSliceOp, shape: Sequence[int]) -> tuple[slice, ...]:
        bounds = zip(self._numbers(op.start.data), shape, op.step.data)
        return tuple(slice(start, start + count * step, step) for start, count, step in bounds)

    def _alias(self, op: AliasOp, base: torch.Tensor, shape: list[int]) -> torch.Tensor:
        before, after = tensor(op.base), tensor(op.result)
        (offset,) = self._numbers([after.offset])
        return self._memory(base, before).as_strided(shape, self._numbers(after.layout), offset)

    def scatter_places(self, op: ScatterOp, args: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """The destination's memory, and the place in it of each element of the update."""
        destination, update, *indices = args
        layout = _laid_out(op)
        window = op.window(layout)
        given = {dim: index.long() for dim, index in zip(op.dims.data, indices)}
        places = torch.full_like(update, self._numbers([window.offset])[0], dtype=torch.long)
        sizes, strides = self._numbers(window.shape), self._numbers(window.layout)
        for dim, (count, size, stride) in enumerate(zip(update.shape, sizes, strides)):
            if dim in given:
                check_range(given[dim], size)
                places += stride * given[dim]
            else:
                steps = torch.arange(count, device=self._device)
                places += stride * steps.view(count, *[1] * (update.ndim - dim - 1))
        return self._memory(destination, layout), places

    def _memory(self, value: torch.Tensor, layout: Tensor) -> torch.Tensor:
        """A copy of `value` in that layout. A computed value has whatever layout torch gave it."""
        memory = value.new_empty(max(self._numbers([layout.end])[0], 0))
        memory[self._places(layout)] = value
        return memory

    def _places(self, layout: Tensor) -> torch.Tensor:
        places = torch.tensor(self._numbers([layout.offset])[0], device=self._device)
        for size, stride in zip(self._numbers(layout.shape), self._numbers(layout.layout)):
            places = places[..., None] + stride * torch.arange(size, device=self._device)
        return places


def _laid_out(op: ScatterOp) -> Tensor:
    """The layout of the destination, which only a `view` depends on."""
    return tensor(op.destination) if op.view else Tensor(op.type.dtype, op.type.shape)


def _pad(
    source: torch.Tensor, fill: torch.Tensor, low: list[int], shape: list[int]
) -> torch.Tensor:
    result = fill.expand(shape).clone()
    spans = [(max(a, 0), min(a + size, n)) for a, size, n in zip(low, source.shape, shape)]
    if all(start < end for start, end in spans):
        inner = tuple(slice(start - a, end - a) for (start, end), a in zip(spans, low))
        result[tuple(slice(*span) for span in spans)] = source[inner]
    return result


def _gather(source: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    check_range(index, source.shape[dim])
    return torch.gather(source, dim, index)


def rows_of(op: ops.ReductionOp, x: torch.Tensor) -> torch.Tensor:
    """`x` with all that `op` reduces in one last dimension."""
    return x.permute([*op.kept_dims, *op.dims.data]).flatten(len(op.kept_dims))


def _of_chain(op: TensorCoreOp | BlockMaskOp, args: Tensors) -> Tensors:
    """The weights are not rounded here, so `error_bounds` allows for that."""
    if isinstance(op, BlockMaskOp):
        return [chains.block_mask(args[0], args[1:], op.block.data, bool(op.transposed))]
    first, second, *dropout = (each.double() for each in args)
    if isinstance(op, AttendOp):
        return chains.attend(first, second, next(iter(dropout), None), bool(op.safe))
    return [(chains.chain if isinstance(op, ChainOp) else chains.scores)(first, second)]


def _reduce(op: ops.ReductionOp, x: torch.Tensor) -> Tensors:
    if x.dtype is torch.uint64 and op.KIND in ("max", "min"):
        return [from_order(_fold(op.KIND, rows_of(op, in_order(x)), DType.i64), x.dtype)]
    wide = torch.float64 if x.is_floating_point() else torch.int64
    rows = rows_of(op, x.to(torch.complex128 if x.is_complex() else wide))
    if isinstance(op, ops.WelfordOp):
        mean = rows.mean(-1, keepdim=True)
        return mean.squeeze(-1), ((rows - mean) ** 2).sum(-1)
    return [_fold(op.KIND, rows, op.type.dtype)]


def _fold(kind: str, rows: torch.Tensor, dtype: DType) -> torch.Tensor:
    if rows.shape[-1] == 0:
        return rows.new_full(rows.shape[:-1], ops.reduction_identity(kind, dtype).real)
    result: torch.Tensor = getattr(rows, {"max": "amax", "min": "amin"}.get(kind, kind))(-1)
    return result
