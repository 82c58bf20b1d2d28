"""Times generated matrix products beside cuBLAS, on drawn shapes of real layers. Needs an H100.

python benchmarks/products.py [--layers 16] [--seed 0] [--fp8] [--json FILE]

Each layer gives three bare products: forward, and the gradients of its input and of its weight.
Those are timed as `matmul="generated"`. It also gives two with an epilogue, timed as `"auto"`.
With `--fp8`, the products are `torch._scaled_mm` under torch.compile, forward only.
Several processes compile at once, and time one after another.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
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
    "two products": (
        "mk kn mk kn",
        narrowed(lambda ops, a, b, c, d: ops.add(ops.matmul(a, b), ops.matmul(c, d))),
    ),
}
SCALED_BARE = "scaled by tensor", "scaled by row"
SCALED_FUSED = {
    "fp8 residual": lambda linear, residual: linear(0) + residual,
    "fp8 swiglu": lambda linear, residual: F.silu(linear(0)) * linear(1),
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


def measure(job):
    name, sizes = job
    operands, function = (BARE | FUSED)[name]
    shapes = [[sizes[letter] for letter in word] for word in operands.split()]
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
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
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
        return finish(lambda i: torch._scaled_mm(x, weights[i].T, *scales, **options), residual)

    torch.compiler.reset()
    modes = "library", "auto" if name in SCALED_FUSED else "generated"
    runs = [
        torch.compile(
            layer, backend="fuser", dynamic=False, options={"matmul": mode, "strict": True}
        )
        for mode in modes
    ]
    with GPU:
        x, *weights = (randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n, n))
        shapes = [(m, 1), (1, n)] if is_by_row else [(), ()]
        scales = [(1 + torch.rand(shape, device="cuda")) * k**-0.25 for shape in shapes]
        inputs = x, weights, scales, randn(m, n)
        torch.cuda.synchronize()
    # These calls compile, so they hold no lock. They are too brief to move another job's median.
    theirs, ours = (run(*inputs) for run in runs)
    with torch.autograd.profiler.profile() as profiler:
        runs[1](*inputs)
    calls = {event.name for event in profiler.function_events}
    row = {"name": name, **sizes, "is_generated": "aten::_scaled_mm" not in calls}
    with GPU:
        assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm(), f"{job}: wrong"
        if name in SCALED_BARE:
            exact = x[:128].double() @ weights[0].double().T * scales[1]
            exact *= scales[0][:128] if is_by_row else scales[0]
            errors = [(output[:128] - exact).norm().item() for output in (ours, theirs)]
            row["error_ratio"] = errors[0] / errors[1]
        times = [device_seconds(lambda run=run: run(*inputs), 3) for run in runs]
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fp8", action="store_true", help="scaled products of 8-bit floats")
    parser.add_argument("--json", type=Path, help="writes the rows there")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    rng = random.Random(args.seed)
    layers = draw_layers(args.layers, rng)
    jobs = [(name, sizes) for sizes in layers for name in (*BARE, *rng.sample([*FUSED], 2))]
    if args.fp8:
        jobs = [(name, sizes) for sizes in layers for name in (*SCALED_BARE, *SCALED_FUSED)]
    context = multiprocessing.get_context("spawn")
    with context.Pool(min(len(os.sched_getaffinity(0)), 12), share, (context.Lock(),)) as pool:
        rows = pool.map(measure_scaled if args.fp8 else measure, jobs, 1)
    print(f"{'':18}{'m':>7}{'n':>7}{'k':>7}{'library us':>12}{'us':>9}{'speed':>7}")
    for row in rows:
        line = "{name:18}{m:7}{n:7}{k:7}{library_us:12.1f}{us:9.1f}{speed:7.2f}".format(**row)
        print(line, "" if row["is_generated"] else "library")
    bare = [row for row in rows if "error_ratio" in row]
    print(summary("bare", bare))
    print(f"error against float64: at most {max(r['error_ratio'] for r in bare):.2f} of cuBLAS's")
    print(summary("with epilogues", [row for row in rows if row not in bare]))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
