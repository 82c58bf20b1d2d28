"""Times the host's work beside nvFuser's: warm calls, first calls, and calls with new sizes.

python benchmarks/host.py [--peers fuser,nvfuser] [--json FILE]

Each compiler gets a process of its own with empty caches. This one gets a second process, which
finds the disk cache that the first left.
"""

import argparse
import importlib
import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from workloads import WORKLOADS

MODULES = {"fuser": "fuser", "nvfuser": "nvfuser_direct"}
SIZES = random.Random(0).sample(range(2, 8192), 300)
BATCHES, CALLS = 21, 500


def timed(call):
    """Host seconds, with the device idle at the start."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_calls(api):
    """The definition is recorded before the clock starts; all else is in the time."""
    seconds = {}
    for name, workload in WORKLOADS.items():
        inputs = workload.make_inputs("cuda")
        # torch's allocator then has memory for the outputs, as it has in a running model.
        spare = [torch.empty_like(inputs[0]) for _ in range(3)] + [inputs[0].new_empty(8)]
        del spare
        fd = workload.define(api, inputs)
        seconds[name] = timed(lambda fd=fd, inputs=inputs: fd.execute(inputs))
    return seconds


def warm_call(api):
    workload = WORKLOADS["rmsnorm"]
    inputs = workload.make_inputs("cuda", (8, 1024))
    fd = workload.define(api, inputs)

    def batch():
        for _ in range(CALLS):
            fd.execute(inputs)

    batch()
    return statistics.median(timed(batch) for _ in range(BATCHES)) / CALLS


def sweep(api, name, shapes):
    """The seconds of each call. No two calls have the same sizes."""
    workload = WORKLOADS[name]
    fd = workload.define(api, workload.make_inputs("cuda", shapes[0]))
    seconds = []
    for shape in shapes:
        inputs = workload.make_inputs("cuda", shape)
        seconds.append(timed(lambda inputs=inputs: fd.execute(inputs)))
    return seconds


def counted_sweep(api, name, shapes):
    from fuser.runtime.program import clear_caches

    os.environ["FUSER_CACHE_MB"] = "0"
    clear_caches()
    before = api.stats().compiles
    median = statistics.median(sweep(api, name, shapes))
    return {"median": median, "compiles": api.stats().compiles - before}


def measure(peer, phase):
    api = importlib.import_module(MODULES[peer])
    api.FusionDefinition()  # completes the imports
    found = {"first": first_calls(api), "device_spec": torch.cuda.get_device_name()}
    if phase == "again":
        return found | {"compiles": api.stats().compiles + api.stats().kernel_compiles}
    found["warm"] = warm_call(api)
    rows = [(size, 4096) for size in SIZES]
    if peer == "fuser":
        found["rows"] = counted_sweep(api, "rmsnorm", rows)
        found["lengths"] = counted_sweep(api, "softmax", [(1024, size) for size in SIZES])
    else:  # nvFuser needs minutes for the row lengths, and has no count of its compiles
        found["rows"] = {"median": statistics.median(sweep(api, "rmsnorm", rows))}
    return found


def in_new_process(peer, phase, folder):
    # nvFuser keeps nothing on disk unless it is asked to, and then in the temporary folder.
    caches = {"FUSER_CACHE_DIR": f"{folder}/fuser", "FUSER_CACHE_MB": "1024", "TMPDIR": folder}
    environment = os.environ | caches | {"CUDA_CACHE_PATH": f"{folder}/cuda-{peer}"}
    command = [sys.executable, __file__, "--worker", peer, phase]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def report(results, again):
    def row(title, get):
        cells = []
        for found in results.values():
            try:
                cells.append(f"{round(get(found), 1):g}")
            except KeyError:
                cells.append("")
        print(f"| {title} | {' | '.join(cells)} |")

    def first(summary, times="first"):
        return lambda found: 1e3 * summary(list(found[times].values()))

    print(f"{again['device_spec']}, torch {torch.__version__}\n")
    print(f"| | {' | '.join(results)} |\n|{'---|' * (1 + len(results))}")
    row("Warm call of `rmsnorm` 8x1024, us", lambda found: 1e6 * found["warm"])
    row("First call with empty caches, median, ms", first(statistics.median))
    row("The same, slowest, ms", first(max))
    row("First call with a warm disk cache, median, ms", first(statistics.median, "again"))
    row("The same, slowest, ms", first(max, "again"))
    row("The same, first in its process, ms", first(lambda times: times[0], "again"))
    row("The same, runs of the passes or NVRTC", lambda found: found["recompiles"])
    for key, title in (("rows", "`rmsnorm`, row counts"), ("lengths", "`softmax`, row lengths")):
        row(f"{title}: median call, us", lambda found, key=key: 1e6 * found[key]["median"])
        row(f"{title}: compiles", lambda found, key=key: found[key]["compiles"])


def main():
    installed = [peer for peer, module in MODULES.items() if importlib.util.find_spec(module)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=installed, type=lambda text: text.split(","))
    parser.add_argument("--json", type=Path, help="also write the measurements here")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("benchmarks need a GPU")
    if options.worker:
        print(json.dumps(measure(*options.worker)))
        return

    with tempfile.TemporaryDirectory() as folder:
        peers = dict.fromkeys(["fuser", *options.peers])
        results = {peer: in_new_process(peer, "cold", folder) for peer in peers}
        again = in_new_process("fuser", "again", folder)
    results["fuser"] |= {"again": again["first"], "recompiles": again["compiles"]}
    report(results, again)
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
