"""Times generated matrix products beside cuBLAS, on drawn shapes of real layers. Needs an H100.

python benchmarks/products.py [--layers 16] [--seed 0] [--suite bfloat16] [--json FILE]

Each layer gives three bare products: forward, and the gradients of its input and of its weight.
Those are timed as `matmul="generated"`. It also gives two with an epilogue, timed as `"auto"`.
The other suites:

    fp8       `torch._scaled_mm` under torch.compile, forward only
    tf32      float32 under torch.compile, where tf32 is allowed: forward, and the input's gradient
    grouped   the three bare products with 8 to 128 experts, beside `torch._grouped_mm`
    mma.sync  the three bare products, from rows that are 8 bytes off the alignment that TMA needs

Several processes compile at once, and time one after another.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
from functools import partial
from math import prod
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import device_seconds

import fuser
from fuser import DataType

WIDTHS = 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096, 5120, 5632, 8192, 11008, 14336
MAX_FLOPS, MAX_ELEMENTS = 6e11, 15e7
F32, BF16 = DataType.Float, DataType.BFloat16


def gelu(ops, x):
    return ops.mul(ops.mul(x, 0.5), ops.add(ops.erf(ops.mul(x, 0.5**0.5)), 1.0))


def bias_gelu(ops, x, w, bias):
    h = ops.linear(x, w, bias)
    return h, ops.cast(gelu(ops, ops.cast(h, F32)), BF16)


def swiglu(ops, x, gate, up):
    g, u = ops.linear(x, gate), ops.linear(x, up)
    return g, u, ops.cast(ops.mul(ops.silu(ops.cast(g, F32)), u), BF16)


def swiglu_gradient(ops, dy, w, g, u):
    d, s = ops.matmul(dy, w), ops.sigmoid(ops.cast(g, F32))
    slope = ops.mul(s, ops.add(ops.mul(g, ops.sub(1.0, s)), 1.0))
    return ops.cast(ops.mul(ops.mul(d, u), slope), BF16), ops.cast(ops.mul(d, ops.mul(g, s)), BF16)


def narrowed(function):
    return lambda ops, *x: [ops.cast(function(ops, *x), BF16)]


# Each has the shapes of its operands, for a layer of `m` rows from `k` to `n` features.
BARE = {
    "forward": ("mk nk", lambda ops, x, w: [ops.linear(x, w)]),
    "input gradient": ("mn nk", lambda ops, dy, w: [ops.matmul(dy, w)]),
    "weight gradient": ("mn mk", lambda ops, dy, x: [ops.matmul(ops.permute(dy, [1, 0]), x)]),
}
FUSED = {
    "residual": ("mk nk mn", narrowed(lambda ops, x, w, r: ops.add(ops.linear(x, w), r))),
    "bias, relu": ("mk nk n", narrowed(lambda ops, *x: ops.relu(ops.linear(*x)))),
    "bias, gelu": ("mk nk n", bias_gelu),
    "swiglu": ("mk nk nk", swiglu),
    "swiglu gradient": ("mk kn mn mn", swiglu_gradient),
    "scaled factor": (
        "mk k nk",
        lambda ops, x, gain, w: [ops.linear(ops.cast(ops.relu(ops.mul(x, gain)), BF16), w)],
    ),
    "two products": (
        "mk kn mk kn",
        narrowed(lambda ops, a, b, c, d: ops.add(ops.matmul(a, b), ops.matmul(c, d))),
    ),
}
GROUPED = {
    "grouped forward": lambda x, w, dy: (x, w.mT),
    "grouped input gradient": lambda x, w, dy: (dy, w),
    "grouped weight gradient": lambda x, w, dy: (dy.T, x),
}
SCALED_BARE = "scaled by tensor", "scaled by row", "scaled, precise"
SCALED_FUSED = {
    "fp8 residual": lambda linear, residual: linear(0) + residual,
    "fp8 swiglu": lambda linear, residual: F.silu(linear(0)) * linear(1),
}
TF32 = {
    "tf32 forward": lambda x, w, residual: F.linear(x, w),
    "tf32 residual": lambda x, w, residual: F.linear(x, w) + residual,
    "tf32 relu gradient": lambda x, w, residual: residual @ w * (x > 0),
    "tf32 gelu": lambda x, w, residual: F.gelu(F.linear(x, w)),
}


def draw_layers(count, rng):
    """Half of the row counts are powers of two, and the others any number."""
    layers = []
    while len(layers) < count:
        rows = 2 ** rng.uniform(9, 15)
        m = round(rows) if len(layers) % 2 else 2 ** (round(rows * 2**0.5).bit_length() - 1)
        n, k = rng.choice(WIDTHS), rng.choice(WIDTHS)
        if 2 * m * n * k <= MAX_FLOPS and m * max(n, k) <= MAX_ELEMENTS:
            layers.append({"m": m, "n": n, "k": k})
    return layers


def define(function, inputs, matmul):
    with fuser.FusionDefinition(matmul=matmul) as fd:
        for output in function(fd.ops, *(fd.from_pytorch(x, static_sizes=True) for x in inputs)):
            fd.add_output(output)
    return fd


def error_of(name, output, a, b):
    """Against float64, on the first 128 rows."""
    left, right = (a.T if name == "weight gradient" else a), (b.T if name == "forward" else b)
    return (output[:128].double() - left[:128].double() @ right.double()).norm().item()


def share(gpu):
    global GPU
    GPU = gpu


def measure(job, offset=0):
    name, sizes = job
    operands, function = (BARE | FUSED)[name]
    shapes = [[sizes[letter] for letter in word] for word in operands.split()]
    memory = (
        torch.empty(prod(shape) + offset, dtype=torch.bfloat16, device="cuda") for shape in shapes
    )
    inputs = [each[offset:].view(shape) for each, shape in zip(memory, shapes)]
    modes = "library", "generated" if name in BARE else "auto"
    library, ours = definitions = [define(function, inputs, mode) for mode in modes]
    kernels = [fd.explain(inputs).kernels for fd in definitions][1]
    row = {"name": name, **sizes, "is_generated": any(k.scheduler == "matmul" for k in kernels)}
    row["registers"] = [kernel.registers for kernel in kernels]  # waits for NVRTC
    with GPU:
        for x, word in zip(inputs, operands.split()):
            x.normal_(std=1 if "m" in word else sizes["k"] ** -0.5)
        theirs, first, again = (fd.execute(inputs) for fd in (library, ours, ours))
        assert all(map(torch.equal, first, again)), f"{row}: two runs differ"
        torch.testing.assert_close(first, theirs, rtol=0.03, atol=0.03 * theirs[-1].std().item())
        if name in BARE:
            errors = [error_of(name, outputs[0], *inputs) for outputs in (first, theirs)]
            row["error_ratio"] = errors[0] / errors[1]
        del theirs, first, again
        times = [device_seconds(lambda fd=fd: fd.execute(inputs), 3) for fd in definitions]
        del inputs[:]
        torch.cuda.empty_cache()
    return row | compared(*times)


def measure_scaled(job):
    name, sizes = job
    m, n, k = (sizes[letter] for letter in "mnk")
    is_by_row = name == "scaled by row" or (name in SCALED_FUSED and m % 2)
    finish = SCALED_FUSED.get(name, lambda linear, residual: linear(0))

    def layer(x, weights, scales, residual):
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": name != "scaled, precise"}
        return finish(lambda i: torch._scaled_mm(x, weights[i].T, *scales, **options), residual)

    with GPU:
        x, *weights = (randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n, n))
        shapes = [(m, 1), (1, n)] if is_by_row else [(), ()]
        scales = [(1 + torch.rand(shape, device="cuda")) * k**-0.25 for shape in shapes]
        inputs = x, weights, scales, randn(m, n)
        torch.cuda.synchronize()

    def exact():
        by_row = scales[0][:128] if is_by_row else scales[0]
        return x[:128].double() @ weights[0].double().T * scales[1] * by_row

    return measure_compiled(job, layer, inputs, exact if name in SCALED_BARE else None)


def measure_tf32(job):
    name, sizes = job
    torch.set_float32_matmul_precision("high")
    with GPU:
        x, w, _ = inputs = [
            torch.randn([sizes[letter] for letter in word], device="cuda")
            for word in ("mk", "nk", "mn")
        ]
        torch.cuda.synchronize()
    exact = (lambda: x[:128].double() @ w.double().T) if name == "tf32 forward" else None
    return measure_compiled(job, TF32[name], inputs, exact)


def measure_compiled(job, layer, inputs, exact):
    """A product is bare if `exact` gives its first 128 rows in float64."""
    name, sizes = job
    torch.compiler.reset()
    runs = [
        torch.compile(
            layer, backend="fuser", dynamic=False, options={"matmul": mode, "strict": True}
        )
        for mode in ("library", "generated" if exact else "auto")
    ]
    # These calls compile, so they hold no lock. They are too brief to move another job's median.
    theirs, ours = (run(*inputs) for run in runs)
    with torch.autograd.profiler.profile() as profiler:
        runs[1](*inputs)
    calls = {event.name for event in profiler.function_events}
    row = {
        "name": name,
        **sizes,
        "is_generated": calls.isdisjoint(["aten::_scaled_mm", "aten::mm"]),
    }
    with GPU:
        assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm(), f"{job}: wrong"
        if exact:
            errors = [(output[:128] - exact()).norm().item() for output in (ours, theirs)]
            row["error_ratio"] = errors[0] / errors[1]
        times = [device_seconds(lambda run=run: run(*inputs), 3) for run in runs]
    return row | compared(*times)


def measure_grouped(job):
    name, sizes = job
    m, n, k = (sizes[letter] for letter in "mnk")
    generator = torch.Generator().manual_seed(m)
    groups = max(count for count in (8, 32, 128) if count == 8 or count * n * k <= MAX_ELEMENTS)
    shares = (0.3 + torch.rand(groups, generator=generator)).cumsum(0)
    with GPU:
        ends = (shares / shares[-1] * m).round().int().cuda()
        inputs = [*GROUPED[name](randn(m, k), randn(groups, n, k), randn(m, n)), ends]
        torch.cuda.synchronize()
    fd = define(lambda ops, *x: [ops.grouped_mm(*x)], inputs, "generated")
    kernels = fd.explain(inputs).kernels
    row = {"name": name, **sizes, "groups": groups, "is_generated": bool(kernels)}
    row["registers"] = [kernel.registers for kernel in kernels]  # waits for NVRTC
    runs = partial(F.grouped_mm, *inputs[:2], offs=ends), lambda: fd.execute(inputs)[0]
    with GPU:
        theirs, ours = (run() for run in runs)
        assert torch.equal(ours, runs[1]()), f"{row}: two runs differ"
        torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.03 * theirs.std().item())
        (a, b, _), end = inputs, int(ends[0])
        first = 0 if b.ndim == 2 else slice(end)
        exact = (
            a[:, :end].double() @ b[:end].double()
            if b.ndim == 2
            else a[:end].double() @ b[0].double()
        )
        errors = [(output[first] - exact).norm().item() for output in (ours, theirs)]
        row["error_ratio"] = errors[0] / errors[1]
        del theirs, ours
        times = [device_seconds(run, 3) for run in runs]
    return row | compared(*times)


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def compared(theirs, ours):
    return {"library_us": 1e6 * theirs, "us": 1e6 * ours, "speed": theirs / ours}


def summary(title, rows):
    speeds = [row["speed"] for row in rows]
    mean, generated = statistics.geometric_mean(speeds), sum(row["is_generated"] for row in rows)
    return (
        f"{title}: {generated} of {len(rows)} generated, mean {mean:.3f}, least {min(speeds):.3f}"
    )


# Each has the function that measures a product, and one that gives those of a layer.
SUITES = {
    "bfloat16": (measure, lambda rng: [*BARE, *rng.sample([*FUSED], 2)]),
    "fp8": (measure_scaled, lambda rng: [*SCALED_BARE, *SCALED_FUSED]),
    "tf32": (measure_tf32, lambda rng: TF32),
    "grouped": (measure_grouped, lambda rng: GROUPED),
    "mma.sync": (partial(measure, offset=4), lambda rng: BARE),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--suite", choices=SUITES, default="bfloat16")
    parser.add_argument("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 12))
    parser.add_argument("--json", type=Path, help="writes the rows there")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    rng = random.Random(args.seed)
    layers = draw_layers(args.layers, rng)
    function, names = SUITES[args.suite]
    jobs = [(name, sizes) for sizes in layers for name in names(rng)]
    context = multiprocessing.get_context("spawn")
    rows = []
    print(f"{'':24}{'m':>7}{'n':>7}{'k':>7}{'library us':>12}{'us':>9}{'speed':>7}")
    with context.Pool(args.processes, share, (context.Lock(),)) as pool:
        for row in pool.imap(function, jobs):
            rows.append(row)
            line = "{name:24}{m:7}{n:7}{k:7}{library_us:12.1f}{us:9.1f}{speed:7.2f}".format(**row)
            print(line, "" if row["is_generated"] else "library")
    bare = [row for row in rows if "error_ratio" in row]
    print(summary("bare", bare))
    print(f"error against float64: at most {max(r['error_ratio'] for r in bare):.2f} of cuBLAS's")
    if fused := [row for row in rows if row not in bare]:
        print(summary("with epilogues", fused))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
