"""The user's lines reach errors and the CUDA, and equal definitions still share their kernels."""

import re
import sys
from pathlib import Path

import pytest
import torch
from cuda.bindings import nvrtc
from support import DEVICE, TOY_DEVICE, define, randn
from workloads import WORKLOADS
from xdsl.utils.exceptions import PassFailedException

import fuser
from fuser.dialects.common.locations import NO_ORIGIN, Place, location_at, origin
from fuser.dialects.sched.kernel import kernels_of
from fuser.dialects.sched.schedule import ScheduleOp
from fuser.frontend.graph.locations import from_stack_trace, located_at
from fuser.passes.pipeline import graph_passes, kernel_passes
from fuser.runtime.compile.compiler import run_passes
from fuser.runtime.compile.nvrtc import compile_source
from fuser.runtime.program import clear_caches

SOFTMAX = """\
def function(ops, x):
    top = ops.max(x, [1], keepdim=True)
    shifted = ops.sub(x, top)
    e = ops.exp(shifted)
    total = ops.sum(e, [1], keepdim=True)
    return ops.div(e, total)
"""
TWO_GATHERS = """\
def function(ops, x, i, j):
    a = ops.gather(x, i, 0)
    b = ops.gather(x, j, 0)
    return ops.add(a, b)
"""
RESHAPE = """\
def function(ops, x):
    y = ops.neg(x)
    return ops.reshape(y, [4, 5])
"""


def written_in(file, text, blank_lines=0):
    namespace = {}
    exec(compile("\n" * blank_lines + text, file, "exec"), namespace)
    return namespace["function"]


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}: "


def statements(source):
    """Each line of a kernel, with the file and the line that a C++ compiler takes it for."""
    file, line, found = None, 0, []
    for text in source.splitlines():
        if mark := re.fullmatch(r'#line (\d+)(?: "(.*)")?', text):
            file, line = mark[2] or file, int(mark[1])
        elif file:
            found.append((file, line, text))
            line += 1
    return found


def lines_with(word, source):
    return {(file, line) for file, line, text in statements(source) if word in text}


def running_kernels(fd, inputs):
    return fd._program().prepare(inputs).plan.kernels


def test_each_statement_is_marked_with_its_op():
    x = randn(8, 256)
    (kernel,) = define(written_in("/a/model.py", SOFTMAX), [x]).explain([x]).kernels
    assert lines_with("maximum(", kernel.source) == {("/a/model.py", 2)}
    assert lines_with("expf(", kernel.source) == {("/a/model.py", 4)}
    assert lines_with("__shfl", kernel.source) == {("/a/model.py", 2), ("/a/model.py", 5)}
    assert lines_with("store_vector", kernel.source) == {("/a/model.py", 6)}
    assert "#line" not in kernel.plain_source


def test_line_table_holds_only_lines_of_ops():
    x = randn(8, 256)
    (kernel,) = define(written_in("/a/model.py", SOFTMAX, 100), [x]).explain([x]).kernels
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 3, [b"-arch=compute_90", b"-lineinfo", b"-std=c++17"])
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    number = re.search(r'\.file\s+(\d+) "/a/model.py"', ptx.decode())[1]
    lines = set(map(int, re.findall(rf"\.loc\s+{number} (\d+)", ptx.decode())))
    assert lines - {0} == {102, 103, 104, 105, 106}  # 0 is code that belongs to no line


def test_equal_definitions_share_a_plan_and_show_their_own_lines():
    x = randn(8, 192)
    clear_caches()
    first = define(written_in("/a/first.py", SOFTMAX), [x])
    second = define(written_in("/b/second.py", SOFTMAX, 40), [x])
    first.execute([x])
    before = fuser.stats()
    second.execute([x])
    source = second.explain([x]).kernels[0].source
    after = fuser.stats()
    assert (after.compiles, after.kernel_compiles) == (before.compiles, before.kernel_compiles)
    assert lines_with("expf(", source) == {("/b/second.py", 44)}
    assert "first.py" not in source + running_kernels(second, [x])[0].unit


def test_plan_from_the_disk_gets_the_lines_of_its_reader(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_MB", "10")
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("fuser.runtime.cache.plan_cache.sources_are_unchanged", lambda: True)
    x, sources = randn(8, 320), []
    for file in ("/a/first.py", "/a/second.py"):
        clear_caches()
        hits = fuser.stats().disk_hits
        sources.append(define(written_in(file, SOFTMAX), [x]).explain([x]).kernels[0].source)
    assert fuser.stats().disk_hits == hits + 1
    places = [[(file, line) for file, line, _ in statements(source)] for source in sources]
    assert places[1] == [("/a/second.py", line) for _, line in places[0]]


@pytest.mark.parametrize("variable", ["FUSER_LINEINFO", "NV_COMPUTE_PROFILER_PERFWORKS_DIR"])
def test_profiled_binaries_have_line_tables(monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    x = randn(8, 64)
    for file in ("first_1.py", "second_2.py"):
        fd = define(written_in(f"/a/{file}", SOFTMAX), [x])
        torch.testing.assert_close(fd.execute([x])[0], x.softmax(1))
        (binary,) = fd._program().prepare([x]).executable.binaries().values()
        assert b".debug_line" in binary.cubin and file.encode() in binary.cubin


def test_option_of_nvfuser_asks_for_line_tables():
    fd = define(written_in("/a/model.py", SOFTMAX), [x := randn(8, 64)])
    fd.execute([x])
    assert "#line" not in running_kernels(fd, [x])[0].unit
    fd.execute([x], _enable_options=["kernel_lineinfo"])
    assert lines_with("expf(", running_kernels(fd, [x])[0].unit) == {("/a/model.py", 4)}


@pytest.mark.parametrize(
    "file",
    ['/a"b\\.py', "/é中/??/ */.py\\", "/a\n#error b\r\udcff.py", '/extern "C" __global__ v1.py'],
)
def test_odd_file_names_compile(monkeypatch, file):
    monkeypatch.setenv("FUSER_LINEINFO", "1")
    inputs = [randn(9), *torch.zeros(2, 4, dtype=torch.long, device=DEVICE)]
    (kernel,) = running_kernels(define(written_in(file, TWO_GATHERS), inputs), inputs)
    assert len({name for name, _, _ in statements(kernel.unit)}) == 1
    assert compile_source(kernel.unit, 90).registers


def test_bad_reshape_names_its_line():
    good, bad = randn(20), randn(21)
    for file, blank_lines in (("/a/first.py", 0), ("/a/second.py", 7)):
        fd = define(written_in(file, RESHAPE, blank_lines), [good])
        fd.execute([good])
        with pytest.raises(RuntimeError, match=rf"^{file}:{blank_lines + 3}: reshape: "):
            fd.execute([bad])


def test_clone_keeps_the_lines():
    copy = fuser.FusionDefinition()
    fuser.clone(define(written_in("/a/first.py", RESHAPE), [randn(20)]), copy)
    with pytest.raises(RuntimeError, match=r"^/a/first.py:3: reshape: "):
        copy.execute([randn(21)])


def test_check_made_by_the_front_end_names_its_line():
    with fuser.FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        where = next_line()
        fd.add_output(fd.ops.matmul(a, b))
    with pytest.raises(RuntimeError, match=f"^{re.escape(where)}matmul: "):
        fd.execute([randn(2, 3), randn(4, 5)])


def test_bad_index_names_its_line():
    """On the simulator, since a failed assertion would end the process's use of the GPU."""
    x, good, bad = torch.randn(9), torch.tensor([1, 2]), torch.tensor([1, 9])
    for file in ("/a/first.py", "/a/second.py"):
        fd = define(written_in(file, TWO_GATHERS), [x, good, good])
        for line, inputs in ((2, [x, bad, good]), (3, [x, good, bad])):
            with pytest.raises(IndexError, match=f"^{file}:{line}: an index is out of range"):
                fd.execute(inputs)
        inputs = [value.to(DEVICE) for value in (x, good, good)]
        fd.validate(inputs)
        checks = re.findall(
            r'check_index\(.*, "(.*)", (\d+)\)', running_kernels(fd, inputs)[0].unit
        )
        assert set(checks) == {(file, "2"), (file, "3")}


def test_failed_library_call_names_its_line():
    x, index = torch.randn(3, 4), torch.full((3, 4), 7)
    where = next_line()
    fd = define(lambda ops, x, i: ops.scatter(x, i, x, 0), [x, index])
    with pytest.raises((IndexError, RuntimeError), match=f"^{re.escape(where)}.*out of"):
        fd.execute([x, index])


def test_refused_kernel_names_the_definition():
    x = torch.empty(1 << 16, 1 << 16, device="meta")
    fd = define(written_in("/a/model.py", SOFTMAX), [x], index_bits=32)
    with pytest.raises(PassFailedException, match=r"32-bit indices .* starts at /a/model.py:2"):
        fd.explain([x])


@pytest.mark.parametrize("name", ["rope", "layernorm", "cross_entropy", "cat_sum", "softmax_wide"])
def test_no_pass_loses_a_location(name):
    inputs = WORKLOADS[name].make_inputs("meta")
    program = WORKLOADS[name].define(fuser, inputs)._program()
    module = program.specialize(inputs, TOY_DEVICE)
    run_passes(module, [*graph_passes(), *kernel_passes()], program.options)
    body = [op for k in kernels_of(module) for op in k.block.ops if not isinstance(op, ScheduleOp)]
    assert NO_ORIGIN not in map(origin, body)
    files = {Path(program.lines.place(origin(op)).file).name for op in body}
    assert files == {"workloads.py"}


def test_locations_from_a_stack_trace():
    trace = f"""\
  File "/a/train.py", line 5, in step
    return model(x)
  File "/a/model.py", line 12, in forward
    return self.act(x)
  File "{torch.nn.modules.activation.__file__}", line 143, in forward
    return F.relu(input)
"""
    assert from_stack_trace(trace) == location_at("/a/model.py", 12)
    x = randn(8)
    with located_at(from_stack_trace(trace)):
        known = define(lambda ops, x: ops.exp(x), [x])
    with located_at(from_stack_trace(None)):
        unknown = define(lambda ops, x: ops.exp(x), [x])
    assert known.explain([x]).kernels[0].ops[0].place == Place("/a/model.py", 12)
    assert "#line" not in unknown.explain([x]).kernels[0].source
