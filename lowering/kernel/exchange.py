"""Passes values through shared memory, between two ways of binding a block's loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import gpu
from xdsl.ir import SSAValue

from fuser.dialects.common.tensor import tensor
from fuser.dialects.sched.body import StoreOp
from fuser.dialects.sched.nest import Loop, Piece
from fuser.dialects.sched.schedule import Binding
from fuser.lowering.kernel.context import Held, KernelContext
from fuser.lowering.kernel.sweep import Sweep
from fuser.lowering.kernel.tiles import Tile

_INSIDE = Binding.THREAD, Binding.UNROLL, Binding.VECTOR


class Exchange:
    """Computes the `values` that are results under the `other` binding of the loops, and stores
    those that are output arguments under it."""

    def __init__(
        self,
        context: KernelContext,
        body: Piece,
        other: Piece,
        values: Sequence[SSAValue],
        bind_threads: Callable[[Sequence[Loop]], None],
    ) -> None:
        self._context = context
        self._other = other
        self._bind_threads = bind_threads
        out, flow = context.out, context.flow
        here, there = body.bound_to(*_INSIDE), other.bound_to(*_INSIDE)
        self.stores = [op for op in flow.sinks if isinstance(op, StoreOp) and op.buffer in values]
        self.incoming = {
            value: Tile.for_exchange(out, tensor(value).dtype, there, here)
            for value in values
            if value.owner in flow.ops
        }
        self.outgoing = {
            value: Tile.for_exchange(out, tensor(value).dtype, here, there)
            for value in dict.fromkeys(op.value for op in self.stores)
        }

    def load(self, arguments: Held) -> None:
        if self.incoming:
            with self._other_binding(arguments) as sweep:
                sweep.run((), self.incoming)
            self._context.out.op(gpu.BarrierOp)

    def store(self, arguments: Held) -> None:
        """Stores the outputs, once the caller has filled `outgoing`."""
        if self.stores:
            self._context.out.op(gpu.BarrierOp)
            with self._other_binding({**arguments, **self.outgoing}) as sweep:
                sweep.run(self.stores, {})

    @contextmanager
    def _other_binding(self, held: Held) -> Iterator[Sweep]:
        with self._context.out.scope():
            self._bind_threads(self._other.bound_to(Binding.THREAD))
            yield Sweep(self._context, self._other, self._context.flow.space, dict(held))
