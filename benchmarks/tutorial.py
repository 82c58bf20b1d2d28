"""Times each step of docs/scheduling-tutorial.md beside the automatic kernel.

python benchmarks/tutorial.py
"""

import re
import sys
from pathlib import Path

import torch
from timing import device_seconds

import fuser

PAGE = Path(__file__).parents[1] / "docs/scheduling-tutorial.md"
MARGIN = 1.05
_SLOW_SECONDS = 0.1  # a slower step is timed once

# The inputs' shapes and dtype, and the steps. None is the one without scheduling calls.
FUSIONS = {
    "row_sum": (
        [(16384, 8192)],
        torch.float32,
        [None, "block_per_row", "threads_along_row", "wide_loads"],
    ),
    "layer_norm": (
        [(16384, 4096), (4096,), (4096,)],
        torch.bfloat16,
        [None, "rows_over_threads", "wide_accesses", "row_in_shared_memory", "row_in_registers"],
    ),
    "product": (
        [(8192, 4096), (4096, 4096)],
        torch.bfloat16,
        ["tensor_cores", "tma_loads", "deep_ring", "cluster"],
    ),
}


def run_page():
    """Gives the names that the page's code defines."""
    names = {"print": lambda *text: None}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(block, names)
    return names


def define(page, fusion, step):
    return page[fusion](page[step] if step else lambda *tensors: None)


def seconds_by_hand(fd, inputs, expected):
    with fuser.PythonProfiler() as profiler:
        outputs = fd.manual_execute(inputs)
    torch.testing.assert_close(outputs, expected, rtol=2e-2, atol=2e-2)
    once = profiler.profile.kernel_time_ms / 1e3
    return once if once > _SLOW_SECONDS else device_seconds(lambda: fd.manual_execute(inputs))


def report(page, fusion):
    """Prints the rows of one fusion, and gives the ratio of its last step."""
    shapes, dtype, steps = FUSIONS[fusion]
    inputs = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
    automatic = define(page, fusion, None)
    expected = automatic.execute(inputs)
    times = [seconds_by_hand(define(page, fusion, step), inputs, expected) for step in steps]
    target = device_seconds(lambda: automatic.execute(inputs))
    for step, seconds in zip([*steps, "automatic"], [*times, target]):
        figures = f"{seconds * 1e6:,.1f} | {seconds / target:,.3f}"
        print(f"| `{fusion}` | `{step or 'serial'}` | {figures} |")
    return times[-1] / target


if __name__ == "__main__":
    page = run_page()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Fusion | Step | Microseconds | Times the automatic kernel's |\n|---|---|---|---|")
    ratios = [report(page, fusion) for fusion in FUSIONS]
    sys.exit(0 if max(ratios) <= MARGIN else "a last step is not within 5% of the automatic kernel")
