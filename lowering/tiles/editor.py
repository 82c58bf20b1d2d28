"""Writes ops into the middle of a function that is lowered already."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from xdsl.context import Context
from xdsl.dialects import gpu
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects import cuda, ptx, tile
from fuser.dialects.common.base import GpuLevelOp
from fuser.dialects.common.expr import Expr, ExprLike, as_expr, symbol
from fuser.dialects.common.simplify import Simplifier
from fuser.dialects.sched.device import WARP, DeviceSpec, device_spec_of
from fuser.lowering.emit.emitter import INDEX, Emitter, X

OpT = TypeVar("OpT", bound=Operation)
_ANY_INDEX = 2**31


class Editor(Emitter):
    def __init__(self, func: gpu.FuncOp, device: DeviceSpec) -> None:
        super().__init__(func.body.block, Simplifier(), ())
        self.func, self.device, self.config = func, device, cuda.KernelConfig.of(func)
        self.shared_bytes = self.config.shared_bytes

    @contextmanager
    def before(self, op: Operation) -> Iterator[None]:
        """What is written in the block comes before `op`, and gets its location."""
        outer, block = self._block, Block()
        self._block, self._memo = block, self._memo.new_child()
        with self.at(op):
            yield
        self._block, self._memo = outer, self._memo.parents
        Rewriter.inline_block(block, InsertPoint.before(op))

    @contextmanager
    def after(self, op: Operation) -> Iterator[None]:
        assert op.next_op is not None, "a block ends in a terminator"
        with self.before(op.next_op), self.at(op):
            yield

    def write(
        self, op_class: type[GpuLevelOp], *operands: SSAValue | ExprLike, **clauses: Any
    ) -> Any:
        """Appends an op whose index operands may be expressions, and returns its first result."""
        values = [each if isinstance(each, SSAValue) else self.index(each) for each in operands]
        self.append(op := op_class.get(*values, **clauses))
        return op.results[0] if op.results else None

    def named(self, value: SSAValue, extent: int = _ANY_INDEX) -> Expr:
        """An expression for an index that lies in `[0, extent)`."""
        name = self.new_variable("value", as_expr(extent))
        self.bind(name, value)
        return symbol(name)

    def commit_shared_bytes(self) -> None:
        """Makes the kernel ask for the shared memory that it has now."""
        if self.shared_bytes > self.device.block_shared:
            raise PassFailedException(
                f"@{self.func.sym_name.data} needs {self.shared_bytes} bytes of shared memory; "
                f"the device allows {self.device.block_shared}"
            )
        replace(self.config, shared_bytes=self.shared_bytes).attach(self.func)

    def warp(self) -> Expr:
        return self.named(self.write(ptx.WarpIdOp, gives=[INDEX]))

    def thread(self) -> Expr:
        return self.named(self.op(gpu.ThreadIdOp, (), INDEX, dimension=X))

    def lane(self) -> Expr:
        return self.thread() % WARP

    def block(self) -> Expr:
        return self.named(self.op(gpu.BlockIdOp, (), INDEX, dimension=X))


class TilePass(ModulePass):
    """Rewrites each function that has a `tile.ring`, and then drops the ops that lost their use."""

    BY_THREADS: ClassVar[bool] = False
    """Whether it takes the rings that all threads fill, or those that TMA does."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in cuda.gpu_funcs_of(op):
            rings = (each for each in func.body.block.ops if isinstance(each, tile.RingOp))
            if any(bool(ring.by_threads) is self.BY_THREADS for ring in rings):
                self.rewrite(Editor(func, device_spec_of(op)))
                erase(each for each in reversed(list(func.walk())) if _is_dead(each))

    @abstractmethod
    def rewrite(self, out: Editor) -> None: ...


def _is_dead(op: Operation) -> bool:
    return not op.regions and is_trivially_dead(op)


def ops_in(outer: Operation, op_class: type[OpT]) -> list[OpT]:
    return [op for op in outer.walk() if isinstance(op, op_class)]


def erase(ops: Iterable[Operation]) -> None:
    for op in ops:
        Rewriter.erase_op(op)
