"""Times what the host does for torch programs: queueing a step, and starting with warm caches.

python benchmarks/clock.py host qwen3 bert
python benchmarks/clock.py start qwen3

A host's speed drifts by more than the peers differ. So each sample has the machine to itself,
and the peers take turns. The programs and the peers are those of race.py.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import torch
from programs import PROGRAMS
from race import PEERS, build, compiler_of, host_seconds, use_caches

_case = None  # that of a worker


def compile_program(name, peer):
    global _case
    _case = build(name, peer, is_tiny=False)
    for _ in range(3):
        _case.step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def time_host():
    seconds = host_seconds(_case.step)
    torch.cuda.synchronize()
    return seconds


def run_in_eager(name):
    """Loads what every peer needs: the model's code, CUDA and torch's libraries."""
    build(name, "eager", is_tiny=False).step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def time_start(name, peer):
    """The seconds in `torch.compile`, which imports the backend, and in the first step."""
    compiling = []

    def timed_compiler(function):
        start = time.perf_counter()
        compiled = compiler_of(peer)(function)
        compiling.append(time.perf_counter() - start)
        return compiled

    program = PROGRAMS[name]
    case = program.build(timed_compiler, *program.full)
    start = time.perf_counter()
    case.step()
    torch.cuda.synchronize()
    return sum(compiling), time.perf_counter() - start


def new_process():
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=warnings.simplefilter, initargs=("ignore",))


def wait_for_all(jobs):
    for job in list(jobs):
        job.result()


def compiled_side_by_side(names, peers):
    processes = {pair: new_process() for pair in product(names, peers)}
    wait_for_all(process.submit(compile_program, *pair) for pair, process in processes.items())
    return processes


def host_times(names, peers, turns):
    processes, samples = compiled_side_by_side(names, peers), defaultdict(list)
    for name, _, peer in product(names, range(turns), peers):
        seconds = processes[name, peer].submit(time_host).result()
        samples[name, "host ms", peer].append(1e3 * seconds)
    return samples


def start_times(names, peers, turns):
    for process in compiled_side_by_side(names, peers).values():
        process.shutdown()
    samples = defaultdict(list)
    for name in names:
        processes = [(peer, new_process()) for _, peer in product(range(turns), peers)]
        wait_for_all(process.submit(run_in_eager, name) for _, process in processes)
        for peer, process in processes:
            compiling, stepping = process.submit(time_start, name, peer).result()
            process.shutdown()
            samples[name, "first step s", peer].append(stepping)
            samples[name, "with imports s", peer].append(compiling + stepping)
    return samples


def print_table(samples, baseline):
    print(f"{'program':16}{'measure':16}{'peer':18}   median    least     most  % of {baseline}")
    for (name, measure, peer), values in sorted(samples.items()):
        median = statistics.median(values)
        share = 100 * median / statistics.median(samples[name, measure, baseline])
        cells = "".join(f"{each:9.2f}" for each in (median, min(values), max(values)))
        print(f"{name:16}{measure:16}{peer:18}{cells}{share:6.0f}")


MEASURES = {"host": host_times, "start": start_times}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("names", nargs="+", choices=PROGRAMS, metavar="NAME")
    parser.add_argument("--peers", default="inductor,fuser", help=", ".join(PEERS))
    parser.add_argument("--turns", type=int, default=7, help="samples of each peer")
    args = parser.parse_args()

    peers = args.peers.split(",")
    if unknown := set(peers) - set(PEERS):
        parser.error(f"there is no peer called {', '.join(sorted(unknown))}")
    if args.turns < 1:
        parser.error("--turns must be at least 1")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    with tempfile.TemporaryDirectory() as empty:
        use_caches(empty)
        print_table(MEASURES[args.measure](args.names, peers, args.turns), peers[0])


if __name__ == "__main__":
    main()
