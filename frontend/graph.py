"""The `fusion` function that a definition is building."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.utils.exceptions import VerifyException

from fuser.dialects.base import ClauseOp, retype
from fuser.dialects.dtypes import DType, Number
from fuser.dialects.expr import Condition, Expr, as_expr, at_most, equal, symbol
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.ops import CastOp, ConstantOp, SizeOp
from fuser.dialects.fusion.program import CheckOp, FuncOp, ReturnOp, agrees
from fuser.dialects.simplify import Simplifier
from fuser.dialects.tensor import Passing, Tensor, TensorType, tensor
from fuser.frontend.handles import Operand, TensorView, Val
from fuser.passes.facts import names_in

_NUMBER_TYPES = {bool: DType.i1, int: DType.i64, float: DType.f64}


class Graph:
    def __init__(self) -> None:
        self.block = Block()
        self.outputs: list[tuple[SSAValue, Tensor]] = []
        self.updates: dict[SSAValue, SSAValue] = {}
        """For each input that is overwritten, its new value."""
        self.version = 0
        """Grows with each change, so that what was compiled for an older graph is not used."""
        self._checks: dict[Condition, str] = {}
        self._symbol_count = 0
        self._input_sizes: set[Expr] = set()
        self._signed: frozenset[str] = frozenset()

    def new_size(self) -> Expr:
        self._input_sizes.add(size := self.new_symbol("s"))
        return size

    def new_symbol(self, stem: str, is_signed: bool = False) -> Expr:
        name = f"{stem}{self._symbol_count}"
        self._symbol_count += 1
        self._signed |= {name} if is_signed else set()
        return symbol(name)

    @property
    def known(self) -> Simplifier:
        return Simplifier(signed=self._signed)

    def may_stretch(self, size: Expr) -> bool:
        """An input's size declared -1 never stretches. A computed size does, when it is 1."""
        return size == 1 or (size.constant is None and size not in self._input_sizes)

    def add_input(self, kind: Tensor) -> SSAValue:
        self.version += 1
        argument = self.block.insert_arg(TensorType(kind), len(self.block.args))
        argument.name_hint = f"in{argument.index}"
        return argument

    def add_output(self, value: SSAValue, kind: Tensor) -> None:
        self.version += 1
        self.outputs.append((value, kind))

    def add_update(self, target: SSAValue, value: SSAValue) -> None:
        old, new = tensor(target), tensor(value)
        if target.owner is not self.block or old.passing is not Passing.MEMORY or old.expanded:
            raise RuntimeError("add_output: alias_input must be an input tensor, and not expanded")
        if target in self.updates:
            raise RuntimeError("add_output: that input is overwritten already")
        if not agrees(old, new):
            raise RuntimeError(f"add_output: cannot write {new.logical()} to {old.logical()}")
        for a, b in zip(old.shape, new.shape):
            self.require(equal(a, b), f"add_output: cannot write size {b} over size {a}")
        self.version += 1
        self.updates[target] = value

    def add(self, op: ClauseOp, name: str | None = None) -> SSAValue:
        """Appends an op, unless it is wrong. `name` is the call to blame for that."""
        try:
            op.verify_()
        except VerifyException as error:
            op.erase()
            raise RuntimeError(f"{name or op.name.removeprefix('fusion.')}: {error}") from None
        self.version += 1
        self.block.add_op(op)
        return op.results[0]

    def require(self, condition: Condition, message: str) -> None:
        """Checks now if the sizes are constants, and else at each call."""
        if condition.truth is False:
            raise RuntimeError(message)
        if not self.known.proves(condition):
            self.version += 1
            self._checks.setdefault(condition, message)

    def tensor(self, value: SSAValue) -> TensorView:
        return TensorView(self, value)

    def size(self, expr: Expr) -> Val:
        return Val(self, self.add(SizeOp.get(expr)), expr, expr.constant)

    def constant(self, number: Number, dtype: DType) -> Val:
        number = dtype.coerce(number)
        size = as_expr(int(number.real)) if dtype.is_integer else None
        return Val(self, self.add(ConstantOp.get(number, dtype)), size, number)

    def handle(self, operand: Operand, op: str) -> Val:
        if isinstance(operand, Val):
            if operand._graph is not self:
                raise RuntimeError(f"{op}: an operand belongs to another definition")
            return operand
        dtype = next((d for kind, d in _NUMBER_TYPES.items() if isinstance(operand, kind)), None)
        if dtype is None or (dtype.is_integer and dtype.coerce(operand) != operand):
            raise TypeError(f"{op}: expected a tensor, a scalar or a number, got {operand!r}")
        return self.constant(operand, dtype)

    def tensor_operand(self, operand: Operand, op: str) -> TensorView:
        if not isinstance(operand, TensorView):
            raise TypeError(f"{op}: expected a tensor of this definition, got {operand!r}")
        self.handle(operand, op)
        return operand

    def cast(self, handle: Val, dtype: DType) -> SSAValue:
        if handle._type.dtype is dtype:
            return handle._value
        return self.add(CastOp.get(handle._value, dtype))

    def sizes(self, items: Iterable[Operand], op: str) -> list[Expr]:
        if not isinstance(items, Sequence):
            raise TypeError(f"{op}: expected a list of sizes, got {items!r}")
        sizes = [item._size if isinstance(item, Val) else item for item in items]
        for item, size in zip(items, sizes):
            if not isinstance(size, Expr | int) or isinstance(size, bool):
                raise RuntimeError(f"{op}: expected an int or an integer scalar, got {item!r}")
            if isinstance(item, Val):
                self.handle(item, op)
        return [as_expr(size) for size in sizes if isinstance(size, Expr | int)]

    def require_size(self, size: Expr, op: str) -> Expr:
        self.require(at_most(0, size), f"{op}: a size cannot be negative, got {size}")
        return size

    def module(self) -> ModuleOp:
        mapping: dict[SSAValue, SSAValue] = {}
        updated: dict[SSAValue, SSAValue] = {}
        block = Block(arg_types=self.block.arg_types)
        for old, new in zip(self.block.args, block.args):
            mapping[old], new.name_hint = new, old.name_hint
        block.add_ops(op.clone(mapping) for op in self.block.ops)
        for target, value in self.updates.items():
            block.add_op(update := UpdateOp.of([mapping[target], mapping[value]], [tensor(target)]))
            updated.setdefault(value, update.result)
        block.add_op(ReturnOp.of([updated.get(value, mapping[value]) for value, _ in self.outputs]))
        checks = [CheckOp.of(condition=c, otherwise=text) for c, text in self._checks.items()]
        # Only a scalar that reaches a size is part of a call's signature.
        used = {name for op in (*checks, *block.ops) for name in names_in(op)}
        for argument in block.args:
            kind = tensor(argument)
            if kind.binds is not None and kind.binds.name not in used:
                retype(argument, replace(kind, binds=None))
        return ModuleOp([*checks, FuncOp.get("fusion", block, (kind for _, kind in self.outputs))])
