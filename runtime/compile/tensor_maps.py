"""What the host needs to know of a kernel's tensor maps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import arith, gpu
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import BlockArgument, SSAValue

from fuser.dialects import ptx
from fuser.dialects.common.expr import Expr, as_expr, symbol


@dataclass(frozen=True)
class TensorMap:
    argument: int
    layout: tuple[Expr, ...]
    """The operands of the `ptx.tensor_map`. The symbol `size3` is the launch's size 3."""
    box: tuple[int, ...]

    def layout_in(self, sizes: Sequence[Expr]) -> list[Expr]:
        values = {f"size{position}": size for position, size in enumerate(sizes)}
        return [each.substitute(values) for each in self.layout]


def tensor_maps_of(func: gpu.FuncOp, tensor_count: int) -> tuple[TensorMap, ...]:
    def on_host(value: SSAValue) -> Expr:
        if isinstance(value, BlockArgument):
            return symbol(f"size{value.index - tensor_count}")
        assert isinstance(value.owner, arith.ConstantOp)
        assert isinstance(value.owner.value, IntegerAttr)
        return as_expr(value.owner.value.value.data)

    arguments = func.body.block.args
    return tuple(
        TensorMap(arguments.index(op.memory), tuple(map(on_host, op.layout)), op.box.data)
        for op in ptx.tensor_maps_of(func)
    )
