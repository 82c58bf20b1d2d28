"""What surrounds a graph: functions, the host's ops, and facts about the symbols.

A module has one entry function, which comes first. All its functions share one set of symbols,
which the entry's arguments bind.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import ClassVar, Self

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, IsolatedFromAbove, IsTerminator, Pure, SymbolOpInterface
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.attributes import (
    BareAttr,
    BindingsAttr,
    ConditionAttr,
    CountsAttr,
    ExprMap,
    NamesAttr,
)
from fuser.dialects.common.base import ClauseOp, exprs_of, require
from fuser.dialects.common.batch import (
    BatchAttr,
    by_entry,
    entries_of,
    verify_arguments,
    verify_entries,
)
from fuser.dialects.common.expr import Expr, as_expr
from fuser.dialects.common.tensor import Passing, Tensor, TensorType, tensor


@irdl_attr_definition
class TensorsAttr(BareAttr[tuple[Tensor, ...]]):
    name = "fusion.tensors"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[Tensor, ...]:
        delimiter = parser.Delimiter.PAREN
        return tuple(
            parser.parse_comma_separated_list(delimiter, lambda: TensorType.parse_bare(parser))
        )

    def bare(self) -> str:
        return f"({', '.join(map(str, self.data))})"

    def exprs(self) -> Iterable[Expr]:
        return (expr for item in self.data for expr in item.exprs())

    def map_exprs(self, function: ExprMap) -> Self:
        return self.new(tuple(item.map_exprs(function) for item in self.data))


def parse_arguments(parser: Parser) -> list[Parser.Argument]:
    def argument() -> Parser.Argument:
        name = parser.parse_argument(expect_type=False)
        parser.parse_punctuation(":")
        return name.resolve(TensorType(TensorType.parse_bare(parser)))

    return parser.parse_comma_separated_list(parser.Delimiter.PAREN, argument)


def parse_body(parser: Parser, arguments: Sequence[Parser.Argument]) -> Region:
    body = parser.parse_region(arguments)
    if not body.blocks:
        body.add_block(Block())
    return body


def print_head(printer: Printer, name: StringAttr, arguments: Sequence[SSAValue]) -> None:
    def argument(value: SSAValue) -> None:
        printer.print_ssa_value(value)
        printer.print_string(f": {tensor(value)}")

    printer.print_string(" ")
    printer.print_symbol_name(name)
    with printer.in_parens():
        printer.print_list(arguments, argument)


def verify_signature(name: StringAttr, block: Block) -> None:
    require(name.data.isascii() and name.data.isidentifier(), f"{name} is no plain identifier")
    require(all(isinstance(t, TensorType) for t in block.arg_types), "arguments must be tensors")


def agrees(a: Tensor, b: Tensor) -> bool:
    """Whether two types can describe the same value."""
    sizes_may_match = all(not (x - y).constant for x, y in zip(a.shape, b.shape))
    return a.dtype is b.dtype and a.rank == b.rank and sizes_may_match


@irdl_op_definition
class FuncOp(IRDLOperation):
    """A graph. A result type without strides leaves the layout to the compiler."""

    name = "fusion.func"
    sym_name = prop_def(StringAttr)
    outputs = prop_def(TensorsAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), SymbolOpInterface(), HasParent(ModuleOp))

    @classmethod
    def get(cls, name: str, block: Block, outputs: Iterable[Tensor]) -> Self:
        properties = {"sym_name": StringAttr(name), "outputs": TensorsAttr(tuple(outputs))}
        return cls.create(properties=properties, regions=[Region(block)])

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor(arg) for arg in self.block.args]

    @property
    def terminator(self) -> Operation:
        assert self.block.last_op is not None
        return self.block.last_op

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name, arguments = parser.parse_symbol_name(), parse_arguments(parser)
        parser.parse_punctuation("->", " and the result types in parentheses")
        properties = {"sym_name": name, "outputs": TensorsAttr(TensorsAttr.parse_bare(parser))}
        return cls.create(properties=properties, regions=[parse_body(parser, arguments)])

    def print(self, printer: Printer) -> None:
        print_head(printer, self.sym_name, self.block.args)
        printer.print_string(f" -> {self.outputs.bare()} ")
        printer.print_region(self.body, print_entry_block_args=False)

    def verify_(self) -> None:
        verify_signature(self.sym_name, self.block)
        require(isinstance(self.block.last_op, ReturnOp), "expected a closing fusion.return")
        for op in self.block.ops:
            require(isinstance(op, ClauseOp), f"{op.name} cannot be part of a fusion")
        module = self.parent_op()
        assert isinstance(module, ModuleOp)
        if entry_of(module) is self:
            bound = {expr.name for source in self.inputs for expr in source.exprs()}
            for name, size in named_sizes(module).items():
                require(name not in bound, f"fusion.let names {name} a second time")
                require(size.names <= bound, f"{name} = {size} uses a symbol that is not bound yet")
                bound.add(name)
            used = {name for op in self.walk() for expr in exprs_of(op) for name in expr.names}
            unbound = ", ".join(sorted(used - bound))
            require(not unbound, f"no size, stride or scalar of an argument binds {unbound}")
        self._verify_shardings(mesh_of(module))

    def _verify_shardings(self, mesh: MeshOp | None) -> None:
        results = (tensor(result) for op in self.block.ops for result in op.results)
        for type_ in (*self.inputs, *self.outputs.data, *results):
            if type_.sharding:
                require(
                    mesh and not mesh.is_partitioned, f"{type_} needs a fusion.mesh without `at`"
                )
                assert mesh is not None
                wanted = f"expected {mesh.rank} placements, one for each axis of the mesh"
                require(len(type_.sharding) == mesh.rank, f"{wanted}, got {type_}")


@irdl_op_definition
class ReturnOp(ClauseOp):
    name = "fusion.return"
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator(), HasParent(FuncOp))

    def verify_(self) -> None:
        func = self.parent_op()
        assert isinstance(func, FuncOp)
        declared, given = func.outputs.data, [tensor(value) for value in self.operands]
        require(len(declared) == len(given), f"expected {len(declared)} values, got {len(given)}")
        for position, (want, got) in enumerate(zip(declared, given)):
            require(agrees(want, got), f"result {position} is declared {want}, got {got}")


@irdl_op_definition
class CallOp(ClauseOp):
    """Runs one segment. The result types say how the results are laid out.

    `puts [1] into [0]` ties result 1 to operand 0: the result is written to the operand's memory,
    so no later op may read the operand. The segment itself reads the old value. With a `batch`, the
    call runs the segment once for each entry, and these positions count within an entry.
    """

    name = "fusion.call"
    LEADING: ClassVar = "callee"
    callee = prop_def(SymbolRefAttr)
    args = var_operand_def(TensorType)
    batch = opt_prop_def(BatchAttr)
    puts = opt_prop_def(CountsAttr)
    into = opt_prop_def(CountsAttr)
    settled = opt_prop_def(CountsAttr)
    """The operands that the kernel may read before the one in front of it has ended."""
    because = opt_prop_def(StringAttr)
    """On a copy that `bufferize` added, why the write after it is not in place."""
    outputs = var_result_def(TensorType)

    @property
    def ties(self) -> dict[int, OpResult]:
        """For the position of each overwritten operand, the result that is its new value."""
        if not (self.puts and self.into):
            return {}
        pairs, count = list(zip(self.into.data, self.puts.data)), len(entries_of(self))
        entries = zip(by_entry(range(len(self.args)), count), by_entry(self.results, count))
        return {operands[p]: results[n] for operands, results in entries for p, n in pairs}

    def tie(self, result: int, operand: int) -> None:
        pairs = {tied.index: position for position, tied in self.ties.items()} | {result: operand}
        puts, into = zip(*sorted(pairs.items()))
        self.puts, self.into = CountsAttr(puts), CountsAttr(into)

    def verify_(self) -> None:
        self._verify_ties()
        callee = callee_of(self, self.callee)
        require(isinstance(callee, FuncOp), f"{self.callee} is no fusion.func")
        assert isinstance(callee, FuncOp)
        require(callee is not self.parent_op(), "a function cannot call itself")
        if self.batch:
            verify_arguments(self.batch, self.operands, callee.inputs)
            verify_entries(self.batch, self.results, callee.outputs.data, "result")
        else:
            verify_passed(self.operands, callee.inputs, "argument")
            verify_passed(self.results, callee.outputs.data, "result")

    def _verify_ties(self) -> None:
        puts, into = (clause.data if clause else () for clause in (self.puts, self.into))
        require(len(puts) == len(into), "expected an operand in `into` for each result in `puts`")
        for positions, values in ((puts, self.results), (into, self.operands)):
            require(len(set(positions)) == len(positions), "a value is tied twice")
            count = len(values) // len(entries_of(self))
            require(all(p < count for p in positions), "a tie names no operand or result")
        for position, result in self.ties.items():
            old = tensor(self.args[position])
            require(old.passing is Passing.MEMORY, f"operand {position} is not in memory")
            require(tensor(result) == old, f"the new value of operand {position} must be a {old}")


def verify_passed(values: Sequence[SSAValue], declared: Sequence[Tensor], what: str) -> None:
    require(len(values) == len(declared), f"expected {len(declared)} {what}s, got {len(values)}")
    for position, (got, want) in enumerate(zip(map(tensor, values), declared)):
        require(got == want, f"{what} {position} is declared {want}, got {got}")


@irdl_op_definition
class AliasOp(ClauseOp):
    """The operand's memory under another layout, made on the host at no cost."""

    name = "fusion.alias"
    base = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        base, result = tensor(self.base), tensor(self.result)
        require(base.passing is Passing.MEMORY, "the operand is not in memory")
        require(base.dtype is result.dtype, f"an alias of {base.dtype} cannot be {result.dtype}")


def base_of(value: SSAValue) -> SSAValue:
    """The value whose memory `value` is, through any aliases."""
    while isinstance(value.owner, AliasOp):
        value = value.owner.base
    return value


@irdl_op_definition
class AllocOp(ClauseOp):
    """Memory that nothing has written yet."""

    name = "fusion.alloc"
    result = result_def(TensorType)


@irdl_op_definition
class HintOp(ClauseOp):
    """Example values of the symbols. Passes learn from them by adding guards.

    `varying_by [n = 8]` says that `n` keeps changing, and has always been a multiple of 8. The
    heuristics then schedule for a wide range of values around the example.
    """

    name = "fusion.hint"
    LEADING: ClassVar = "values"
    values = prop_def(BindingsAttr)
    varying_by = opt_prop_def(BindingsAttr)
    traits = traits_def(HasParent(ModuleOp))

    @classmethod
    def get(cls, values: Mapping[str, int], steps: Mapping[str, int]) -> Self:
        """The `steps` of symbols that have no value are left out."""
        varying = [(name, as_expr(steps[name])) for name in values if name in steps]
        hints = [(name, as_expr(value)) for name, value in values.items()]
        return cls.of(values=hints, varying_by=varying or None)

    @property
    def examples(self) -> dict[str, int]:
        return {name: value.constant or 0 for name, value in self.values.data}

    @property
    def steps(self) -> dict[str, int]:
        pairs = self.varying_by.data if self.varying_by else ()
        return {name: step.constant or 0 for name, step in pairs}

    def verify_(self) -> None:
        for name, value in self.values.data:
            require(value.constant is not None, f"the hint for {name} must be a number")
        examples = self.examples
        for name, step in self.steps.items():
            require(step > 0, f"the step of {name} must be a positive number")
            require(
                examples.get(name, 0) % step == 0, f"the hint for {name} is no multiple of {step}"
            )


@irdl_op_definition
class LetOp(ClauseOp):
    """Names sizes, each of which may use those before it. Without names, the expression for a size
    could double in length with each nested slice."""

    name = "fusion.let"
    LEADING: ClassVar = "values"
    values = prop_def(BindingsAttr)
    traits = traits_def(HasParent(ModuleOp))


@irdl_op_definition
class GuardOp(ClauseOp):
    """A fact that this module was compiled for. Other inputs need another compilation."""

    name = "fusion.guard"
    LEADING: ClassVar = "condition"
    condition = prop_def(ConditionAttr)
    traits = traits_def(HasParent(ModuleOp))


@irdl_op_definition
class CheckOp(ClauseOp):
    """A fact without which the program has no meaning. Other inputs are an error."""

    name = "fusion.check"
    LEADING: ClassVar = "condition"
    condition = prop_def(ConditionAttr)
    otherwise = prop_def(StringAttr)
    traits = traits_def(HasParent(ModuleOp))


@irdl_op_definition
class BufferizedOp(ClauseOp):
    """Says that each opaque call may overwrite its `into` operands, as no later op reads them."""

    name = "fusion.bufferized"
    traits = traits_def(HasParent(ModuleOp))


@irdl_op_definition
class DonatedOp(ClauseOp):
    """Says that the caller gives the inputs up, so that each is freed after its last use. A kernel
    may write a result over those at the positions `overwritable`."""

    name = "fusion.donated"
    overwritable = opt_prop_def(CountsAttr)
    traits = traits_def(HasParent(ModuleOp))


@irdl_op_definition
class MeshOp(ClauseOp):
    """The shape of the grid of ranks that the module runs on.

    `ranks` lists them in row-major order, and defaults to 0, 1, 2 and so on. With `at`, the module
    is what one rank runs, and those symbols are its coordinates.
    """

    name = "fusion.mesh"
    LEADING: ClassVar = "shape"
    shape = prop_def(CountsAttr)
    ranks = opt_prop_def(CountsAttr)
    at = opt_prop_def(NamesAttr)
    traits = traits_def(HasParent(ModuleOp))

    @property
    def rank(self) -> int:
        return len(self.shape.data)

    @property
    def members(self) -> tuple[int, ...]:
        return self.ranks.data if self.ranks else tuple(range(prod(self.shape.data)))

    @property
    def is_partitioned(self) -> bool:
        return self.at is not None

    def verify_(self) -> None:
        size = prod(self.shape.data)
        require(self.rank and size, "expected at least one axis, and a rank along each")
        require(mesh_around(self) is self, "a module has at most one mesh")
        if self.ranks:
            ranks = self.ranks.data
            require(len(ranks) == len(set(ranks)) == size, f"expected {size} different ranks")
        require(not self.at or len(self.at.data) == self.rank, f"expected {self.rank} coordinates")


def mesh_of(module: ModuleOp) -> MeshOp | None:
    return next((op for op in module.ops if isinstance(op, MeshOp)), None)


def mesh_around(op: Operation) -> MeshOp | None:
    module = op.get_toplevel_object()
    return mesh_of(module) if isinstance(module, ModuleOp) else None


def is_sharded(module: ModuleOp) -> bool:
    """Whether the module is the whole program of a mesh, and so has yet to be partitioned."""
    mesh = mesh_of(module)
    return mesh is not None and not mesh.is_partitioned


def named_sizes(module: ModuleOp) -> dict[str, Expr]:
    return {name: e for op in module.ops if isinstance(op, LetOp) for name, e in op.values.data}


def with_named_sizes(module: ModuleOp, symbols: Mapping[str, int]) -> dict[str, int]:
    """`symbols`, and the values of the `fusion.let` sizes that they determine."""
    values = dict(symbols)
    for name, size in named_sizes(module).items():
        if size.names <= values.keys():
            values[name] = size.evaluate(values)
    return values


def functions_of(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp)]


def entry_of(module: ModuleOp) -> FuncOp:
    entry = next((op for op in module.ops if isinstance(op, FuncOp)), None)
    if entry is None:
        raise PassFailedException("the module has no fusion.func")
    return entry


def callee_of(op: Operation, name: SymbolRefAttr) -> Operation | None:
    module, wanted = op.get_toplevel_object(), name.root_reference
    assert isinstance(module, ModuleOp)
    return next((each for each in module.ops if each.properties.get("sym_name") == wanted), None)
