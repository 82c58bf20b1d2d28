"""Compares random graphs with torch. Prints each failure, shrunk, and then a summary.

python tests/fuzz_graphs.py --first 0 --count 5000 --jobs 16 --device cpu
"""

import signal
import sys
import time
import traceback
from dataclasses import replace
from functools import partial

import torch
from support import DEVICE, TOY_DEVICE
from support.graph_generator import INEXACT_STEPS, RUNS, Step, generate
from support.graph_ops import DATA_TYPES, OnFuser, OnTorch
from support.seeds import map_seeds, seed_parser
from support.segments import check_segments

import fuser

MAX_GRAPH_SECONDS = 20
MAX_SHRINK_SECONDS = 40


def define(graph):
    with fuser.FusionDefinition() as fd:
        inputs = [
            fd.define_tensor(node.declared, node.contiguous, DATA_TYPES[node.dtype])
            for node in graph.inputs.values()
        ]
        values = graph.apply(OnFuser(fd), inputs)
        for target, value in graph.updates.items():
            fd.add_output(values[value], values[target])
        for value in graph.outputs:
            fd.add_output(values[value])
    return fd


def expected(graph, run):
    """The outputs, and the storages after the updates. Every step reads the old inputs, and an
    updated input is returned with its new values."""
    storages, inputs = graph.tensors(run, "cpu")
    values = graph.apply(OnTorch(), inputs)
    outputs = [values[n] if n in graph.updates else values[n].clone() for n in graph.outputs]
    for target, new in [(target, values[value].clone()) for target, value in graph.updates.items()]:
        values[target].copy_(new)
    return outputs, storages


def check(graph, seed, device=DEVICE, quick=False):
    """The seed also picks the device, and which graphs get the checks that take longest.

    With `quick`, one graph in three runs a second time, and one in three has its segments checked.
    """
    fd = define(graph)
    fd._options = replace(
        fd._options,
        device_spec=TOY_DEVICE if seed % 2 else None,
        index_bits=None if seed % 7 else 64,
        verify_each=seed % 11 == 0,
    )
    for run in RUNS[: 1 if quick and seed % 3 != 1 else None]:
        storages, inputs = graph.tensors(run, device)
        want_outputs, want_storages = expected(graph, run)
        outputs = fd.execute(inputs, device=device)
        for value, got, want in zip(graph.outputs, outputs, want_outputs, strict=True):
            is_exact = getattr(graph.nodes[value], "name", None) not in INEXACT_STEPS
            _compare(got, want, 0 if is_exact else 1e-4, f"run {run}, v{value}")
        for number, (got, want) in enumerate(zip(storages, want_storages)):
            _compare(got, want, 0, f"run {run}, storage {number}")
    if not quick or seed % 3 == 0:
        check_segments(fd, graph.tensors(seed // 2 % 2, "cpu")[1], execute=seed % 9 == 0)


def _compare(got, want, tolerance, what):
    torch.testing.assert_close(
        got.cpu(), want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=f"{what}: {{}}".format
    )


def failure(graph, seed, device, quick=False):
    """The exception that checking the graph raises, if any."""
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_GRAPH_SECONDS)
    try:
        check(graph, seed, device, quick)
    except Exception as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return None


def _give_up(number, frame):
    raise TimeoutError(f"still in {frame.f_code.co_qualname} after {MAX_GRAPH_SECONDS} CPU seconds")


def pruned(graph, outputs, updates):
    """The part of the graph that these outputs and updates need."""
    needed = {*outputs, *updates, *updates.values()}
    for number, node in reversed(graph.nodes.items()):
        if number in needed and isinstance(node, Step):
            needed.update(node.operands)
    nodes = {number: node for number, node in graph.nodes.items() if number in needed}
    return replace(graph, nodes=nodes, outputs=outputs, updates=updates)


def smaller_graphs(graph):
    steps = {number: node for number, node in graph.nodes.items() if isinstance(node, Step)}
    if graph.updates and graph.outputs:
        yield pruned(graph, graph.outputs, {})
    for number in steps:
        if graph.outputs != [number]:
            yield pruned(graph, [number], {})
    for position in range(len(graph.outputs) if len(graph.outputs) + len(graph.updates) > 1 else 0):
        yield pruned(graph, graph.outputs[:position] + graph.outputs[position + 1 :], graph.updates)
    for skipped, step in steps.items():
        nodes = dict(graph.nodes)
        for number, user in steps.items():
            operands = tuple(step.operands[0] if v == skipped else v for v in user.operands)
            nodes[number] = replace(user, operands=operands)
        if nodes != graph.nodes:
            yield pruned(replace(graph, nodes=nodes), graph.outputs, graph.updates)


def shrink(graph, error, seed, device):
    """A smaller graph that torch accepts, and that fails at the same line."""
    deadline = time.process_time() + MAX_SHRINK_SECONDS
    candidates = smaller_graphs(graph)
    while (candidate := next(candidates, None)) and time.process_time() < deadline:
        other = failure(candidate, seed, device)
        if other and _origin(other) == _origin(error) and _is_valid(candidate):
            graph, error, candidates = candidate, other, smaller_graphs(candidate)
    return graph, error


def _origin(error):
    error = error.__cause__ or error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), frame.filename, frame.lineno


def _is_valid(graph):
    try:
        return all(expected(graph, run) for run in RUNS)
    except (RuntimeError, IndexError):
        return False


def report(seed, device, shrinks, quick):
    """What went wrong with a seed, if anything."""
    graph = generate(seed)
    if not (error := failure(graph, seed, device, quick)):
        return None
    if not shrinks:
        _, file, line = _origin(error)
        return f"seed {seed}: {file}:{line}: {error!r:.300}"
    graph, error = shrink(graph, error, seed, device)
    return f"seed {seed}:\n{graph}\n{''.join(traceback.format_exception(error, limit=-4))}"


def main():
    parser = seed_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer second runs and round trips")
    args = parser.parse_args()
    start, failures = time.monotonic(), 0
    each = partial(report, device=args.device, shrinks=args.shrink, quick=args.quick)
    for done, (_, text) in enumerate(map_seeds(each, args), 1):
        if text:
            failures += 1
            print(text, flush=True)
        if done % 250 == 0 and done < args.count:
            print(f"{done} done, {failures} failed, {time.monotonic() - start:.0f} s", flush=True)
    print(f"{failures} of {args.count} graphs failed, in {time.monotonic() - start:.0f} s")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
