"""The `fusion` function that a definition is building."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr, ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.utils.exceptions import VerifyException

from fuser.dialects.common.base import ClauseOp, retype
from fuser.dialects.common.dtypes import DType, Number
from fuser.dialects.common.expr import Condition, Expr, as_expr, at_most, equal, symbol
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import Passing, Tensor, TensorType, tensor
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.ops import CastOp, ConstantOp, GraphOp, SizeOp
from fuser.dialects.fusion.program import CheckOp, FuncOp, LetOp, ReturnOp, agrees
from fuser.frontend.graph.handles import Operand, Val, type_of, value_of
from fuser.frontend.graph.locations import current_location
from fuser.frontend.graph.reals import truncated
from fuser.frontend.graph.recording import Recording
from fuser.passes.analysis.facts import names_in
from fuser.runtime.common.facade import state_of
from fuser.runtime.common.limits import MAX_OPS, MAX_RANK, LimitError

_NUMBER_TYPES = {bool: DType.i1, int: DType.i64, float: DType.f64, complex: DType.c128}
_MAX_SIZE_NODES = 48


class RecordedGraph(ABC):
    def __init__(self) -> None:
        self.block = Block()
        self.recording = Recording(self)
        self.inputs: list[Val] = []
        self.outputs: list[tuple[Val, Tensor]] = []
        self.updates: dict[SSAValue, SSAValue] = {}
        """For each input that is overwritten, its new value."""
        self.version = 0
        """Grows with each change, so that what was compiled for an older graph is not used."""
        self.is_finished = False
        self.location: LocationAttr = UNKNOWN_LOC
        """The source line of the user's latest call."""
        self.adopted: ModuleOp | None = None
        """The module of a definition that was given as IR."""
        self._op_count = 0
        self._checks: dict[Condition, tuple[str, LocationAttr]] = {}
        self._names: dict[Expr, Expr] = {}
        self._symbol_count = 0
        self._input_sizes: set[Expr] = set()
        self._signed: frozenset[str] = frozenset()

    @contextmanager
    def change(self, name: str) -> Iterator[None]:
        """Surrounds one call of the user's. If that fails, what it added is taken back."""
        if self.is_finished:
            raise RuntimeError(f"{name}: the definition is finished; start a new FusionDefinition")
        self.location = current_location(depth=2)  # skips the frame of `contextmanager`
        before = self.version, self._op_count, self._symbol_count
        last = self.block.last_op
        lengths = [(table, len(table)) for table in (self._checks, self._names, self.updates)]
        try:
            yield
        except BaseException:
            for table, length in lengths:
                while len(table) > length:
                    table.popitem()
            while (op := self.block.last_op) is not None and op is not last:
                self.block.erase_op(op)
            self.version, self._op_count, self._symbol_count = before
            raise

    def adopt(self, module: ModuleOp) -> None:
        """Takes a whole module in place of ops added one by one."""
        if self.recording.calls:
            raise RuntimeError("define_ir: the definition is not empty; start a new one")
        entry = next((op for op in module.ops if isinstance(op, FuncOp)), None)
        if entry is None:
            raise RuntimeError("define_ir: the module has no fusion.func")
        self.inputs = [self._input(argument) for argument in entry.block.args]
        self.outputs = list(zip(map(self.tensor, entry.terminator.operands), entry.outputs.data))
        self.recording.number([*self.inputs, *(handle for handle, _ in self.outputs)])
        self.adopted, self.is_finished = module, True
        self.version += 1

    def incompleteness(self) -> str | None:
        if self.outputs or self.updates or self.adopted is not None:
            return None
        return "the definition has no outputs; call add_output first"

    def new_size(self) -> Expr:
        self._input_sizes.add(size := self.new_symbol("s"))
        return size

    def new_symbol(self, stem: str, is_signed: bool = False) -> Expr:
        name = f"{stem}{self._symbol_count}"
        self._symbol_count += 1
        if is_signed:
            self._signed |= {name}
        return symbol(name)

    def named(self, size: Expr) -> Expr:
        """Gives a long size expression a symbol of its own, since the sizes of nested slices would
        otherwise grow exponentially. `size` must not be negative."""
        if size.size > _MAX_SIZE_NODES and size not in self._names:
            self._names[size] = self.new_symbol("t")
        return self._names.get(size, size)

    @property
    def known(self) -> Simplifier:
        return Simplifier(signed=self._signed)

    def may_stretch(self, size: Expr) -> bool:
        """An input's size declared -1 never stretches. A computed size does, when it is 1."""
        return size == 1 or (size.constant is None and size not in self._input_sizes)

    def add_input(self, type_: Tensor) -> Val:
        _check_rank(type_, "define_tensor")
        self.version += 1
        argument = self.block.insert_arg(TensorType(type_), len(self.block.args))
        self.inputs.append(handle := self._input(argument))
        return handle

    def _input(self, argument: SSAValue) -> Val:
        type_ = tensor(argument)
        is_scalar = type_.passing is Passing.SCALAR
        return Val(self, argument, type_.binds) if is_scalar else self.tensor(argument)

    def move_input_last(self, handle: Val) -> None:
        if handle not in self.inputs:
            raise RuntimeError(f"add_input: expected an input of this definition, got {handle!r}")
        self.version += 1
        self.inputs.remove(handle)
        self.inputs.append(handle)

    def add_output(self, handle: Val, type_: Tensor) -> None:
        self.version += 1
        self.outputs.append((handle, type_))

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
        """Appends an op, within `change`. `name` is the call to blame if the op is wrong."""
        name = name or op.name.removeprefix("fusion.")
        op.location = self.location
        self.block.add_op(op)
        self.version += 1
        self._op_count += 1
        if self._op_count > MAX_OPS:
            raise LimitError(f"{name}: a definition may have {MAX_OPS} ops; split this one")
        _check_rank(tensor(op.results[0]), name)
        try:
            # `of` builds ops of the right form, and xDSL's check of that would take half the time.
            if isinstance(op, GraphOp):
                GraphOp.verify_(op)
            else:
                op.verify_()
        except VerifyException as error:
            raise RuntimeError(f"{name}: {error}") from None
        return op.results[0]

    def require(self, condition: Condition, message: str) -> None:
        """Checks now if the sizes are constants, and else at each call."""
        if condition.truth is False:
            raise RuntimeError(message)
        if not self.known.proves(condition):
            self.version += 1
            self._checks.setdefault(condition, (message, self.location))

    @abstractmethod
    def number_hidden(self, args: Sequence[object]) -> None:
        """Records a call that gives those of `args` which no call has given yet."""

    @abstractmethod
    def tensor(self, value: SSAValue) -> Val:
        """A new tensor handle for `value`."""

    def size(self, expr: Expr) -> Val:
        return Val(self, self.add(SizeOp.get(expr)), expr, expr.constant)

    def constant(self, number: Number, dtype: DType) -> Val:
        number = dtype.coerce(number)
        size = as_expr(int(number.real)) if dtype.is_integer else None
        return Val(self, self.add(ConstantOp.get(number, dtype)), size, number)

    def handle(self, operand: Operand, op: str) -> Val:
        if isinstance(operand, Val):
            if state_of(operand).graph is not self:
                raise RuntimeError(f"{op}: an operand belongs to another definition")
            return operand
        dtype = next((d for cls, d in _NUMBER_TYPES.items() if isinstance(operand, cls)), None)
        if dtype is None or (dtype.is_integer and dtype.coerce(operand) != operand):
            raise TypeError(f"{op}: expected a tensor, a scalar or a number, got {operand!r}")
        return self.constant(operand, dtype)

    def cast(self, handle: Val, dtype: DType) -> SSAValue:
        if type_of(handle).dtype is dtype:
            return value_of(handle)
        return self.add(CastOp.get(value_of(handle), dtype))

    def sizes(self, items: Iterable[Operand], op: str) -> list[Expr]:
        if not isinstance(items, Sequence):
            raise TypeError(f"{op}: expected a list of sizes, got {items!r}")
        sizes = [self._size_of(item) if isinstance(item, Val) else item for item in items]
        for item, size in zip(items, sizes):
            if not isinstance(size, Expr | int) or isinstance(size, bool):
                raise RuntimeError(f"{op}: expected an int or an integer scalar, got {item!r}")
            if isinstance(item, Val):
                self.handle(item, op)
        return [as_expr(size) for size in sizes if isinstance(size, Expr | int)]

    def _size_of(self, handle: Val) -> Expr | None:
        """As in nvFuser, a size that was computed in floating point is cast."""
        state = state_of(handle)
        return state.size if state.real is None else truncated(state.real, self.known)

    def require_size(self, size: Expr, op: str) -> Expr:
        self.require(at_most(0, size), f"{op}: a size cannot be negative, got {size}")
        return size

    def module(self) -> ModuleOp:
        if self.adopted is not None:
            return self.adopted.clone()
        mapping: dict[SSAValue, SSAValue] = {}
        updated: dict[SSAValue, SSAValue] = {}
        overwritten: dict[SSAValue, SSAValue] = {}
        block = Block(arg_types=[value_of(handle).type for handle in self.inputs])
        for handle, argument in zip(self.inputs, block.args):
            mapping[value_of(handle)], argument.name_hint = argument, f"in{argument.index}"
        block.add_ops(op.clone(mapping) for op in self.block.ops)
        for target, value in self.updates.items():
            block.add_op(update := UpdateOp.of([mapping[target], mapping[value]], [tensor(target)]))
            inherit(update, value.owner)
            updated.setdefault(value, update.result)
            overwritten[target] = update.result
        updated = overwritten | updated
        returned = (value_of(handle) for handle, _ in self.outputs)
        block.add_op(ReturnOp.of([updated.get(value, mapping[value]) for value in returned]))
        names = [(name.name, size) for size, name in self._names.items()]
        lets = [LetOp.of(values=names)] if names else []
        checks = [_check(condition, *details) for condition, details in self._checks.items()]
        # Only a scalar that reaches a size is part of a call's signature.
        used = {name for op in (*lets, *checks, *block.ops) for name in names_in(op)}
        for argument in block.args:
            type_ = tensor(argument)
            if type_.binds is not None and type_.binds.name not in used:
                retype(argument, replace(type_, binds=None))
        func = FuncOp.get("fusion", block, (type_ for _, type_ in self.outputs))
        return ModuleOp([*lets, *checks, func])


def _check(condition: Condition, message: str, location: LocationAttr) -> CheckOp:
    op = CheckOp.of(condition=condition, otherwise=message)
    op.location = location
    return op


def _check_rank(type_: Tensor, op: str) -> None:
    if type_.rank > MAX_RANK:
        raise LimitError(f"{op}: a tensor may have {MAX_RANK} dimensions, got {type_.rank}")
