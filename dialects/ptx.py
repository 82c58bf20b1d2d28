"""The `ptx` dialect: the instructions of tensor cores, TMA and mbarriers, one op for each.

The rows of a matrix in shared memory are under the swizzle of their own length, which for a factor
is 128 or 64 bytes. Offsets count elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects import gpu
from xdsl.dialects.builtin import (
    I1,
    I64,
    IndexType,
    MemRefType,
    UnitAttr,
    VectorType,
    bf16,
    f16,
    f32,
    i64,
)
from xdsl.ir import (
    BlockArgument,
    Dialect,
    Operation,
    ParametrizedAttribute,
    SSAValue,
    TypeAttribute,
)
from xdsl.irdl import (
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
from xdsl.traits import ConstantLike, EffectInstance, MemoryEffect, MemoryEffectKind, Pure

from fuser.dialects.common.attributes import CountAttr, CountsAttr, NameAttr
from fuser.dialects.common.base import GpuLevelOp, require
from fuser.dialects.cuda import element_type, is_shared
from fuser.dialects.sched.tensor_cores import ROW_BYTES as ROW_BYTES

WARPGROUP = 128
"""The threads that issue one `wgmma` together."""
SWIZZLE_BYTES = 1024
"""The swizzle repeats after this many bytes, so a matrix starts at a multiple of it."""
BOX_ROW_BYTES = 16, 32, 64, ROW_BYTES
DESCRIBED_ROW_BYTES = 64, ROW_BYTES
MAX_MAP_RANK = 5
MAX_BOX = 256
FAR = 2**30
"""The only coordinate that a dimension of a tensor map may have if its stride is negative."""
NAMED_BARRIERS = 16


@irdl_attr_definition
class TensorMapType(ParametrizedAttribute, TypeAttribute):
    name = "ptx.tensor_map"


class _AsItsUsers(MemoryEffect):
    """A tensor map stands for its tensor, which is written if a user of the map writes."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        assert isinstance(op, TensorMapOp)
        kind = MemoryEffectKind.WRITE if op.is_stored_to else MemoryEffectKind.READ
        return {EffectInstance(kind, op.operands[0])}


class StoresByMap(GpuLevelOp):
    """An op that writes to the tensor of its tensor map."""


@irdl_op_definition
class TensorMapOp(GpuLevelOp):
    """Describes a tensor to TMA, which then moves one `box` of it at a time.

    After the memory come its offset, the size of each dimension from the innermost, and the stride
    of each but the first. All are parameters or constants, since the host encodes the map.

    With `vector`, threads copy the boxes in place of TMA, and so many elements at a time.
    """

    name = "ptx.tensor_map"
    memory = operand_def(MemRefType)
    layout = var_operand_def(IndexType)
    box = prop_def(CountsAttr)
    vector = opt_prop_def(CountAttr)
    result = result_def(TensorMapType)
    traits = traits_def(_AsItsUsers())

    @property
    def rank(self) -> int:
        return len(self.box.data)

    @property
    def sizes(self) -> Sequence[SSAValue]:
        return self.layout[1 : self.rank + 1]

    @property
    def is_stored_to(self) -> bool:
        return any(isinstance(use.operation, StoresByMap) for use in self.result.uses)

    def verify_(self) -> None:
        require(2 <= self.rank <= MAX_MAP_RANK, f"a box has 2 to {MAX_MAP_RANK} dimensions")
        require(all(0 < size <= MAX_BOX for size in self.box.data), f"a box is 1 to {MAX_BOX} long")
        require(
            self.box.data[0] * itemsize_of(self.memory) in BOX_ROW_BYTES,
            f"the rows of a box have {ROW_BYTES} bytes, or a smaller power of two from 16",
        )
        require(
            len(self.layout) == 2 * self.rank,
            f"expected an offset, {self.rank} sizes and {self.rank - 1} strides",
        )
        require(all(map(_is_known_to_host, self.operands)), "expected parameters or constants")
        require(isinstance(self.parent_op(), gpu.FuncOp), "it belongs at the top of its function")


def _is_known_to_host(value: SSAValue) -> bool:
    if isinstance(value, BlockArgument):
        return isinstance(value.block.parent_op(), gpu.FuncOp)
    return isinstance(value.owner, Operation) and value.owner.has_trait(ConstantLike)


def tensor_maps_of(func: Operation) -> list[TensorMapOp]:
    """In the order in which the host passes them, after the function's own parameters."""
    return [op for op in func.regions[0].block.ops if isinstance(op, TensorMapOp)]


def map_of(value: SSAValue) -> TensorMapOp:
    require(isinstance(value.owner, TensorMapOp), "expected the result of a ptx.tensor_map")
    assert isinstance(value.owner, TensorMapOp)
    return value.owner


def itemsize_of(array: SSAValue) -> int:
    """The bytes of one element of a memref."""
    element, count = element_type(array), 1
    if isinstance(element, VectorType):
        element, count = element.element_type, element.element_count()
    size: int = element.size  # type: ignore[attr-defined]
    return size * count


def verify_transfer(map_: SSAValue, coordinates: Sequence[SSAValue], array: SSAValue) -> None:
    described = map_of(map_)
    require(len(coordinates) == described.rank, f"expected {described.rank} coordinates")
    element = element_type(array)
    scalar = element.element_type if isinstance(element, VectorType) else element
    require(scalar == element_type(described.memory), "the element types differ")


def _verify_shared(array: SSAValue) -> None:
    require(is_shared(array), "expected a memref in address space 3")


def _verify_mbarriers(array: SSAValue) -> None:
    require(is_shared(array) and element_type(array) == i64, "mbarriers are i64 in address space 3")


# Warps


@irdl_op_definition
class WarpIdOp(GpuLevelOp):
    """The warp's number in its block, computed so that the assembler knows all lanes to agree."""

    name = "ptx.warp_id"
    result = result_def(IndexType)
    traits = traits_def(Pure())


@irdl_op_definition
class WarpSyncOp(GpuLevelOp):
    name = "ptx.warp_sync"


@irdl_op_definition
class BarrierOp(GpuLevelOp):
    """Arrives at a named barrier, and waits until `threads` have. With `arrive` it goes on."""

    name = "ptx.barrier"
    number = operand_def(IndexType)
    threads = prop_def(CountAttr)
    arrive = opt_prop_def(UnitAttr)

    def verify_(self) -> None:
        require(self.threads.data and self.threads.data % 32 == 0, "expected whole warps")


@irdl_op_definition
class ClusterSyncOp(GpuLevelOp):
    """Waits until all threads of the cluster are here. They then see each other's new mbarriers."""

    name = "ptx.cluster_sync"


@irdl_op_definition
class SetMaxRegistersOp(GpuLevelOp):
    """`setmaxnreg`: a warpgroup gives registers back to its block or, with `grow`, takes some."""

    name = "ptx.setmaxnreg"
    LEADING: ClassVar = "count"
    count = prop_def(CountAttr)
    grow = opt_prop_def(UnitAttr)

    def verify_(self) -> None:
        require(self.count.data in range(24, 257, 8), "expected a multiple of 8 from 24 to 256")


# Mbarriers


class MbarrierOp(GpuLevelOp):
    """An mbarrier's phase ends when it has had all its arrivals and all the bytes it expects."""

    mbarriers = operand_def(MemRefType)
    index = operand_def(IndexType)

    def verify_(self) -> None:
        _verify_mbarriers(self.mbarriers)


@irdl_op_definition
class MbarrierInitOp(MbarrierOp):
    """Other threads may use the mbarrier after a barrier of the block or of the cluster."""

    name = "ptx.mbarrier_init"
    arrivals = prop_def(CountAttr)


@irdl_op_definition
class MbarrierExpectOp(MbarrierOp):
    """Adds `bytes` to what the phase waits for, and arrives."""

    name = "ptx.mbarrier_expect"
    bytes = prop_def(CountAttr)


@irdl_op_definition
class MbarrierArriveOp(GpuLevelOp):
    """Arrives at an mbarrier of this block, or of the block of the cluster with this `rank`."""

    name = "ptx.mbarrier_arrive"
    mbarriers = operand_def(MemRefType)
    index = operand_def(IndexType)
    rank = opt_operand_def(IndexType)

    def verify_(self) -> None:
        _verify_mbarriers(self.mbarriers)


@irdl_op_definition
class MbarrierWaitOp(GpuLevelOp):
    """Waits while the phase has this parity. The first phase is even."""

    name = "ptx.mbarrier_wait"
    mbarriers = operand_def(MemRefType)
    index = operand_def(IndexType)
    parity = operand_def(IndexType)

    def verify_(self) -> None:
        _verify_mbarriers(self.mbarriers)


# TMA


@irdl_op_definition
class PrefetchMapOp(GpuLevelOp):
    """Brings a tensor map into TMA's cache, so that its first copy need not wait for it."""

    name = "ptx.prefetch_map"
    map = operand_def(TensorMapType)


@irdl_op_definition
class TmaLoadOp(GpuLevelOp):
    """Starts to copy a box to shared memory, with zeros for what lies outside the tensor. The
    mbarrier counts the bytes. Both reach each of the cluster's `blocks`, if that is over 1.
    Elements of f32 are rounded to tf32."""

    name = "ptx.tma_load"
    map = operand_def(TensorMapType)
    target = operand_def(MemRefType)
    offset = operand_def(IndexType)
    mbarriers = operand_def(MemRefType)
    index = operand_def(IndexType)
    coordinates = var_operand_def(IndexType)
    blocks = prop_def(CountAttr)

    def verify_(self) -> None:
        verify_transfer(self.map, self.coordinates, self.target)
        _verify_shared(self.target)
        _verify_mbarriers(self.mbarriers)


@irdl_op_definition
class TmaStoreOp(StoresByMap):
    """Starts to copy a box from shared memory, and drops what lies outside the tensor."""

    name = "ptx.tma_store"
    map = operand_def(TensorMapType)
    source = operand_def(MemRefType)
    offset = operand_def(IndexType)
    coordinates = var_operand_def(IndexType)

    def verify_(self) -> None:
        verify_transfer(self.map, self.coordinates, self.source)
        _verify_shared(self.source)


@irdl_op_definition
class TmaStoreWaitOp(GpuLevelOp):
    """Waits until all but the last `pending` stores of this thread have read their source."""

    name = "ptx.tma_store_wait"
    pending = prop_def(CountAttr)


@irdl_op_definition
class ProxyFenceOp(GpuLevelOp):
    """Orders this thread's own accesses to shared memory before those of TMA and `wgmma`."""

    name = "ptx.proxy_fence"


# Tensor cores


class MatrixMoveOp(GpuLevelOp):
    """Moves four matrices of 8 by 8 between shared memory and four registers from `first` on.
    Lane `l` gives the offset of row `l mod 8` of matrix `l/8`."""

    registers = operand_def(MemRefType)
    first = operand_def(IndexType)
    memory = operand_def(MemRefType)
    offset = operand_def(IndexType)
    transposed = opt_prop_def(UnitAttr)

    def verify_(self) -> None:
        _verify_shared(self.memory)
        pair = VectorType(element_type(self.memory), [2])
        is_pair = element_type(self.registers) == pair and itemsize_of(self.registers) == 4
        require(is_pair, "a register holds a vector of two 16-bit elements of the memory")


@irdl_op_definition
class LoadMatrixOp(MatrixMoveOp):
    name = "ptx.ldmatrix"


@irdl_op_definition
class StoreMatrixOp(MatrixMoveOp):
    name = "ptx.stmatrix"


@irdl_op_definition
class CopyCommitOp(GpuLevelOp):
    """Makes one group of the `cuda.async_copy` that the thread has started since the last."""

    name = "ptx.copy_commit"


@irdl_op_definition
class CopyWaitOp(GpuLevelOp):
    """Waits for all of the thread's groups of copies but the last `pending`."""

    name = "ptx.copy_wait"
    pending = prop_def(CountAttr)


@irdl_op_definition
class MmaOp(GpuLevelOp):
    """`mma.sync`: a warp adds a product of 16 by 16 and 16 by 8 to four accumulators from `first`
    on. The factors are the four registers of `lhs`, and two of `rhs` from `rhs_first` on."""

    name = "ptx.mma"
    accumulators = operand_def(MemRefType)
    first = operand_def(IndexType)
    lhs = operand_def(MemRefType)
    rhs = operand_def(MemRefType)
    rhs_first = operand_def(IndexType)

    def verify_(self) -> None:
        require(element_type(self.accumulators) == f32, "the accumulators must be f32")
        pairs = [VectorType(element, [2]) for element in (bf16, f16)]
        is_pair = element_type(self.lhs) == element_type(self.rhs) in pairs
        require(is_pair, "each register of both factors holds two bf16, or two f16")


@irdl_op_definition
class DescriptorOp(GpuLevelOp):
    """Tells `wgmma` where a matrix lies. Its panels, each one row wide, are `panel` bytes apart.
    With `half_rows`, a row has 64 bytes."""

    name = "ptx.descriptor"
    memory = operand_def(MemRefType)
    offset = operand_def(IndexType)
    panel = prop_def(CountAttr)
    half_rows = opt_prop_def(UnitAttr)
    result = result_def(I64)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        _verify_shared(self.memory)
        require(self.panel.data % SWIZZLE_BYTES == 0, f"panels start every {SWIZZLE_BYTES} bytes")


WGMMA_MAX_COLUMNS = 256
WGMMA_DEPTH_BYTES = 32
WGMMA_DTYPES = ("bf16", "f16", "e4m3", "e5m2", "tf32")


@irdl_op_definition
class WgmmaOp(GpuLevelOp):
    """Starts to multiply 64 rows by `columns` columns, over 32 bytes of the shared dimension.

    The product goes to the accumulators from `first` on, or is added to them if `accumulates`.
    The shared dimension runs along the stored rows of a factor, unless that is transposed. Of two
    8-bit factors, the right one may have a dtype of its own.
    """

    name = "ptx.wgmma"
    LEADING: ClassVar = "dtype"
    dtype = prop_def(NameAttr)
    accumulators = operand_def(MemRefType)
    first = operand_def(IndexType)
    lhs = operand_def(I64)
    rhs = operand_def(I64)
    accumulates = operand_def(I1)
    columns = prop_def(CountAttr)
    lhs_transposed = opt_prop_def(UnitAttr)
    rhs_transposed = opt_prop_def(UnitAttr)
    rhs_dtype = opt_prop_def(NameAttr)

    @property
    def dtypes(self) -> tuple[str, str]:
        return self.dtype.data, (self.rhs_dtype or self.dtype).data

    def verify_(self) -> None:
        require(self.dtype.data in WGMMA_DTYPES, f"expected one of {', '.join(WGMMA_DTYPES)}")
        is_mixable = not self.rhs_dtype or set(self.dtypes) == {"e4m3", "e5m2"}
        require(is_mixable, "only e4m3 and e5m2 can be mixed")
        is_legal = self.columns.data in range(8, WGMMA_MAX_COLUMNS + 1, 8)
        require(is_legal, f"expected 8 to {WGMMA_MAX_COLUMNS} columns, in eights")
        require(element_type(self.accumulators) == f32, "the accumulators must be f32")
        is_transposed = self.lhs_transposed or self.rhs_transposed
        is_fixed = self.dtype.data not in ("bf16", "f16")
        require(not (is_transposed and is_fixed), f"{self.dtype.data} cannot be transposed")


@irdl_op_definition
class RegisterWgmmaOp(GpuLevelOp):
    """A `wgmma` that adds to its accumulators, and whose left factor is four registers from
    `lhs_first` on. They are laid out as for `mma.sync`."""

    name = "ptx.wgmma_rs"
    LEADING: ClassVar = "dtype"
    dtype = prop_def(NameAttr)
    accumulators = operand_def(MemRefType)
    lhs = operand_def(MemRefType)
    lhs_first = operand_def(IndexType)
    rhs = operand_def(I64)
    columns = prop_def(CountAttr)
    rhs_transposed = opt_prop_def(UnitAttr)

    def verify_(self) -> None:
        pairs = {"bf16": VectorType(bf16, [2]), "f16": VectorType(f16, [2])}
        is_pair = element_type(self.lhs) == pairs.get(self.dtype.data)
        require(is_pair, "each register of the left factor holds two bf16, or two f16")
        is_legal = self.columns.data in range(8, WGMMA_MAX_COLUMNS + 1, 8)
        require(is_legal, f"expected 8 to {WGMMA_MAX_COLUMNS} columns, in eights")
        require(element_type(self.accumulators) == f32, "the accumulators must be f32")


@irdl_op_definition
class WgmmaFenceOp(GpuLevelOp):
    """Stands between other uses of registers and a `wgmma` on them. The operands are those that
    the CUDA compiler must have computed by then."""

    name = "ptx.wgmma_fence"
    registers = var_operand_def(MemRefType)


@irdl_op_definition
class WgmmaCommitOp(GpuLevelOp):
    """Makes one group of the products that were started since the last."""

    name = "ptx.wgmma_commit"


@irdl_op_definition
class WgmmaWaitOp(GpuLevelOp):
    """Waits for all groups but the last `pending`. The operands are the accumulators that may be
    read afterwards, which the CUDA compiler cannot tell by itself."""

    name = "ptx.wgmma_wait"
    accumulators = var_operand_def(MemRefType)
    pending = prop_def(CountAttr)


def uses_ptx(op: Operation) -> bool:
    return any(each.dialect_name() == "ptx" for each in op.walk())


Ptx = Dialect(
    "ptx",
    [
        TensorMapOp,
        WarpIdOp,
        WarpSyncOp,
        BarrierOp,
        ClusterSyncOp,
        SetMaxRegistersOp,
        MbarrierInitOp,
        MbarrierExpectOp,
        MbarrierArriveOp,
        MbarrierWaitOp,
        PrefetchMapOp,
        TmaLoadOp,
        TmaStoreOp,
        TmaStoreWaitOp,
        ProxyFenceOp,
        LoadMatrixOp,
        StoreMatrixOp,
        CopyCommitOp,
        CopyWaitOp,
        MmaOp,
        DescriptorOp,
        WgmmaOp,
        RegisterWgmmaOp,
        WgmmaFenceOp,
        WgmmaCommitOp,
        WgmmaWaitOp,
    ],
    [TensorMapType],
)
