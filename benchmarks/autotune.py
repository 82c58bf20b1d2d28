"""Autotunes the workloads, and prints what that gains over the heuristics.

python benchmarks/autotune.py [--suite workloads|sweep|decoding] [--candidates N] [NAME ...]
"""

import argparse
import json
import os
import statistics
import tempfile
import time
import traceback
from dataclasses import asdict
from pathlib import Path

import torch
from kernels import points_of
from workloads import WORKLOADS, check, exact_outputs

import fuser
from fuser.runtime.autotune.report import spelled
from fuser.runtime.autotune.search import CANDIDATES


def measure(name, shape, dtype, candidates):
    workload = WORKLOADS[name]
    inputs = workload.make_inputs("cuda", shape, dtype)
    fd, start = workload.define(fuser, inputs), time.perf_counter()
    report = fd.autotune(inputs, candidates=candidates, progress=False)
    seconds = time.perf_counter() - start
    check(fd.execute(inputs), exact_outputs(workload, inputs))
    return report, seconds


def row(name, shape, report, seconds):
    winners = "; ".join(f"{kernel}: {spelled(edits)}" for kernel, edits in report.settings.items())
    cells = [f"`{name}`", "x".join(map(str, shape))]
    cells += f"{report.default_us:.1f}", f"{report.tuned_us:.1f}", f"{report.speedup - 1:.1%}"
    return f"| {' | '.join(cells)} | {len(report.trials)} | {seconds:.1f} | {winners} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="only these workloads")
    add("--suite", choices=["workloads", "sweep", "decoding"], default="workloads")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--each", type=int, default=1, help="points of the sweep for each workload")
    add("--candidates", type=int, default=CANDIDATES, help="for each kernel")
    add("--json", type=Path, help="also write every trial here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("benchmarks need a GPU")
    if unknown := {*options.names} - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")

    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Workload | Shape | Default, us | Tuned, us | Gain | Trials | Tuning, s | Winner |")
    print(f"|{'---|' * 8}")
    points, rows, speedups = points_of(options), [], []
    for name, shape, dtype in points:
        try:
            report, seconds = measure(name, shape, dtype, options.candidates)
        except Exception:
            traceback.print_exc()
            continue
        print(row(name, shape, report, seconds), flush=True)
        speedups.append(report.speedup)
        rows.append({"name": name, "shape": shape, "dtype": str(dtype), **asdict(report)})
        if options.json:
            options.json.write_text(json.dumps(rows))
    if speedups:
        gain = statistics.geometric_mean(speedups) - 1
        print(f"| **Geometric mean** | | | | **{gain:.1%}** | | | |")
    return int(len(rows) < len(points))


if __name__ == "__main__":
    # Winners in the user's cache would change what the other benchmarks measure.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FUSER_CACHE_DIR"] = folder
        raise SystemExit(main())
