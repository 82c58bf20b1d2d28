"""Small programs and helpers for the tests of the runtime."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import torch

from fuser import DataType
from fuser.dialects.text import parse_module
from fuser.runtime.common.counters import stats
from fuser.runtime.program import Options, Program

TESTS = Path(__file__).parents[1]


def program_of(fd, **options):
    """The runtime's own object for a definition."""
    return Program(parse_module(fd._program().text), Options(**options))


@contextmanager
def counting():
    """After the block, holds how much each of the counters grew in it."""
    before, grown = stats(), SimpleNamespace()
    yield grown
    after = stats()
    for field in fields(after):
        setattr(grown, field.name, getattr(after, field.name) - getattr(before, field.name))


def start_python(code, *args, **environment):
    """A new process that can import the test modules."""
    paths = [TESTS, TESTS.parent / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | environment
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def run_python(code, *args, **environment):
    process = start_python(code, *args, **environment)
    output, _ = process.communicate(timeout=200)
    assert process.returncode == 0
    return output


def centered(ops, x):
    """One kernel."""
    mean = ops.div(ops.sum(x, [1]), x.size(1))
    return ops.sub(x, ops.broadcast_in_dim(mean, x.shape(), [0]))


def check_centered(outputs, x):
    torch.testing.assert_close(outputs[0], x - x.mean(1, keepdim=True), atol=1e-4, rtol=1e-4)


def linear_plus(ops, x, weight, residual):
    """A library call, and then a kernel."""
    return ops.cast(ops.add(ops.linear(x, weight), residual), DataType.BFloat16)
