"""Times torch programs under torch.compile, beside eager and Inductor.

python benchmarks/race.py [GROUP_OR_NAME ...] [--peers eager,inductor,fuser] [--json FILE]
python benchmarks/race.py updates --tiny    # without a GPU: only compares the results with eager

Several processes compile at once, with empty caches, and then they time one after another. So
the time of a first call is good only for comparing the peers of one run. All the programs of a
run must fit the device's memory together: the whole models do so for two peers at a time.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import traceback
import warnings
from collections import Counter
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch
from programs import PROGRAMS
from programs.common import DEVICE, uncompiled
from timing import CALLS, copy_rate, device_seconds

# The arguments of `torch.compile` for each peer.
PEERS = {
    "eager": None,
    "inductor": {"backend": "inductor"},
    "inductor-graphs": {"backend": "inductor", "mode": "reduce-overhead"},
    "inductor-autotune": {"backend": "inductor", "mode": "max-autotune-no-cudagraphs"},
    "inductor-tuned": {"backend": "inductor", "options": {"coordinate_descent_tuning": True}},
    "fuser": {"backend": "fuser", "options": {"strict": True, "simulate": DEVICE == "cpu"}},
    "fuser-library": {"backend": "fuser", "options": {"strict": True, "matmul": "library"}},
    "fuser-graphs": {"backend": "fuser", "options": {"strict": True, "cuda_graphs": True}},
}
# A kernel belongs to the first category whose pattern its name has.
CATEGORIES = {
    "generated": "^triton_|^fuser",
    "attention": "flash|fmha|sdpa|attention",
    "convolution": "conv|dgrad|wgrad|fprop|cudnn",
    "matmul": "nvjet|gemm|gemv|cutlass|cublas|splitK",
    "copy": "Memcpy|Memset|copy",
    "other": "",
}
# The key, the heading and the format of each column of the table.
COLUMNS = [
    ("floor_us", "floor us", ".0f"),
    ("device_us", "GPU us", ".1f"),
    ("wall_us", "wall us", ".0f"),
    ("host_us", "host us", ".0f"),
    ("launches", "launches", "d"),
    ("peak_mb", "peak MB", ".0f"),
    ("first_s", "first s", ".1f"),
    ("error", "error", ".0e"),
]


def compiler_of(peer):
    return partial(torch.compile, dynamic=False, **PEERS[peer]) if PEERS[peer] else uncompiled


def build(name, peer, is_tiny):
    program = PROGRAMS[name]
    torch.manual_seed(0)
    return program.build(compiler_of(peer), *(program.tiny if is_tiny else program.full))


def first_call(name, peer, is_tiny):
    """Compiles a program. Gives it with the time of its first call, and its error against eager."""
    expected = [result.detach() for result in build(name, "eager", is_tiny).step()]
    case = build(name, peer, is_tiny)
    start = time.perf_counter()
    results = case.step()
    seconds = time.perf_counter() - start
    errors = [_relative_error(a.detach(), b) for a, b in zip(results, expected, strict=True)]
    return case, {"first_s": seconds, "error": torch.stack(errors).max().item()}


def _relative_error(actual, expected):
    expected = expected.float()
    return (actual - expected).norm() / expected.norm().clamp(min=1e-20)


def measure(case, bytes_per_second):
    wall = wall_seconds(case.step)
    calls = CALLS if wall < 3e-3 else 1
    row = {
        "wall_us": 1e6 * wall,
        "host_us": 1e6 * host_seconds(case.step),
        "device_us": 1e6 * device_seconds(case.step, calls, host_seconds=wall),
        "peak_mb": peak_bytes(case.step) / 1e6,
    }
    if case.bare_products:
        row["floor_us"] = 1e6 * device_seconds(case.bare_products)
    elif case.floor_bytes:
        row["floor_us"] = 1e6 * case.floor_bytes / bytes_per_second
    return row | profile(case.step)


def wall_seconds(step, runs=3, calls=4):
    """The time of one call by the clock, which includes the host."""
    times = []
    for _ in range(runs):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def host_seconds(step, runs=9):
    """The time that the host needs to queue one call, while the GPU is idle."""
    times = []
    for _ in range(runs):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_bytes(step):
    """The most that one call allocates, above what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def profile(step):
    """The launches of one call, and their microseconds by category and by kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    categories, kernels = Counter(), Counter()
    for event in events:
        category = next(name for name, words in CATEGORIES.items() if re.search(words, event.name))
        categories[category] += event.device_time
        kernels[event.name[:110]] += event.device_time
    return {"launches": len(events), "categories": categories, "slowest": kernels.most_common(14)}


def work(connection, peer, names, is_tiny):
    """The body of a worker: compiles its programs, says so, and times them when it is told to."""
    warnings.simplefilter("ignore")
    cases, rows = {}, {}
    for name in names:
        try:
            case, rows[name] = first_call(name, peer, is_tiny)
            case.step()  # an optimizer compiles again once it has state
            cases[name] = case
        except Exception:
            rows[name] = {"failure": traceback.format_exc()}
        torch.cuda.empty_cache()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    connection.send("ready")
    connection.recv()
    if DEVICE == "cuda":
        bytes_per_second = copy_rate()
        for name, case in cases.items():
            try:
                rows[name] |= measure(case, bytes_per_second)
            except Exception:
                rows[name]["failure"] = traceback.format_exc()
    connection.send(rows)


def race(names, peers, workers, patience, is_tiny):
    """The row of each program under each peer."""
    context = multiprocessing.get_context("spawn")
    table = {name: {} for name in names}
    jobs = {}
    for peer in peers:
        count = min(len(names), workers, 2 if peer == "eager" else workers)
        for share in (names[i::count] for i in range(count)):
            ours, theirs = context.Pipe()
            process = context.Process(target=work, args=(theirs, peer, share, is_tiny))
            process.start()
            theirs.close()
            jobs[ours] = process, peer, share

    compiling, deadline = set(jobs), time.monotonic() + patience
    while compiling and (ready := wait(compiling, max(0, deadline - time.monotonic()))):
        compiling -= set(ready)
    for connection in compiling:
        jobs[connection][0].kill()

    for connection, (process, peer, share) in jobs.items():
        try:
            connection.recv()
            connection.send("time")
            rows = connection.recv()
        except (EOFError, OSError):
            reason = "compiling took too long" if connection in compiling else "its process died"
            rows = {name: {"failure": reason} for name in share}
        process.join()
        for name, row in rows.items():
            table[name][peer] = row
    return table


def use_caches(folder):
    """For the processes that start from now on."""
    os.environ["FUSER_CACHE_DIR"] = f"{folder}/fuser"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "3"


def print_table(table):
    print(f"{'program':28}{'peer':18}", *(f"{heading:>9}" for _, heading, _ in COLUMNS))
    for name, rows in table.items():
        for peer, row in rows.items():
            cells = (format(row[key], spec) if key in row else "" for key, _, spec in COLUMNS)
            print(f"{name:28}{peer:18}", *(f"{cell:>9}" for cell in cells))
            if "failure" in row:
                print(f"failed: {row['failure'][-700:]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    groups = sorted({program.group for program in PROGRAMS.values()})
    parser.add_argument("which", nargs="*", default=groups, help=f"programs, or of {groups}")
    parser.add_argument("--peers", default="eager,inductor,fuser", help=", ".join(PEERS))
    parser.add_argument("--tiny", action="store_true", help="sizes that need no GPU")
    parser.add_argument("--workers", type=int, default=5, help="processes for each peer")
    parser.add_argument("--patience", type=float, default=240, help="seconds to wait for compiles")
    parser.add_argument("--json", type=Path, help="writes the rows there, each with its profile")
    parser.add_argument("--caches", help="keeps the caches there, so that a second run is warm")
    args = parser.parse_args()

    peers = args.peers.split(",")
    if unknown := (set(args.which) - {*groups, *PROGRAMS}) | (set(peers) - set(PEERS)):
        parser.error(f"there is no program, group or peer called {', '.join(sorted(unknown))}")
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    if DEVICE == "cpu" and not args.tiny:
        parser.error("the full sizes need a GPU; --tiny does not")
    names = [
        name
        for name, program in PROGRAMS.items()
        if {name, program.group} & set(args.which) and (program.tiny or not args.tiny)
    ]
    with tempfile.TemporaryDirectory() as empty:
        use_caches(args.caches or empty)
        table = race(names, peers, args.workers, args.patience, args.tiny)
    print_table(table)
    if args.json:
        args.json.write_text(json.dumps(table, indent=1))
    return any("failure" in row for rows in table.values() for row in rows.values())


if __name__ == "__main__":
    raise SystemExit(main())
