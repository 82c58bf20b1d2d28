"""A kernel: an iteration space, what happens at each of its points, and a schedule."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Self, TypeVar

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, IsolatedFromAbove, NoTerminator, SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from fuser.dialects.common.attributes import BindingsAttr, CountAttr, CountsAttr, NameAttr
from fuser.dialects.common.base import ClauseOp, exprs_of, require
from fuser.dialects.common.batch import BatchAttr, verify_arguments
from fuser.dialects.common.expr import Expr
from fuser.dialects.common.tensor import Passing, TensorType, tensor
from fuser.dialects.fusion.ops import CastOp, ConstantOp, ElementwiseOp, WhereOp
from fuser.dialects.fusion.program import (
    callee_of,
    parse_arguments,
    parse_body,
    print_head,
    verify_passed,
    verify_signature,
)
from fuser.dialects.sched.body import (
    ContractOp,
    IndexOp,
    LoadOp,
    MaskedOp,
    ReduceBinsOp,
    ReduceOp,
    RowOp,
    SortOp,
    StoreOp,
    SubscriptOp,
)
from fuser.dialects.sched.chain_ops import OwnAxisOp
from fuser.dialects.sched.chains import is_chain, verify_chain
from fuser.dialects.sched.dataflow import Dataflow, producer
from fuser.dialects.sched.dealing import Deal, DealOp
from fuser.dialects.sched.device import DeviceSpec, device_spec_of
from fuser.dialects.sched.groups import GroupOp
from fuser.dialects.sched.mma import MmaOp, verify_mmas
from fuser.dialects.sched.nest import LoopNest, count
from fuser.dialects.sched.ordered import verify_order
from fuser.dialects.sched.partners import PartnerOp, verify_streamed
from fuser.dialects.sched.placement import PlaceOp, Places
from fuser.dialects.sched.ranges import RangeOp, ReduceRangeOp
from fuser.dialects.sched.schedule import (
    Binding,
    DependentLaunchOp,
    EarlyFetchOp,
    LoopsOp,
    Memory,
    OccupancyOp,
    PrefetchOp,
    PreloadOp,
    ReadOnceOp,
    ScheduleOp,
    SkipOp,
)
from fuser.dialects.sched.tensor_cores import TensorizeOp, verify_tensor_cores

OpT = TypeVar("OpT", bound=Operation)
_BODY_OPS = (
    ConstantOp,
    ElementwiseOp,
    CastOp,
    WhereOp,
    MaskedOp,
    IndexOp,
    ContractOp,
    OwnAxisOp,
    GroupOp,
    PartnerOp,
    RowOp,
    RangeOp,
    ReduceRangeOp,
    ScheduleOp,
)
# The last operand of these may be a buffer.
_ON_BUFFERS = (LoadOp, StoreOp, GroupOp, PlaceOp)

MAX_UNROLLED = 1024
"""The most unrolled iterations of a thread. Registers spill long before, and NVRTC slows down."""
_ITERATIONS_PER_MMA = 16
_MAX_BLOCKS = 2**31 - 1


@irdl_op_definition
class KernelOp(IRDLOperation):
    """Without a `sched.loops`, one thread runs all the loops serially."""

    name = "sched.kernel"
    sym_name = prop_def(StringAttr)
    over = prop_def(BindingsAttr)
    index_bits = prop_def(CountAttr)
    settled = opt_prop_def(CountsAttr)
    """The arguments that nothing writes, not even a kernel that still runs when this one starts."""
    scheduler = opt_prop_def(NameAttr)
    body = region_def("single_block")
    traits = traits_def(
        IsolatedFromAbove(), SymbolOpInterface(), NoTerminator(), HasParent(ModuleOp)
    )

    @classmethod
    def get(cls, name: str, axes: Mapping[str, Expr], block: Block, index_bits: int = 32) -> Self:
        properties = {
            "sym_name": StringAttr(name),
            "over": BindingsAttr(tuple(axes.items())),
            "index_bits": CountAttr(index_bits),
        }
        return cls.create(properties=properties, regions=[Region(block)])

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def axes(self) -> dict[str, Expr]:
        """The extent of each axis, from the outermost in memory to the innermost."""
        return dict(self.over.data)

    @property
    def extents(self) -> dict[str, Expr]:
        """Those of the axes, and of the axes that products and chains run along."""
        own = (op for op in self.block.ops if isinstance(op, ContractOp | OwnAxisOp))
        return self.axes | {op.axis: op.length for op in own}

    @property
    def settled_arguments(self) -> list[SSAValue]:
        places = self.settled.data if self.settled else ()
        return [argument for argument in self.block.args if argument.index in places]

    @property
    def is_scheduled(self) -> bool:
        return bool(self.ops_of(LoopsOp))

    def ops_of(self, op_class: type[OpT]) -> list[OpT]:
        return [op for op in self.block.ops if isinstance(op, op_class)]

    def row_axes(self) -> list[str]:
        """The outermost axis, and the following ones that the schedule merges with it."""
        merged = self.nest().closure(frozenset(list(self.axes)[:1]))
        return list(self.axes)[: len(merged)]

    def dataflow(self) -> Dataflow:
        return Dataflow(self.axes, self.block)

    def places(self) -> Places:
        return Places(self.block.ops)

    def nest(self, place: PlaceOp | None = None) -> LoopNest:
        """With a `place`, the loops are bound as they are while that is filled."""
        nest = LoopNest(self.axes, self.block.ops)
        if place and place.by:
            outside = nest.bound_to(Binding.GRID, Binding.CLUSTER, Binding.SERIAL)
            nest.bind([*((loop.name, loop.binding) for loop in outside), *place.by.data])
        return nest

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {"sym_name": parser.parse_symbol_name()}
        arguments = parse_arguments(parser)
        parser.parse_keyword("over")
        properties["over"] = BindingsAttr(BindingsAttr.parse_bare(parser))
        bits = parser.parse_integer() if parser.parse_optional_keyword("index_bits") else 32
        properties["index_bits"] = CountAttr(bits)
        if parser.parse_optional_keyword("settled"):
            properties["settled"] = CountsAttr(CountsAttr.parse_bare(parser))
        if parser.parse_optional_keyword("scheduler"):
            properties["scheduler"] = NameAttr(NameAttr.parse_bare(parser))
        return cls.create(properties=properties, regions=[parse_body(parser, arguments)])

    def print(self, printer: Printer) -> None:
        print_head(printer, self.sym_name, self.block.args)
        printer.print_string(f" over {self.over.bare()} ")
        if self.index_bits.data != 32:
            printer.print_string(f"index_bits {self.index_bits.data} ")
        if self.settled:
            printer.print_string(f"settled {self.settled.bare()} ")
        if self.scheduler:
            printer.print_string(f"scheduler {self.scheduler.data} ")
        printer.print_region(self.body, print_entry_block_args=False)

    def verify_(self) -> None:
        verify_signature(self.sym_name, self.block)
        require(self.index_bits.data in (32, 64), "index_bits must be 32 or 64")
        require(len(self.axes) == len(self.over.data), "an axis is declared twice")
        self._verify_body()
        module = self.parent_op()
        assert isinstance(module, ModuleOp)
        if is_chain(self.block):
            verify_chain(self.axes, self.block, self.nest())
            return
        flow, nest = self.dataflow(), self.nest()
        _verify_launch(nest, device_spec_of(module), has_mma=bool(self.ops_of(MmaOp)))
        if self.is_scheduled:
            _verify_reductions(flow, nest)
        if self.is_scheduled and flow.is_ordered:
            verify_order(flow, nest)
        if self.is_scheduled and flow.range_reductions:
            _verify_ranges(self, flow, nest)
        if self.is_scheduled and self.index_bits.data == 32 and (wide := nest.wide_axes()):
            raise VerifyException(
                f"the loops along {wide[0]} count past 32 bits; use index_bits 64"
            )
        _verify_contractions(self, flow, nest)
        verify_tensor_cores(list(self.block.ops), flow, nest)
        _verify_occupancy(self.ops_of(OccupancyOp), nest, device_spec_of(module))
        places = self.places()
        _verify_places(self, places, flow, nest)
        if self.ops_of(PrefetchOp):
            serial = nest.bound_to(Binding.SERIAL)
            is_over_rows = len(serial) == 1 and not serial[0].axes & flow.swept
            require(is_over_rows, "sched.prefetch needs one serial loop, which is over rows")
        for fetch in self.ops_of(EarlyFetchOp):
            is_plain = all(flow.is_plain_load(producer(value)) for value in fetch.values)
            require(is_plain, "only a load whose address depends on no data can be fetched early")
        written = {op.buffer for op in self.ops_of(StoreOp)}
        require(written.isdisjoint(self.settled_arguments), "a settled argument is written")
        require(
            self.settled or not any(op.releasing for op in self.ops_of(DependentLaunchOp)),
            "a kernel that lists nothing as settled must wait before it releases the next",
        )
        for load in (value.owner for op in self.ops_of(ReadOnceOp) for value in op.values):
            is_read_only = isinstance(load, LoadOp) and load.buffer not in written
            require(is_read_only, "sched.read_once takes loads of arguments that are not written")
        if self.ops_of(PreloadOp):
            _verify_preloads(self, flow, nest)
        if mmas := self.ops_of(MmaOp):
            verify_mmas(mmas, flow, nest)
            is_staged = places.buffers or places.copies
            require(not is_staged, "with sched.mma, a value can be placed only for a row")
        if self.ops_of(DealOp):
            deal = Deal.of(flow, nest)
            require(isinstance(deal, Deal), str(deal))
            is_alone = not (mmas or places.buffers) and not self.ops_of(SkipOp)
            require(is_alone, "sched.deal excludes sched.mma, sched.skip_unless and buffers")
        require(len(self.ops_of(SkipOp)) <= 1, "sched.skip_unless is given twice")
        for skip in self.ops_of(SkipOp):
            _verify_skip(skip, flow, nest)

    def _verify_body(self) -> None:
        later = {op.named.data for op in self.ops_of(SubscriptOp)}
        for op in self.block.ops:
            require(isinstance(op, _BODY_OPS), f"{op.name} cannot be part of a kernel")
            require(not any(tensor(r).rank for r in op.results), "a kernel's values have rank 0")
            early = later.intersection(name for expr in exprs_of(op) for name in expr.names)
            require(not early, f"subscript {', '.join(early)} is used before it is defined")
            if isinstance(op, SubscriptOp):
                later.discard(op.named.data)
            for operand in op.operands[: -1 if isinstance(op, _ON_BUFFERS) else None]:
                is_buffer = (
                    operand.owner is self.block and tensor(operand).passing is Passing.MEMORY
                )
                require(not is_buffer, f"{op.name} cannot read a buffer; use sched.load")


def _verify_contractions(kernel: KernelOp, flow: Dataflow, nest: LoopNest) -> None:
    """What varies along a product's axis must end in the factors of such a product."""
    extents, open_axes = kernel.extents, dict[Operation, set[str]]()
    summed = {op.axis for op in flow.contractions}
    require(summed or not kernel.ops_of(GroupOp), "sched.group needs a sched.contract")
    for partner in kernel.ops_of(PartnerOp):
        is_whole = partner.axis in kernel.axes and extents[partner.axis] % partner.within.data == 0
        require(is_whole, "partners lie within groups that divide an axis")
        if partner.is_streamed and kernel.is_scheduled:
            verify_streamed(partner, nest)
    require(summed.isdisjoint(nest.names), "a product's axis must have a name of its own")
    for op in flow.ops if summed else ():
        named = {name for expr in exprs_of(op) for name in expr.names} & summed
        open_axes[op] = named.union(*(open_axes[source] for source in flow.producers[op]))
        if isinstance(op, ContractOp):
            require(extents[op.axis] == op.length, f"{op.axis} has two extents")
            start = open_axes[producer(op.onto)] if op.onto else ()
            require(open_axes[op] <= {op.axis} and not start, "products cannot be nested")
            open_axes[op] = set()
        elif op in flow.sinks:
            require(not open_axes[op], f"{op.name} cannot vary along the axis of a product")
    if kernel.ops_of(TensorizeOp):
        others = PrefetchOp, OccupancyOp, EarlyFetchOp, MmaOp, SkipOp, PreloadOp
        found = [op.name for op in kernel.block.ops if isinstance(op, others)]
        require(not found, f"sched.tensorize excludes {', '.join(found)}")
        places = kernel.places()
        require(places.all == places.tiles, "sched.tensorize takes only places for its tiles")


def _verify_ranges(kernel: KernelOp, flow: Dataflow, nest: LoopNest) -> None:
    bounded = nest.closure(frozenset().union(*(flow.axes(k.range) for k in flow.range_reductions)))
    for loop in nest.bound_to(Binding.UNROLL, Binding.VECTOR):
        require(
            not loop.axes & bounded,
            f"a range varies along loop {loop.name}, so it cannot be bound to {loop.binding}",
        )
    require(
        not (kernel.ops_of(PlaceOp) or nest.peeled_axes or nest.bound_to(Binding.SERIAL)),
        "a kernel with a range has no serial or peeled loops, and uses no shared memory",
    )


def _verify_launch(nest: LoopNest, device: DeviceSpec, has_mma: bool) -> None:
    for binding, unit, limit in (
        (Binding.THREAD, "threads in a block", device.block_threads),
        (Binding.CLUSTER, "blocks in a cluster", device.cluster_blocks),
        (Binding.GRID, "blocks in a grid", _MAX_BLOCKS),
    ):
        size = count(loop for loop in nest.bound_to(binding) if loop.extent.constant is not None)
        require(
            size <= limit,
            f"the {binding} loops have {size} iterations; the device allows {limit} {unit}",
        )
    size = count(nest.bound_to(Binding.UNROLL, Binding.VECTOR))
    most = MAX_UNROLLED * (_ITERATIONS_PER_MMA if has_mma else 1)
    require(
        size <= most,
        f"the unroll and vector loops have {size} iterations; a thread can have {most}",
    )


def _verify_occupancy(ops: list[OccupancyOp], nest: LoopNest, device: DeviceSpec) -> None:
    require(len(ops) <= 1, "sched.occupancy is given twice")
    threads = count(nest.bound_to(Binding.THREAD))
    for op in ops:
        require(
            op.blocks.data * threads <= device.sm_threads,
            f"{op.blocks.data} blocks of {threads} threads do not fit on a multiprocessor, "
            f"which runs {device.sm_threads} threads",
        )


def _verify_reductions(flow: Dataflow, nest: LoopNest) -> None:
    for op in flow.reductions:
        for loop in nest.loops:
            require(
                loop.axes <= op.axes or not loop.axes & op.axes,
                f"loop {loop.name} merges a reduced axis with one that is not",
            )
            require(
                not op.carried or loop.binding is not Binding.SERIAL or loop.axes <= op.axes,
                f"serial loop {loop.name} would need a carried accumulator for each iteration",
            )
        if not nest.peeled_axes <= op.axes:
            for loop in nest.phase_loops:
                require(
                    loop.binding is Binding.GRID or not loop.axes & op.axes,
                    f"the peel's phase changes along {loop.name}, so a thread's columns would too",
                )
            require(
                not any(k.axes & nest.peeled_axes for k in nest.bound_to(Binding.SERIAL)),
                "a peeled axis that a reduction keeps cannot have a serial loop",
            )
    outside = nest.bound_to(Binding.GRID, Binding.CLUSTER, Binding.SERIAL) if flow.nested else ()
    require(
        not any(loop.axes & (flow.nested | flow.reduced) for loop in outside)
        and not (flow.nested and nest.peeled_axes),
        "with a nested reduction, bind all that is reduced to thread, unroll or vector",
    )
    grid = [loop for loop in nest.bound_to(Binding.GRID) if loop.axes <= flow.reduced]
    require(
        not grid or not any(flow.stage[op] for op in (*flow.reductions, *flow.row_sinks)),
        "a reduction across the grid ends its kernel, so no later stage can walk the row",
    )


def _verify_preloads(kernel: KernelOp, flow: Dataflow, nest: LoopNest) -> None:
    preload, *others = kernel.ops_of(PreloadOp)
    require(not others, "sched.preload is given twice")
    for op in map(producer, preload.values):
        require(
            flow.is_plain_load(op) and flow.axes(op) & flow.reduced,
            "only a load along the row whose address depends on no data can be preloaded",
        )
        require(
            not preload.early or op.operands[0] in kernel.settled_arguments,
            "only a settled argument can be loaded before the previous kernel has ended",
        )
    is_staged = any(op.memory is Memory.SHARED for op in kernel.ops_of(PlaceOp))
    require(
        not (is_staged or nest.peeled_axes or flow.carried or flow.is_ordered),
        "sched.preload is for plain reductions, without peels or copies in shared memory",
    )
    serial, mmas = nest.bound_to(Binding.SERIAL), {op.value.owner for op in kernel.ops_of(MmaOp)}
    walks = {(flow.stage[op], flow.domain[op], op in mmas) for op in flow.row_sinks}
    is_along_row = len(serial) <= 1 and all(loop.axes <= flow.reduced for loop in serial)
    require(
        is_along_row and (len(walks) == 1 or not (serial or (mmas and not flow.nested))),
        "with sched.preload, a serial loop or sched.mma must be the only walk along the row",
    )


def _verify_skip(skip: SkipOp, flow: Dataflow, nest: LoopNest) -> None:
    op = producer(skip.value)
    axes = nest.closure(flow.axes(op))
    require(
        all(k.binding is Binding.GRID for k in nest.loops if k.axes & axes)
        and not axes & flow.swept,
        "sched.skip_unless needs a value that is the same for a whole block",
    )
    require(
        not (flow.ready(op) or flow.carried or flow.is_ordered or nest.bound_to(Binding.CLUSTER)),
        "sched.skip_unless excludes clusters, carried reductions, scans, sorts and late values",
    )
    is_spread = any(loop.axes & flow.reduced for loop in nest.bound_to(Binding.GRID))
    require(not is_spread, "a reduction across the grid needs the result of every block")
    require(flow.reduces_only_where(skip.value), "a store needs a reduction that would be skipped")


def _verify_places(kernel: KernelOp, places: Places, flow: Dataflow, nest: LoopNest) -> None:
    placed = [op.value for op in places.all if not op.is_buffer]
    require(len(set(placed)) == len(placed), "a value is placed twice")
    for keep in places.rows:
        _verify_keep(keep, flow, nest)
    for copy in places.copies:
        _verify_shared_copy(copy, flow, nest)
    if places.buffers:
        _verify_buffers(kernel, nest)
    require(len({op.by for op in places.exchanges}) <= 1, "all exchanges must bind the loops alike")
    for exchange in places.exchanges:
        _verify_exchange(kernel.nest(exchange), flow, nest)
        stores = [op for op in kernel.ops_of(StoreOp) if op.buffer is exchange.value]
        require(
            all(flow.domain[op] == flow.space for op in stores),
            "only an output that spans the whole space can be exchanged",
        )
        if not stores:
            producer(exchange.value)  # refuses an input argument


def _verify_keep(keep: PlaceOp, flow: Dataflow, nest: LoopNest) -> None:
    op = producer(keep.value)
    require(not isinstance(op, ReduceOp), "the result of a reduction is held anyway")
    require(not isinstance(op, SortOp), "the result of a sort is held anyway")
    require(not isinstance(op, ReduceBinsOp), "the contents of bins are held anyway")
    require(len(op.results) == 1, "a scan with indices cannot be kept; keep its operand")
    require(op not in flow.epilogue, "what follows a carried reduction is computed only once")
    require(flow.reduced and flow.axes(op) & flow.reduced, "only a value along a row can be kept")
    for loop in nest.bound_to(Binding.SERIAL):
        require(
            not loop.axes & flow.reduced,
            f"a value cannot be kept across serial loop {loop.name}; bound and unroll it",
        )


def _verify_shared_copy(copy: PlaceOp, flow: Dataflow, nest: LoopNest) -> None:
    op = producer(copy.value)
    require(not flow.is_ordered, "a kernel that scans or sorts places no value for an iteration")
    require(
        not isinstance(op, ReduceOp), "the result of a reduction cannot be copied to shared memory"
    )
    waits_for = flow.reduced if flow.stage[op] else None
    if op in flow.epilogue:
        waits_for = flow.carried
    require(
        not waits_for or not any(loop.axes <= waits_for for loop in nest.bound_to(Binding.GRID)),
        "what follows a reduction across the grid is computed by a second kernel, "
        "so it cannot be in this one's shared memory",
    )


def _verify_buffers(kernel: KernelOp, nest: LoopNest) -> None:
    require(kernel.axes, "a kernel without axes has no rows to buffer")
    require(
        not nest.bound_to(Binding.CLUSTER) and not nest.peeled_axes,
        "a kernel with cluster or peeled loops cannot buffer",
    )
    buffered = {op.value for op in kernel.places().buffers}
    require(
        not any(op.conditions and op.buffer in buffered for op in kernel.ops_of(StoreOp)),
        "a store with a mask cannot be buffered",
    )
    require(not kernel.places().exchanges, "a kernel that exchanges values cannot buffer")
    rows, flow = frozenset(kernel.row_axes()), kernel.dataflow()
    require(
        not flow.needs_row_in_block and not (flow.scans and rows & flow.reduced),
        "a kernel that sorts, or scans across its rows, cannot buffer",
    )
    outside = nest.bound_to(Binding.GRID, Binding.SERIAL)
    require(
        nest.closure(rows) == rows and all(loop.axes == rows for loop in outside),
        "to buffer, all grid and serial loops must run along the first axes, merged",
    )
    require(
        all(loop.extent.constant is not None for loop in nest.bound_to(Binding.SERIAL)[1:]),
        "to buffer, each serial loop after the first needs a constant extent",
    )


def _verify_exchange(other: LoopNest, flow: Dataflow, nest: LoopNest) -> None:
    require(not flow.reduced, "a kernel with reductions cannot exchange values")
    require(
        not nest.bound_to(Binding.SERIAL) and not nest.peeled_axes,
        "a kernel with serial or peeled loops cannot exchange values",
    )
    for binding in (Binding.GRID, Binding.CLUSTER, Binding.SERIAL):
        require(
            other.bound_to(binding) == nest.bound_to(binding),
            "an exchange binds loops to thread, unroll or vector",
        )
    threads = count(nest.bound_to(Binding.THREAD))
    require(
        count(other.bound_to(Binding.THREAD)) == threads, f"an exchange needs {threads} threads"
    )


@irdl_op_definition
class LaunchOp(ClauseOp):
    """Runs a kernel, which writes to some of its arguments. With a `batch`, it runs once for each
    entry, and no entry may touch what another writes."""

    name = "sched.launch"
    LEADING: ClassVar = "callee"
    callee = prop_def(SymbolRefAttr)
    args = var_operand_def(TensorType)
    batch = opt_prop_def(BatchAttr)

    def verify_(self) -> None:
        kernel = callee_of(self, self.callee)
        require(isinstance(kernel, KernelOp), f"{self.callee} is no sched.kernel")
        assert isinstance(kernel, KernelOp)
        declared = [tensor(arg) for arg in kernel.block.args]
        if self.batch:
            verify_arguments(self.batch, self.operands, declared)
        else:
            verify_passed(self.operands, declared, "argument")


def kernels_of(module: ModuleOp) -> list[KernelOp]:
    return [op for op in module.ops if isinstance(op, KernelOp)]
