"""Evaluates `sched` kernels in torch, with error bounds, and without a look at their schedules.

A value of a kernel's body becomes a tensor with one dimension for each axis, of size 1 where it
does not vary. So a scheduled file can be checked without the graph that it came from.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Atom, Expr, as_expr
from fuser.dialects.common.tensor import Passing, Tensor, tensor
from fuser.dialects.fusion import ops, rows
from fuser.dialects.fusion.accumulation import ReduceRangesOp
from fuser.dialects.fusion.products import ContractOp
from fuser.dialects.fusion.program import AliasOp, AllocOp, callee_of, entry_of, with_named_sizes
from fuser.dialects.sched import body
from fuser.dialects.sched.chain_ops import ListedOp, OwnAxisOp, SoftmaxOp
from fuser.dialects.sched.groups import GroupOp
from fuser.dialects.sched.kernel import KernelOp, LaunchOp
from fuser.dialects.sched.partners import PartnerOp
from fuser.dialects.sched.ranges import RangeOp, ReduceRangeOp
from fuser.dialects.text import IRError
from fuser.runtime.common.signature import Binding
from fuser.runtime.common.torch_types import BITS, DTYPES, Input
from fuser.runtime.reference.accumulation import scatter_reduce
from fuser.runtime.reference.batches import without_batches
from fuser.runtime.reference.error_bounds import Estimate, propagate, radius_of
from fuser.runtime.reference.reference import Evaluator, evaluation, walk

_REDUCTIONS = {op.KIND: op for op in (ops.SumOp, ops.ProdOp, ops.MaxOp, ops.MinOp, ops.WelfordOp)}
_POSITIONS = "positions."  # The last dimension, in a kernel with ranges.
_OPERATORS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "div": torch.floor_divide,
    "mod": torch.remainder,
    "min": torch.minimum,
    "max": torch.maximum,
}


def estimate(module: ModuleOp, inputs: Sequence[Input], device: torch.device) -> list[Estimate]:
    """Like `error_bounds.estimate`, for a module that may hold `sched` kernels."""
    module = without_batches(module)
    entry = entry_of(module)
    symbols = with_named_sizes(module, Binding(entry.inputs, inputs).values)

    def run(evaluator: Evaluator, op: Operation, args: list[Estimate]) -> list[Estimate]:
        if isinstance(op, LaunchOp):
            _Launch(op, evaluator, symbols, device).run(args)
            return []
        return [*map(_writable_if_stored_to, op.results, propagate(evaluator, op, args))]

    with evaluation(module, inputs, device) as (evaluator, args):
        exact = map(_writable_if_stored_to, entry.block.args, (Estimate(arg, None) for arg in args))
        results = walk(entry, [*exact], partial(run, evaluator))
    return [Estimate(value.clone(), radius) for value, radius in results]


def _writable_if_stored_to(value: SSAValue, x: Estimate) -> Estimate:
    """A launch writes to its operand and to that one's bounds, so both need memory of their own."""
    for use in value.uses:
        if isinstance(use.operation, LaunchOp):
            kernel = callee_of(use.operation, use.operation.callee)
            assert isinstance(kernel, KernelOp)
            users = (each.operation for each in kernel.block.args[use.index].uses)
            if any(isinstance(user, body.StoreOp) and _is_memory(value) for user in users):
                return _map(torch.clone, _with_radius(x))
    return x


def _is_memory(value: SSAValue) -> bool:
    return tensor(value).passing is Passing.MEMORY


class _Launch:
    def __init__(
        self, op: LaunchOp, evaluator: Evaluator, symbols: Mapping[str, int], device: torch.device
    ) -> None:
        kernel = callee_of(op, op.callee)
        assert isinstance(kernel, KernelOp)
        self._op, self._kernel, self._evaluator = op, kernel, evaluator
        self._symbols, self._device = symbols, device
        self._extents = {axis: size.evaluate(symbols) for axis, size in kernel.extents.items()}
        if kernel.ops_of(RangeOp):
            self._extents[_POSITIONS] = 1
        self._one = torch.ones([1] * len(self._extents), dtype=torch.long, device=device)
        # Only the partial results of a grid reduction are addressed by loop. Block 0 gets them all.
        self._names = dict.fromkeys(kernel.nest().names, 0 * self._one)
        for dim, (axis, extent) in enumerate(self._extents.items()):
            shape = [extent if other == dim else 1 for other in range(len(self._extents))]
            self._names[axis] = torch.arange(extent, device=device).view(shape)
        self._lengths: dict[RangeOp, torch.Tensor] = {}
        self._doubts: dict[str, torch.Tensor] = {}
        """For each subscript, the points at which rounding could give it another value."""

    def run(self, args: Sequence[Estimate]) -> None:
        """Writes to `args` in place."""
        parameters = self._kernel.block.args
        values: dict[SSAValue, Estimate] = {
            parameter: _map(partial(self._memory, tensor(parameter)), arg)
            for parameter, arg in zip(parameters, args)
        }
        steps = self._kernel.dataflow().ops
        last_use = {operand: op for op in steps for operand in op.operands}
        for op in steps:
            values.update(zip(op.results, self._step(op, [values[each] for each in op.operands])))
            for operand in op.operands:
                if last_use[operand] is op and operand not in parameters:
                    values.pop(operand, None)
        for store in self._kernel.ops_of(body.StoreOp):
            position = parameters.index(store.buffer)
            places = self._places(tensor(store.buffer))
            for target, memory in zip(args[position], values[store.buffer]):
                _bits(target).copy_(_bits(memory)[places])

    def _step(self, op: Operation, args: list[Estimate]) -> list[Estimate]:
        match op:
            case body.LoadOp():
                return [self._load(op, args[0])]
            case body.StoreOp():
                self._store(op, *args)
            case body.IndexOp():
                return [Estimate(self._index(op.value.data), None)]
            case body.HoldsOp():
                return [Estimate(self._mask(op), None)]
            case body.SubscriptOp():
                self._subscript(op, args[0])
            case body.ContractOp():
                return [self._contract(op, *args)]
            case GroupOp():
                self._group(op, args[0].value)
            case PartnerOp():
                dim = list(self._extents).index(op.axis)
                places = self._index(op.of_place(op.along.data)).flatten()
                return [_map(lambda x: x.index_select(dim, places), args[0])]
            case RangeOp():
                return [self._positions(op, args[0].value, args[1].value)]
            case ReduceRangeOp():
                return [self._reduce_range(op, args[0], args[1])]
            case ListedOp():
                return self._listed(op, *(arg.value for arg in args))
            case OwnAxisOp():
                return self._along_own_axis(op, args[0])
            case body.ScanOp() | body.SortOp() | body.ReduceBinsOp():
                return self._along_row(op, args)
            case body.ReduceOp():
                return self._reduce(op, args)
            case _:
                results = propagate(self._evaluator, op, args)
                return [_map(self._ranked, result) for result in results]
        return []

    def _load(self, op: body.LoadOp, memory: Estimate) -> Estimate:
        mask = self._mask(op)
        address = self._index(op.at.data).clamp(0, len(memory.value) - 1)
        loaded = _map(lambda x: _bits(x)[address].where(mask, 0).view(x.dtype), memory)
        for name in op.at.data.names & self._doubts.keys():
            doubt = torch.where(self._doubts[name] & mask, math.inf, 0.0)
            loaded = Estimate(loaded.value, radius_of(loaded) + doubt)
        return loaded

    def _store(self, op: body.StoreOp, value: Estimate, memory: Estimate) -> None:
        target = self._op.args[self._kernel.block.args.index(op.buffer)]
        if isinstance(target.owner, AliasOp) and target.owner.base.has_more_than_one_use():
            raise IRError.at(op, "the reference evaluates no store to one of several aliases")
        address = self._index(op.at.data).clamp(0, len(memory.value) - 1)
        mask = self._mask(op)
        shape = _common_shape(address, mask)
        if op.term:
            shape = _common_shape(address, mask, self._index(op.term.data))
        address, mask = address.expand(shape), mask.expand(shape)
        if op.by:
            kinds = op.by.data, "sum" if op.by.data == "sum" else "max"
            for kind, flat, part in zip(kinds, memory, _with_radius(value)):
                assert flat is not None and part is not None
                flat.copy_(scatter_reduce(kind, flat, 0, address[mask], part.expand(shape)[mask]))
            return
        for flat, part in zip(memory, _with_radius(value)):
            _bits(flat)[address[mask]] = _bits(part).expand(address.shape)[mask]

    def _subscript(self, op: body.SubscriptOp, index: Estimate) -> None:
        name, limit = op.named.data, op.below.data.evaluate(self._symbols)
        self._names[name] = value = index.value.long()
        if (((value < 0) | (value >= limit)) & self._mask(op)).any():
            raise IndexError(f"an index is out of range for a dimension of size {limit}")
        if index.radius is not None:
            self._doubts[name] = index.radius > 0

    def _group(self, op: GroupOp, memory: torch.Tensor) -> None:
        count = op.count.data.evaluate(self._symbols)
        self._names[op.named.data] = torch.arange(count, device=self._device)
        ends = memory[self._index(op.at.data).flatten()]
        self._names[op.named.data] = (self._index(op.along.data)[..., None] >= ends).sum(-1)

    def _contract(self, op: body.ContractOp, a: Estimate, b: Estimate, *onto: Estimate) -> Estimate:
        """As a batch of products of a row by a column."""
        dim, source = list(self._extents).index(op.axis), AllocOp.of((), [Tensor(DType.f32)]).result
        length = [self._extents[op.axis] if axis == op.axis else -1 for axis in self._extents]
        row = _map(lambda x: x.expand(length).movedim(dim, -1).unsqueeze(-2), a)
        column = _map(lambda x: x.expand(length).movedim(dim, -1).unsqueeze(-1), b)
        step = ContractOp.of([source, source], [Tensor(DType.f32)])
        (dots,) = propagate(self._evaluator, step, [row, column])
        result = _map(lambda x: x[..., 0].movedim(-1, dim), dots)
        for start in onto:
            add = ops.ELEMENTWISE_OPS["add"].get(source, source)
            (result,) = propagate(self._evaluator, add, [result, start])
        return result

    def _positions(self, op: RangeOp, start: torch.Tensor, end: torch.Tensor) -> Estimate:
        """As many as the longest range has. Those that a range lacks are 0."""
        self._lengths[op] = lengths = (end - start).clamp(min=0)
        steps = torch.arange(max(int(lengths.max()), 1), dtype=start.dtype, device=self._device)
        return Estimate((start + steps).where(steps < lengths, 0), None)

    def _reduce_range(self, op: ReduceRangeOp, initial: Estimate, element: Estimate) -> Estimate:
        """As one list of all the points, each with its own stretch of one list of elements."""
        lengths = self._lengths[op.range]
        *points, longest = _common_shape(initial.value, element.value, lengths)
        longest = max(longest, int(lengths.max()))
        initial = _map(lambda x: x.expand(*points, 1).flatten(), initial)
        element = _map(lambda x: x.expand(*points, longest).flatten(), element)
        starts = longest * torch.arange(math.prod(points), device=self._device)
        ends = starts + lengths.expand(*points, 1).flatten()
        source = AllocOp.of((), [Tensor(op.dtype)]).result
        step = ReduceRangesOp.get(op.kind.data, *[source] * 4)
        bounds = [Estimate(starts, None), Estimate(ends, None)]
        (total,) = propagate(self._evaluator, step, [initial, element, *bounds])
        return _map(lambda x: x.view(*points, 1), total)

    def _listed(self, op: ListedOp, *lists: torch.Tensor) -> list[Estimate]:
        dim, block = list(self._extents).index(op.axis), self._index(op.block.data)
        is_partial, is_full = (
            ((index == block) & (self._names[op.axis] < count)).any(dim, keepdim=True)
            for count, index in (lists[:2], lists[2:])
        )
        return [Estimate(is_partial | is_full, None), Estimate(is_full, None)]

    def _along_own_axis(self, op: OwnAxisOp, x: Estimate) -> list[Estimate]:
        """A total or a softmax, as ordinary reductions."""
        source = AllocOp.of((), [Tensor(DType.f32)]).result

        def reduce(kind: str, terms: Estimate) -> Estimate:
            step = body.ReduceOp.of([source], [tensor(source)], kind=kind, over=[op.axis])
            return self._reduce(step, [terms])[0]

        def apply(name: str, *operands: Estimate) -> Estimate:
            step = ops.ELEMENTWISE_OPS[name].get(*[source] * len(operands))
            return propagate(self._evaluator, step, list(operands))[0]

        if not isinstance(op, SoftmaxOp):
            return [reduce("sum", x)]
        x = apply("mul", x, Estimate(x.value.new_tensor(op.factor), None))
        top = reduce("max", x)
        top = _map(partial(torch.masked_fill, mask=top.value == -math.inf, value=0), top)
        return [top, reduce("sum", apply("exp", apply("sub", x, top)))]

    def _reduce(self, op: body.ReduceOp, args: list[Estimate]) -> list[Estimate]:
        dims = [dim for dim, axis in enumerate(self._extents) if axis in op.axes]
        if op.resumes:  # here, the partial reduction has covered every block
            return [_map(lambda x: x.narrow(dims[0], 0, 1), arg) for arg in args[: len(op.results)]]
        sizes = zip(args[0].value.shape, self._extents.items())
        shape = [extent if axis in op.axes else size for size, (axis, extent) in sizes]
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]

        def fold(kind: str, x: Estimate) -> list[Estimate]:
            source = AllocOp.of((), [Tensor(op.dtype, tuple(self._kernel.extents.values()))]).result
            results = propagate(self._evaluator, _REDUCTIONS[kind].get(source, dims), [x])
            return [_map(lambda part: part.reshape(kept), result) for result in results]

        def pointwise(name: str, *operands: Estimate) -> Estimate:
            source = AllocOp.of((), [Tensor(op.dtype)]).result
            step = ops.ELEMENTWISE_OPS[name].get(*[source] * len(operands))
            return propagate(self._evaluator, step, list(operands))[0]

        x = _map(lambda part: part.expand(shape), args[0])
        if op.kind.data in rows.LOCATING_KINDS:
            return self._locate(op, x, args[1].value, dims)
        if op.kind.data == "logsumexp":
            for dim in dims:
                (x,) = self._on_rows(partial(rows.ScanOp.get, "logsumexp"), x, dim)
                x = _map(partial(torch.narrow, dim=dim, start=-1, length=1), x)
            return [x]
        if op.kind.data == "softmax":
            (top,) = fold("max", x)
            results = [top, *fold("sum", pointwise("exp", pointwise("sub", x, top)))]
        else:
            results = fold(op.kind.data, x)
        return (2 * results)[: len(op.results)]  # a running state may have more parts

    def _locate(
        self, op: body.ReduceOp, x: Estimate, index: torch.Tensor, dims: list[int]
    ) -> list[Estimate]:
        """Lines the elements up by their indices, so that the first extreme is the right one."""
        shape = _common_shape(x.value, index)
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]

        def flat(part: torch.Tensor) -> torch.Tensor:
            return (
                part.expand(shape).movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
            )

        indices, order = flat(index).sort(0)
        x = _map(lambda part: _bits(flat(part)).gather(0, order).view(part.dtype), x)
        value, (place, doubt) = self._on_rows(partial(rows.LocateOp.get, op.kind.data), x, 0)
        results = value, Estimate(indices.gather(0, place), doubt)
        return [_map(lambda part: part.reshape(kept), result) for result in results]

    def _along_row(
        self, op: body.ScanOp | body.SortOp | body.ReduceBinsOp, args: list[Estimate]
    ) -> list[Estimate]:
        """Here a scan covers every block, so it needs no start."""
        (axis,) = op.axes
        dim = list(self._extents).index(axis)
        shape = _common_shape(self._names[axis], *(arg.value for arg in args))
        x, *others = (_map(lambda part: part.expand(shape), arg) for arg in args)
        if isinstance(op, body.ScanOp) and op.by:
            parts = [
                AllocOp.of((), [Tensor(each, tuple(map(as_expr, shape)))]).result
                for each in op.state_dtypes
            ]
            scan = rows.ScanOp.get_custom(op.by.data, parts, dim, bool(op.reverse))
            return propagate(self._evaluator, scan, [x, *others])
        if isinstance(op, body.ReduceBinsOp):
            source = AllocOp.of((), [Tensor(op.dtype, tuple(map(as_expr, shape)))]).result
            bins = rows.ReduceBinsOp.get(op.kind.data, source, source, dim, as_expr(shape[dim]))
            return propagate(self._evaluator, bins, [x, *others])
        if isinstance(op, body.SortOp):
            value, (place, doubt) = self._on_rows(
                partial(rows.SortOp.get, descending=bool(op.descending)), x, dim
            )
            results = [value, Estimate(place.int(), doubt)]
            return (
                [_map(lambda part: part.narrow(dim, 0, 1), k) for k in results]
                if op.gives_one_value
                else results
            )
        results = self._on_rows(
            partial(rows.ScanOp.get, op.kind.data, reverse=bool(op.reverse)), x, dim
        )
        if op.kind.data in rows.LOCATING_KINDS:
            value, (place, doubt) = results
            results = [value, Estimate(others[0].value.gather(dim, place), doubt)]
        return results

    def _on_rows(
        self, make: Callable[[SSAValue, int], rows.RowOp], x: Estimate, dim: int
    ) -> list[Estimate]:
        type_ = Tensor(DTYPES[x.value.dtype], tuple(map(as_expr, x.value.shape)))
        return propagate(self._evaluator, make(AllocOp.of((), [type_]).result, dim), [x])

    def _memory(self, type_: Tensor, x: torch.Tensor) -> torch.Tensor:
        """An argument as the kernel addresses it."""
        if type_.passing is not Passing.MEMORY:
            return self._ranked(x)
        memory = x.new_zeros(max(type_.end.evaluate(self._symbols), 1))
        _bits(memory)[self._places(type_)] = _bits(x)
        return memory

    def _places(self, type_: Tensor) -> torch.Tensor:
        shape, strides, (offset, end) = (
            [expr.evaluate(self._symbols) for expr in exprs]
            for exprs in (type_.shape, type_.layout, (type_.offset, type_.end))
        )
        return torch.arange(max(end, 0), device=self._device).as_strided(shape, strides, offset)

    def _ranked(self, x: torch.Tensor) -> torch.Tensor:
        return x if x.ndim else x.view(self._one.shape)

    def _mask(self, op: body.MaskedOp) -> torch.Tensor:
        mask = self._one.bool()
        for condition in op.conditions:
            value = self._index(condition.expr)
            mask = mask & (value == 0 if condition.is_equality else value >= 0)
        return mask

    def _index(self, expr: Expr) -> torch.Tensor:
        terms = (
            math.prod(map(self._atom, monomial), start=self._one) * coefficient
            for monomial, coefficient in expr.terms.items()
        )
        return sum(terms, 0 * self._one)

    def _atom(self, atom: Atom) -> torch.Tensor:
        if atom.args:
            return _OPERATORS[atom.kind](*map(self._index, atom.args))
        if atom.text in self._names:
            return self._names[atom.text]
        return self._symbols[atom.text] * self._one


def _map(function: Callable[[torch.Tensor], torch.Tensor], x: Estimate) -> Estimate:
    return Estimate(function(x.value), None if x.radius is None else function(x.radius))


def _common_shape(*values: torch.Tensor) -> list[int]:
    return [max(sizes) for sizes in zip(*(value.shape for value in values))]


def _with_radius(x: Estimate) -> Estimate:
    return Estimate(x.value, radius_of(x))


def _bits(x: torch.Tensor | None) -> torch.Tensor:
    """Views `x` as integers, since torch cannot index fp8 or uint64 on every device."""
    assert x is not None
    return x if x.is_complex() else x.view(BITS[x.itemsize])
