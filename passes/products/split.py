"""Split K: shares the sums of a kernel's products among blocks, when it has too few tiles.

    over [i, j]                          over [part, i, j]
      %a = sched.load %x at i*k + s        %a = sched.load %x at i*k + part*c + s mask [... < k]
      %p = sched.contract %a, %b      ->   %p = sched.contract %a, %b over [s = c]
      ...                                  sched.store %p, %partials at (part*m + i)*n + j

A second kernel adds the parts in order, and goes on with the rest of the body. So equal inputs give
equal bits. It is scheduled as any other kernel, so it may also do what no epilogue can.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.attributes import BindingsAttr
from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, as_expr, less, linearize, product, symbol
from fuser.dialects.common.locations import inherit
from fuser.dialects.common.tensor import ALIGNMENT, Tensor, TensorType, tensor
from fuser.dialects.fusion.ops import ELEMENTWISE_OPS
from fuser.dialects.sched.body import ContractOp, LoadOp, StoreOp
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.sched.params import Settings
from fuser.dialects.sched.partners import PartnerOp
from fuser.dialects.sched.tensor_cores import step_of
from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.companion import Companion

_SUM = Tensor(DType.f32)
_VECTOR = ALIGNMENT // DType.bf16.itemsize


def split_sums(kernel: KernelOp, parts: int, order: Sequence[str], facts: Facts) -> Companion:
    """Leaves only the products in `kernel`, and returns the kernel that finishes them. The new
    workspaces are its last arguments, and `order` has their axes from the outermost."""
    return _Splitter(kernel, parts, order, facts).run()


def finishing_settings(kernel: KernelOp, facts: Facts) -> Settings:
    """The second kernel starts early, so its first blocks fill the multiprocessors that the first
    one leaves idle. Those would be the last to finish, unless there are threads enough to fill all.
    """
    device, extents = facts.device, list(kernel.axes.values())
    is_large = facts.reaches(product(extents), _VECTOR // 2 * device.sms * device.sm_threads)
    width = _VECTOR // 2 if is_large else 2
    is_pointwise = not kernel.dataflow().reduced
    return (
        {"pack": width, "transpose": 0}
        if is_pointwise and facts.keeps_dividing(width, extents[-1])
        else {}
    )


def workspace_shape(sizes: Sequence[Expr], parts: int) -> tuple[Expr, ...]:
    """Rows are padded to whole vectors of the results."""
    return as_expr(parts), *sizes[:-1], sizes[-1].ceil_div(_VECTOR) * _VECTOR


class _Splitter:
    def __init__(self, kernel: KernelOp, parts: int, order: Sequence[str], facts: Facts) -> None:
        self._kernel, self._parts, self._order, self._facts = kernel, parts, order, facts
        self._part = facts.fresh("part", kernel.extents)
        shape = workspace_shape([kernel.axes[axis] for axis in order], parts)
        self._shape = tuple(facts.known.compact(facts.known.simplify(size)) for size in shape)
        self._rest, self._inside = Block(), dict[SSAValue, SSAValue]()
        self._partials: dict[SSAValue, SSAValue] = {}
        """The workspace of each product that leaves the first kernel."""

    def run(self) -> Companion:
        kernel, flow = self._kernel, self._kernel.dataflow()
        factors = {value.owner for op in flow.contractions for value in op.factors}
        for op in flow.ops:
            if isinstance(op, ContractOp):
                self._finish(op)
            elif isinstance(op, PartnerOp):
                self._inside[op.result] = self._total(op, {op.axis: op.of_place(op.along.data)})
            elif op not in factors:
                for operand in op.operands:
                    if operand.owner is kernel.block:
                        self._argument(operand)
                self._rest.add_op(op.clone(self._inside))
        self._keep_only_parts(flow.contractions)
        name, axes = kernel.sym_name.data, kernel.axes
        finish = KernelOp.get(f"{name}_finish", axes, self._rest, kernel.index_bits.data)
        kernel.over = BindingsAttr(
            ((self._part, as_expr(self._parts)), *((axis, axes[axis]) for axis in self._order))
        )
        return Companion(finish, [value for value in self._inside if value.owner is kernel.block])

    def _address(self, part: Expr) -> Expr:
        return linearize((part, *map(symbol, self._order)), self._shape)

    def _argument(self, value: SSAValue) -> SSAValue:
        if value not in self._inside:
            self._inside[value] = self._rest.insert_arg(value.type, len(self._rest.args))
            self._inside[value].name_hint = value.name_hint
        return self._inside[value]

    def _finish(self, op: ContractOp) -> None:
        """Writes the sum of the parts of `op` in the second kernel."""
        if _is_continued(op.result):
            return
        block, first = self._kernel.block, op
        buffer = block.insert_arg(TensorType(Tensor(DType.f32, self._shape)), len(block.args))
        buffer.name_hint, self._partials[op.result] = "partials", buffer
        while first.onto and _is_continued(first.onto):
            assert isinstance(first.onto.owner, ContractOp)
            first = first.onto.owner
        total = self._total(op, {})
        self._inside[op.result] = (
            self._add(op, total, self._inside[first.onto]) if first.onto else total
        )

    def _total(self, op: ContractOp | PartnerOp, place: Mapping[str, Expr]) -> SSAValue:
        buffer = self._argument(
            self._partials[op.value if isinstance(op, PartnerOp) else op.result]
        )
        addresses = (self._address(as_expr(part)).substitute(place) for part in range(self._parts))
        loads = [inherit(LoadOp.of([buffer], [_SUM], at=at), op) for at in addresses]
        self._rest.add_ops(loads)
        return reduce(partial(self._add, op), (load.results[0] for load in loads))

    def _add(self, source: Operation, a: SSAValue, b: SSAValue) -> SSAValue:
        self._rest.add_op(op := inherit(ELEMENTWISE_OPS["add"].get(a, b), source))
        return op.results[0]

    def _keep_only_parts(self, products: Sequence[ContractOp]) -> None:
        block, part = self._kernel.block, symbol(self._part)
        old, new = list(block.ops), dict[SSAValue, SSAValue]()

        def append(op: Operation, source: Operation) -> None:
            Rewriter.insert_op(inherit(op, source), InsertPoint.at_end(block))
            new.update(zip(source.results, op.results))

        for op in products:
            share = op.length.ceil_div(self._parts * step_of(op)) * step_of(op)
            place = part * share + symbol(op.axis)
            for load in (value.owner for value in op.factors if value not in new):
                assert isinstance(load, LoadOp)
                at, mask = load.at.data.substitute({op.axis: place}), [less(place, op.length)]
                append(LoadOp.of([load.buffer], [tensor(load.result)], at=at, mask=mask), load)
            start = [op.onto] if op.onto and _is_continued(op.onto) else []
            operands = [new[value] for value in (*op.factors, *start)]
            append(ContractOp.of(operands, [_SUM], over=[(op.axis, share)], precise=op.precise), op)
        for value, buffer in self._partials.items():
            store = StoreOp.of([new[value], buffer], at=self._address(part))
            block.add_op(inherit(store, value.owner))
        for each in reversed(old):
            block.erase_op(each)


def _is_continued(value: SSAValue) -> bool:
    """Whether `value` is a product that only serves as the start of the next."""
    user = value.get_user_of_unique_use()
    return isinstance(value.owner, ContractOp) and isinstance(user, ContractOp)
