"""What all ops need: checks on operands, implicit broadcasting and library calls."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import reduce

from xdsl.ir import SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, Expr, equal, maximum, minimum
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.ops import BroadcastOp
from fuser.frontend.graph.handles import Operand, Val, real_value_of, type_of, value_of
from fuser.frontend.graph.reals import truncated
from fuser.frontend.scheduling.graph import SchedulableGraph
from fuser.frontend.scheduling.handles import TensorView
from fuser.runtime.common.facade import state_of


class OpsBase:
    def __init__(self, graph: SchedulableGraph) -> None:
        self._graph = graph
        self._joined_sizes: dict[Expr, tuple[Expr, ...]] = {}
        """Maps the result of broadcasting sizes that may all stretch to those sizes."""

    def _like(self, handles: Sequence[Val], value: SSAValue) -> Val:
        """A tensor if any operand is one, and else a scalar."""
        if any(handle.is_tensor() for handle in handles):
            return self._graph.tensor(value)
        return Val(self._graph, value)

    def _as_tensor(self, handle: Val) -> TensorView:
        return self._graph.tensor(value_of(handle))

    def _single(self, operand: Operand, op: str) -> Val:
        """A scalar, a number or a 0-dim tensor."""
        handle = self._graph.handle(operand, op)
        if type_of(handle).rank:
            raise TypeError(f"{op}: expected a scalar or a number, got {handle}")
        return handle

    def _cast(self, handle: Val, dtype: DType) -> Val:
        result = self._like([handle], self._graph.cast(handle, dtype))
        old, new = state_of(handle), state_of(result)
        if dtype is type_of(handle).dtype:
            new.size, new.number, new.real = old.size, old.number, old.real
        elif dtype in (DType.i32, DType.i64) and old.size is not None:
            new.size = old.size
        elif (real := real_value_of(handle)) is not None:
            if dtype in (DType.i32, DType.i64):
                new.size = truncated(real, self._graph.known)
            elif dtype in (DType.f32, DType.f64):
                new.real = real
        return result

    def _broadcast(self, values: Sequence[SSAValue], op: str) -> list[SSAValue]:
        """Gives all operands with dimensions one shape, as NumPy would."""
        common = self._common_shape([tensor(value).shape for value in values])
        return [self._stretch_to(v, common, op) if tensor(v).rank else v for v in values]

    def _stretch_to(self, value: SSAValue, shape: Sequence[Expr], op: str) -> SSAValue:
        """Sizes that may not stretch stay as they are, for the op that follows to compare."""
        graph, own = self._graph, tensor(value).shape
        added = len(shape) - len(own)
        sizes = zip((ONE,) * added + own, shape)
        target = tuple(wanted if graph.may_stretch(size) else size for size, wanted in sizes)
        if target == own:
            return value
        return graph.add(BroadcastOp.get(value, target, range(added, len(shape))), op)

    def _common_shape(self, shapes: Sequence[tuple[Expr, ...]]) -> list[Expr]:
        rank = max(map(len, shapes))
        padded = [(ONE,) * (rank - len(shape)) + shape for shape in shapes]
        return [reduce(self._common_size, sizes) for sizes in zip(*padded)]

    def _common_size(self, a: Expr, b: Expr) -> Expr:
        stretches = self._graph.may_stretch
        if a == b or b == 1 or not stretches(a):
            return a
        if a == 1 or not stretches(b):
            return b
        # Joining the original sizes, and not `a` and `b`, keeps a chain of ops from doubling this.
        parts = (part for size in (a, b) for part in self._joined_sizes.get(size, (size,)))
        sizes = tuple(sorted(set(parts), key=str))
        # The result is the largest size, or 0 if any is 0, since a size of 1 stretches to 0 too.
        common = self._graph.named(reduce(maximum, sizes) * reduce(minimum, sizes, ONE))
        self._joined_sizes[common] = sizes
        return common

    def _require_equal(self, a: Sequence[Expr], b: Sequence[Expr], op: str, what: str) -> None:
        for dim, (x, y) in enumerate(zip(a, b)):
            self._graph.require(equal(x, y), f"{op}: {what} differ in dimension {dim}: {x} and {y}")

    def _require_stretch(self, own: Sequence[Expr], to: Sequence[Expr], op: str, what: str) -> None:
        """Checks that `own` broadcasts to `to`."""
        message = f"{op}: {what} do not match: {list(own)} and {list(to)}"
        if len(own) > len(to):
            raise RuntimeError(message)
        for size, wanted in zip(reversed(own), reversed(to)):
            # The product is 0 if the sizes are equal, or if this one is 1 and may stretch.
            unless_one = size - 1 if self._graph.may_stretch(size) else ONE
            self._graph.require(equal((size - wanted) * unless_one, 0), message)

    def _call(
        self,
        function: str,
        operands: Sequence[Val],
        results: Sequence[Tensor],
        sizes: Sequence[Expr] = (),
        /,
        **keywords: Val | bool | int | str | None,
    ) -> list[TensorView]:
        """Calls a library function. Constants go as options, and so need no kernel to make them."""
        options: dict[str, object] = {}
        named: dict[str, Val] = {}
        for name, value in keywords.items():
            number = state_of(value).number if isinstance(value, Val) else None
            if isinstance(number, int | float) and math.isfinite(number):
                options[name] = number
            elif isinstance(value, Val):
                named[name] = value
            elif value is not None:
                options[name] = value
        if named:
            options["keywords"] = list(named)
        op = LibraryOp.of(
            [value_of(handle) for handle in (*operands, *named.values())],
            results,
            function=function,
            sizes=tuple(sizes) or None,
            options=json.dumps(options) if options else None,
        )
        self._graph.add(op, function)
        return [self._graph.tensor(result) for result in op.results]
