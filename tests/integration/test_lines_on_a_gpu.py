"""A failed assertion ends a process's use of the GPU, so it gets a process of its own."""

import subprocess
import sys

from support import needs_gpu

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
    (script := tmp_path / "model.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode != 0
    assert f"{script}:5: gather: " in result.stdout + result.stderr
