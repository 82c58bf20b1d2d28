"""The scheduling pages run, and the tutorial ends at the automatic kernels."""

import re

import pytest
import torch
from support.products import needs_wgmma
from tutorial import FUSIONS, PAGE, define, run_page


@pytest.fixture(scope="module")
def page():
    return run_page()


@pytest.mark.slow
def test_shown_ir_is_real(page):
    (shown,) = re.findall(r"```mlir\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert define(page, "row_sum", "threads_along_row").fusion.print_math() == shown


@pytest.mark.parametrize("fusion", ["row_sum", "layer_norm"])
def test_last_step_is_the_automatic_schedule_but_for_its_names(page, fusion):
    shapes, dtype, steps = FUSIONS[fusion]
    inputs = [torch.empty(shape, device="meta", dtype=dtype) for shape in shapes]

    def schedule(step):
        (kernel,) = define(page, fusion, step).explain(inputs).kernels
        return re.sub(r"\br_\w+", "loop", str(kernel.schedule))

    assert "sched.loops" in schedule(None) and schedule(steps[-1]) == schedule(None)


@needs_wgmma
def test_the_last_product_multicasts_through_four_stages_and_stores_by_tma(page):
    shapes, dtype, steps = FUSIONS["product"]
    inputs = [torch.empty(shape, device="meta", dtype=dtype) for shape in shapes]
    (kernel,) = define(page, "product", steps[-1]).explain(inputs).kernels
    schedule = str(kernel.schedule)
    assert ": cluster" in schedule and schedule.count("ring 0 depth 4") == 2
    assert "sched.place %out in shared" in schedule


def test_reference_page_runs():
    text, names = (PAGE.parent / "scheduling.md").read_text(), {}
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, names)
