"""Writes a kernel's body by requesting each output at its home index (see `space.py`).

A request is a value, an index, and a mask under which the index is in range. Views, pads and cats
turn a request into requests for their operands; an input turns it into a load. Equal requests are
answered once, so a value that is wanted at two indices is computed twice.
"""

from __future__ import annotations

from collections.abc import Generator, Hashable, Iterable
from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.base import exprs_of
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import (
    ZERO,
    Condition,
    Expr,
    at_most,
    equal,
    less,
    linearize,
    symbol,
)
from fuser.dialects.common.integers import next_power_of_two
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.common.tensor import Passing, Tensor, TensorType, tensor
from fuser.dialects.fusion.accumulation import ReduceRangesOp
from fuser.dialects.fusion.ops import (
    ELEMENTWISE_OPS,
    CastOp,
    CatOp,
    ConstantOp,
    GatherOp,
    IdentityOp,
    IotaOp,
    PadOp,
    PointwiseOp,
    ReductionOp,
    SizeOp,
    ViewOp,
    WelfordOp,
    WhereOp,
    WindowOp,
    reduction_identity,
)
from fuser.dialects.fusion.products import ContractOp
from fuser.dialects.fusion.rows import LOCATING_KINDS, LocateOp, ReduceBinsOp, RowOp, ScanOp, SortOp
from fuser.dialects.fusion.writes import InsertSliceOp, ScatterOp
from fuser.dialects.sched import body
from fuser.dialects.sched.body import HoldsOp, IndexOp, LoadOp, ReduceOp, StoreOp, SubscriptOp
from fuser.dialects.sched.groups import GroupOp
from fuser.dialects.sched.partners import PartnerOp
from fuser.dialects.sched.ranges import RangeOp, ReduceRangeOp
from fuser.passes.analysis.index_maps import Index, normal_index, operand_index
from fuser.passes.graph.cse import op_key
from fuser.passes.graph.move_pad import is_zero
from fuser.passes.kernels.partners import group_size, pair_of
from fuser.passes.kernels.parts import is_streamed_product
from fuser.passes.kernels.segment import Segment, Unfusable
from fuser.passes.kernels.space import MAX_INDEX_SIZE, Homes

Mask = tuple[Condition, ...]
Request = tuple[SSAValue, Index, Mask]
Answer = Generator[Request, SSAValue, SSAValue]

# These limit recomputation. Rotary embedding needs its input at three indices, and nested slices
# and cats double the requests at each level.
REQUESTS_PER_OP = 4
SPARE_REQUESTS = 64
# Each tap of a window computes its operand again, and `store-tapped` has bounded that.
REQUESTS_PER_WINDOW = 64


class BodyBuilder:
    def __init__(self, segment: Segment, homes: Homes, known: Simplifier) -> None:
        self._segment, self._homes, self._known = segment, homes, known
        layouts = [*segment.inputs.values(), *(layout for _, layout in segment.outputs)]
        self.block = Block(arg_types=[TensorType(layout) for layout in layouts])
        self._arguments = dict(zip(segment.inputs, self.block.args))
        self._answers: dict[Request, SSAValue] = {}
        self._emitted: dict[Hashable, Operation] = {}
        self._subscripts: dict[Hashable, Expr] = {}
        self._products: list[ContractOp] = []
        self._serving: Operation | None = None
        """New ops get this op's location. A load gets that of the op which reads it."""
        self._budget = REQUESTS_PER_OP * len(segment.ops) + len(layouts) + SPARE_REQUESTS
        self._budget += REQUESTS_PER_WINDOW * sum(isinstance(op, WindowOp) for op in segment.ops)
        self._reductions = {
            op: homes.of_reduction(op) for op in segment.ops if isinstance(op, ReductionOp)
        }
        self._rows = {op: homes.of_row_op(op) for op in segment.ops if isinstance(op, RowOp)}
        for source, argument in self._arguments.items():
            argument.name_hint = source.name_hint
        for (value, layout), buffer in zip(segment.outputs, self.block.args[len(segment.inputs) :]):
            buffer.name_hint = "out"
            if scatter := segment.scatter_of(value):
                result, address, mask = self._scatter(scatter, layout)
            else:
                index, mask = homes.of_output(value, layout)
                result = self._request((value, index, mask))
                address = known.simplify(layout.address(index))
            by, term = (scatter.by, self._term(scatter)) if scatter and scatter.by else (None, None)
            store = StoreOp.of([result, buffer], at=address, mask=mask or None, by=by, term=term)
            self.block.add_op(inherit(store, value.owner))

    def answers_for(self, value: SSAValue) -> list[SSAValue]:
        """The body's values for a tensor: one for each index at which it was wanted."""
        answers = (answer for request, answer in self._answers.items() if request[0] is value)
        return list(dict.fromkeys(answers))

    def _request(self, first: Request) -> SSAValue:
        """Runs `_answer` on an explicit stack, since graphs exceed Python's recursion limit."""
        stack: list[tuple[Request, Answer]] = []
        request: Request | None = first
        while True:
            result = None
            if request is not None:
                request = self._normal(request)
                if (result := self._answers.get(request)) is None:
                    stack.append((request, self._answer(*request)))
            if not stack:
                return self._answers[self._normal(first)]
            if isinstance(owner := stack[-1][0][0].owner, Operation):
                self._serving = owner
            elif len(stack) > 1:
                self._serving = cast(Operation, stack[-2][0][0].owner)
            try:
                request = next(stack[-1][1]) if result is None else stack[-1][1].send(result)
            except StopIteration as done:
                request = stack.pop()[0]
                self._answers[request] = done.value

    def _normal(self, request: Request) -> Request:
        value, index, mask = request
        index = normal_index(index, tensor(value), self._known)
        return value, index, mask if index else ()

    def _answer(self, value: SSAValue, index: Index, mask: Mask) -> Answer:
        self._budget -= 1
        is_too_large = self._budget < 0 or any(i.size > MAX_INDEX_SIZE for i in index)
        if is_too_large and len(self._segment.ops) > 1:
            raise Unfusable("too much would be computed more than once")
        if value in self._arguments:
            return self._load(self._arguments[value], index, mask)
        match op := value.owner:
            case ConstantOp():
                return self._emit(op.clone())
            case SizeOp():
                return self._emit(IndexOp.of((), [Tensor(DType.i64)], value=op.value))
            case IotaOp():
                return self._emit(IndexOp.of((), [Tensor(DType.i64)], value=index[0]))
            case IdentityOp():
                return (yield op.input, index, mask)
            case ViewOp() | WindowOp():
                return (yield op.input, operand_index(op, index, self._known), mask)
            case PointwiseOp():
                operands = []
                for operand in op.operands:
                    operands.append((yield operand, index, mask))
                return self._emit(op.of(operands, [Tensor(op.type.dtype)], **op.properties))
            case PadOp():
                return (yield from self._pad(op, index, mask))
            case CatOp():
                return (yield from self._cat(op, index, mask))
            case GatherOp():
                return (yield from self._gather(op, index, mask))
            case InsertSliceOp():
                return (yield from self._insert_slice(op, index, mask))
            case ScatterOp():
                raise Unfusable(
                    "the result of a scatter is complete only once its kernel has ended"
                )
            case ContractOp():
                return (yield from self._contract(op, index, mask))
            case ReduceRangesOp():
                return (yield from self._reduce_ranges(op, index, mask))
            case ReductionOp():
                return (yield from self._reduce(op, op.results.index(value), index, mask))
            case RowOp():
                return (yield from self._along_row(op, op.results.index(value), index))
        raise Unfusable(f"{op} has no kernel")

    def _emit(self, op: Operation, result: int = 0) -> SSAValue:
        return self._emit_once(op).results[result]

    def _emit_once(self, op: Operation) -> Operation:
        original = self._emitted.setdefault(op_key(op), op)
        if original is op:
            self.block.add_op(inherit(op, self._serving))
        else:
            op.erase()
        return original

    def _cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        return value if tensor(value).dtype is dtype else self._emit(CastOp.get(value, dtype))

    def _load(self, buffer: SSAValue, index: Index, mask: Mask) -> SSAValue:
        layout = tensor(buffer)
        if layout.passing is not Passing.MEMORY:
            return buffer
        at = self._known.simplify(layout.address(index))
        return self._emit(LoadOp.of([buffer], [Tensor(layout.dtype)], at=at, mask=mask or None))

    def _choose(self, choices: Iterable[tuple[SSAValue, Index, Mask]], mask: Mask) -> Answer:
        """Each choice is a value, an index and the conditions for it. The last is the default."""
        taken: list[tuple[Mask, SSAValue]] = []
        for value, index, conditions in choices:
            own = self._known.simplify_mask(conditions)
            if own is not None:
                own = tuple(condition for condition in own if condition not in mask)
                taken.append((own, (yield value, index, (*mask, *own))))
                if not own:
                    break
        result = taken.pop()[1]
        for own, chosen in reversed(taken):
            holds = self._emit(HoldsOp.of((), [Tensor(DType.i1)], mask=own))
            result = self._emit(WhereOp.get(holds, chosen, result))
        return result

    def _pad(self, op: PadOp, index: Index, mask: Mask) -> Answer:
        inner = tuple(i - low for i, low in zip(index, op.low.data))
        bounds = zip(inner, op.low.data, tensor(op.input).shape, op.type.shape)
        inside: list[Condition] = []
        for i, low, size, padded in bounds:
            if low != 0 or size != padded:
                inside += at_most(0, i), less(i, size)
        if is_zero(op.fill) and (own := self._known.simplify_mask(inside)):
            own = tuple(condition for condition in own if condition not in mask)
            value = yield op.input, inner, (*mask, *own)
            if isinstance(value.owner, LoadOp) and set(own) <= set(value.owner.conditions):
                return value
        return (
            yield from self._choose([(op.input, inner, tuple(inside)), (op.fill, (), ())], mask)
        )

    def _cat(self, op: CatOp, index: Index, mask: Mask) -> Answer:
        dim, start = op.dim.data, ZERO
        choices: list[Request] = []
        for part in op.parts:
            i, size = index[dim] - start, tensor(part).shape[dim]
            choices.append(
                (part, (*index[:dim], i, *index[dim + 1 :]), (at_most(0, i), less(i, size)))
            )
            start += size
        # Outside the mask the index may miss every part.
        if all(self._known.simplify_mask(conditions) is None for _, _, conditions in choices):
            return self._emit(ConstantOp.get(0, op.type.dtype))
        return (yield from self._choose(choices, mask))

    def _insert_slice(self, op: InsertSliceOp, index: Index, mask: Mask) -> Answer:
        inner: list[Expr] = []
        inside: list[Condition] = []
        counts = tensor(op.update).shape
        for dim, (start, step) in enumerate(zip(op.start.data, op.step.data)):
            shifted = index[dim] - start
            inner.append(shifted // step)
            if start != 0 or step != 1 or counts[dim] != op.type.shape[dim]:
                inside += at_most(0, shifted), less(shifted, counts[dim] * step)
                inside.append(equal(shifted % step, 0))
        choices = [(op.update, tuple(inner), tuple(inside)), (op.destination, index, ())]
        return (yield from self._choose(choices, mask))

    def _gather(self, op: GatherOp, index: Index, mask: Mask) -> Answer:
        position = yield op.index, index, mask
        dim = op.dim.data
        subscript = self._subscript(op, position, tensor(op.input).shape[dim], mask)
        element = yield op.input, (*index[:dim], subscript, *index[dim + 1 :]), mask
        return element if self._is_used(subscript) else self._checking(subscript, element)

    def _scatter(self, op: ScatterOp, layout: Tensor) -> tuple[SSAValue, Expr, Mask]:
        """An element of the update, its address in a destination of that layout, and its mask."""
        if op.destination not in self._arguments:
            raise Unfusable("the destination of a scatter must be in memory first")
        (index, mask), window = self._homes.of_scatter(op), op.window(layout)
        place = list(index)
        for dim, positions in zip(op.dims.data, op.indices):
            position = self._request((positions, index, mask))
            place[dim] = self._subscript(op, position, window.shape[dim], mask)
        address = self._known.simplify(window.address(place))
        for dim in op.dims.data:
            # The subscript of a dimension of size 1 drops out of the address. A term that is always
            # 0 keeps it, so that it is checked and the store is known to collide.
            if place[dim].name not in address.names:
                address += place[dim] // window.shape[dim]
        return self._request((op.update, index, mask)), address, mask

    def _term(self, op: ScatterOp) -> Expr:
        place = self._homes.of_scatter(op).place
        return self._known.simplify(linearize(place, tensor(op.update).shape))

    def _subscript(self, op: Operation, position: SSAValue, size: Expr, mask: Mask) -> Expr:
        """A name for `position` in addresses, which is checked to be below `size`."""
        size = self._known.simplify(size)
        key = position, size, mask
        if key not in self._subscripts:
            name = f"subscript.{len(self._subscripts)}"
            self._subscripts[key] = symbol(name)
            self._known.declare(name, size)
            subscript = SubscriptOp.of([position], named=name, below=size, mask=mask or None)
            self.block.add_op(inherit(subscript, op))
        return self._subscripts[key]

    def _checking(self, subscript: Expr, value: SSAValue) -> SSAValue:
        """Makes `value` depend on a subscript, which is checked only if something does. No address
        does if the indexed dimension has size 1 or is expanded."""
        position = self._emit(IndexOp.of((), [Tensor(DType.i64)], value=subscript))
        is_true = self._emit(ELEMENTWISE_OPS["eq"].get(position, position))
        return self._emit(WhereOp.get(is_true, value, value))

    def _is_used(self, subscript: Expr) -> bool:
        exprs = (expr for op in reversed(self.block.ops) for expr in exprs_of(op))
        return any(subscript.name in expr.names for expr in exprs)

    def _contract(self, op: ContractOp, index: Index, mask: Mask) -> Answer:
        home = self._homes.of_product(op)
        if home and index == home and mask:
            return (yield op.result, home, ())
        if home and index != home and index[:-1] == home[:-1]:
            axis, column = home[-1].name, index[-1]
            if axis and (size := group_size(column, axis, op.type.shape[-1], mask)):
                own, at = (yield op.result, home, ()), column % size
                partner = PartnerOp.of([own], [tensor(own)], along=home[-1], within=size, at=at)
                return self._emit(partner)
        self._products.append(op)
        is_redone = self._products.count(op) > max(self._homes.room_in(op.type), 1)
        if is_redone and not (home and self._homes.ask_to_join(home[-1])):
            raise Unfusable("a product is needed at several places of the iteration space")
        name = f"summed.{len(self._products) - 1}"
        length = self._known.simplify(tensor(op.lhs).shape[-1])
        self._known.declare(name, length)
        *batch, row, column = index
        if not op.ends:
            lhs = yield op.lhs, (*batch, row, symbol(name)), mask
            rhs = yield op.rhs, (*batch, symbol(name), column), mask
        elif batch:
            mask = (*mask, equal(self._group(op.ends, symbol(name)).variable, *batch))
            lhs = yield op.lhs, (row, symbol(name)), mask
            rhs = yield op.rhs, (symbol(name), column), mask
        else:
            group = self._group(op.ends, row)
            lhs = yield op.lhs, (row, symbol(name)), mask
            rhs = yield op.rhs, (group.variable, symbol(name), column), (*mask, group.exists)
        over = [(name, length)]
        return self._emit(
            body.ContractOp.of([lhs, rhs], [Tensor(DType.f32)], over=over, precise=op.precise)
        )

    def _group(self, ends: SSAValue, along: Expr) -> GroupOp:
        name, (count,) = self._homes.facts.fresh("group"), tensor(ends).shape
        if ends not in self._arguments:
            raise Unfusable("the ends of a product's groups must be in memory first")
        self._known.declare(name, count + 1)
        buffer = self._arguments[ends]
        at = tensor(buffer).address([symbol(name)])
        op = GroupOp.of([buffer], at=at, named=name, count=count, along=along)
        return cast(GroupOp, self._emit_once(op))

    def _reduce_ranges(self, op: ReduceRangesOp, index: Index, mask: Mask) -> Answer:
        if mask or not self._homes.spans_space(index, op.type.shape) or self.answers_for(op.result):
            raise Unfusable("a range would be reduced more than once")
        initial = yield op.initial, index, ()
        start = yield op.starts, index[:1], ()
        end = yield op.ends, index[:1], ()
        position = self._emit(RangeOp.of([start, end], [Tensor(tensor(start).dtype)]))
        row = self._subscript(op, position, tensor(op.update).shape[0], ())
        element = yield op.update, (row, *index[1:]), ()
        element = element if self._is_used(row) else self._checking(row, element)
        operands = [initial, element, position]
        return self._emit(ReduceRangeOp.of(operands, [Tensor(op.type.dtype)], kind=op.kind))

    def _reduce(self, op: ReductionOp, result: int, index: Index, wanted: Mask) -> Answer:
        domain, axes = self._reductions[op]
        home = normal_index((domain[dim] for dim in op.kept_dims), op.type, self._known)
        if index != home:
            return (yield from self._of_a_pair(op, index, home, wanted))
        dtype, mask = op.type.dtype, self._homes.mask(domain, op.source.shape)
        element = self._cast((yield op.input, domain, mask), dtype.widened)
        if mask:
            if isinstance(op, WelfordOp) or not mask[0].expr.names & axes:
                raise Unfusable("this reduction cannot take only the first of a sorted row")
            holds = self._emit(HoldsOp.of((), [Tensor(DType.i1)], mask=mask))
            identity = ConstantOp.get(reduction_identity(op.KIND, dtype.widened), dtype.widened)
            element = self._emit(WhereOp.get(holds, element, self._emit(identity)))
        if not axes:  # it reduces only sizes of 1
            raise Unfusable("a reduction has nothing to reduce; run remove-trivial-reductions")
        results = [Tensor(dtype.widened)] * len(op.results)
        reduce = ReduceOp.of([element], results, kind=op.KIND, over=sorted(axes))
        return self._cast(self._emit(reduce, result), dtype)

    def _of_a_pair(self, op: ReductionOp, index: Index, home: Index, mask: Mask) -> Answer:
        pair = pair_of(index, home, mask, self._known) if is_streamed_product(op) else None
        if pair is None:
            raise Unfusable("a reduction's result is used outside its own row")
        own = yield op.results[0], home, ()
        partner = PartnerOp.of([own], [tensor(own)], along=pair.side, within=2, at=pair.at)
        return self._emit(partner)

    def _along_row(self, op: RowOp, result: int, index: Index) -> Answer:
        domain, axes = self._rows[op]
        if index != normal_index(domain, op.type, self._known):
            raise Unfusable("the result of a scan or a selection is used at another place")
        mask = self._homes.mask(domain, op.source.shape)
        # What lies beyond the first elements of a row cannot reach their prefixes.
        if mask and not (isinstance(op, ScanOp) and not op.reverse and mask[0].expr.names & axes):
            raise Unfusable("only a forward scan can take the first of a sorted row")
        if isinstance(op, ScanOp) and op.by:
            parts = []
            for operand in op.operands:
                parts.append((yield operand, domain, mask))
            types, over = [Tensor(tensor(part).dtype) for part in parts], sorted(axes)
            scan = body.ScanOp.of(
                parts, types, kind=op.kind, over=over, reverse=op.reverse, by=op.by
            )
            return self._emit(scan, result) if axes else parts[result]
        element = yield op.input, domain, mask
        if isinstance(op, ReduceBinsOp):
            operands = [element, (yield op.bins, domain, mask)]
            results, over = [Tensor(op.type.dtype)], sorted(axes)
            return self._emit(
                body.ReduceBinsOp.of(operands, results, kind=op.kind, over=over, bins=op.count)
            )
        if not axes:  # the row has one element
            return self._emit(ConstantOp.get(0, DType.i64)) if result else element
        if isinstance(op, SortOp):
            value = self._emit(self._sort(op, element, axes), result)
        else:
            assert isinstance(op, ScanOp | LocateOp)
            value = self._fold(op, self._cast(element, op.type.dtype.widened), result)
        return self._cast(value, tensor(op.results[result]).dtype)

    def _sort(self, op: SortOp, element: SSAValue, axes: frozenset[str]) -> Operation:
        is_whole = self._known.same(op.count, op.length)
        first = None if is_whole else next_power_of_two(self._homes.facts.bound(op.count))
        results = [Tensor(op.type.dtype), Tensor(DType.i32)]
        return body.SortOp.of(
            [element], results, over=sorted(axes), descending=op.descending, first=first
        )

    def _fold(self, op: ScanOp | LocateOp, element: SSAValue, result: int) -> SSAValue:
        domain, axes = self._rows[op]
        # The least index wins a tie. A forward scan wants the greatest, so it counts downwards.
        sign = -1 if isinstance(op, ScanOp) and not op.reverse else 1
        operands = [element]
        if op.kind.data in LOCATING_KINDS:
            place = IndexOp.of((), [Tensor(DType.i64)], value=sign * domain[op.dim.data])
            is_short = self._homes.facts.holds(less(op.length, 2**31))
            operands.append(self._cast(self._emit(place), DType.i32 if is_short else DType.i64))
        results = [Tensor(tensor(operand).dtype) for operand in operands]
        if isinstance(op, LocateOp):
            return self._emit(
                ReduceOp.of(operands, results, kind=op.kind, over=sorted(axes)), result
            )
        scan = body.ScanOp.of(
            operands, results, kind=op.kind, over=sorted(axes), reverse=op.reverse
        )
        value = self._emit(scan, result)
        return self._emit(ELEMENTWISE_OPS["neg"].get(value)) if result and sign < 0 else value
