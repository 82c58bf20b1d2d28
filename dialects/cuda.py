"""The `cuda` dialect: what a kernel needs beyond xDSL's `gpu`, `scf`, `memref` and `vector`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import ClassVar

from xdsl.dialects import gpu, vector
from xdsl.dialects.builtin import (
    I1,
    I64,
    IndexType,
    IntegerAttr,
    MemRefType,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    VectorType,
    f32,
    f64,
    i32,
    i64,
)
from xdsl.ir import Attribute, Dialect, Operation, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    AnyAttr,
    IRDLOperation,
    ParsePropInAttrDict,
    VarConstraint,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import EffectInstance, MemoryEffect, MemoryEffectKind, Pure, Resource, get_effects

from fuser.dialects.common.attributes import ExprAttr, ExprsAttr
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.batch import BatchAttr, entries_of
from fuser.dialects.common.tensor import TensorType

SHARED_SPACE = IntegerAttr(3, i64)
UNROLL = "cuda.unroll"
"""On an `scf.for`: unroll it completely."""
MAY_COLLIDE = "cuda.may_collide"
"""On a store: other threads may store to the same address, and any one of the values may stay."""
SCHEDULER = "cuda.scheduler"
"""On a `gpu.func`: the heuristic that it came from."""


@dataclass(frozen=True)
class KernelConfig:
    """How a `gpu.func` is compiled and launched. Each field is an attribute `cuda.<field>`."""

    threads: int = 1
    cluster: int = 1
    shared_bytes: int = 0
    index_bits: int = 32
    min_blocks: int = 0
    starts_early: int = 0
    """1 for programmatic dependent launch; see `GridDependencyWaitOp`."""
    table_entries: int = 0
    """If not 0, the kernel serves a batch of up to this many entries; see `ColumnType`."""

    def attach(self, func: gpu.FuncOp) -> None:
        for name, value in asdict(self).items():
            if value != getattr(KernelConfig, name):
                func.attributes[f"cuda.{name}"] = IntegerAttr(value, i64)

    @staticmethod
    def of(func: gpu.FuncOp) -> KernelConfig:
        found = {f.name: func.attributes.get(f"cuda.{f.name}") for f in fields(KernelConfig)}
        return KernelConfig(
            **{k: v.value.data for k, v in found.items() if isinstance(v, IntegerAttr)}
        )


def element_type(value: SSAValue) -> Attribute:
    """The element type of a memref or a vector."""
    assert isinstance(value.type, MemRefType | VectorType)
    element: Attribute = value.type.element_type
    return element


def is_shared(value: SSAValue) -> bool:
    return isinstance(value.type, MemRefType) and value.type.memory_space == SHARED_SPACE


@dataclass(frozen=True)
class _OperandEffect(MemoryEffect):
    """An op's effect on the memory behind the operand of this name."""

    operand: str
    KIND: ClassVar[MemoryEffectKind]

    def get_effects(self, op: Operation) -> set[EffectInstance]:  # type: ignore[override]
        return {EffectInstance(self.KIND, getattr(op, self.operand))}


class Reads(_OperandEffect):
    KIND = MemoryEffectKind.READ


class Writes(_OperandEffect):
    KIND = MemoryEffectKind.WRITE


class _L2Cache(Resource):
    def name(self) -> str:
        return "L2 cache"


class _FillsL2Cache(MemoryEffect):
    """Keeps a prefetch alive: an op that only reads and has no result would be dead code."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        return {EffectInstance(MemoryEffectKind.WRITE, resource=_L2Cache())}


def is_written(value: SSAValue) -> bool:
    """Whether `value` is a memref, or a column of them, that some op may write. An op that declares
    no effects counts as writing all its memrefs, so a new op is safe before it is described."""
    uses = (use.operation for use in value.uses)
    if isinstance(value.type, ColumnType):
        return any(is_written(op.result) for op in uses if isinstance(op, EntryValueOp))
    return isinstance(value.type, MemRefType) and any(_may_write(op, value) for op in uses)


def _may_write(op: Operation, memory: SSAValue) -> bool:
    if isinstance(op, vector.LoadOp):  # xDSL declares no effects for it
        return False
    effects = get_effects(op)
    writes = {EffectInstance(MemoryEffectKind.WRITE, target) for target in (memory, None)}
    return effects is None or not writes.isdisjoint(effects)


@irdl_attr_definition
class DivisorType(ParametrizedAttribute, TypeAttribute):
    """A positive index, prepared on the host as a multiplier and a shift."""

    name = "cuda.divisor"


@irdl_attr_definition
class ColumnType(ParametrizedAttribute, TypeAttribute):
    """A parameter of a batched kernel: an array, passed by value, with a value for each entry."""

    name = "cuda.column"
    element: Attribute
    length: IntegerAttr[I64]

    @staticmethod
    def of(element: Attribute, length: int) -> ColumnType:
        return ColumnType(element, IntegerAttr(length, i64))


def value_type(parameter: SSAValue) -> Attribute:
    """The type of what a launch passes for `parameter`, once for each of its entries."""
    return parameter.type.element if isinstance(parameter.type, ColumnType) else parameter.type


@irdl_op_definition
class FindEntryOp(IRDLOperation):
    """The entry that a block works on: the last one whose first block is not after it."""

    name = "cuda.find_entry"
    first_blocks = operand_def(ColumnType)
    block = operand_def(IndexType)
    result = result_def(IndexType)
    assembly_format = "$first_blocks `,` $block attr-dict `:` type($first_blocks)"
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(value_type(self.first_blocks) == IndexType(), "expected a column of indices")


@irdl_op_definition
class EntryValueOp(IRDLOperation):
    """One entry's value in a column."""

    name = "cuda.entry_value"
    column = operand_def(ColumnType)
    entry = operand_def(IndexType)
    result = result_def()
    assembly_format = "$column `[` $entry `]` attr-dict `:` type($column) `,` type($result)"
    traits = traits_def(Pure())

    @staticmethod
    def get(column: SSAValue, entry: SSAValue) -> EntryValueOp:
        return EntryValueOp.create(operands=[column, entry], result_types=[value_type(column)])

    def verify_(self) -> None:
        require(value_type(self.column) == self.result.type, "the element types differ")


@irdl_op_definition
class DivideOp(IRDLOperation):
    """The quotient of a non-negative index."""

    name = "cuda.divide"
    dividend = operand_def(IndexType)
    divisor = operand_def(DivisorType)
    result = result_def(IndexType)
    assembly_format = "$dividend `,` $divisor attr-dict"


@irdl_op_definition
class CallOp(IRDLOperation):
    """A pure device function that `math` lacks."""

    name = "cuda.call"
    callee = prop_def(StringAttr)
    args = var_operand_def()
    result = result_def()
    assembly_format = "$callee `(` $args `)` attr-dict `:` functional-type($args, $result)"


@irdl_op_definition
class ShuffleOp(IRDLOperation):
    """The value held by the lane whose number is this one's xor `lanes`."""

    name = "cuda.shuffle"
    T: ClassVar = VarConstraint("T", AnyAttr())
    value = operand_def(T)
    lanes = operand_def(IndexType)
    result = result_def(T)
    assembly_format = "$value `xor` $lanes attr-dict `:` type($result)"


@irdl_op_definition
class BytePairOp(IRDLOperation):
    """A word whose halves hold two bytes of a vector, from the even place `first` on."""

    name = "cuda.byte_pair"
    bytes = operand_def(VectorType)
    first = operand_def(IndexType)
    result = result_def(i32)
    traits = traits_def(Pure())
    assembly_format = "$bytes `[` $first `]` attr-dict `:` type($bytes)"


@irdl_op_definition
class MaskedPairOp(IRDLOperation):
    """The two floats of 16 bits that have the bits `(bits & mask) ^ flips`."""

    name = "cuda.masked_pair"
    bits = operand_def(i32)
    mask = operand_def(i32)
    flips = operand_def(i32)
    result = result_def(VectorType)
    traits = traits_def(Pure())
    assembly_format = "$bits `,` $mask `,` $flips attr-dict `:` type($result)"


@irdl_op_definition
class SharedOp(IRDLOperation):
    """An array in the block's shared memory, at an offset in bytes."""

    name = "cuda.shared"
    offset = prop_def(IntegerAttr.constr(i64))
    result = result_def(MemRefType)
    assembly_format = "$offset attr-dict `:` type($result)"

    def verify_(self) -> None:
        require(is_shared(self.result), "expected a memref in address space 3")
        require(self.offset.value.data % 16 == 0, "the offset must be a multiple of 16")


@irdl_op_definition
class MbarrierInitOp(IRDLOperation):
    """Makes each i64 of a shared array an mbarrier, and arrives at the cluster's barrier."""

    name = "cuda.open_mailboxes"
    mbarriers = operand_def(MemRefType)
    assembly_format = "$mbarriers attr-dict `:` type($mbarriers)"
    traits = traits_def(Writes("mbarriers"))

    def verify_(self) -> None:
        _verify_mbarriers(self.mbarriers)


@irdl_op_definition
class ClusterWaitOp(IRDLOperation):
    """Waits until every block of the cluster has initialized its mbarriers."""

    name = "cuda.await_cluster"
    assembly_format = "attr-dict"


@irdl_op_definition
class AsyncStoreOp(IRDLOperation):
    """`st.async`: writes to the distributed shared memory of block `rank` of this cluster. An
    mbarrier of that block counts the bytes as they land."""

    name = "cuda.send"
    value = operand_def()
    array = operand_def(MemRefType)
    slot = operand_def(IndexType)
    rank = operand_def(IndexType)
    mbarriers = operand_def(MemRefType)
    mbarrier = operand_def(IndexType)
    assembly_format = (
        "$value `to` $array `[` $slot `]` `of` $rank `via` $mbarriers `[` $mbarrier `]` attr-dict "
        "`:` type($value) `,` type($array) `,` type($mbarriers)"
    )
    traits = traits_def(Writes("array"), Writes("mbarriers"))

    def verify_(self) -> None:
        require(is_shared(self.array), "expected a memref in address space 3")
        require(element_type(self.array) == self.value.type, "the element types differ")
        _verify_mbarriers(self.mbarriers)


@irdl_op_definition
class MbarrierWaitOp(IRDLOperation):
    """Waits until `bytes` have landed. An mbarrier's phase starts at 0 and flips with each use."""

    name = "cuda.receive"
    mbarriers = operand_def(MemRefType)
    mbarrier = operand_def(IndexType)
    bytes = operand_def(IndexType)
    phase = operand_def(IndexType)
    assembly_format = (
        "$mbarriers `[` $mbarrier `]` `bytes` $bytes `phase` $phase attr-dict `:` type($mbarriers)"
    )
    traits = traits_def(Writes("mbarriers"))

    def verify_(self) -> None:
        _verify_mbarriers(self.mbarriers)


def _verify_mbarriers(value: SSAValue) -> None:
    require(is_shared(value) and element_type(value) == i64, "mbarriers are i64 in address space 3")


@irdl_op_definition
class LaunchDependentsOp(IRDLOperation):
    """`griddepcontrol.launch_dependents`: lets the next kernel onto the device, if that one uses
    programmatic dependent launch (PDL)."""

    name = "cuda.release_next"
    assembly_format = "attr-dict"


@irdl_op_definition
class GridDependencyWaitOp(IRDLOperation):
    """`griddepcontrol.wait`: under programmatic dependent launch, waits until the previous kernel
    has ended."""

    name = "cuda.await_previous"
    assembly_format = "attr-dict"


@irdl_op_definition
class ShiftedLoadOp(IRDLOperation):
    """Loads 16 bytes from any index: two aligned loads and a shift, or single elements where
    those loads would leave `[first, end)`."""

    name = "cuda.shifted_load"
    memref = operand_def(MemRefType)
    index = operand_def(IndexType)
    first = operand_def(IndexType)
    end = operand_def(IndexType)
    result = result_def(VectorType)
    assembly_format = (
        "$memref `[` $index `]` `within` $first `to` $end attr-dict "
        "`:` type($memref) `,` type($result)"
    )
    traits = traits_def(Reads("memref"))

    def verify_(self) -> None:
        require(element_type(self.memref) == element_type(self.result), "the element types differ")


@irdl_op_definition
class AsyncCopyOp(IRDLOperation):
    """`cp.async`: starts to copy from global to shared memory, past the registers. It fills one
    slot of the target, or as many as `slots` says. With `count`, it reads only so many elements,
    and fills the rest with zeros."""

    name = "cuda.async_copy"
    source = operand_def(MemRefType)
    index = operand_def(IndexType)
    target = operand_def(MemRefType)
    slot = operand_def(IndexType)
    count = opt_operand_def(IndexType)
    slots = opt_prop_def(IntegerAttr[I64])
    irdl_options = (ParsePropInAttrDict(),)
    assembly_format = (
        "$source `[` $index `]` `to` $target `[` $slot `]` (`count` $count^)? attr-dict "
        "`:` type($source) `,` type($target)"
    )
    traits = traits_def(Reads("source"), Writes("target"))

    @property
    def slot_count(self) -> int:
        return self.slots.value.data if self.slots else 1

    @property
    def width(self) -> int:
        """How many elements of the source it copies."""
        slot = element_type(self.target)
        return self.slot_count * (slot.element_count() if isinstance(slot, VectorType) else 1)

    def verify_(self) -> None:
        require(is_shared(self.target), "the target must be in address space 3")
        require(self.slot_count > 0, "expected at least one slot")


@irdl_op_definition
class AsyncWaitOp(IRDLOperation):
    """Waits for this thread's copies."""

    name = "cuda.async_wait"
    assembly_format = "attr-dict"


@irdl_op_definition
class PrefetchOp(IRDLOperation):
    """Asks the L2 cache for the line that holds an element, and does not wait for it."""

    name = "cuda.prefetch"
    memref = operand_def(MemRefType)
    index = operand_def(IndexType)
    assembly_format = "$memref `[` $index `]` attr-dict `:` type($memref)"
    traits = traits_def(Reads("memref"), _FillsL2Cache())


@irdl_op_definition
class KeepPackedOp(IRDLOperation):
    """Hides a local array's contents from the CUDA compiler, which would otherwise hold their
    widened copies from one stage to the next, in three times the registers."""

    name = "cuda.keep_packed"
    memref = operand_def(MemRefType)
    assembly_format = "$memref attr-dict `:` type($memref)"
    traits = traits_def(Reads("memref"), Writes("memref"))


@irdl_op_definition
class AtomicOp(IRDLOperation):
    """Combines a value into an element of memory, as other threads may at the same time."""

    name = "cuda.atomic"
    KINDS: ClassVar = ("sum", "max", "min")
    kind = prop_def(StringAttr)
    value = operand_def()
    memory = operand_def(MemRefType)
    at = operand_def(IndexType)
    assembly_format = (
        "$kind $value `into` $memory `[` $at `]` attr-dict `:` type($value) `,` type($memory)"
    )
    traits = traits_def(Reads("memory"), Writes("memory"))

    def verify_(self) -> None:
        require(self.kind.data in self.KINDS, f"the kinds are {', '.join(self.KINDS)}")
        types = (i32, i64) if self.kind.data == "sum" else (i32, i64, f32, f64)
        require(self.value.type in types, f"there is no atomic {self.kind.data} of this type")
        require(element_type(self.memory) == self.value.type, "the element types differ")


@irdl_op_definition
class CheckIndexOp(IRDLOperation):
    """Stops the kernel with an index error unless the operand is true."""

    name = "cuda.check_index"
    is_in_range = operand_def(I1)
    assembly_format = "$is_in_range attr-dict"


@irdl_op_definition
class LaunchOp(ClauseOp):
    """Runs a `gpu.func`, whose parameters are the operands, and then the sizes.

    With a `batch`, the parameters are columns. Each entry fills one row of them with its constants,
    its operands and its sizes, the last of which is the number of its first block.
    """

    name = "cuda.launch"
    LEADING: ClassVar = "callee"
    callee = prop_def(SymbolRefAttr)
    args = var_operand_def(TensorType)
    blocks = prop_def(ExprAttr)
    sizes = opt_prop_def(ExprsAttr)
    batch = opt_prop_def(BatchAttr)

    @property
    def func(self) -> gpu.FuncOp:
        module = self.get_toplevel_object()
        assert isinstance(module, ModuleOp)
        found = [f for f in gpu_funcs_of(module) if f.sym_name == self.callee.root_reference]
        require(found, f"{self.callee} is no gpu.func")
        return found[0]

    @property
    def first_size(self) -> int:
        """The position of the first parameter that is a size."""
        entries = entries_of(self)
        return len(entries[0].constants) + len(self.args) // len(entries)

    @property
    def written(self) -> list[SSAValue]:
        """The operands that the kernel may write."""
        entries = entries_of(self)
        parameters = self.func.body.block.args[len(entries[0].constants) : self.first_size]
        flags = [is_written(parameter) for parameter in parameters] * len(entries)
        return [operand for operand, flag in zip(self.args, flags) if flag]

    def verify_(self) -> None:
        entries, func = entries_of(self), self.func
        sizes = self.sizes.data if self.sizes else ()
        given = len(self.args) + len(sizes) + sum(len(entry.constants) for entry in entries)
        expected = len(func.body.block.args) * len(entries)
        require(given == expected, f"expected {expected} parameters, got {given}")
        require(len(sizes) % len(entries) == 0, "the entries must have equally many sizes")
        capacity = KernelConfig.of(func).table_entries
        lengths = {
            type_.length.value.data if isinstance(type_, ColumnType) else 0
            for type_ in func.body.block.arg_types
        }
        require(lengths <= {capacity}, f"the kernel's table has {capacity} entries in each column")
        require(bool(self.batch) == bool(capacity), "only a kernel with a table takes a batch")
        if self.batch:
            require(len(entries) <= capacity, f"the kernel's table has only {capacity} entries")
            require(sizes, "each entry needs the number of its first block")


def gpu_funcs_of(module: ModuleOp) -> list[gpu.FuncOp]:
    holders = (op for op in module.ops if isinstance(op, gpu.ModuleOp))
    return [op for holder in holders for op in holder.body.ops if isinstance(op, gpu.FuncOp)]


Cuda = Dialect(
    "cuda",
    [
        FindEntryOp,
        EntryValueOp,
        DivideOp,
        CallOp,
        ShuffleOp,
        BytePairOp,
        MaskedPairOp,
        SharedOp,
        MbarrierInitOp,
        ClusterWaitOp,
        AsyncStoreOp,
        MbarrierWaitOp,
        LaunchDependentsOp,
        GridDependencyWaitOp,
        ShiftedLoadOp,
        AsyncCopyOp,
        AsyncWaitOp,
        PrefetchOp,
        KeepPackedOp,
        AtomicOp,
        CheckIndexOp,
        LaunchOp,
    ],
    [ColumnType, DivisorType],
)
