"""The user's lines, through torch.compile and into a device-side assertion."""

import subprocess
import sys

import torch
from support import needs_gpu, randn

from fuser.runtime.program import _programs

SCRIPT = """\
import torch, fuser
x, index = torch.randn(9, device="cuda"), torch.tensor([1, 9], device="cuda")
with fuser.FusionDefinition() as fd:
    handles = fd.from_pytorch(x), fd.from_pytorch(index)
    fd.add_output(fd.ops.gather(*handles, 0))
fd.execute([x, index])
torch.cuda.synchronize()
"""


@needs_gpu
def test_bad_index_names_its_line(tmp_path):
    """The assertion ends a process's use of the GPU, so it gets a process of its own."""
    (script := tmp_path / "model.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode != 0
    assert f"{script}:5: gather: " in result.stdout + result.stderr


def model(x):
    y = torch.nn.functional.gelu(x)
    return y.sum(1)


def test_compiled_model_keeps_its_lines():
    earlier = set(_programs)
    compiled = torch.compile(model, backend="fuser", options={"simulate": True})
    compiled(randn(64, 256))
    (program,) = (each for each in set(_programs) - earlier if each.plans)
    places = program.lines.places_in(program.plans[0].kernels[0]).values()
    first = model.__code__.co_firstlineno
    assert {where[:2] for where in places if where} == {
        (__file__, first + 1),
        (__file__, first + 2),
    }
