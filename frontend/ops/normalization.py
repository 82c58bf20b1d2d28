"""Batch normalisation, made of other ops."""

from __future__ import annotations

from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import CastOp
from fuser.frontend.graph.handles import Operand, Val, value_of
from fuser.frontend.ops.reductions import ReductionOps
from fuser.frontend.scheduling.handles import TensorView


class NormalizationOps(ReductionOps):
    def batch_norm(
        self,
        arg: TensorView,
        weight: TensorView | None,
        bias: TensorView | None,
        running_mean: TensorView | None,
        running_var: TensorView | None,
        momentum: Operand,
        eps: Operand,
        training: bool,
        channels_last: bool = False,
    ) -> tuple[TensorView, TensorView, TensorView]:
        """Returns `(output, mean, invstd)`. Training overwrites the running statistics."""
        graph, op, name = self._graph, self._apply, "batch_norm"
        source = graph.operand_type(arg, name)
        if source.rank < 2:
            raise RuntimeError(f"{name}: expected at least 2 dimensions, got {source.rank}")
        if (running_mean is None) != (running_var is None):
            raise RuntimeError(f"{name}: give both running_mean and running_var, or neither")
        for each in (weight, bias, running_mean, running_var):
            if each is not None and graph.tensor_operand(each, name).ndim != 1:
                raise RuntimeError(f"{name}: expected one value for each channel, got {each}")
        channel = source.rank - 1 if channels_last else 1
        others = [dim for dim in range(source.rank) if dim != channel]

        mean: Val
        variance: Val
        if running_mean is None or running_var is None or training:
            mean, squares, count = self._moments(arg, others, False, name)
            variance = self._variance(squares, count, 0)
            if running_mean is not None and running_var is not None:
                share = self._single(momentum, name)
                self._blend(running_mean, mean, share)
                self._blend(running_var, self._variance(squares, count, 1), share)
        else:
            mean, variance = self.set(running_mean), running_var
        invstd = op("rsqrt", op("add", variance, self._single(eps, name)))

        result: Val = arg
        for step, factor in (("sub", mean), ("mul", invstd), ("mul", weight), ("add", bias)):
            if factor is not None:
                spread = [dim != channel for dim in range(source.rank)]
                result = op(step, result, self.broadcast(self._as_tensor(factor), spread))
        return self._as_tensor(result), self._as_tensor(mean), self._as_tensor(invstd)

    def _blend(self, running: TensorView, batch: Val, share: Val) -> None:
        """Moves a running statistic, an input or a cast of one, toward that of the batch."""
        graph, op, target = self._graph, self._apply, value_of(running)
        while isinstance(target.owner, CastOp):
            target = target.owner.input
        if target.owner is not graph.block:
            raise RuntimeError("batch_norm: running statistics must be inputs, or casts of them")
        blend = op("add", op("mul", running, op("sub", 1.0, share)), op("mul", batch, share))
        graph.add_update(target, graph.cast(blend, tensor(target).dtype))
