"""Four copies of a random graph in one definition, so that its kernels are batched."""

from itertools import count

import pytest
import torch
from fuzz_graphs import expected
from support import DEVICE, TOY_DEVICE, checked, slow_except
from support.graph_generator import INEXACT_STEPS, generate
from support.graph_ops import DATA_TYPES, OnFuser

import fuser

MAX_NODES = 12


def small_graph(seed):
    graphs = (generate(100 * seed + number) for number in count())
    return next(graph for graph in graphs if len(graph.nodes) <= MAX_NODES)


def define(graph, copies, is_static):
    def declare(node, x):
        shape = list(x.shape) if is_static else node.declared
        return fd.define_tensor(shape, node.contiguous, DATA_TYPES[node.dtype])

    with fuser.FusionDefinition() as fd:
        for handles in [[*map(declare, graph.inputs.values(), inputs)] for inputs in copies]:
            values = graph.apply(OnFuser(fd), handles)
            for target, value in graph.updates.items():
                fd.add_output(values[value], values[target])
            for value in graph.outputs:
                fd.add_output(values[value])
    return fd


@pytest.mark.parametrize("seed", slow_except(range(24), [1, 2]))
@pytest.mark.sweep
def test_each_copy_matches_torch(seed):
    """In every third case, two of the copies have other sizes, and the sizes may be symbolic."""
    graph, runs = small_graph(seed), [0, 0, 0, 0] if seed % 3 else [0, 1, 0, 1]
    storages, copies = zip(*(graph.tensors(run, DEVICE) for run in runs))
    fd = checked(define(graph, copies, is_static=seed % 6), TOY_DEVICE if seed % 4 else None)
    outputs = iter(fd.execute([x for inputs in copies for x in inputs], device=DEVICE))
    for run, own_storages in zip(runs, storages):
        want_outputs, want_storages = expected(graph, run)
        for value, want in zip(graph.outputs, want_outputs):
            error = 1e-4 * (getattr(graph.nodes[value], "name", None) in INEXACT_STEPS)
            got = next(outputs).cpu()
            torch.testing.assert_close(got, want, rtol=error, atol=error, equal_nan=True)
        got = [storage.cpu() for storage in own_storages]
        torch.testing.assert_close(got, want_storages, rtol=0, atol=0, equal_nan=True)
