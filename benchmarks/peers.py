"""The compilers that are timed. Each makes a call that runs a workload on given inputs."""

import importlib.util

import torch
from workloads import as_list

import fuser


def _definition(api):
    def prepare(workload, inputs):
        fd = workload.define(api, inputs)
        return lambda: fd.execute(inputs)

    return prepare


def _eager(workload, inputs):
    return lambda: as_list(workload.eager(*inputs))


def _inductor(workload, inputs):
    torch.compiler.reset()
    compiled = torch.compile(workload.eager, dynamic=False)
    return lambda: as_list(compiled(*inputs))


PEERS = {"fuser": _definition(fuser), "eager": _eager, "inductor": _inductor}
if importlib.util.find_spec("nvfuser_direct"):
    PEERS["nvfuser"] = _definition(importlib.import_module("nvfuser_direct"))
