"""A generated torch program, held as lines of Python."""

import sys
from dataclasses import dataclass, replace
from types import ModuleType

import torch

from support.program_effects import (
    assert_same,
    assert_same_gradients,
    gradients_after_write,
    observe,
)

_TEMPLATE = """\
import torch

CALLS = {calls}
DYNAMIC = {is_dynamic}


def make_inputs(m, n, is_shared, device):
    generator, leaves = torch.Generator().manual_seed({seed}), []

    def numbers(*shape, dtype=torch.float32, grad=False):
        values = torch.randint(-3, 4, shape, generator=generator).to(device, dtype)
        if grad:
            leaves.append(values.requires_grad_())
        return values

    index = torch.randperm(min(m, n), generator=generator)[:2].to(device)
{setup}
    return [{parameters}], leaves


def program({parameters}):
{body}
    return [{results}]
"""
_MAIN = """

if __name__ == "__main__":  # run with PYTHONPATH=tests
    from support.program_source import compare

    compare(globals(), {device!r})
"""


@dataclass(frozen=True)
class ProgramSource:
    seed: int
    calls: tuple[tuple[int, int, bool], ...]
    """For each call: the sizes `m` and `n`, and whether the overlapping inputs do overlap."""
    is_dynamic: bool
    setup: tuple[str, ...]
    inputs: tuple[str, ...]
    body: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    def __str__(self):
        return _TEMPLATE.format(
            seed=self.seed,
            calls=list(self.calls),
            is_dynamic=self.is_dynamic,
            setup="\n".join(f"    {line}" for line in self.setup),
            parameters=", ".join([*self.inputs, "index"]),
            body="\n".join(f"    {line}" for line in self.body),
            results=", ".join(self.results),
        )

    def script(self, device):
        return f"{self}{_MAIN.format(device=device)}"

    def load(self):
        """The names that the source defines."""
        # Dynamo may import a function's module by its name.
        sys.modules["generated_program"] = module = ModuleType("generated_program")
        names = vars(module)
        exec(compile(str(self), f"<program {self.seed}>", "exec"), names)
        return names

    def smaller(self):
        """The programs that lack one statement or one result. Some of them are invalid."""
        for field in ("results", "body"):
            lines = getattr(self, field)
            for i in reversed(range(len(lines))):
                yield replace(self, **{field: lines[:i] + lines[i + 1 :]})


def effects(names, function, device):
    """What each call of a loaded program does, when `function` stands for the program."""
    return [observe(function, *names["make_inputs"](*call, device)) for call in names["CALLS"]]


def _compiled(names, device, backend):
    options = {"strict": True, "simulate": device == "cpu"} if backend == "fuser" else None
    torch.compiler.reset()
    return torch.compile(
        names["program"], backend=backend, dynamic=names["DYNAMIC"], fullgraph=True, options=options
    )


def compare(names, device, backend="fuser", reference=None):
    """Raises unless a loaded program does the same when compiled as in eager mode, or as with the
    backend `reference`."""
    function = _compiled(names, device, reference) if reference else names["program"]
    expected = effects(names, function, device)
    compiled = _compiled(names, device, backend)
    for ours, eagers in zip(effects(names, compiled, device), expected):
        assert_same(ours, eagers)

    last = expected[-1]
    for place in range(len(last.layouts) if last.gradients else 0):
        inputs, leaves = names["make_inputs"](*names["CALLS"][-1], device)
        if gradients := gradients_after_write(compiled, inputs, leaves, place):
            assert_same_gradients(gradients, last.gradients)
