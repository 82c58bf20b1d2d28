"""Makes a lowered kernel serve a whole batch, from a table that is passed by value.

    kernel(%x: memref<?xf32>, %n: index)    kernel(%xs: column, %ns: column, %first_blocks: column)
      %i = gpu.block_id                       %entry = cuda.find_entry %first_blocks, %block
      ...                             ->      %x = cuda.entry_value %xs[%entry]
                                              %i = %block - %first_blocks[%entry]
                                              ...

The body stays as it is. No memory holds the table, so a launch needs no copy, and a CUDA graph can
capture it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from xdsl.dialects import arith, gpu
from xdsl.dialects.builtin import ComplexType, FixedBitwidthType, FunctionType, MemRefType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import cuda
from fuser.dialects.common.batch import BatchEntry, by_entry, entries_of
from fuser.dialects.common.expr import ZERO, Expr
from fuser.dialects.common.integers import ceil_div, next_power_of_two
from fuser.dialects.sched.kernel import LaunchOp
from fuser.lowering.emit.emitter import INDEX, X
from fuser.lowering.kernel.kernel import LoweredKernel

# A kernel takes this many bytes of parameters. Each column may be padded to its alignment.
_MAX_PARAMETER_BYTES = 32764
_MAX_PADDING = 16
_ENTRIES_PER_LINE = 16  # A line of the constant cache holds this many 32-bit sizes.


def tabulate(func: gpu.FuncOp, largest_batch: int) -> None:
    """Turns each parameter into a column, and adds the column of the entries' first blocks."""
    body, config = func.body.block, cuda.KernelConfig.of(func)
    capacity = _capacity(func, largest_batch)
    parameters = list(body.args)
    old_block_ids = [op for op in func.walk() if isinstance(op, gpu.BlockIdOp)]

    def column(type_: Attribute, name: str | None) -> SSAValue:
        argument = body.insert_arg(cuda.ColumnType.of(type_, capacity), len(body.args))
        argument.name_hint = name
        return argument

    columns = [column(each.type, each.name_hint) for each in parameters]
    first_blocks = column(INDEX, "first_blocks")
    block = gpu.BlockIdOp(X)
    entry = cuda.FindEntryOp.build(operands=[first_blocks, block], result_types=[INDEX])
    entry.result.name_hint = "entry"
    first = cuda.EntryValueOp.get(first_blocks, entry.result)
    own_block = arith.SubiOp(block, first)
    lookup: list[Operation] = [block, entry]
    lookup += [first, own_block] if old_block_ids else []
    for op in old_block_ids:
        own_block.result.name_hint = op.result.name_hint or "block"
        Rewriter.replace_op(op, [], [own_block.result])
    for parameter, source in zip(parameters, columns):
        if parameter.uses:
            lookup.append(value := cuda.EntryValueOp.get(source, entry.result))
            value.result.name_hint = parameter.name_hint
            parameter.replace_all_uses_with(value.result)
        body.erase_arg(parameter)
    assert body.first_op is not None
    body.insert_ops_before(lookup, body.first_op)
    func.function_type = FunctionType.from_lists(list(body.arg_types), [])
    replace(config, table_entries=capacity).attach(func)


def _capacity(func: gpu.FuncOp, largest_batch: int) -> int:
    """A launch copies the whole table, so it is no longer than the batches need. Rounding it up
    lets batches of about the same size share a binary."""
    types = [*func.body.block.arg_types, INDEX]
    index_bytes = cuda.KernelConfig.of(func).index_bits // 8
    row_bytes = sum(_bytes_of(type_, index_bytes) for type_ in types)
    most = (_MAX_PARAMETER_BYTES - _MAX_PADDING * len(types)) // row_bytes
    if most < 1:
        raise PassFailedException(f"@{func.sym_name.data} has too many parameters for a batch")
    if largest_batch <= _ENTRIES_PER_LINE:
        return min(next_power_of_two(largest_batch), most)
    # Columns that lie a power of two apart would compete for the same sets of the constant cache.
    lines = ceil_div(largest_batch, _ENTRIES_PER_LINE) | 1
    return min(lines * _ENTRIES_PER_LINE, most)


def _bytes_of(type_: Attribute, index_bytes: int) -> int:
    match type_:
        case MemRefType():
            return 8
        case cuda.DivisorType():
            return 2 * index_bytes
        case ComplexType():
            return 16
        case FixedBitwidthType():
            return type_.size
    return index_bytes


def table_launches(launch: LaunchOp, kernel: LoweredKernel) -> Iterator[cuda.LaunchOp]:
    """As few launches as the table allows, with about the same number of entries each."""
    entries = entries_of(launch)
    operands = by_entry(launch.args, len(entries))
    launch_count = ceil_div(len(entries), cuda.KernelConfig.of(kernel.func).table_entries)
    share = ceil_div(len(entries), launch_count)
    for start in range(0, len(entries), share):
        chunk = entries[start : start + share]
        blocks, sizes = _lay_out(chunk, kernel)
        yield cuda.LaunchOp.of(
            [value for values in operands[start : start + share] for value in values],
            callee=launch.callee,
            blocks=blocks,
            sizes=sizes,
            batch=[BatchEntry(constants=entry.constants) for entry in chunk],
        )


def _lay_out(entries: Sequence[BatchEntry], kernel: LoweredKernel) -> tuple[Expr, list[Expr]]:
    """The blocks of all the entries, and for each entry its sizes and then its first block."""
    blocks = ZERO
    sizes: list[Expr] = []
    for entry in entries:
        sizes += [*map(entry.substitute, kernel.sizes), blocks]
        blocks += entry.substitute(kernel.blocks)
    return blocks, sizes
