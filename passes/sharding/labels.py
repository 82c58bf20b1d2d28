"""Which dimensions of an op's operands and results go together, as in an einsum.

An op can run on shards if every dimension with some label is split alike. An operand without that
label is replicated, and a result without it is partial. A dimension labelled None must be whole.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from fuser.dialects.common.expr import Expr, equal
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion import ops
from fuser.dialects.fusion.accumulation import ScatterReduceOp
from fuser.dialects.fusion.library import KEYWORDS, LibraryOp
from fuser.dialects.fusion.rows import RowOp
from fuser.dialects.fusion.writes import ScatterOp
from fuser.passes.analysis.facts import Facts

Row = tuple[Hashable, ...]
"""The labels of one tensor's dimensions."""
Same = Callable[[Expr, Expr], bool]
_INNER = "inner"


class Labels(NamedTuple):
    operands: Sequence[Row]
    results: Sequence[Row]
    reduction: str | None = None
    """How the ranks' results combine when a label that they lack is split."""
    addends: Sequence[int] = ()
    """The operands that are added to such a result, and so must count once."""


def labels_of(op: Operation, facts: Facts) -> Labels | None:
    """None for an op that needs whole tensors, or whose dimensions do not simply correspond."""

    def same(a: Expr, b: Expr) -> bool:
        return facts.holds(equal(a, b))

    sources = [tensor(operand) for operand in op.operands]
    if isinstance(op, LibraryOp):
        rule = _LIBRARY.get(op.function.data)
        return rule(op, sources, same) if rule else None
    if not isinstance(op, ops.GraphOp):
        return None
    result = _dims(op.type)
    match op:
        case ops.PointwiseOp():
            return Labels([_dims(source) for source in sources], [result])
        case ops.PermuteOp():
            return Labels([_dims(op.source)], [op.dims.data])
        case ops.BroadcastOp():
            pairs = zip(op.source.shape, op.dims.data)
            kept = tuple(dim if same(size, op.type.shape[dim]) else None for size, dim in pairs)
            return Labels([kept], [result])
        case ops.ReductionOp():
            return Labels([_dims(op.source)], [tuple(op.kept_dims)] * op.RESULTS, op.KIND)
        case RowOp():
            row = _with(result, op.dim.data, None)
            return Labels([row] * len(sources), [row] * len(op.results))
        case ops.PadOp():
            row = _alike([sources[0], op.type], same)
            row = tuple(label if low == 0 else None for label, low in zip(row, op.low.data))
            return Labels([row, ()], [row])
        case ops.WindowOp():
            places = op.kept_dims
            row = tuple(places.get(dim) for dim in range(op.source.rank))
            return Labels([row], [tuple(None if dim in op.new_dims else dim for dim in result)])
        case ScatterReduceOp():
            row = _with(result, op.dim.data, None)
            added = _with(result, op.dim.data, _INNER if op.kind.data == "sum" else None)
            return Labels([row, added, added], [row], "sum", addends=[0])
        case ScatterOp() if not op.view:
            alike = _alike(sources, same)
            row = tuple(None if label in op.dims.data else label for label in alike)
            return Labels([row] * len(sources), [row])
        case ops.GatherOp():
            dim, row = op.dim.data, _alike(sources, same, but=op.dim.data)
            picks = _with(row, dim, dim)
            return Labels([_with(row, dim, _INNER), picks], [picks], "sum")
    return None


def draws_dropout(op: Operation) -> bool:
    """Whether this is attention with a random mask, which no shard can draw its part of."""
    if not isinstance(op, LibraryOp) or not op.function.data.startswith("sdpfa"):
        return False
    return bool(op.constants.get("dropout_p")) or "dropout_p" in op.constants.get(KEYWORDS, ())


def _dims(type_: Tensor) -> Row:
    return tuple(range(type_.rank))


def _with(row: Row, dim: int, label: Hashable) -> Row:
    return (*row[:dim], label, *row[dim + 1 :])


def _alike(types: Sequence[Tensor], same: Same, but: int | None = None) -> Row:
    """Labels the dimensions in which all have one size."""
    return tuple(
        dim if dim != but and all(same(first, size) for size in others) else None
        for dim, (first, *others) in enumerate(zip(*(type_.shape for type_ in types)))
    )


def _stretched(shape: Sequence[Expr], full: Sequence[Expr], labels: Row, same: Same) -> Row:
    """The labels of a shape that torch broadcasts to `full`."""
    skip = len(full) - len(shape)
    return tuple(
        label if same(size, target) else None
        for size, target, label in zip(shape, full[skip:], labels[skip:])
    )


def _matmul(op: LibraryOp, sources: Sequence[Tensor], same: Same) -> Labels:
    a, b = sources
    rows, columns = ("rows",) * (a.rank > 1), ("columns",) * (b.rank > 1)
    batch = tuple(range(max(a.rank, b.rank, 2) - 2))
    sizes = tensor(op.results[0]).shape[: len(batch)]
    left, right = (_stretched(each.shape[:-2], sizes, batch, same) for each in sources)
    operands = [(*left, *rows, _INNER), (*right, _INNER, *columns)]
    return Labels(operands, [(*batch, *rows, *columns)], "sum")


def _linear(op: LibraryOp, sources: Sequence[Tensor], same: Same) -> Labels:
    x, _, *biases = sources
    result = tensor(op.results[0])
    row = _dims(result)
    operands = [(*row[: x.rank - 1], _INNER), (*row[x.rank - 1 :], _INNER)]
    operands += [_stretched(bias.shape, result.shape, row, same) for bias in biases]
    return Labels(operands, [row], "sum", addends=[2] * len(biases))


def _attention(op: LibraryOp, sources: Sequence[Tensor], same: Same) -> Labels | None:
    """Batches and heads are independent. So are the queries, unless a causal mask counts them."""
    if draws_dropout(op):
        return None
    names, is_forward = op.constants.get(KEYWORDS, []), op.function.data == "sdpfa_fwd"
    is_causal = op.constants.get("is_causal") or "is_causal" in names
    batch = _dims(sources[0])[:-2]
    rows = (*batch, "queries" if is_forward and not is_causal else None)
    query, key = (*rows, None), (*batch, None, None)
    scores = (*sources[0].shape[:-1], sources[1].shape[-2])
    named = [
        _stretched(source.shape, scores, query, same)
        for source in sources[len(sources) - len(names) :]
    ]
    if is_forward:
        return Labels([query, key, key, *named], [query, rows, (None,), ()])
    state = [(None,) * source.rank for source in sources[6:8]]
    return Labels([*[key] * 5, rows, *state, *named], [key] * 3)


def _along_one_dim(op: LibraryOp, sources: Sequence[Tensor], same: Same) -> Labels:
    row = _alike(sources, same, but=op.constants["dim"])
    return Labels([row] * len(sources), [row] * len(op.results))


def _index_put_accumulate(op: LibraryOp, sources: Sequence[Tensor], same: Same) -> Labels:
    target, index, value = sources
    row = (None, *_dims(target)[1:])
    added = _stretched(value.shape, (*index.shape, *target.shape[1:]), (_INNER, *row[1:]), same)
    return Labels([row, (_INNER,), added], [row], "sum", addends=[0])


_LIBRARY: dict[str, Callable[[LibraryOp, Sequence[Tensor], Same], Labels | None]] = {
    "matmul": _matmul,
    "linear": _linear,
    "sdpfa_fwd": _attention,
    "sdpfa_bwd": _attention,
    "index_put_accumulate": _index_put_accumulate,
    **dict.fromkeys(
        ("sort", "argsort", "topk", "scatter", "cumsum", "cumprod", "cummin", "cummax"),
        _along_one_dim,
    ),
}
