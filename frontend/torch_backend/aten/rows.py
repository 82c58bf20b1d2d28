"""Scans, sorts and the places of extremes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from xdsl.ir import SSAValue

from fuser.dialects.common.expr import Expr
from fuser.dialects.fusion.rows import LocateOp, RowOp, ScanOp, SortOp
from fuser.dialects.fusion.values import Value
from fuser.dialects.sched.device import DeviceSpec
from fuser.frontend.torch_backend.aten.indexing import with_dimensions
from fuser.frontend.torch_backend.aten.rules import Result, refuse_if, rule
from fuser.passes.graph.split_long_rows import MAX_SORTED, most_merged


def _along(make: Callable[[SSAValue, int], RowOp], out: Result, x: Value, dim: int) -> list[Value]:
    x = with_dimensions(x)
    return [result.reshape(out.shape) for result in x.along_rows(make(x.ssa, x.dim(dim)))]


def _accumulate(kind: str, out: Result, x: Value, dim: int) -> Value:
    return _along(partial(ScanOp.get, kind), out, out.of(x).wide(), dim)[0]


def _running_extreme(kind: str, out: Result, x: Value, dim: int) -> list[Value]:
    return _along(partial(ScanOp.get, kind), out, x.rounded(), dim)


def _locate(kind: str, out: Result, x: Value, dim: int | None, keepdim: bool) -> list[Value]:
    if dim is None:
        x = x.reshape([x.count(range(x.rank))])
    return _along(partial(LocateOp.get, kind), out, x.rounded(), dim or 0)


rule("cumsum.default", takes_complex=True)(partial(_accumulate, "sum"))
rule("cumprod.default", takes_complex=True)(partial(_accumulate, "prod"))
rule("logcumsumexp.default")(partial(_accumulate, "logsumexp"))
rule("cummax.default")(partial(_running_extreme, "argmax"))
rule("cummin.default")(partial(_running_extreme, "argmin"))
rule("max.dim")(partial(_locate, "argmax"))
rule("min.dim")(partial(_locate, "argmin"))
rule("argmax")(lambda *args: _locate("argmax", *args)[1])
rule("argmin")(lambda *args: _locate("argmin", *args)[1])


@rule("sort.default")
def _sort(out: Result, x: Value, dim: int, descending: bool, k: Expr | None = None) -> list[Value]:
    kept = with_dimensions(x).shape[x.dim(dim)] if k is None else k
    if (kept.constant or 0) > MAX_SORTED:
        work = (x.count(range(x.rank)) * kept).constant or 0
        is_merged = k is None and work < most_merged(DeviceSpec())
        refuse_if(not is_merged, f"it keeps more than {MAX_SORTED} of a row")
    make = partial(SortOp.get, descending=bool(descending), count=k, unstable=k is not None)
    return _along(make, out, x.rounded(), dim)


@rule("sort.stable")
def _stable_sort(out: Result, x: Value, stable: bool, dim: int, descending: bool) -> list[Value]:
    return _sort(out, x, dim, descending)


@rule("topk.default")
def _topk(out: Result, x: Value, k: Expr, dim: int, largest: bool, sorted: bool) -> list[Value]:
    return _sort(out, x, dim, largest, k if x.rank else None)
