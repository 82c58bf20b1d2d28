"""Times the workloads on this compiler and its peers, as shares of the memory floor.

python benchmarks/kernels.py [--peers fuser,eager] [--json FILE] [WORKLOAD ...]
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from peers import PEERS
from timing import copy_rate, device_seconds
from workloads import WORKLOADS, check, exact_outputs, relative_error

import fuser


def measure(workload, peers, rate):
    inputs = workload.make_inputs("cuda")
    exact = exact_outputs(workload, inputs)
    row = {"kernels": len(workload.define(fuser, inputs).explain(inputs).kernels)}
    row |= {"seconds": {}, "error": {}}
    for peer in peers:
        call = PEERS[peer](workload, inputs)
        outputs = call()
        if peer == "fuser":
            check(outputs, exact)
            assert all(map(torch.equal, outputs, call())), "a second run gave other bits"
        row["floor"] = row.get("floor") or sum(t.nbytes for t in (*inputs, *outputs)) / rate
        row["error"][peer] = [relative_error(*pair) for pair in zip(outputs, exact)]
        row["seconds"][peer] = device_seconds(call)
    return row


def share(row, peer):
    return 100 * row["floor"] / row["seconds"][peer]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers", default=",".join(PEERS), type=lambda text: text.split(","))
    parser.add_argument("--json", type=Path, help="also write the measurements here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("benchmarks need a GPU")

    torch.manual_seed(0)
    rate, rows, peers = copy_rate(), {}, options.peers
    card = torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, copy rate {rate / 1e12:.2f} TB/s\n")
    print(f"| Workload | Kernels | Floor, us | {' | '.join(peers)} |\n|{'---|' * (3 + len(peers))}")
    for name in options.workloads:
        row = rows[name] = measure(WORKLOADS[name], peers, rate)
        shares = " | ".join(f"{share(row, peer):.1f}" for peer in peers)
        print(f"| `{name}` | {row['kernels']} | {row['floor'] * 1e6:.0f} | {shares} |", flush=True)
    means = (statistics.geometric_mean(share(row, peer) for row in rows.values()) for peer in peers)
    print(f"| **Geometric mean** | | | {' | '.join(f'**{mean:.1f}**' for mean in means)} |")
    if options.json:
        options.json.write_text(json.dumps({"card": card, "copy_rate": rate, "workloads": rows}))


if __name__ == "__main__":
    main()
