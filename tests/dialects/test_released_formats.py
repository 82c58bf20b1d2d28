"""What a release stored opens in every later one. The fixtures are never regenerated."""

from pathlib import Path

import pytest
import torch
from support import randn

import fuser
from fuser.dialects.text import parse_module

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODULES = (FIXTURES / "modules-v1.mlir").read_text().split("// -----")


@pytest.mark.parametrize("number", range(len(MODULES)))
def test_ir_of_version_1_keeps_all_its_ops(number):
    text = MODULES[number]
    printed = str(parse_module(text, "modules-v1.mlir"))
    assert printed.count("fusion.") == text.count("fusion.")


def test_a_hand_schedule_of_version_1_still_runs():
    fd, x = fuser.load(FIXTURES / "hand-scheduled-v1.fuser"), randn(5, 70)
    torch.testing.assert_close(fd.execute([x])[0], x.sum(1))
    (kernel,) = fd.explain([x]).kernels
    assert (kernel.scheduler, kernel.blocks, kernel.threads) == ("user", 5, 32)


def test_shardings_of_version_1_still_hold():
    fd = fuser.load(FIXTURES / "sharded-v1.fuser")
    steps = fd.explain([torch.empty(3, 4), torch.empty(4, 4)]).steps
    assert [step.name for step in steps] == ["linear0", "all_reduce0"]
