"""Writes GPU-level ops: structured control flow, memory, and index arithmetic."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from xdsl.dialects import arith, builtin, gpu, memref, scf
from xdsl.dialects.builtin import UNKNOWN_LOC, IndexType, IntegerAttr, MemRefType, UnitAttr, i1, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from fuser.dialects import cuda
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import (
    ONE,
    Atom,
    Condition,
    Expr,
    ExprLike,
    Monomial,
    as_expr,
    at_most,
    symbol,
)
from fuser.dialects.common.integers import next_power_of_two, round_up
from fuser.dialects.common.locations import OpT
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import ALIGNMENT
from fuser.dialects.sched.nest import Loop
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.emit.types import storage_type

INDEX = IndexType()
X = gpu.DimensionAttr(gpu.DimensionEnum.X)
_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5, "ult": 6}


class Emitter:
    """Appends ops to the innermost open region. An index expression that depends on no loop is
    computed by the host, and arrives as a kernel parameter."""

    def __init__(self, entry: Block, known: Simplifier, variables: Iterable[str]) -> None:
        self.known = known
        self.parameters: dict[tuple[Expr, Attribute], SSAValue] = {}
        self.shared_bytes = 0
        self._entry = self._block = entry
        self._variables = frozenset(variables)
        self._constants: dict[Attribute, SSAValue] = {}
        self._memo: ChainMap[Hashable, SSAValue] = ChainMap()
        self._location = UNKNOWN_LOC
        self._assumed = frozenset[Condition]()

    @contextmanager
    def at(self, op: Operation) -> Iterator[None]:
        """What is written in the block gets the location of `op`."""
        outer, self._location = self._location, op.location
        yield
        self._location = outer

    def op(
        self,
        op_class: type[Operation],
        operands: Sequence[SSAValue] = (),
        result: Attribute | None = None,
        **properties: Attribute,
    ) -> Any:
        """Appends an op, and returns its result if it has one."""
        types = () if result is None else (result,)
        op = op_class.create(operands=operands, result_types=types, properties=properties)
        self.append(op)
        return op.results[0] if types else None

    def add(self, op: Operation) -> SSAValue:
        self.append(op)
        return op.results[0]

    def append(self, op: Operation) -> None:
        op.location = self._location
        self._block.add_op(op)

    def constant(self, value: IntegerAttr | builtin.FloatAttr) -> SSAValue:
        if value not in self._constants:
            op = arith.ConstantOp.create(result_types=[value.type], properties={"value": value})
            if self._entry.first_op:
                self._entry.insert_op_before(op, self._entry.first_op)
            else:
                self._entry.add_op(op)
            self._constants[value] = op.results[0]
        return self._constants[value]

    def compare(self, relation: str, a: SSAValue, b: SSAValue) -> SSAValue:
        predicate = IntegerAttr(_PREDICATES[relation], i64)
        result: SSAValue = self.op(arith.CmpiOp, (a, b), i1, predicate=predicate)
        return result

    # Regions

    @contextmanager
    def _inside(self, block: Block) -> Iterator[list[SSAValue]]:
        outer = self._block
        yielded: list[SSAValue] = []
        self._block, self._memo = block, self._memo.new_child()
        yield yielded
        block.add_op(scf.YieldOp.create(operands=yielded))
        self._block, self._memo = outer, self._memo.parents

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Lets variables take other values for a while, without opening a region."""
        outer = self._memo
        self._memo = ChainMap(
            {k: v for k, v in outer.items() if isinstance(k, Atom) and not k.args}
        )
        yield
        self._memo = outer

    @contextmanager
    def loop(self, extent: ExprLike, name: str, unroll: bool = True) -> Iterator[SSAValue]:
        if extent == 1:
            yield self.index(0)
            return
        body = Block(arg_types=[INDEX])
        body.args[0].name_hint = name.replace(".", "_")
        bounds = [self.index(0), self.index(extent), self.index(1)]
        attributes = {cuda.UNROLL: UnitAttr()} if unroll else {}
        op = scf.ForOp.create(operands=bounds, regions=[Region(body)], attributes=attributes)
        self.append(op)
        with self._inside(body):
            yield body.args[0]

    @contextmanager
    def counted(self, extent: int, name: str) -> Iterator[Expr]:
        """An unrolled loop whose counter can be part of an index."""
        variable = self.new_variable(name, extent)
        with self.loop(extent, name) as value:
            self.bind(variable, value)
            yield symbol(variable)

    @contextmanager
    def loops(self, loops: Iterable[Loop]) -> Iterator[None]:
        with ExitStack() as stack:
            for loop in loops:
                unroll = loop.binding is not Binding.SERIAL
                self.bind(loop.name, stack.enter_context(self.loop(loop.extent, loop.name, unroll)))
            yield

    @contextmanager
    def when(self, condition: SSAValue | None) -> Iterator[None]:
        if condition is None:
            yield
            return
        body = Block()
        self.append(scf.IfOp.create(operands=[condition], regions=[Region(body), Region()]))
        with self._inside(body):
            yield

    def branch(
        self, condition: SSAValue | None, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        if condition is None:
            return then()
        blocks = Block(), Block()
        self.append(scf.IfOp.create(operands=[condition], regions=list(map(Region, blocks))))
        for block, write in zip(blocks, (then, otherwise)):
            with self._inside(block):
                write()

    @contextmanager
    def assuming(self, conditions: Iterable[Condition]) -> Iterator[None]:
        """Marks code that runs only where `conditions` hold, so that `test` leaves them out."""
        outer, self._assumed = self._assumed, self._assumed.union(conditions)
        yield
        self._assumed = outer

    def either(
        self,
        condition: SSAValue | None,
        make: Callable[[], SSAValue],
        otherwise: Callable[[], SSAValue],
    ) -> SSAValue:
        if condition is None:
            return make()
        blocks = Block(), Block()
        for block, branch in zip(blocks, (make, otherwise)):
            with self._inside(block) as yielded:
                yielded.append(branch())
        regions = [Region(block) for block in blocks]
        return self.add(
            scf.IfOp.create(operands=[condition], result_types=[yielded[0].type], regions=regions)
        )

    # Memory

    def local_array(self, element: Attribute, count: int, name: str) -> SSAValue:
        array = self.add(memref.AllocaOp.get(element, shape=[count]))
        array.name_hint = name
        return array

    def shared_array(self, dtype: DType, width: int, count: int, name: str) -> SSAValue:
        type_ = MemRefType(storage_type(dtype, width), [count], memory_space=cuda.SHARED_SPACE)
        array: SSAValue = self.op(
            cuda.SharedOp, (), type_, offset=IntegerAttr(self.shared_bytes, i64)
        )
        array.name_hint = name
        self.shared_bytes += round_up(dtype.itemsize * width * count, ALIGNMENT)
        return array

    def load(self, array: SSAValue, at: ExprLike) -> SSAValue:
        value: SSAValue = self.op(memref.LoadOp, (array, self.index(at)), cuda.element_type(array))
        return value

    def store(self, value: SSAValue, array: SSAValue, at: ExprLike) -> None:
        self.op(memref.StoreOp, (value, array, self.index(at)))

    # Indices

    def new_variable(self, stem: str, extent: ExprLike) -> str:
        name = f"{stem}.{len(self._variables)}"
        self._variables |= {name}
        self.known.declare(name, as_expr(extent))
        return name

    def bind(self, name: str, value: SSAValue) -> None:
        self._memo[Atom(name, "name")] = value

    def is_uniform(self, expr: Expr | Atom) -> bool:
        return self._variables.isdisjoint(expr.names)

    def test(self, mask: Iterable[Condition]) -> SSAValue | None:
        """Whether all conditions hold; None if they are proved to."""
        conditions = self.known.simplify_mask(c for c in mask if c not in self._assumed)
        if conditions is None:
            return self.constant(IntegerAttr(0, i1))
        result = None
        for condition in conditions:
            if condition not in self._memo:
                self._memo[condition] = self._test(condition)
            holds = self._memo[condition]
            result = holds if result is None else self.op(arith.AndIOp, (result, holds), i1)
        return result

    def _test(self, condition: Condition) -> SSAValue:
        terms = condition.expr.terms
        varying = Expr({m: c for m, c in terms.items() if not all(map(self.is_uniform, m))})
        fixed = condition.expr - varying
        if condition.is_equality:
            return self.compare("eq", self._sum(varying), self._sum(-fixed))
        if all(coefficient < 0 for coefficient in varying.terms.values()):
            return self.compare("lt", self._sum(-varying), self._sum(fixed + 1))
        return self.compare("ge", self._sum(varying), self._sum(-fixed))

    def index(self, expr: ExprLike) -> SSAValue:
        return self._sum(self.known.simplify(as_expr(expr)))

    def wide_integer(self, expr: Expr) -> SSAValue:
        """The value as an i64, which a size may need even where indices have 32 bits."""
        if expr.constant is not None:
            return self.constant(IntegerAttr(expr.constant, i64))
        if self.is_uniform(expr):
            return self._parameter(expr, i64)
        return self.add(arith.IndexCastOp(self.index(expr), i64))

    def _sum(self, expr: Expr) -> SSAValue:
        if expr.constant is not None:
            return self.constant(IntegerAttr(expr.constant, INDEX))
        if self.is_uniform(expr):
            return self._parameter(expr, INDEX)
        if expr not in self._memo:
            factors: dict[Monomial, Expr] = {}
            for monomial, coefficient in expr.terms.items():
                varying = tuple(atom for atom in monomial if not self.is_uniform(atom))
                fixed = Expr({tuple(atom for atom in monomial if atom not in varying): coefficient})
                factors[varying] = fixed + factors.get(varying, 0)
            # The smallest steps come last, where unrolling turns them into immediate offsets.
            order = sorted(
                factors,
                key=lambda m: (factors[m].constant is not None, -abs(factors[m].constant or 0)),
            )
            terms = [self._product(monomial, factors[monomial]) for monomial in order]
            self._memo[expr] = self._fold(arith.AddiOp, terms)
        return self._memo[expr]

    def _product(self, atoms: Monomial, factor: Expr) -> SSAValue:
        values = [self._atom(atom) for atom in atoms]
        return self._fold(
            arith.MuliOp, values if factor == ONE and atoms else [*values, self._sum(factor)]
        )

    def _fold(self, op_class: type[Operation], values: Sequence[SSAValue]) -> SSAValue:
        result = values[0]
        for value in values[1:]:
            result = self.op(op_class, (result, value), INDEX)
        return result

    def _atom(self, atom: Atom) -> SSAValue:
        if atom not in self._memo:
            a, b = atom.args
            if atom.kind in ("min", "max"):
                op_class = arith.MinSIOp if atom.kind == "min" else arith.MaxSIOp
                value = self._fold(op_class, [self._sum(a), self._sum(b)])
            elif atom.kind == "div":
                value = self._quotient(a, b)
            elif _log2(b) is not None:
                value = self._fold(arith.AndIOp, [self._sum(a), self._sum(b - 1)])
            else:
                whole = self._fold(arith.MuliOp, [self._quotient(a, b), self._sum(b)])
                value = self._fold(arith.SubiOp, [self._sum(a), whole])
            self._memo[atom] = value
        return self._memo[atom]

    def _quotient(self, a: Expr, b: Expr) -> SSAValue:
        if (a, b) not in self._memo:
            dividend = self._sum(a)
            if (shift := _log2(b)) is not None:
                quotient = self._fold(arith.ShRSIOp, [dividend, self.index(shift)])
            elif self.known.proves(at_most(0, a)):
                quotient = self._divide(dividend, b)
            else:  # floor(a / b) is ~(~a / b) for a negative a
                negative = self.compare("lt", dividend, self.index(0))
                sign = self.op(arith.SelectOp, (negative, self.index(-1), self.index(0)), INDEX)
                flipped = self._divide(self._fold(arith.XOrIOp, [dividend, sign]), b)
                quotient = self._fold(arith.XOrIOp, [flipped, sign])
            self._memo[a, b] = quotient
        return self._memo[a, b]

    def _divide(self, dividend: SSAValue, b: Expr) -> SSAValue:
        if b.constant is not None or not self.is_uniform(b):
            return self._fold(arith.DivUIOp, [dividend, self._sum(b)])
        divisor = self._parameter(b, cuda.DivisorType())
        return self._fold(cuda.DivideOp, [dividend, divisor])

    def _parameter(self, expr: Expr, type_: Attribute) -> SSAValue:
        key = self.known.compact(expr), type_
        if key not in self.parameters:
            self.parameters[key] = self._entry.insert_arg(type_, len(self._entry.args))
            self.parameters[key].name_hint = _parameter_name(key[0])
        return self.parameters[key]


class _Writer(Protocol):
    @property
    def _out(self) -> Emitter: ...


W = TypeVar("W", bound=_Writer)
P = ParamSpec("P")


def located(
    method: Callable[Concatenate[W, OpT, P], None],
) -> Callable[Concatenate[W, OpT, P], None]:
    """For a method that lowers the op which it takes first: all it writes gets that location."""

    @wraps(method)
    def lower(writer: W, op: OpT, /, *args: P.args, **kwargs: P.kwargs) -> None:
        with writer._out.at(op):
            method(writer, op, *args, **kwargs)

    return lower


def _log2(expr: Expr) -> int | None:
    value = expr.constant
    return value.bit_length() - 1 if value and value == next_power_of_two(value) else None


def _parameter_name(expr: Expr) -> str:
    words = {"*": "x", "/": "_by", " + ": "_plus", " - ": "_minus", "-": "minus", " mod ": "_mod"}
    text = str(expr)
    for operator, word in words.items():
        text = text.replace(operator, word)
    text = re.sub(r"\W", "", text)
    return text if len(text) <= 24 and text[0].isalpha() else "size"
