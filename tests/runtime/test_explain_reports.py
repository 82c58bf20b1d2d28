"""What an explanation says is true, and its page is safe to open."""

import re
from collections import Counter
from html.parser import HTMLParser
from itertools import pairwise

import pytest
import torch
from support import DEVICE, TOY_DEVICE, define, needs_gpu, randn
from workloads import WORKLOADS

import fuser
from fuser.dialects.common.locations import location_at
from fuser.frontend.graph.locations import located_at
from fuser.runtime.common.facade import state_of
from fuser.runtime.compile.nvrtc import compile_source
from fuser.runtime.explain.layout import Box, arrange, assign_rows
from fuser.runtime.explain.timing import time_steps
from fuser.runtime.simulator import record_traffic

BIG = 4096, 4096
BIG_BYTES = 4 * 4096 * 4096


def meta(*shape):
    return torch.empty(shape, device="meta")


def explain(function, *inputs, device_spec=None):
    return define(function, inputs, device_spec).explain(inputs)


def softmax(ops, x):
    e = ops.exp(ops.sub(x, ops.max(x, [1], keepdim=True)))
    return ops.div(e, ops.sum(e, [1], keepdim=True))


def several_segments(ops, x, w):
    y = ops.matmul(softmax(ops, x), ops.permute(w, [1, 0]))
    return ops.div(y, ops.sum(y)), ops.permute(x, [1, 0])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_kernel_facts():
    (kernel,) = explain(softmax, meta(*BIG)).kernels
    names = [op.name for op in kernel.ops if op.name != "broadcast"]
    assert names == ["max", "sub", "exp", "sum", "div"]
    assert kernel.ops[-1].type == "f32[4096, 4096]"
    assert f"__launch_bounds__({kernel.threads}" in kernel.source
    extents = Counter()
    for loop in kernel.loops:
        extents[loop.binding] = extents.get(loop.binding, 1) * loop.extent
    assert (extents["grid"], extents["thread"]) == (kernel.blocks, kernel.threads)
    assert "for row" in kernel.schedule and "sched.load" not in kernel.schedule
    assert kernel.registers == compile_source(kernel.plain_source, 90).registers
    assert kernel.shared_bytes > 0 and kernel.local_bytes == 0
    assert kernel.bytes_moved == kernel.floor_bytes == 2 * BIG_BYTES
    assert (kernel.reasons, kernel.time_us) == (["it writes an output"], None)


def test_shared_plan_is_explained_at_the_sizes_of_the_call():
    fd = define(lambda ops, x: ops.neg(x), [meta(*BIG)])
    first, second = (fd.explain([meta(rows, 4096)]).kernels[0] for rows in (8192, 16384))
    assert first.plain_source is second.plain_source
    assert (second.blocks, second.bytes_moved) == (2 * first.blocks, 2 * first.bytes_moved)
    assert second.ops[0].type == "f32[16384, 4096]"


def test_explanations_compare_by_their_kernels():
    first = explain(lambda ops, x: ops.neg(x), meta(*BIG))
    second = explain(lambda ops, x: ops.neg(x), meta(*BIG))
    assert first == second != explain(softmax, meta(*BIG))
    assert first.kernels[0].source != second.kernels[0].source


def test_hand_schedule_is_explained():
    with fuser.FusionDefinition() as fd:
        total = fd.ops.sum(fd.ops.exp(fd.from_pytorch(x := meta(64, 256))), [1])
        fd.add_output(total)
        total.split(1, 32)
        total.axis(0).parallelize(fuser.ParallelType.grid_x)
        total.axis(-1).parallelize(fuser.ParallelType.block_x)
    explanation = fd.explain([x])
    (kernel,) = explanation.kernels
    assert [op.name for op in kernel.ops] == ["exp", "sum"]
    assert [loop[1:] for loop in kernel.loops] == [(64, "grid"), (32, "thread"), (8, "serial")]
    assert "by hand" in explanation.html()


def test_each_access_has_its_own_width():
    strided = meta(4096, 8192)[:, ::2]
    (kernel,) = explain(lambda ops, a, b: ops.add(a, b), meta(*BIG), strided).kernels
    assert {a.tensor: a.widths for a in kernel.accesses} == {
        "in0": (16,),
        "in1": (4,),
        "out0": (16,),
    }


@pytest.mark.parametrize(
    "function, shape",
    [
        (softmax, (16, 256)),
        (softmax, (2, 1 << 16)),
        (softmax, (16, 1001)),
        (lambda ops, x: ops.sum(x, [0]), (2048, 64)),
        (lambda ops, x: ops.neg(ops.slice(x, [0, 0], [4, 64])), (16, 64)),
        (lambda ops, x: ops.pad(x, [4, 4]), (16, 64)),
    ],
)
@pytest.mark.sweep
def test_bytes_and_widths_are_those_that_the_simulator_counts(function, shape):
    x = torch.randn(shape)
    fd = define(function, [x], TOY_DEVICE)
    with record_traffic() as traffic:
        fd.execute([x])
    accesses = [access for kernel in fd.explain([x]).kernels for access in kernel.accesses]
    for is_write, counted in ((False, traffic.loaded), (True, traffic.stored)):
        own = [access for access in accesses if access.is_write == is_write]
        # Each thread reads a row's result for itself, which a cache serves.
        assert sum(access.bytes_moved for access in own) == pytest.approx(counted.total(), rel=0.03)
        assert {w for access in own for w in access.widths} == {width for _, width in counted}


@pytest.mark.slow
def test_second_read_counts_against_the_floor():
    explanation = explain(softmax, meta(1024, 1 << 22))
    (kernel,) = explanation.kernels
    assert kernel.scheduler == "inner_reread"
    assert 2 * kernel.bytes_moved == 3 * kernel.floor_bytes == 3 * explanation.floor_bytes
    assert "read 2 times" in str(explanation)


@pytest.mark.slow
def test_floor_leaves_out_what_lies_between_steps():
    explanation = explain(several_segments, meta(*BIG), meta(*BIG))
    assert explanation.floor_bytes == 3 * BIG_BYTES
    assert explanation.bytes_moved == pytest.approx(8 * BIG_BYTES, rel=1e-3)
    kinds = Counter(step.kind for step in explanation.steps)
    assert kinds == {"kernel": 4, "library": 1, "alias": 2}
    assert all(step.bytes_moved == 0 for step in explanation.steps if step.kind == "alias")


def through_a_library_call(ops, x):
    total = ops.sum(x, [1])
    return ops.add(total, ops.matmul(total, total))


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda ops, x: ops.div(x, ops.sum(x)), "segment1, .* its result: the rows are too few"),
        (lambda ops, x: ops.sum(x), "spans the grid, so segment0_finish combines"),
        (lambda ops, x: ops.neg(ops.segment_set(ops.exp(x))), "a boundary was asked for"),
        (lambda ops, x: ops.sort(ops.reshape(ops.exp(x), [-1]))[0], "sort0 is a library call"),
        (lambda ops, x: ops.cumsum(ops.reshape(ops.exp(x), [-1]), 0), "segment0 needs a start"),
        (through_a_library_call, r"segment\d, .*: matmul0 must run between them"),
        (
            lambda ops, x: ops.add(x, ops.sum(x, [1])),
            "segment1, which reads its result: a reduction's result is used outside its own row",
        ),
        (
            lambda ops, x: (ops.sum(x, [1]), ops.sum(ops.reshape(x, [3, -1]), [1])),
            "segment1, which reads the same tensor: .*iteration space",
        ),
    ],
)
@pytest.mark.sweep
def test_why_a_segment_ends(function, reason):
    first = explain(function, meta(3 * 1024, 3 * 1024)).kernels[0]
    assert any(re.search(reason, text) for text in first.reasons), first.reasons


def test_empty_output_does_not_shift_the_reasons():
    def function(ops, empty, x):
        return ops.neg(empty), ops.div(x, ops.sum(x))

    first = explain(function, meta(0), meta(*BIG)).kernels[0]
    assert any("segment1, which reads its result" in text for text in first.reasons)


def overwriting(x):
    with fuser.FusionDefinition() as fd:
        t = fd.from_pytorch(x)
        fd.add_output(fd.ops.add(t, fd.ops.rand_like(t)), alias_input=t)
    return fd


def random_states():
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])]


def test_timing_changes_neither_tensors_nor_random_state():
    whole = randn(9, 130)
    x, before, states = whole[1:, 1:], whole.clone(), random_states()
    fd = overwriting(x)
    timings = time_steps(fd._program().prepare([x]), [x])
    text = str(fd.explain([x]))
    assert len(timings) == 2 and all(timing.microseconds > 0 for timing in timings)
    assert "it writes in place" in text and "philox_state0" in text
    assert torch.equal(whole, before) and whole._version == 0
    assert all(map(torch.equal, states, random_states()))


@needs_gpu
def test_times_on_a_gpu():
    explanation = explain(several_segments, randn(*BIG), randn(256, 4096))
    for step in explanation.steps:
        assert (step.time_us is None) == (step.kind == "alias")
    assert 10 < explanation.kernels[0].time_us < explanation.time_us
    assert "GB/s (" in str(explanation) and "share of the time" in explanation.html()


def test_source_costs_no_second_compile(monkeypatch):
    fd = define(softmax, [x := meta(*BIG)])
    fd.explain([x])
    monkeypatch.setattr("fuser.runtime.explain.analysis.Levels", None)
    monkeypatch.setattr("fuser.runtime.explain.analysis.binaries", None)
    assert "__global__" in fd.explain([x]).kernels[0].source


def test_table_has_a_row_for_each_step():
    explanation = explain(several_segments, meta(*BIG), meta(*BIG))
    summary, rows, *details = str(explanation).split("\n\n")
    assert summary.startswith("4 kernels, 2 aliases, 1 library call for sm_90")
    head, *rows = rows.splitlines()
    assert all(word in head for word in ("registers", "shared memory", "bytes moved", "floor"))
    assert [row.split()[0] for row in rows] == [step.name for step in explanation.steps]
    assert all("why it ends" in detail for detail in details) and len(details) == len(rows)


@pytest.mark.slow
def test_page_is_whole_and_needs_no_network(tmp_path):
    explanation = explain(several_segments, meta(*BIG), meta(*BIG))
    text = explanation.html(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == text
    page = Page(text)
    assert not re.search(r"https?:|url\(|@import", text)
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    for level in ("ops.matmul(softmax", "fusion.exp", "sched.loops", "gpu.func", "__global__"):
        assert level in page.text
    bands = {a["data-step"]: a["style"] for _, a in page.tags if a.get("class") == "band tinted"}
    assert len({bands[f"segment{n}"] for n in range(3)} | {bands["matmul0"]}) == 4
    ((name, frame),) = Page(explanation._repr_html_()).tags
    assert (name, frame["srcdoc"]) == ("iframe", text)


def test_text_of_the_user_stays_text(monkeypatch):
    file = '/a/"><img src=x onerror=alert(1)>\x1b[2J\udcff.py'
    line = "y = f(x)  # </pre><script>alert(2)</script> &amp;"
    monkeypatch.setattr("linecache.getline", lambda *place: line)
    with located_at(location_at(file, 3)):
        explanation = explain(softmax, meta(*BIG))
    page = Page(explanation.html().encode().decode())
    names = Counter(name for name, _ in page.tags)
    assert (names["img"], names["script"]) == (0, 1)
    assert line in page.text and '"><img src=x onerror=alert(1)>' in page.text
    assert "\x1b" not in str(explanation)


@pytest.mark.parametrize(
    "function, shape",
    [
        (lambda ops, x: x, (4,)),
        (lambda ops, x: ops.neg(x), (0, 4)),
        (lambda ops, x: ops.neg(x), ()),
        (lambda ops, x: (ops.full([3], 1.0, fuser.DataType.Float), x, x), (4,)),
        (lambda ops, x: ops.topk(x, 2, 0), (4,)),
    ],
)
def test_degenerate_fusions_are_explained(function, shape):
    explanation = explain(function, meta(*shape))
    assert explanation.floor_bytes <= explanation.bytes_moved
    assert "moved" in str(explanation) and "out0" in Page(explanation.html()).text


@pytest.mark.parametrize("stage", ["segment", "schedule", "lower-to-gpu"])
@pytest.mark.sweep
def test_ir_of_any_level_is_explained(stage):
    inputs = WORKLOADS["sum_columns"].make_inputs("meta")
    fd = WORKLOADS["sum_columns"].define(fuser, inputs)
    module = state_of(fd).executor().specialize(inputs)
    for each in fd._options.pipeline.passes(module):
        each.apply(None, module)
        if each.name == stage:
            break
    with fuser.FusionDefinition() as lowered:
        lowered.define_ir(str(module))
    explanation = lowered.explain(inputs)
    assert explanation.bytes_moved == fd.explain(inputs).bytes_moved
    assert "by hand" in str(explanation) and "segment0_finish" in explanation.html()


def test_boxes_do_not_overlap_and_edges_point_down():
    picks, boxes = torch.randint(1000, (60, 2)).tolist(), [Box(40)]
    for pair in picks:
        boxes.append(Box(30 + pair[0] % 50, [boxes[n % len(boxes)] for n in pair]))
    groups = [boxes[:20], boxes[20:45], boxes[45:]]
    assign_rows(groups)
    placed = sorted(arrange(boxes), key=lambda box: (box.row, box.x))
    assert max(box.row for box in groups[0]) < min(box.row for box in groups[1])
    assert all(source.row == box.row - 1 for box in placed for source in box.sources)
    for a, b in pairwise(placed):
        assert a.row < b.row or a.x + a.width / 2 < b.x - b.width / 2
