"""Runs `fusion` IR op by op in torch. It is the oracle for the passes and for `validate`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from fuser.dialects.expr import Expr
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.library import LibraryOp, UpdateOp
from fuser.dialects.fusion.program import AliasOp, AllocOp, CallOp, FuncOp, callee_of, entry_of
from fuser.dialects.tensor import tensor
from fuser.dialects.text import IRError
from fuser.runtime.library import call_library
from fuser.runtime.signature import Binding
from fuser.runtime.torch_types import TORCH_DTYPES, Input

Tensors = Sequence[torch.Tensor]


def evaluate(module: ModuleOp, inputs: Sequence[Input], device: torch.device) -> list[torch.Tensor]:
    entry = entry_of(module)
    evaluator = _Evaluator(Binding(entry.inputs, inputs).values, device)
    args = [
        torch.as_tensor(value, dtype=TORCH_DTYPES[kind.dtype], device=device).detach()
        for value, kind in zip(inputs, entry.inputs)
    ]
    return evaluator.call(entry, args)


def _nonzero(divisor: torch.Tensor) -> torch.Tensor:
    """An integer division by zero has no defined result, but it must not stop the program."""
    return divisor if divisor.is_floating_point() else torch.where(divisor == 0, 1, divisor)


def _div(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.div(a, _nonzero(b), rounding_mode=None if a.is_floating_point() else "trunc")


def _logical_right_shift(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not a.dtype.is_signed:
        return a >> b
    top = torch.iinfo(a.dtype).max
    return torch.where(b == 0, a, ((a >> 1) & top) >> (b - 1))


def _erfcinv(x: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = -torch.special.ndtri(x.double() / 2) / 2**0.5
    return result


def _on_floats(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda x: function(x if x.is_floating_point() else x.double())


_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "div": _div,
    "fmod": lambda a, b: torch.fmod(a, _nonzero(b)),
    "remainder": lambda a, b: torch.remainder(a, _nonzero(b)),
    "logical_right_shift": _logical_right_shift,
    "erfcinv": _erfcinv,
    "frac": lambda x: x - torch.trunc(x),
    "silu": _on_floats(torch.nn.functional.silu),
}


def elementwise(name: str, args: Tensors) -> torch.Tensor:
    """The result may be in a wider type than the op's."""
    dtype = args[0].dtype
    if dtype is torch.bool and not name.startswith("bitwise"):
        args = [arg.int() for arg in args]
    elif dtype.is_floating_point and dtype.itemsize < 4:
        args = [arg.float() for arg in args]
    function: Callable[..., torch.Tensor] = _FUNCTIONS.get(name) or getattr(torch, name)
    return function(*torch.broadcast_tensors(*args))  # type: ignore[no-untyped-call]


class _Evaluator:
    def __init__(self, symbols: Mapping[str, int], device: torch.device) -> None:
        self._symbols, self._device = symbols, device

    def call(self, func: FuncOp, args: Tensors) -> list[torch.Tensor]:
        values: dict[SSAValue, torch.Tensor] = dict(zip(func.block.args, args))
        *body, end = func.block.ops
        last_use = {operand: op for op in func.block.ops for operand in op.operands}
        for op in body:
            results = self._run(op, [values[operand] for operand in op.operands])
            for result, value in zip(op.results, results):
                values[result] = value.to(TORCH_DTYPES[tensor(result).dtype])
            for operand in op.operands:
                if last_use[operand] is op:
                    values.pop(operand, None)
        return [values[operand] for operand in end.operands]

    def _numbers(self, exprs: Sequence[Expr]) -> list[int]:
        return [expr.evaluate(self._symbols) for expr in exprs]

    def _run(self, op: Operation, args: Tensors) -> Tensors:
        if isinstance(op, CallOp):
            callee = callee_of(op, op.callee)
            assert isinstance(callee, FuncOp)
            return self.call(callee, args)
        if isinstance(op, LibraryOp):
            sizes = self._numbers(op.sizes.data if op.sizes else ())
            options = op.options.data if op.options else ""
            return call_library(op.function.data, args, sizes, options, self._device)
        if isinstance(op, UpdateOp):  # the inputs stay as they are
            return [args[1].clone()]
        if isinstance(op, ops.ReductionOp):
            return _reduce(op, args[0])
        if not op.results:
            raise IRError.at(op, "the reference evaluates only the fusion dialect")
        return [self._value(op, args, self._numbers(tensor(op.results[0]).shape))]

    def _value(self, op: Operation, args: Tensors, shape: list[int]) -> torch.Tensor:
        device, dtype = self._device, TORCH_DTYPES[tensor(op.results[0]).dtype]
        match op:
            case ops.ElementwiseOp():
                return elementwise(op.ROW.name, args)
            case ops.ConstantOp():
                exact = torch.float64 if dtype.is_floating_point else dtype
                return torch.tensor(op.number, dtype=exact, device=device)
            case ops.SizeOp():
                return torch.tensor(op.value.data.evaluate(self._symbols), device=device)
            case ops.IotaOp():
                return torch.arange(shape[0], device=device)
            case ops.CastOp() | ops.IdentityOp():
                return args[0].clone()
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
                bounds = zip(self._numbers(op.start.data), shape, op.step.data)
                return args[0][tuple(slice(a, a + n * step, step) for a, n, step in bounds)]
            case ops.PadOp():
                return _pad(args[0], args[1], self._numbers(op.low.data), shape)
            case ops.CatOp():
                return torch.cat(list(args), op.dim.data)
            case ops.GatherOp():
                return _gather(args[0], op.dim.data, args[1])
            case AllocOp():
                return torch.empty(shape, dtype=dtype, device=device)
            case AliasOp():
                return self._alias(op, args[0], shape)
        raise IRError.at(op, "the reference evaluates only the fusion dialect")

    def _alias(self, op: AliasOp, base: torch.Tensor, shape: list[int]) -> torch.Tensor:
        before, after = tensor(op.base), tensor(op.result)
        # A computed base has whatever layout torch gave it, and not yet the declared one.
        memory = base.new_empty(max((before.end - before.offset).evaluate(self._symbols), 0))
        steps = zip(base.shape, self._numbers(before.layout))
        places = torch.zeros((), dtype=torch.long, device=base.device)
        for size, stride in steps:
            places = places[..., None] + stride * torch.arange(size, device=base.device)
        memory[places] = base
        shift = (after.offset - before.offset).evaluate(self._symbols)
        return memory.as_strided(shape, self._numbers(after.layout), shift)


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
    if bool(((index < 0) | (index.long() >= source.shape[dim])).any()):
        raise IndexError(f"an index is out of range for a dimension of size {source.shape[dim]}")
    return torch.gather(source, dim, index.long())


def _reduce(op: ops.ReductionOp, x: torch.Tensor) -> Tensors:
    dims = list(op.dims.data)
    wide = x.double() if x.is_floating_point() else x.long()
    rows = wide.permute([*op.kept_dims, *dims]).flatten(len(op.kept_dims))
    if isinstance(op, ops.WelfordOp):
        mean = rows.mean(-1, keepdim=True)
        return mean.squeeze(-1), ((rows - mean) ** 2).sum(-1)
    if rows.shape[-1] == 0:
        return [rows.new_full(rows.shape[:-1], ops.reduction_identity(op.KIND, op.type.dtype).real)]
    return [getattr(rows, {"max": "amax", "min": "amin"}.get(op.KIND, op.KIND))(-1)]
