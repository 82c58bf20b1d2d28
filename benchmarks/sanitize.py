"""Runs one small kernel of each kind, for compute-sanitizer to watch:

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    options="--error-exitcode 1 --report-api-errors no"
    compute-sanitizer $options --tool memcheck python benchmarks/sanitize.py
    compute-sanitizer $options --tool racecheck python benchmarks/sanitize.py [WORD ...]

With words, only the kinds run whose names contain one of them.
Without the variable, tensors share large allocations and memcheck cannot see their ends.
Without a GPU, the kernels run on the simulator.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import torch.nn.functional as F
from workloads import WORKLOADS, Workload, check, exact_outputs, relative_error

import fuser
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.sched.params import add_params
from fuser.runtime.common.facade import state_of
from fuser.runtime.explain import Explanation
from fuser.runtime.program import Program

# Schedules for this device reach clusters, grids and second reads with small tensors.
SMALL_DEVICE = DeviceSpec(
    sms=2, block_threads=64, sm_threads=256, sm_registers=8192, cluster_blocks=4
)
# Products need whole multiprocessors. With two, each block takes several tiles.
SMALL_HOPPER = DeviceSpec(sms=2)


@dataclass(frozen=True)
class Kind:
    workload: Workload
    shape: tuple[int, ...]
    scheduler: str
    has: tuple[str, ...] = ()
    """What the first kernel's source must mention."""
    lacks: tuple[str, ...] = ()
    launches: int = 1
    tile: dict = field(default_factory=dict)
    """The settings of a product, in place of the cost model's."""


@dataclass(frozen=True)
class Compiled:
    """A kind that only `torch.compile` reaches. Its gradients run too."""

    function: Callable
    shapes: tuple[tuple[int, ...], ...]
    has: tuple[str, ...]
    """What the sources of its kernels must mention."""
    dtype: torch.dtype = torch.bfloat16
    has_gradients: bool = False
    reference: Callable | None = None


GATHER = Workload(
    (),
    lambda random, m, n: (random(m, n), (random(m, 5).abs() * n).long() % n),
    lambda b, x, index: b.narrow(b.gather(x, index, 1)),
    lambda x, index: x.gather(1, index),
)
CAT = Workload(
    (),
    lambda random, m, n: (random(m, n), random(m, 3)),
    lambda b, x, y: b.narrow(b.cat([x, y], 1)),
    lambda x, y: torch.cat([x, y], 1),
)
TWO_LAYOUTS = Workload(
    (),
    lambda random, m, n: (random(m, n),),
    lambda b, x: (b.narrow(b.neg(x)), b.stride_order(b.narrow(b.abs(x)), [0, 1])),
    lambda x: (-x, x.abs()),
)
ROW_SCAN = Workload(
    (), lambda random, m, n: (random(m, n),), lambda b, x: b.cumsum(x, 1), lambda x: x.cumsum(1)
)
COLUMN_SCAN = replace(ROW_SCAN, graph=lambda b, x: b.cummax(x, 0), eager=lambda x: x.cummax(0)[0])
SORT = replace(ROW_SCAN, graph=lambda b, x: b.sort(x)[0], eager=lambda x: x.sort()[0])
SCATTER = Workload(
    (),
    lambda random, m, n: (random(m, n), (random(m).abs() * 9).long() % m),
    lambda b, x, index: b.narrow(b.index_add(x, index, x, 0)),
    lambda x, index: x.index_add(0, index, x),
)
TOP = replace(ROW_SCAN, graph=lambda b, x: b.topk(x, 5)[0], eager=lambda x: x.topk(5)[0])


def gated(b, x, gate, up):
    g, u = (b.linear(b.narrow(x), b.narrow(w)) for w in (gate, up))
    return g, b.narrow(b.mul(b.relu(g), u))


def scaled_gradient(b, dy, w, y):
    dx = b.mul(b.wide(b.matmul(b.narrow(dy), b.narrow(w))), y)
    return b.narrow(dx), b.narrow(b.sum(dx, [0]))


GATED = Workload(
    (),
    lambda random, m, n: (random(m, 328), random(n, 328), random(n, 328)),
    gated,
    lambda x, gate, up: (x @ gate.T, (x @ gate.T).relu() * (x @ up.T)),
)
ODD_PITCH = Workload(
    (),
    lambda random, m, n: (random(m, 330), random(330, n)),
    lambda b, x, w: b.matmul(b.narrow(x), b.narrow(w)),
    lambda x, w: x @ w,
)
GRADIENT = Workload(
    (),
    lambda random, m, n: (random(m, 328), random(328, n), random(m, n)),
    scaled_gradient,
    lambda dy, w, y: (dy @ w * y, (dy @ w * y).sum(0)),
)
PROLOGUE = Workload(
    (),
    lambda random, m, n: (random(m, 328), random(n, 328)),
    lambda b, x, w: b.linear(b.narrow(b.relu(x)), b.narrow(w)),
    lambda x, w: x.relu() @ w.T,
)
LONG_SUM = Workload(
    (),
    lambda random, m, n: (random(n, m), random(n, 64)),
    lambda b, dy, x: b.matmul(b.permute(b.narrow(dy), [1, 0]), b.narrow(x)),
    lambda dy, x: dy.T @ x,
)
GROUPED_GRADIENT = Workload(
    (),
    lambda random, m, n: (random(m, 136), random(m, n), random(3).new_tensor([7, 7, m]).int()),
    lambda b, dy, x, ends: b.grouped_mm(b.permute(b.narrow(dy), [1, 0]), b.narrow(x), ends),
    lambda dy, x, ends: torch.stack(
        [a.T @ b for a, b in zip(*(each.tensor_split(ends[:-1].tolist()) for each in (dy, x)))]
    ),
)
GROUPED = Workload(
    (),
    lambda random, m, n: (random(m, 136), random(3, 136, n), random(3).new_tensor([7, 7, m]).int()),
    lambda b, x, w, ends: b.grouped_mm(b.narrow(x), b.narrow(w), ends),
    lambda x, w, ends: torch.cat([a @ b for a, b in zip(x.tensor_split(ends[:-1].tolist()), w)]),
)
RESIDUAL = Workload(
    (),
    lambda random, m, n: (random(m, 584), random(n, 584), random(m, n)),
    lambda b, x, w, r: b.narrow(b.add(b.linear(b.narrow(x), b.narrow(w)), r)),
    lambda x, w, r: x @ w.T + r,
)
DECODED = Workload(
    (),
    lambda random, m, n: (random(m, 336), (random(n, 336) * 9).to(torch.int8)),
    lambda b, x, w: b.linear(b.narrow(x), b.narrow(w)),
    lambda x, w: x @ w.T.to(x.dtype),
)
ROW_TOTALS = replace(
    PROLOGUE,
    graph=lambda b, x, w: b.narrow(b.sum(b.abs(b.wide(b.linear(b.narrow(x), b.narrow(w)))), [1])),
    eager=lambda x, w: (x @ w.T).abs().sum(1),
)


def tile(rows, columns, teams=1, **cluster):
    return {"tile_rows": rows, "tile_columns": columns, "teams": teams, "split_k": 1, **cluster}


def normed_product(b, x, w):
    scale = b.rsqrt(b.sum(b.mul(x, x), [1], keepdim=True))
    return b.linear(b.narrow(b.mul(x, scale)), b.narrow(w))


NORMED = Workload(
    (),
    lambda random, m, n: (random(m, n), random(37, n)),
    normed_product,
    lambda x, w: x / x.norm(dim=1, keepdim=True) @ w.T,
)
FEW_ROWS = Workload(
    (),
    lambda random, m, n: (random(m, n), random(37, n)),
    lambda b, x, w: b.linear(b.narrow(x), b.narrow(w)),
    lambda x, w: x @ w.T,
)
_SHUFFLE, _BARRIER, _CLUSTER = "__shfl_xor_sync", "__syncthreads", "__cluster_dims__"
_BUFFER = "async_copy"
_SOFTMAX, _SUM_ROWS = WORKLOADS["softmax"], WORKLOADS["sum_rows"]

KINDS = {
    "pointwise": Kind(WORKLOADS["silu_mul"], (20, 264), "pointwise", ("load_vector<8>",)),
    "peeled, shifted loads": Kind(
        WORKLOADS["bias_gelu"], (5, 2051), "pointwise", ("shifted_load",)
    ),
    "gather": Kind(GATHER, (33, 50), "pointwise", ("check_index",)),
    "cat": Kind(CAT, (33, 50), "pointwise"),
    "transpose": Kind(WORKLOADS["transpose_add"], (72, 136), "transpose", (_BARRIER,)),
    "warp reduction": Kind(_SUM_ROWS, (67, 64), "inner_reduction", (_SHUFFLE,), (_BARRIER,)),
    "block reduction": Kind(_SUM_ROWS, (35, 4099), "inner_reduction", (_BARRIER,)),
    "inner grid reduction": Kind(WORKLOADS["sum_all"], (100, 1001), "inner_reduction", launches=2),
    "outer grid reduction": Kind(
        WORKLOADS["sum_columns"], (1500, 40), "outer_reduction", launches=2
    ),
    "inner persistent": Kind(_SOFTMAX, (5, 500), "inner_persistent", (_BARRIER,), (_CLUSTER,)),
    "peeled persistent": Kind(
        WORKLOADS["layernorm"], (9, 1031), "inner_persistent", ("shifted_load",)
    ),
    "cluster": Kind(_SOFTMAX, (9, 8192), "inner_persistent", (_CLUSTER,)),
    "reread": Kind(_SOFTMAX, (3, 100_000), "inner_reread"),
    "outer persistent": Kind(WORKLOADS["batchnorm_nhwc"], (3, 64, 4, 8), "outer_persistent"),
    "inner-outer": Kind(WORKLOADS["layernorm_bwd"], (37, 512), "inner_outer", launches=2),
    "peeled inner-outer": Kind(
        WORKLOADS["layernorm_bwd"], (131, 263), "inner_outer", ("_phase",), launches=2
    ),
    "inner-outer cluster": Kind(
        WORKLOADS["layernorm_bwd"], (37, 2048), "inner_outer", (_CLUSTER, "prefetch("), launches=2
    ),
    "peeled columns": Kind(
        WORKLOADS["gelu_bwd_bias_grad"], (131, 263), "outer_reduction", ("_phase",), launches=2
    ),
    "buffered rows": Kind(_SOFTMAX, (531, 7), "inner_persistent", (_BUFFER,)),
    "buffered columns": Kind(
        WORKLOADS["gelu_bwd_bias_grad"], (2501, 33), "outer_reduction", (_BUFFER,), launches=2
    ),
    "buffered parts": Kind(
        WORKLOADS["cat_sum"], (4001, 7), "outer_reduction", (_BUFFER, "} else {"), launches=2
    ),
    "unswitched columns": Kind(
        WORKLOADS["sum_columns"], (1501, 55), "outer_reduction", ("} else {",), launches=2
    ),
    "straddling packs": Kind(WORKLOADS["groupnorm_silu"], (2, 288, 7, 7), "inner_persistent"),
    "running softmax": Kind(
        WORKLOADS["cross_entropy"], (40, 1001), "inner_reduction", ("softmax", "check_index")
    ),
    "short transpose": Kind(WORKLOADS["transpose_add"], (7, 300), "transpose", lacks=(_BARRIER,)),
    "transposed output": Kind(TWO_LAYOUTS, (72, 136), "transpose", (_BARRIER,)),
    "row scan": Kind(ROW_SCAN, (3, 4099), "inner_scan", (_SHUFFLE, _BARRIER)),
    "column scan": Kind(COLUMN_SCAN, (99, 200), "outer_scan", (_BARRIER,)),
    "grid scan": Kind(ROW_SCAN, (1, 9001), "inner_scan", launches=3),
    "sort": Kind(SORT, (9, 500), "sort", (_SHUFFLE,)),
    "sort across warps": Kind(SORT, (3, 200), "sort", (_BARRIER,)),
    "top of long rows": Kind(TOP, (3, 3001), "inner_reduction", launches=4),
    "scatter": Kind(SCATTER, (300, 40), "sort", launches=4),
    "few rows": Kind(FEW_ROWS, (3, 520), "inner_reduction", ("prefetch(",)),
    "one row, normed": Kind(NORMED, (1, 520), "inner_persistent", ("prefetch(",)),
    "two products": Kind(GATED, (300, 200), "matmul", ("wgmma",)),
    "product, odd rows": Kind(GATED, (300, 75), "matmul", ("wgmma",)),
    "product, odd pitch": Kind(ODD_PITCH, (300, 75), "matmul", ("mma_sync",)),
    "product, column sums": Kind(GRADIENT, (300, 200), "matmul", ("wgmma",), launches=2),
    "product, prologue": Kind(PROLOGUE, (300, 56), "matmul", ("wgmma",)),
    "product, split sum": Kind(LONG_SUM, (128, 4104), "matmul", ("wgmma",), launches=2),
    "grouped gradient": Kind(GROUPED_GRADIENT, (200, 72), "matmul", ("wgmma",)),
    "grouped rows": Kind(GROUPED, (200, 72), "matmul", ("wgmma",)),
    "product, ping-pong": Kind(RESIDUAL, (300, 136), "matmul", tile=tile(64, 128, 2)),
    "product, multicast": Kind(
        RESIDUAL, (300, 136), "matmul", ("tma_load<2>",), tile=tile(128, 96, cluster_rows=2)
    ),
    "product, row sums": Kind(ROW_TOTALS, (300, 200), "matmul", launches=2, tile=tile(128, 80)),
    "product, 8-bit weights": Kind(DECODED, (200, 136), "matmul", ("store_matrices<true>",)),
    "streamed rows": Kind(FEW_ROWS, (12, 1024), "inner_reduction", ("mma_sync",)),
}


def scaled(x, w, is_fast=False, dtype=torch.bfloat16):
    one = torch.ones((), device=x.device)
    return torch._scaled_mm(x, w.T, one, one, out_dtype=dtype, use_fast_accum=is_fast)


def rotary(x, w, cos, sin):
    low, high = F.linear(x, w).unflatten(1, (-1, 64)).chunk(2, -1)
    return torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin


def causal(q, k, v):
    places = torch.arange(q.shape[-2], device=q.device)
    scores = (q @ k.mT / 8).masked_fill(places[:, None] < places, -torch.inf)
    return scores.softmax(-1) @ v


def biased(q, k, v, bias):
    return (q @ k.mT / 8 + bias).softmax(-1) @ v


def one_query(q, k, v, limit):
    is_seen = torch.arange(k.shape[-2], device=k.device) < 300 + (limit > 0)
    return F.scaled_dot_product_attention(q, k, v, is_seen[None], enable_gqa=True)


_FACTORS, _HEADS, _FP8 = ((144, 272), (80, 272)), ((1, 2, 200, 64),) * 3, torch.float8_e4m3fn
COMPILED = {
    "fp8, precise": Compiled(scaled, _FACTORS, ("e4m3", "step_sums"), _FP8, reference=F.linear),
    "fp8, 8-bit result": Compiled(
        lambda x, w: scaled(x, w, True, _FP8), _FACTORS, ("e4m3",), _FP8, reference=F.linear
    ),
    "tf32": Compiled(F.linear, _FACTORS, ("tf32",), torch.float32, has_gradients=True),
    "product, rotary": Compiled(rotary, ((144, 72), (128, 72), *[(144, 1, 64)] * 2), ("wgmma",)),
    "attention, causal": Compiled(causal, _HEADS, ("wgmma_rs",), has_gradients=True),
    "attention, bias": Compiled(biased, (*_HEADS, (200, 200)), ("wgmma_rs",), has_gradients=True),
    "attention, one query": Compiled(one_query, ((2, 4, 1, 64), *[(2, 2, 1024, 64)] * 2, (1,)), ()),
}


def is_reached(kind, kernels):
    body = kernels[0].source.partition('extern "C"')[2]
    return (
        (kernels[0].scheduler, len(kernels)) == (kind.scheduler, kind.launches)
        and all(word in body for word in kind.has)
        and not any(word in body for word in kind.lacks)
    )


def reach(kind, device):
    """Lengthens the rows until the heuristics choose this kind. An odd length stays odd."""
    *outer, length = kind.shape
    for factor in (1, 2, 4, 8, 16):
        shape = (*outer, length // 8 * 8 * factor + length % 8)
        inputs = kind.workload.make_inputs(device, shape)
        fd = kind.workload.define(fuser, inputs)
        has_product = kind.scheduler == "matmul" or "mma_sync" in kind.has
        spec = SMALL_HOPPER if has_product else SMALL_DEVICE
        fd._options = replace(fd._options, device_spec=spec, matmul="generated")
        program = state_of(fd._state.automatic()).program()
        if kind.tile:
            module = add_params(program.module.clone(), {"product0": kind.tile})
            program = Program(module, program.options)
        if is_reached(kind, Explanation(program, inputs, torch.device(device)).kernels):
            return program, inputs
    raise AssertionError(f"no shape up to {shape} gets this kind of kernel")


def run(kind, device):
    program, inputs = reach(kind, device)
    # The reference runs on the CPU, so that the sanitizer has little else to watch.
    exact = exact_outputs(kind.workload, [value.cpu() for value in inputs])
    check([output.cpu() for output in program(inputs)], exact)


def step(function, inputs):
    output = function(*inputs)
    gradients = torch.autograd.grad(output.square().sum(), inputs) if output.requires_grad else ()
    return [each.detach().cpu() for each in (output, *gradients)]


def run_compiled(kind, device):
    values = [torch.randn(shape).to(kind.dtype) for shape in kind.shapes]
    inputs = [each.to(device).requires_grad_(kind.has_gradients) for each in values]
    options = {"matmul": "generated", "strict": True, "simulate": device == "cpu"}
    with TemporaryDirectory() as dump, patch.dict(os.environ, FUSER_DUMP=dump):
        outputs = step(torch.compile(kind.function, backend="fuser", options=options), inputs)
        sources = "".join(path.read_text() for path in Path(dump).rglob("*.cu"))
    assert sources and all(word in sources for word in kind.has), "it gets another kind of kernel"
    wide = [each.detach().double().requires_grad_(kind.has_gradients) for each in values]
    for output, exact in zip(outputs, step(kind.reference or kind.function, wide), strict=True):
        assert relative_error(output, exact) < max(torch.finfo(output.dtype).eps, 0.02)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""], help="parts of the names of kinds")
    words = parser.parse_args().words
    kinds = {name: k for name, k in (KINDS | COMPILED).items() if any(w in name for w in words)}
    if not kinds:
        parser.error(f"no such kind; there are: {'; '.join(KINDS | COMPILED)}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    for name, kind in kinds.items():
        print(f"{name:<24}", end="", flush=True)
        (run if name in KINDS else run_compiled)(kind, device)
        print("ok")
    print(f"{len(kinds)} kinds ran on {'the GPU' if device == 'cuda' else 'the simulator'}")


if __name__ == "__main__":
    main()
