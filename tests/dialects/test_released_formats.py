"""What a release stored opens in every later one. The fixtures are never regenerated."""

from pathlib import Path

import pytest
import torch
from support import randn

import fuser
from fuser.dialects.fusion import Fusion
from fuser.dialects.fusion.ops import ElementwiseOp
from fuser.dialects.text import parse_module

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODULES = [
    text
    for path in sorted(FIXTURES.glob("*-v1.mlir"))
    for text in path.read_text().split("// -----")
]


@pytest.mark.parametrize("number", range(len(MODULES)))
def test_ir_of_version_1_keeps_all_its_ops(number):
    text = MODULES[number]
    printed = str(parse_module(text))
    assert printed.count("fusion.") == text.count("fusion.")


def test_each_op_is_in_a_fixture():
    """Elementwise ops all have one syntax."""
    stored = {op.name for text in MODULES for op in parse_module(text).walk()}
    assert {op.name for op in Fusion.operations if not issubclass(op, ElementwiseOp)} <= stored


def test_a_hand_schedule_of_version_1_still_runs():
    fd, x = fuser.load(FIXTURES / "hand-scheduled-v1.fuser"), randn(5, 70)
    torch.testing.assert_close(fd.execute([x])[0], x.sum(1))
    (kernel,) = fd.explain([x]).kernels
    assert (kernel.scheduler, kernel.blocks, kernel.threads) == ("user", 5, 32)


def test_a_hand_scheduled_product_of_version_1_keeps_its_tma():
    fd = fuser.load(FIXTURES / "hand-scheduled-product-v1.fuser")
    (kernel,) = fd.explain([torch.empty(rows, 72).bfloat16() for rows in (40, 56)]).kernels
    assert (kernel.scheduler, kernel.threads) == ("user", 384)
    assert "wgmma" in kernel.source


def test_shardings_of_version_1_still_hold():
    fd = fuser.load(FIXTURES / "sharded-v1.fuser")
    steps = fd.explain([torch.empty(3, 4), torch.empty(4, 4)]).steps
    assert [step.name for step in steps] == ["linear0", "all_reduce0"]
