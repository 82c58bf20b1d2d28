"""Times a training step (forward and backward) of whole models, beside eager and Inductor.

python benchmarks/models.py [--models gpt2,llama,resnet] [--peers eager,inductor,fuser]
                            [--profile] [--losses] [--toy] [--json FILE]

Each model and peer gets a process of its own, with empty caches.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from model_zoo import MODELS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STRICT = {"strict": True, "simulate": DEVICE == "cpu"}
PEERS = {
    "eager": None,
    "inductor": {},
    "fuser": {"backend": "fuser", "options": STRICT},
    "fuser-graphs": {"backend": "fuser", "options": STRICT | {"cuda_graphs": True}},
}
CACHES = "FUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
BATCHES, STEPS = (9, 10) if DEVICE == "cuda" else (1, 1)
TRAINING_STEPS = 50


def prepared(model, peer):
    return model if PEERS[peer] is None else torch.compile(model, dynamic=False, **PEERS[peer])


def seconds(step, count=1):
    """For one step: until the host has queued it, and until the device has finished it."""
    finish = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    finish()
    start = time.perf_counter()
    for _ in range(count):
        step()
    queued = time.perf_counter()
    finish()
    return (queued - start) / count, (time.perf_counter() - start) / count


def measure(name, peer, arguments):
    torch.manual_seed(0)
    task = MODELS[name](DEVICE, arguments.toy)
    batch, model = task.batch(), prepared(task.model, peer)

    def step():
        task.model.zero_grad()
        task.loss(model, batch).backward()

    result = {"first_step_s": seconds(step)[1]}
    seconds(step, 3)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    result["step_ms"] = 1e3 * statistics.median(seconds(step, STEPS)[1] for _ in range(BATCHES))
    result["host_ms"] = 1e3 * statistics.median(seconds(step)[0] for _ in range(BATCHES))
    result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else 0.0
    yield result
    if arguments.profile:
        yield {"kernels": profile(step)}
    if arguments.losses and peer.startswith("fuser"):
        yield {"losses": losses(name, peer, arguments.toy)}


def profile(step, steps=3):
    """Launches and microseconds in a step, for each kernel. Ours differ by their grids."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(step, steps)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    launches, times = Counter(), Counter()
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            name, details = event["name"][:90], event.get("args", {})
            if name.startswith("fuser_"):
                grid, block = (details.get(key, [0])[0] for key in ("grid", "block"))
                name += f" <<<{grid}, {block}>>> {details.get('registers per thread')} registers"
            launches[name] += 1
            times[name] += event["dur"]
    return [(name, launches[name] / steps, total / steps) for name, total in times.most_common()]


def losses(name, peer, is_toy):
    """Trains two copies of the model, without dropout, on the same few batches."""
    torch.manual_seed(0)
    torch.compiler.reset()
    task = MODELS[name](DEVICE, is_toy, dropout=0.0)
    batches, curves = [task.batch() for _ in range(4)], {}
    for each in ("eager", peer):
        model = copy.deepcopy(task.model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 if is_toy else 2e-5)
        run, curve = prepared(model, each), []
        for step in range(TRAINING_STEPS):
            optimizer.zero_grad()
            loss = task.loss(run, batches[step % len(batches)])
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        curves[each] = curve
    return curves


def in_new_process(name, peer):
    """What the process measured before it ended, however it ended."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {variable: f"{folder}/{variable}" for variable in CACHES}
        path = Path(folder, "result.json")
        command = [sys.executable, *sys.argv, "--one", name, peer, str(path)]
        status = subprocess.run(command, env=os.environ | caches, check=False).returncode
        return (json.loads(path.read_text()) if path.exists() else {}) | {"status": status}


def show(name, peer, result, top):
    if "step_ms" in result:
        print(
            f"{name:8}{peer:14}{result['step_ms']:9.2f}{result['host_ms']:9.2f}"
            f"{result['peak_gib']:10.3f}{result['first_step_s']:15.1f}"
        )
    if result["status"]:
        print(f"{name:8}{peer:14}failed with status {result['status']}")
    if kernels := result.get("kernels"):
        launches, busy = (sum(row[column] for row in kernels) for column in (1, 2))
        made = sum(row[2] for row in kernels if row[0].startswith(("fuser_", "triton_")))
        print(
            f"    {launches:.0f} launches keep the device busy for {busy / 1e3:.2f} of "
            f"{result['step_ms']:.2f} ms; generated kernels take {made / 1e3:.2f} ms"
        )
        for kernel, count, microseconds in kernels[:top]:
            print(f"    {microseconds:9.1f} us {count:4.0f} x {kernel}")
    if curves := result.get("losses"):
        ours, theirs = curves[peer], curves["eager"]
        gap = max(abs(a - b) for a, b in zip(ours, theirs))
        print(
            f"    loss in {len(ours)} steps: {ours[0]:.4f} -> {ours[-1]:.4f}, eager "
            f"{theirs[0]:.4f} -> {theirs[-1]:.4f}; the largest difference is {gap:.4f}"
        )
    sys.stdout.flush()


def compare(results):
    pairs = [(peers.get("fuser", {}), peers.get("inductor", {})) for peers in results.values()]
    if all("step_ms" in result for pair in pairs for result in pair):
        for key in ("step_ms", "peak_gib", "first_step_s"):
            ratios = [ours[key] / theirs[key] for ours, theirs in pairs if theirs[key]]
            if ratios:
                each = ", ".join(f"{ratio:.3f}" for ratio in ratios)
                mean = statistics.geometric_mean(ratios)
                print(f"fuser / inductor, {key}: {each}; geometric mean {mean:.3f}")


def names_from(known):
    def parse(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is none of {', '.join(known)}")
        return text.split(",")

    return parse


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=names_from(MODELS), default="gpt2,llama,resnet")
    parser.add_argument("--peers", type=names_from(PEERS), default="eager,inductor,fuser")
    parser.add_argument("--profile", action="store_true", help="list the kernels by their time")
    parser.add_argument("--top", type=int, default=15, help="how many kernels to list")
    parser.add_argument("--losses", action="store_true", help="train for 50 steps beside eager")
    parser.add_argument("--toy", action="store_true", help="tiny models, which need no GPU")
    parser.add_argument("--json", type=Path, help="write all results to this file")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if DEVICE == "cpu" and not arguments.toy:
        parser.error("there is no GPU; --toy runs tiny models on the simulator")
    if DEVICE == "cpu" and arguments.profile:
        parser.error("--profile needs a GPU")
    if arguments.one:
        name, peer, path = arguments.one
        result = {}
        for part in measure(name, peer, arguments):
            result |= part
            Path(path).write_text(json.dumps(result))
        return 0

    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "torch", torch.__version__)
    print(
        f"{'':22}{'step, ms':>9}{'host, ms':>9}{'peak, GiB':>10}{'first step, s':>15}", flush=True
    )
    results = {name: {} for name in arguments.models}
    for name in arguments.models:
        for peer in arguments.peers:
            results[name][peer] = in_new_process(name, peer)
            show(name, peer, results[name][peer], arguments.top)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    compare(results)
    return int(any(result["status"] for peers in results.values() for result in peers.values()))


if __name__ == "__main__":
    sys.exit(main())
