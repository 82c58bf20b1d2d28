"""What the calls of a batch have in common: their function, apart from its sizes and constants.

A function is *flat* if it treats its tensors as bags of elements, with pointwise ops and reductions
to one value. Only their number matters to it, so its form is on `f32[length]`. The form of any
other function keeps its shapes.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from xdsl.ir import Block, Operation, OpResult, SSAValue

from fuser.dialects.common.batch import BatchConstant, memory_order
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, Expr, symbol
from fuser.dialects.common.locations import inherit, place
from fuser.dialects.common.tensor import Passing, Tensor, TensorType, tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.program import CallOp, FuncOp, ReturnOp
from fuser.dialects.fusion.writes import ScatterOp

# The dot keeps a form's own symbols apart from the module's.
_LENGTH = symbol("length.")
_FLAT_OPS = (
    ops.PointwiseOp,
    ops.ReductionOp,
    ops.BroadcastOp,
    ops.ReshapeOp,
    ops.ConstantOp,
    ops.SizeOp,
)


class Form:
    """A copy of a call's function, in an order that does not depend on that of its ops."""

    def __init__(self, func: FuncOp, call: CallOp) -> None:
        self.block = Block()
        self.sizes: dict[str, Expr] = {}
        """The form's own symbols, with their values for this function."""
        self.positions: list[int] = []
        """For each of the form's arguments, the position of the function's."""
        self.constants: list[ops.ConstantOp] = []
        """Those that may differ among the calls of a batch. Each has one use."""
        self._func, self._length = func, _flat_length(func)
        self._copies: dict[SSAValue, SSAValue] = {}
        if self._length is not None:
            self.sizes["length."] = self._length
        for op in _from_the_results(func):
            self._copy(op)
        overwritten = {result.index: func.block.args[p] for p, result in call.ties.items()}
        self.outputs = [
            tensor(self._operand(overwritten[n])) if n in overwritten else self._general(declared)
            for n, declared in enumerate(func.outputs.data)
        ]
        self.ties = {n: self.positions.index(old.index) for n, old in overwritten.items()}
        """For the position of a result, that of the form's argument that it overwrites."""
        returned = zip(func.terminator.operands, self.outputs)
        self.block.add_op(ReturnOp.of([self._shaped(self._operand(v), k) for v, k in returned]))
        self.key = self._key()
        """Equal for forms that differ only in `sizes` and `constants`."""

    @property
    def is_flat(self) -> bool:
        return self._length is not None

    @property
    def numbers(self) -> list[BatchConstant]:
        return [BatchConstant(op.value.data, op.type.dtype) for op in self.constants]

    def _copy(self, op: Operation) -> None:
        if isinstance(op, ops.ConstantOp):
            return
        if self.is_flat and isinstance(op, ops.ViewOp):
            return
        # The CUDA compiler turns a power with a constant exponent into much less.
        may_vary = op.name != "fusion.pow"
        operands = [self._operand(operand, may_vary) for operand in op.operands]
        results = [tensor(result) for result in op.results]
        clauses: dict[str, object] = dict(op.properties)
        if self.is_flat and isinstance(op, ops.ReductionOp):
            operands = [self._shaped(operands[0], self._general(op.source.logical()))]
            results, clauses = [Tensor(each.dtype) for each in results], {"dims": [0]}
        elif self.is_flat and isinstance(op, ops.PointwiseOp):
            results = [op.result_for(operands, op.type.dtype)]
        elif isinstance(op, ops.SizeOp) and op.value.data == self._length:
            clauses = {"value": _LENGTH}
        assert isinstance(op, ops.GraphOp)
        self.block.add_op(copy := inherit(op.of(operands, results, **clauses), op))
        self._copies.update(zip(op.results, copy.results))

    def _operand(self, value: SSAValue, may_vary: bool = False) -> SSAValue:
        while self.is_flat and isinstance(value.owner, ops.ViewOp):
            value = value.owner.input
        if isinstance(value.owner, ops.ConstantOp):
            self.block.add_op(constant := value.owner.clone())
            if may_vary and constant.type.dtype in (DType.f32, DType.f64):
                self.constants.append(constant)
            return constant.result
        if value not in self._copies:
            self.positions.append(self._func.block.args.index(value))
            argument = TensorType(self._general(tensor(value)))
            self._copies[value] = self.block.insert_arg(argument, len(self.block.args))
        return self._copies[value]

    def _general(self, type_: Tensor) -> Tensor:
        if not self.is_flat or type_.passing is not Passing.MEMORY:
            return type_
        general = Tensor(type_.dtype, () if type_.numel == 1 else (_LENGTH,))
        if type_.offset == 0:
            return general
        name = next(name for n in count() if (name := f"start.{n}") not in self.sizes)
        self.sizes[name] = type_.offset
        return replace(general, offset=symbol(name))

    def _shaped(self, value: SSAValue, type_: Tensor) -> SSAValue:
        """In a flat form, a value whose elements are all equal has rank 0 until it gets here."""
        if tensor(value).rank == type_.rank:
            return value
        self.block.add_op(op := inherit(ops.BroadcastOp.get(value, type_.shape, ()), value.owner))
        return op.result

    def _key(self) -> Hashable:
        numbers = {value: n for n, value in enumerate[SSAValue](self.block.args)}
        words: list[Hashable] = [self.block.arg_types, *self.outputs, *self.ties.items()]
        may_vary = set[Operation](self.constants)
        for op in self.block.ops:
            clauses = () if op in may_vary else tuple(op.properties.items())
            # The error for a bad index names a line, so that has to be equal too.
            line = place(op) if isinstance(op, ops.GatherOp | ScatterOp) else None
            operands = tuple(numbers[operand] for operand in op.operands)
            words.append((op.name, clauses, line, operands, op.result_types))
            for result in op.results:
                numbers[result] = len(numbers)
        return tuple(words)


def _from_the_results(func: FuncOp) -> Iterator[Operation]:
    """The ops that the results need, each after its operands."""
    done: set[Operation] = set()
    pending = [func.terminator]
    while pending:
        op = pending[-1]
        sources = [v.op for v in op.operands if isinstance(v, OpResult) and v.op not in done]
        if sources:
            pending += reversed(sources)
        elif pending.pop() not in done and pending:
            done.add(op)
            yield op


def _flat_length(func: FuncOp) -> Expr | None:
    """The number of elements in each of the function's tensors, if it is flat."""
    body = list(func.block.ops)[:-1]
    if not all(isinstance(op, _FLAT_OPS) for op in body):
        return None
    stored = [*func.inputs, *func.outputs.data]
    types = [*stored, *(tensor(result) for op in body for result in op.results)]
    lengths = {type_.numel for type_ in types} - {ONE}
    reductions = (op for op in body if isinstance(op, ops.ReductionOp))
    if len(lengths) != 1 or any(op.type.numel != 1 or op.source.numel == 1 for op in reductions):
        return None
    orders = {_order_of(type_) for type_ in stored if type_.numel != 1}
    shapes = {_without_ones(type_.shape) for type_ in types if type_.numel != 1}
    is_row_major = all(order is not None and order == tuple(sorted(order)) for order in orders)
    is_alike = len(shapes) == len(orders) == 1 and None not in orders
    return lengths.pop() if is_row_major or is_alike else None


def _order_of(type_: Tensor) -> tuple[int, ...] | None:
    """Its order in memory, where dimensions of size 1 are not counted."""
    order = memory_order(type_)
    return order and tuple(map(sorted(order).index, order))


def _without_ones(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(size for size in shape if size != 1)
