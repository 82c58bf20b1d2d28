"""Marks the operands that a kernel may read before the one in front of it has ended.

    %h = fusion.call @segment0 %x, %w0        %h = fusion.call @segment0 %x, %w0
    %y = fusion.call @segment1 %h, %w1   ->   %y = fusion.call @segment1 %h, %w1 settled [1]

An input that the function never writes is *settled* once any of its kernels has started its work:
that kernel has waited for everything before it. The first one cannot know what still runs, and
neither can the first after a fence, which may change the stream. Those get no list at all, and so
wait before they let another kernel start.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.common.attributes import CountsAttr
from fuser.dialects.fusion.library import UpdateOp
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.dialects.fusion.program import CallOp, FuncOp, base_of, entry_of, functions_of
from fuser.passes.kernels.parts import is_streamed_product


@dataclass(frozen=True)
class MarkSettledPass(ModulePass):
    """Say which operands of a streamed product nothing in flight can write."""

    name = "mark-settled"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        host = entry_of(op).block
        written = {base_of(value) for each in host.ops for value in _may_write(each)}
        constant = set(host.args) - written
        settled: dict[StringAttr, set[int]] = {}
        first: set[StringAttr] = set()
        follows_a_kernel = False
        for each in host.ops:
            if isinstance(each, CallOp):
                places = {n for n, value in enumerate(each.args) if base_of(value) in constant}
                callee = each.callee.root_reference
                if each.batch or not follows_a_kernel:
                    first.add(callee)
                settled[callee] = settled.get(callee, places) & places  # The calls share a kernel.
                follows_a_kernel = True
            elif isinstance(each, OpaqueOp) and each.fence:
                follows_a_kernel = False
        products = {func.sym_name for func in functions_of(op)[1:] if _has_product(func)}
        for call in (each for each in host.ops if isinstance(each, CallOp)):
            if (callee := call.callee.root_reference) in products and callee not in first:
                call.settled = CountsAttr(tuple(sorted(settled[callee])))


def _may_write(op: Operation) -> list[SSAValue]:
    if isinstance(op, UpdateOp):
        return [op.target]
    if isinstance(op, OpaqueOp) and (op.fence or op.shares is not None):
        return list(op.operands)  # Its results may be the same memory under another name.
    return [op.operands[n] for n in op.ties] if isinstance(op, CallOp | OpaqueOp) else []


def _has_product(func: FuncOp) -> bool:
    """Only these kernels load anything early."""
    return any(map(is_streamed_product, func.block.ops))
