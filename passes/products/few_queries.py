"""Writes attention with few queries as ops of the graph, one chunk of the keys at a time.

    for each chunk:  results = softmax(scores) @ values,  logs = logsumexp(scores)
    result = sum(softmax(logs) * results)

The first line becomes one kernel, with a block for each chunk of each head of the cache. The
second is a small one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import ONE, ZERO, Expr, as_expr, product
from fuser.dialects.common.integers import previous_power_of_two
from fuser.dialects.common.tensor import tensor
from fuser.dialects.fusion.ops import BoundaryOp, MaxOp
from fuser.dialects.fusion.products import ContractOp
from fuser.dialects.fusion.values import Body, Value, where
from fuser.passes.analysis.facts import Facts
from fuser.passes.graph.unpin import unpinned
from fuser.passes.heuristics.nested import MAX_SIDE, matrix_bytes
from fuser.passes.products.attention import LibraryAttention

_MIN_CHUNK = 64
# With fewer keys than this, attention is bound by its latency and not by memory.
_LARGE_BYTES_PER_SM = 32768
# A mask may be finite, as torch makes it for cuDNN. A bias this far below the best hides its key.
_HIDING_BIAS = 2.0**15
_CHUNKS, _QUERIES, _KEYS = 2, 3, 4


@dataclass(frozen=True)
class FewQueries:
    call: LibraryAttention
    facts: Facts
    repeats: int
    """How many heads of the call's keys are copies of each other."""

    @property
    def rows(self) -> Expr:
        """The queries that share each key."""
        (_, heads, queries, _), keys = tensor(self.call.queries).shape, tensor(self.call.keys)
        return queries * (heads // keys.shape[1]) * self.repeats

    @property
    def has_large_cache(self) -> bool:
        size = tensor(self.call.keys).stored_bytes
        return self.facts.reaches(size, self.facts.device.sms * _LARGE_BYTES_PER_SM * self.repeats)

    def write(self, body: Body) -> Value:
        call, facts, chunk = self.call, self.facts, self._chunk()
        keys, values = (
            self._chunked(self._for_each_head(unpinned(x, body, facts)), 2, chunk, 0)
            for x in (call.keys, call.values)
        )
        bias = self._chunked(self._bias(body), 3, chunk, -math.inf).permute([0, 1, 3, 2, 4])
        queries = unpinned(call.queries, body, facts).unsqueeze(_CHUNKS)
        queries = queries.expand(queries.with_size(_CHUNKS, keys.shape[_CHUNKS]))
        scores = body.add(ContractOp.get(queries.ssa, keys.permute([0, 1, 2, 4, 3]).ssa))
        size = body.value(queries.shape[-1], DType.f32)
        scores = scores * (size.rsqrt() if call.scale is None else call.scale) + bias
        top, terms, total = _exponentials(scores, _KEYS, values.dtype)
        result = _divided(body.add(ContractOp.get(terms.ssa, values.ssa)), total)
        if chunk:
            logs = top + total.log()
            if call.bias and self.has_large_cache:
                is_seen = _is_seen(bias)
                result, logs = where(is_seen, result, 0), where(is_seen, logs, -math.inf)
            result, logs = (body.add(BoundaryOp.get(x.ssa)) for x in (result, logs))
            _, weights, total = _exponentials(logs, _CHUNKS, DType.f32)
            result = _divided((weights * result).sum([_CHUNKS]), total)
        return Value(body, result.reshape(tensor(call.op.results[0]).shape).ssa, values.dtype)

    def _chunk(self) -> int | None:
        """As many keys as a block holds, or fewer if the device would else stay partly idle. None
        if one block holds them all."""
        facts, keys = self.facts, tensor(self.call.keys)
        row_bytes = facts.bound(keys.shape[3]) * keys.dtype.itemsize
        chunk = min(previous_power_of_two(matrix_bytes(facts.device) // row_bytes), MAX_SIDE)
        if facts.bucket(keys.shape[2], [chunk]):
            return None
        busy = facts.device.sms * 7 // 8 * self.repeats
        while chunk > _MIN_CHUNK and not facts.reaches(product(keys.shape[:3]), chunk * busy):
            chunk //= 2
        return chunk

    def _chunked(self, x: Value, dim: int, chunk: int | None, fill: float) -> Value:
        """Splits `dim` into the chunks and their keys."""
        if not chunk:
            return x.unsqueeze(dim)
        count = self.facts.known.simplify(x.shape[dim].ceil_div(chunk))
        if not self.facts.keeps_dividing(chunk, x.shape[dim]):
            x = x.pad([ZERO] * x.rank, x.with_size(dim, count * chunk), fill)
        return x.reshape([*x.shape[:dim], count, as_expr(chunk), *x.shape[dim + 1 :]])

    def _bias(self, body: Body) -> Value:
        """It has size 1 wherever it would only repeat, except along the keys."""
        shape = ONE, ONE, ONE, tensor(self.call.keys).shape[2]
        if not self.call.bias:
            return body.value(0, DType.f32).expand(shape)
        type_, bias = tensor(self.call.bias), unpinned(self.call.bias, body, self.facts)
        for dim, (size, step) in enumerate(zip(type_.stored_shape[:-1], type_.layout)):
            bias = bias.narrow(dim, ZERO, ONE) if size == 1 or step == 0 else bias
        return bias.expand([*shape[: len(shape) - bias.rank], *bias.shape[:-1], shape[-1]])

    def _for_each_head(self, x: Value) -> Value:
        (batch, groups, length, size), heads = x.shape, tensor(self.call.queries).shape[1]
        repeated = x.unsqueeze(2).expand([batch, groups, heads // groups, length, size])
        return repeated.reshape([batch, heads, length, size])


def _exponentials(x: Value, dim: int, dtype: DType) -> tuple[Value, Value, Value]:
    """The maximum along `dim`, the exponentials of the rest, and their sum. Where all is minus
    infinity they are zero, as torch gives zeros for a query that may see no key."""
    top = x.reduce(MaxOp, [dim], keepdim=True)
    top = where(top.eq(-math.inf), 0, top)
    terms = (x - top).exp().to(dtype)
    return top, terms, terms.sum([dim])


def _divided(sums: Value, total: Value) -> Value:
    return sums * where(total.eq(0), 0, total.reciprocal())


def _is_seen(bias: Value) -> Value:
    """For each batch and chunk, whether any query of any head sees one of its keys."""
    peaks = bias.wide().reduce(MaxOp, [_KEYS], keepdim=True)
    is_hidden = peaks < peaks.reduce(MaxOp, [_CHUNKS], keepdim=True) - _HIDING_BIAS
    seen = where(is_hidden, bias.body.value(0, DType.f32), 1)
    return seen.reduce(MaxOp, [1, _QUERIES], keepdim=True) > 0
