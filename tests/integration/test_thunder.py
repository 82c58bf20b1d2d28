"""Lightning Thunder, unchanged, with fuser as its nvFuser executor."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import thunder_cases
from support import needs_gpu

pytestmark = [
    needs_gpu,  # without one, Thunder does not look for nvFuser
    pytest.mark.skipif(find_spec("thunder") is None, reason="needs lightning-thunder"),
]


@pytest.mark.parametrize("case", thunder_cases.CASES)
def test_thunder_runs_on_fuser(case):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, thunder_cases.__file__, case]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
