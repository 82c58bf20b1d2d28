"""Times kernels of this compiler and of its peers, as shares of the memory floor.

python benchmarks/kernels.py [--suite workloads|sweep|decoding] [--peers fuser,eager] [NAME ...]
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from peers import PEERS
from shapes import decoding_points, sweep_points
from timing import CALLS, copy_rate, device_seconds
from workloads import WORKLOADS, check, exact_outputs, relative_error

import fuser

_SHORT_CALLS = 50  # to a batch, for kernels that take a few microseconds


def reads_twice(kernels):
    passes = [kernel for kernel in kernels if "_finish" not in kernel.source]
    return len(passes) > 1 or passes[0].scheduler.endswith("reread")


def measure(name, shape, dtype, peers, rate):
    workload = WORKLOADS[name]
    inputs = workload.make_inputs("cuda", shape, dtype)
    exact = exact_outputs(workload, inputs)
    fd = workload.define(fuser, inputs)
    outputs, kernels = fd.execute(inputs), fd.explain(inputs).kernels
    check(outputs, exact)
    assert all(map(torch.equal, outputs, fd.execute(inputs))), "a second run gave other bits"
    row = {
        "name": name,
        "shape": f"{'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}",
        "kernels": len(kernels),
        "reads_twice": reads_twice(kernels),
        "floor": sum(tensor.nbytes for tensor in (*inputs, *outputs)) / rate,
        "seconds": {},
        "error": {},
    }
    for peer in peers:
        call = PEERS[peer](workload, inputs)
        row["error"][peer] = [relative_error(*pair) for pair in zip(call(), exact)]
        row["seconds"][peer] = device_seconds(call, _SHORT_CALLS if row["floor"] < 2e-5 else CALLS)
    return row


def share(row, peer):
    return 100 * row["floor"] / row["seconds"][peer]


def microseconds(row, peer):
    return row["seconds"][peer] * 1e6


def points_of(options):
    suites = {
        "workloads": lambda: [(name, w.shape, w.dtype) for name, w in WORKLOADS.items()],
        "sweep": lambda: sweep_points(options.seed, options.each, options.megabytes * 1e6),
        "decoding": decoding_points,
    }
    return [p for p in suites[options.suite]() if not options.names or p[0] in options.names]


def summarize(rows, peers, figure):
    def line(title, group):
        means = (statistics.geometric_mean(figure(row, peer) for row in group) for peer in peers)
        print(f"| **{title}** | | | | {' | '.join(f'**{mean:.2f}**' for mean in means)} |")

    line("Geometric mean", rows)
    if 0 < len(once := [row for row in rows if not row["reads_twice"]]) < len(rows):
        line(f"Of the {len(once)} that read once", once)
    if {"fuser", "eager"} <= set(peers):
        pairs = (
            (row, *p) for row in rows for p in zip(row["error"]["fuser"], row["error"]["eager"])
        )
        ratio, name = max((ours / theirs, row["name"]) for row, ours, theirs in pairs if theirs)
        print(f"\nError against float64: at most {ratio:.2f} times eager's, on {name}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="only these workloads")
    add("--suite", choices=["workloads", "sweep", "decoding"], default="workloads")
    add("--peers", default=",".join(PEERS), type=lambda text: text.split(","))
    add("--seed", type=int, default=0, help="of the sweep")
    add("--each", type=int, default=7, help="points of the sweep for each workload")
    add("--megabytes", type=int, default=0, help="size each point of the sweep to move this many")
    add("--json", type=Path, help="also write the measurements here")
    add("--chart", type=Path, help="also draw the shares to this SVG file; needs matplotlib")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("benchmarks need a GPU")
    if unknown := {*options.names} - WORKLOADS.keys() | {*options.peers} - PEERS.keys():
        parser.error(f"unknown or not installed: {', '.join(sorted(unknown))}")

    torch.manual_seed(0)
    rate, rows, peers = copy_rate(), [], options.peers
    figure = microseconds if options.suite == "decoding" else share
    device_spec = torch.cuda.get_device_name()
    print(f"{device_spec}, torch {torch.__version__}, copy rate {rate / 1e12:.2f} TB/s\n")
    print(f"| Workload | Shape | Kernels | Floor, us | {' | '.join(peers)} |")
    print(f"|{'---|' * (4 + len(peers))}")
    for point in points_of(options):
        rows.append(row := measure(*point, peers, rate))
        kernels = f"{row['kernels']}{', reads twice' if row['reads_twice'] else ''}"
        cells = [f"`{row['name']}`", row["shape"], kernels, f"{row['floor'] * 1e6:.0f}"]
        cells += (f"{figure(row, peer):.1f}" for peer in peers)
        print(f"| {' | '.join(cells)} |", flush=True)
    summarize(rows, peers, figure)
    if options.json:
        options.json.write_text(
            json.dumps({"device_spec": device_spec, "copy_rate": rate, "rows": rows})
        )
    if options.chart:
        from chart import draw

        shares = {peer: [share(row, peer) for row in rows] for peer in peers}
        draw([row["name"] for row in rows], shares, device_spec, options.chart)


if __name__ == "__main__":
    main()
