"""Autotunes the graph of a model, one distinct segment at a time.

Whole calls will not do here. One kernel's gain would drown in a model's time, and each trial would
repeat the graph's collectives and other effects. So each segment is timed alone, on random data.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.fusion.program import CallOp, entry_of
from fuser.dialects.sched.body import SubscriptOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.segmentation.standalone import Extractor
from fuser.runtime.autotune.draft import Draft
from fuser.runtime.autotune.search import autotune
from fuser.runtime.cache.tunings import Edits, by_kernel
from fuser.runtime.common.diagnostics import log, traced
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.common.random_inputs import random_input
from fuser.runtime.common.torch_types import Input
from fuser.runtime.compile.compiler import Options, Refusal
from fuser.runtime.program import Program
from fuser.runtime.reference.input_copies import keeping_random_state


def autotune_graph(program: Program, inputs: Sequence[Input], device: torch.device) -> None:
    """Does nothing if these sizes have been tuned, in any process. Meta tensors will do."""
    if program.winner(inputs, device) is not None:
        return
    module = program.segment(program.specialize_call(inputs, device, is_tuned=False))
    edits: Edits = ()
    for name, (first, *others) in _calls_by_segment(module).items():
        if _takes_indices(first, program.options):
            continue
        try:
            with traced(f"autotuning {name}"):
                winner = _winner(first, program.options, device)
        except torch.OutOfMemoryError:
            log.warning("autotuning leaves out %s, for which the GPU has too little memory", name)
            continue
        finally:
            gc.collect(1)  # The collector is paused while a graph compiles, and IR has cycles.
        if winner and all(_takes(winner, other, program.options) for other in others):
            edits += tuple(replace(edit, follows_segmenting=True) for edit in winner)
    program.adopt(inputs, device, edits)


def _calls_by_segment(module: ModuleOp) -> dict[str, list[ModuleOp]]:
    """Each distinct call as a module. Calls of one segment may differ in what they overwrite."""
    calls: dict[str, dict[Hashable, ModuleOp]] = defaultdict(dict)
    with working_on_ir():
        extractor = Extractor(module, Facts(module))
        for op in (op for op in entry_of(module).block.ops if isinstance(op, CallOp)):
            known = calls[op.callee.root_reference.data]
            if (key := (*op.properties.items(), op.operand_types, op.result_types)) not in known:
                known[key] = extractor.extract(op)
    return {name: [*each.values()] for name, each in calls.items()}


def _takes_indices(module: ModuleOp, options: Options) -> bool:
    """Random data could make an index that is out of range, which is fatal on a GPU."""
    with working_on_ir():
        draft = Draft(module.clone(), options)
        return any(isinstance(op, SubscriptOp) for op in draft.module.walk())


def _winner(module: ModuleOp, options: Options, device: torch.device) -> Edits:
    """It is kept by itself too, so that a run which was interrupted goes on where it stopped."""
    with working_on_ir():
        sizes = Facts(module).hints
    program = Program(module, options)
    with keeping_random_state(device):
        inputs = [random_input(declared, sizes, device) for declared in program.inputs]
    if program.winner(inputs, device) is None:
        autotune(program, inputs, device=device, progress=False)
    return program.winner(inputs, device) or ()


def _takes(edits: Edits, module: ModuleOp, options: Options) -> bool:
    try:
        Draft(module, options).plan(by_kernel(edits))
    except Refusal:
        return False
    return True
