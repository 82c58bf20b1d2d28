"""The kinds of reduction. Each keeps a tuple of values as its running state."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

from xdsl.ir import SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.fusion.accumulation import COMBINERS
from fuser.dialects.fusion.ops import reduction_identity
from fuser.dialects.fusion.rows import LOCATING_KINDS
from fuser.dialects.sched.body import FoldOp
from fuser.lowering.emit.arithmetic import Arithmetic

State = Sequence[SSAValue]
_FLOAT32_MAX = 3.4028234663852886e38


class Reducer(ABC):
    def __init__(self, kind: str, arithmetic: Arithmetic) -> None:
        self.kind, self.m = kind, arithmetic

    @abstractmethod
    def identity(self) -> State: ...

    @abstractmethod
    def update(self, state: State, element: State) -> State: ...

    @abstractmethod
    def merge(self, a: State, b: State) -> State: ...

    def finish(self, state: State) -> State:
        return state


class _Fold(Reducer):
    """An element is a state by itself."""

    def identity(self) -> State:
        return [self.m.value(reduction_identity(self.kind, self.m.dtype))]

    def update(self, state: State, element: State) -> State:
        return self.merge(state, element)

    def merge(self, a: State, b: State) -> State:
        return [self.m.apply(COMBINERS[self.kind], a[0], b[0])]


class _LogSumExp(_Fold):
    def identity(self) -> State:
        return [self.m.value(-math.inf)]

    def merge(self, a: State, b: State) -> State:
        op, top = self.m.apply, self.m.apply("maximum", a[0], b[0])
        excess = op("log1p", op("exp", op("sub", op("minimum", a[0], b[0]), top)))
        return [self.m.where(op("isinf", top), top, op("add", top, excess))]


class _Locate(_Fold):
    """(extreme, index). Of equal extremes the least index wins, whichever comes first."""

    def __init__(self, kind: str, arithmetic: Arithmetic, index: DType) -> None:
        super().__init__(kind.removeprefix("arg"), arithmetic)
        self._indices = Arithmetic(arithmetic.out, index)

    def identity(self) -> State:
        return *super().identity(), self._indices.value(self._indices.dtype.limits[1])

    def merge(self, a: State, b: State) -> State:
        logic, is_earlier = self.m.logic, self._indices.apply("lt", b[1], a[1])
        is_no_worse = logic.apply("bitwise_not", self._beats(a[0], b[0]))
        wins_tie = logic.apply("bitwise_and", is_no_worse, is_earlier)
        wins = logic.apply("bitwise_or", self._beats(b[0], a[0]), wins_tie)
        return [self.m.where(wins, new, old) for old, new in zip(a, b)]

    def _beats(self, x: SSAValue, y: SSAValue) -> SSAValue:
        m, logic = self.m, self.m.logic
        beats = logic.apply("bitwise_not", m.apply("le" if self.kind == "max" else "ge", x, y))
        # A comparison with NaN is false, so NaN has beaten all so far. But nothing beats it.
        return logic.apply("bitwise_and", beats, m.apply("eq", y, y)) if m.dtype.is_float else beats


class _Welford(Reducer):
    """(anchor, offset, sum of squared deviations, count). The mean is `anchor + offset`: as one
    float it would round away a spread that is small beside it."""

    def identity(self) -> State:
        return [self.m.value(0)] * 4

    def update(self, state: State, element: State) -> State:
        op, (anchor, offset, m2, count), (x,) = self.m.apply, state, element
        anchor = self.m.where(op("eq", count, 0), x, anchor)
        x, count = op("sub", x, anchor), op("add", count, 1)
        before = op("sub", x, offset)
        offset = op("add", offset, op("mul", before, self._reciprocal(count)))
        return anchor, offset, op("add", m2, op("mul", before, op("sub", x, offset))), count

    def merge(self, a: State, b: State) -> State:
        op, is_first = self.m.apply, self.m.apply("eq", a[3], 0)
        anchor, offset = (self.m.where(is_first, b[k], a[k]) for k in (0, 1))
        count = op("add", a[3], b[3])
        gap = op("add", op("sub", b[0], anchor), op("sub", b[1], offset))
        step = op("mul", gap, op("mul", b[3], self._reciprocal(op("maximum", count, 1))))
        m2 = op("add", op("add", a[2], b[2]), op("mul", op("mul", step, a[3]), gap))
        # The anchor moves to the mean, or an outlier that came first would stay in it.
        offset = op("add", offset, step)
        mean = op("add", anchor, offset)
        return mean, op("add", op("sub", anchor, mean), offset), m2, count

    def finish(self, state: State) -> State:
        return self.m.apply("add", state[0], state[1]), state[2]

    def _reciprocal(self, count: SSAValue) -> SSAValue:
        if self.m.dtype is DType.f32:  # an error of one ulp only shifts a weight by as much
            return self.m.call("quick_reciprocal", count)
        return self.m.apply("div", 1, count)


class _Softmax(Reducer):
    """(maximum, sum of exp(x - maximum)). The maximum starts finite, so that -inf adds 0."""

    def identity(self) -> State:
        lowest = -_FLOAT32_MAX if self.m.dtype is DType.f32 else -sys.float_info.max
        return self.m.value(lowest), self.m.value(0)

    def update(self, state: State, element: State) -> State:
        op, (top, total), (x,) = self.m.apply, state, element
        ratio = self._ratio(top, x)
        rescaled, added = op("add", op("mul", total, ratio), 1), op("add", total, ratio)
        return op("maximum", top, x), self.m.where(op("gt", x, top), rescaled, added)

    def merge(self, a: State, b: State) -> State:
        op, ratio = self.m.apply, self._ratio(a[0], b[0])
        is_second = op("gt", b[0], a[0])
        small, large = (self.m.where(is_second, a[1], b[1]), self.m.where(is_second, b[1], a[1]))
        return op("maximum", a[0], b[0]), op("add", op("mul", small, ratio), large)

    def finish(self, state: State) -> State:
        """An infinite maximum, taken from itself, makes the sum NaN."""
        op, (top, total) = self.m.apply, state
        top = self.m.where(op("eq", total, 0), -math.inf, top)
        return top, self.m.where(op("isinf", top), math.nan, total)

    def _ratio(self, a: SSAValue, b: SSAValue) -> SSAValue:
        exponent = self.m.apply("neg", self.m.apply("abs", self.m.apply("sub", a, b)))
        return self.m.exp_beside_one(exponent)


_SPECIAL: dict[str, type[Reducer]] = {
    "logsumexp": _LogSumExp,
    "welford": _Welford,
    "softmax": _Softmax,
}


def reducer_for(op: FoldOp, arithmetic: Arithmetic) -> Reducer:
    kind = op.kind.data
    if kind in LOCATING_KINDS:
        return _Locate(kind, arithmetic, op.state_dtypes[1])
    return reducer_of_kind(kind, arithmetic)


def reducer_of_kind(kind: str, arithmetic: Arithmetic) -> Reducer:
    return _SPECIAL.get(kind, _Fold)(kind, arithmetic)
