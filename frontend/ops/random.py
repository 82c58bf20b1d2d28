"""Random tensors. Element `i` depends only on the seed, the offset and `i`, under any schedule."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import partial

from xdsl.dialects.builtin import StringAttr

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, as_expr, product
from fuser.dialects.common.tensor import Tensor
from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.ops import ReshapeOp
from fuser.frontend.graph.data_type import DataType, to_dtype
from fuser.frontend.graph.handles import Operand, Val, type_of, value_of
from fuser.frontend.ops.indexing import IndexingOps
from fuser.frontend.ops.views import ShapeLike
from fuser.frontend.scheduling.handles import TensorView

_PRECISION = {DType.f32: 24, DType.f64: 53}


class RandomOps(IndexingOps):
    _generator: TensorView | None = None
    """The seed and the offset that a run starts from. One library call serves all random ops."""
    _draws = 0

    def uniform(
        self,
        minval: Operand,
        maxval: Operand,
        shape: ShapeLike,
        *,
        rng_seed: Operand | None = None,
        rng_offset: Operand | None = None,
        dtype: DataType = DataType.Float,
    ) -> TensorView:
        sizes, state = self._extents(shape, "uniform"), (rng_seed, rng_offset)
        return self._uniform("uniform", minval, maxval, sizes, state, to_dtype(dtype))

    def normal(
        self,
        mean: Operand,
        std: Operand,
        shape: ShapeLike,
        *,
        rng_seed: Operand | None = None,
        rng_offset: Operand | None = None,
        dtype: DataType = DataType.Float,
    ) -> TensorView:
        sizes, state = self._extents(shape, "normal"), (rng_seed, rng_offset)
        return self._normal("normal", mean, std, sizes, state, to_dtype(dtype))

    def rand_like(
        self, arg: TensorView, *, rng_seed: Operand | None = None, rng_offset: Operand | None = None
    ) -> TensorView:
        type_ = self._graph.operand_type(arg, "rand_like")
        return self._uniform("rand_like", 0, 1, type_.shape, (rng_seed, rng_offset), type_.dtype)

    def randn_like(
        self, arg: TensorView, *, rng_seed: Operand | None = None, rng_offset: Operand | None = None
    ) -> TensorView:
        type_ = self._graph.operand_type(arg, "randn_like")
        return self._normal("randn_like", 0, 1, type_.shape, (rng_seed, rng_offset), type_.dtype)

    def _uniform(
        self,
        name: str,
        minval: Operand,
        maxval: Operand,
        shape: Sequence[Expr],
        state: Sequence[Operand | None],
        dtype: DType,
    ) -> TensorView:
        op = self._apply
        low, high = (self._cast(self._single(x, name), dtype.widened) for x in (minval, maxval))
        (fraction,) = self._fractions(name, 1, shape, state, dtype)
        result = self._cast(op("add", low, op("mul", fraction, op("sub", high, low))), dtype)
        # Rounding may reach the upper end, which is not part of the range.
        return self._as_tensor(self.where(op("eq", result, high), self._cast(low, dtype), result))

    def _normal(
        self,
        name: str,
        mean: Operand,
        std: Operand,
        shape: Sequence[Expr],
        state: Sequence[Operand | None],
        dtype: DType,
    ) -> TensorView:
        """Uses the Box-Muller transform."""
        op = self._apply
        centre, spread = (self._cast(self._single(x, name), dtype.widened) for x in (mean, std))
        u, v = self._fractions(name, 2, shape, state, dtype)
        number = partial(self._graph.constant, dtype=dtype.widened)
        radius = op("sqrt", op("mul", number(-2), op("log", op("sub", number(1), u))))
        standard = op("mul", radius, op("cos", op("mul", number(math.tau), v)))
        return self._as_tensor(self._cast(op("add", centre, op("mul", spread, standard)), dtype))

    def _fractions(
        self,
        name: str,
        count: int,
        shape: Sequence[Expr],
        state: Sequence[Operand | None],
        dtype: DType,
    ) -> list[Val]:
        """`count` tensors of fractions in [0, 1), from neighbouring words of a Philox sequence."""
        if not dtype.is_float:
            raise RuntimeError(f"{name}: expected a float dtype, got {DataType(dtype.name)!r}")
        graph, op, wide = self._graph, self._apply, dtype.widened
        seed, offset = self._seed_and_offset(name, *state)
        words, bits = wide.itemsize // 4, _PRECISION[wide]
        position = graph.add(ReshapeOp.get(value_of(self._iota(product(shape))), shape))
        first = op("mul", graph.tensor(position), count * words)

        def word(number: int) -> Val:
            return op("philox", seed, offset, op("add", first, number))

        fractions = []
        for start in range(0, count * words, words):
            drawn = word(start)
            if words == 2:
                drawn = op("bitwise_or", op("bitwise_left_shift", drawn, 32), word(start + 1))
            top = op("logical_right_shift", drawn, 32 * words - bits)
            top = self._cast(top, DType.i32 if words == 1 else DType.i64)
            fractions.append(op("mul", self._cast(top, wide), graph.constant(2.0**-bits, wide)))
        return fractions

    def _seed_and_offset(
        self, name: str, seed: Operand | None, offset: Operand | None
    ) -> list[Val]:
        if seed is None and offset is None:
            return self._next_seed_and_offset()
        if seed is None or offset is None:
            raise RuntimeError(f"{name}: give both rng_seed and rng_offset, or neither")
        handles = [self._single(each, name) for each in (seed, offset)]
        if not all(type_of(handle).dtype.is_integer for handle in handles):
            raise RuntimeError(f"{name}: rng_seed and rng_offset must be integers")
        return [self._cast(handle, DType.i64) for handle in handles]

    def _next_seed_and_offset(self) -> list[Val]:
        if self._generator is None:
            (self._generator,) = self._call("philox_state", [], [Tensor(DType.i64, (as_expr(2),))])
        seed, offset = (self.select(self._generator, index, 0) for index in (0, 1))
        own_offset = self._apply("add", offset, self._draws)
        self._draws += 1
        call = value_of(self._generator).owner
        assert isinstance(call, LibraryOp)
        call.options = StringAttr(json.dumps({"draws": self._draws}))
        return [seed, own_offset]
