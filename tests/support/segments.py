"""Checks that each segment of a definition stands alone."""

import torch

from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.program import CallOp, TensorsAttr, callee_of, entry_of
from fuser.dialects.sched.device import DeviceSpec
from fuser.dialects.text import make_context, parse_module, verify
from fuser.passes.pipeline import graph_passes
from fuser.passes.segmentation.standalone import standalone
from fuser.runtime.program import Options, Program
from fuser.runtime.reference import reference


def segmented(fd, inputs):
    module = fd._program().specialize(inputs, fd._options.device_spec or DeviceSpec())
    return _run_graph_passes(module)


def check_segments(fd, inputs, execute=False):
    """Clones, prints and parses each segment, and runs the passes on it again. Takes CPU inputs."""
    module, symbols = segmented(fd, inputs), fd._program().bind(inputs)
    for call in [op for op in entry_of(module).block.ops if isinstance(op, CallOp)]:
        text = str(standalone(module, callee_of(call, call.callee)))
        alone = parse_module(text)
        assert str(alone) == text
        if not execute:
            verify(_run_graph_passes(alone))
            continue
        kinds = entry_of(alone).inputs
        args = [*map(_place(symbols), _operands(module, call, inputs), kinds)]
        args += [symbols[kind.binds.name] for kind in kinds[len(args) :]]
        want = reference.evaluate(alone, args, torch.device("cpu"))
        got = Program(alone, Options(verify_each=True))(args, "cpu")
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)


def _run_graph_passes(module):
    for each in graph_passes():
        each.apply(make_context(), module)
    return module


def _operands(module, call, inputs):
    """The values that the call gets, from a copy of the module that returns them."""
    values = {}
    entry = entry_of(copy := module.clone(values))
    entry.terminator.operands = [values[operand] for operand in call.operands]
    entry.outputs = TensorsAttr(tuple(map(tensor, call.operands)))
    for op in reversed(list(entry.block.ops)[:-1]):
        if not any(result.uses for result in op.results):
            entry.block.erase_op(op)
    return reference.evaluate(copy, inputs, torch.device("cpu"))


def _place(symbols):
    def place(value, kind):
        if kind.passing is not Passing.MEMORY:
            return value.item() if kind.passing is Passing.SCALAR else value
        strides = [stride.evaluate(symbols) for stride in kind.layout]
        offset = kind.offset.evaluate(symbols)
        flat = value.new_zeros(kind.end.evaluate(symbols))
        positions = torch.arange(len(flat)).as_strided(value.shape, strides, offset)
        flat[positions] = value
        return flat.as_strided(value.shape, strides, offset)

    return place
