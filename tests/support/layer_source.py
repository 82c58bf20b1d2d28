"""A generated network, held as lines of Python, and the checks that it must pass."""

import re
import sys
import warnings
from dataclasses import dataclass, replace
from types import ModuleType

import torch

import fuser

PRELUDE = """\
import torch
import torch.nn.functional as F


def distance(scores):
    rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return rows[:, None] - columns


def halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def pairs(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
"""


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_gradient: bool = False
    scale: float = 1.0
    limit: int = 0
    """Of integers."""

    def make(self, device):
        if not self.dtype.is_floating_point:
            return torch.randint(self.limit, self.shape, dtype=self.dtype, device=device)
        values = torch.randn(self.shape, device=device) * self.scale
        return values.to(self.dtype).requires_grad_(self.has_gradient)


@dataclass(frozen=True)
class Line:
    name: str
    text: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def operands(self):
        return re.findall(r"\b[xv]\d+\b", self.text)


@dataclass(frozen=True)
class LayerSource:
    seed: int
    inputs: tuple[Input, ...]
    lines: tuple[Line, ...]
    is_dynamic: bool
    matmul: str
    results: tuple[str, ...] = ()

    def __str__(self):
        notes = (
            f"# {k.name}: {k.dtype}{[*k.shape]}{', with a gradient' * k.has_gradient}"
            for k in self.inputs
        )
        return "\n".join(
            [
                f"# dynamic: {self.is_dynamic}, matmul: {self.matmul}",
                *notes,
                f"def program({', '.join(each.name for each in self.inputs)}):",
                *(f"    {line.name} = {line.text}" for line in self.lines),
                f"    return [{', '.join(self.results)}]",
            ]
        )

    def load(self, is_exact=False):
        # Dynamo may import a function's module by its name.
        sys.modules["generated_layers"] = module = ModuleType("generated_layers")
        text = re.sub(r"torch\.b?float\d+", "torch.float64", str(self)) if is_exact else str(self)
        exec(compile(PRELUDE + text, f"<layers {self.seed}>", "exec"), vars(module))
        return module.program

    def pruned(self):
        needed, lines = set(self.results), []
        for line in reversed(self.lines):
            if line.name in needed:
                lines.insert(0, line)
                needed.update(line.operands)
        inputs = (each for each in self.inputs if each.name in needed)
        return replace(self, inputs=tuple(inputs), lines=tuple(lines))

    def smaller(self):
        """It lacks a result, ends a line earlier, or takes the value of a line as an input."""
        trains = any(each.has_gradient for each in self.inputs)
        for line in reversed(self.lines):
            if line.name in self.results:
                others = tuple(name for name in self.results if name != line.name)
                earlier = (k.name for k in self.lines if k.name in line.operands)
                for results in filter(None, [others, tuple(dict.fromkeys((*others, *earlier)))]):
                    yield replace(self, results=results).pruned()
            else:
                inputs = *self.inputs, Input(line.name, line.shape, line.dtype, trains)
                lines = tuple(each for each in self.lines if each is not line)
                yield replace(self, inputs=inputs, lines=lines).pruned()


def _effects(function, inputs, dtype=None):
    """The results, the inputs after the call, and the gradients."""
    copies = (x.detach().to(dtype if x.is_floating_point() else None, copy=True) for x in inputs)
    inputs = [copy.requires_grad_(x.requires_grad) for copy, x in zip(copies, inputs)]
    results = function(*inputs)
    generator = torch.Generator().manual_seed(0)
    live = [y for y in results if y.requires_grad]
    tangents = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in live]
    torch.autograd.backward(live, tangents)
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
    return [each.detach() for each in (*results, *inputs, *gradients)]


def compare(source, device, backend="fuser"):
    """Raises unless the compiled network is about as close to float64 as eager is."""
    torch.manual_seed(source.seed)
    torch.compiler.reset()
    inputs = [each.make(device) for each in source.inputs]
    exact = _effects(source.load(is_exact=True), inputs, torch.float64)
    eager = _effects(program := source.load(), inputs)
    options = {"strict": True, "simulate": device == "cpu", "matmul": source.matmul}
    compiled = torch.compile(
        program,
        backend=backend,
        dynamic=source.is_dynamic,
        fullgraph=True,
        options=options if backend == "fuser" else None,
    )
    for place, (ours, eagers, true) in enumerate(zip(_effects(compiled, inputs), eager, exact)):
        assert (ours.shape, ours.dtype) == (eagers.shape, eagers.dtype), place
        is_finite = eagers.isfinite() & true.isfinite()
        error, allowed, size = (
            x.double()[is_finite].norm() for x in (ours - true, eagers - true, true)
        )
        # A gradient that cancels to nothing still has the rounding errors of its terms.
        floor = max(2 * torch.finfo(source.lines[0].dtype).eps, 1e-5) * (size + true.numel() ** 0.5)
        assert error <= 3 * allowed + floor, (
            f"value {place}: {error:.3g}; eager {allowed:.3g}; of {size:.3g}"
        )


def preview(source):
    """Raises unless the network compiles for an H100, down to machine code. Gives its kernels."""
    torch.compiler.reset()
    inputs = [each.make("meta") for each in source.inputs]
    for x in inputs[:1] if source.is_dynamic else ():
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.ndim - 1)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fuser")
        report = fuser.report(source.load(), *inputs)
    kernels = [kernel for graph in report.graphs for kernel in graph.explanation.kernels]
    assert all(kernel.registers for kernel in kernels)  # Reading them runs NVRTC.
    return kernels
