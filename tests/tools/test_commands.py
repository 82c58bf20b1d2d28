"""`fuser-opt` and `fuser-run`, as a user at a shell meets them."""

import io
import re
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
from support import DEVICE

from fuser.tools import opt, run

EXAMPLES = Path(__file__).parents[2] / "examples"
SOFTMAX = str(EXAMPLES / "softmax.mlir")
PIPELINE = list(takewhile("fusion-to-gpu".__ne__, opt.PASSES))


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. Gives its output or, if it `fails`, its errors."""
    monkeypatch.chdir(tmp_path)

    def call(tool, *arguments, fails=False):
        status = tool.main(list(arguments))
        out, err = capsys.readouterr()
        assert status == int(fails), err
        return err if fails else out

    return call


def scale(signature="%x: f32[m, n]", dtype="f32"):
    Path("scale.mlir").write_text(f"""
        fusion.func @scale({signature}, %k: {dtype} scalar) -> ({dtype}[m, n]) {{
          %y = fusion.mul %x, %k : {dtype}[m, n]
          fusion.return %y
        }}""")
    np.save("k.npy", 2.0)
    return "scale.mlir"


def test_help_lists_every_pass(capsys):
    with pytest.raises(SystemExit):
        opt.main(["--help"])
    text = capsys.readouterr().out
    assert all(f"\n  {name} " in text for name in opt.PASSES)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["missing.mlir"], "No such file or directory: 'missing.mlir'"),
        (["."], "Is a directory"),
        ([SOFTMAX, "-p", "no-such-pass"], "no-such-pass"),
        ([SOFTMAX, "-p", "segment{"], "See fuser-opt --help"),
        ([SOFTMAX, "-p", "segment{speed=3}"], "speed"),
        ([SOFTMAX, "-p", "fusion-to-gpu{index-bits=wide}"], "wide"),
        ([SOFTMAX, "-p", "fusion-to-gpu{index-bits=7}"], "32 or 64"),
        ([SOFTMAX, "-p", "concretize", "--stop-after", "segment"], "no pass of that name ran"),
        ([SOFTMAX, "-t", "ptx"], "the targets are mlir, cuda"),
        ([SOFTMAX, "-t", ""], "See fuser-opt --help"),
        ([SOFTMAX, "-t", "cuda"], "softmax.mlir:5:3: error: fusion.cast: .*-p fusion-to-gpu"),
        ([SOFTMAX, "-o", "nowhere/out.mlir"], "No such file or directory"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_opt_refuses(command, arguments, message):
    errors = command(opt, *arguments, fails=True)
    assert all(part in errors for part in message.split(".*")) and "internal" not in errors


def test_failed_run_leaves_the_output_file(command):
    command(opt, SOFTMAX, "-o", "out.mlir")
    before = Path("out.mlir").read_text()
    command(opt, SOFTMAX, "-t", "cuda", "-o", "out.mlir", fails=True)
    assert "fusion.exp" in before and Path("out.mlir").read_text() == before


def test_standard_input(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(SOFTMAX).read_bytes())))
    assert command(opt) == command(opt, SOFTMAX)


@pytest.mark.slow
def test_reader_that_leaves_early_causes_no_traceback():
    arguments = [sys.executable, "-m", "fuser.tools.opt", SOFTMAX]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.slow
def test_any_pass_alone_on_a_graph_ends_cleanly(capsys):
    for name in PIPELINE:
        opt.main([SOFTMAX, "-p", name])
        assert "internal error" not in capsys.readouterr().err, name


@pytest.mark.parametrize("sizes", ["m = 6, n = 200", "m = 3, n = 1031"])
@pytest.mark.slow
def test_every_level_prints_parses_and_runs(command, sizes):
    graph = Path(SOFTMAX).read_text().replace("m = 32768, n = 4096", sizes)
    Path("graph.mlir").write_text(graph)
    text = command(opt, "graph.mlir")
    for name in PIPELINE:
        Path("level.mlir").write_text(text)
        before, text = text, command(opt, "level.mlir", "-p", name)
        if text != before:
            Path("level.mlir").write_text(text)
            command(opt, "level.mlir", "--print-op-generic", "-o", "generic.mlir")
            assert command(opt, "generic.mlir") == command(opt, "level.mlir") == text
            assert "matches" in command(run, "level.mlir", "--reference", "graph.mlir")
    assert "gpu.func" in text


@pytest.mark.slow
def test_pipeline_resumes_where_it_was_stopped(command):
    whole = command(opt, SOFTMAX, "-p", "fusion-to-gpu", "-t", "cuda")
    for name in ("concretize", "segment", "form-kernels", "schedule"):
        command(opt, SOFTMAX, "-p", "fusion-to-gpu", "--stop-after", name, "-o", "part.mlir")
        assert "gpu.func" not in Path("part.mlir").read_text()
        assert command(opt, "part.mlir", "-p", "fusion-to-gpu", "-t", "cuda") == whole


@pytest.mark.slow
def test_trace_is_ir(command):
    command(opt, SOFTMAX, "-p", "fusion-to-gpu", "--print-between-passes", "-o", "trace.mlir")
    text = Path("trace.mlir").read_text()
    missing = [name for name in PIPELINE if f"// after {name}" not in text]
    assert missing == ["registered-passes", "expand-registered-ops"]  # nothing is registered
    command(opt, "trace.mlir", "--split-input-file")


def test_random_inputs_follow_the_seed(command):
    arguments = SOFTMAX, "--size", "m=3", "--size", "n=50"
    first = command(run, *arguments, "--check")
    assert "output 0: torch.bfloat16 [3, 50]" in first and "matches the reference" in first
    assert first.startswith(command(run, *arguments))
    assert not first.startswith(command(run, *arguments, "--seed", "1"))


def test_check_finds_a_difference(command):
    Path("other.mlir").write_text(Path(SOFTMAX).read_text().replace("reciprocal", "rsqrt"))
    arguments = SOFTMAX, "--size", "m=3", "--size", "n=50", "--reference", "other.mlir"
    assert "output 0 differs" in command(run, *arguments, fails=True)


def test_check_sees_the_input_before_its_update(command):
    Path("update.mlir").write_text("""
        fusion.func @double(%x: f32[8]) -> (f32[8]) {
          %twice = fusion.add %x, %x : f32[8]
          %new = fusion.update %x, %twice : f32[8]
          fusion.return %new
        }""")
    assert "matches the reference" in command(run, "update.mlir", "--check")


@pytest.mark.slow
def test_a_dumped_schedule_runs_after_an_edit_by_hand(command, monkeypatch):
    monkeypatch.setenv("FUSER_DUMP", "dump")
    command(run, SOFTMAX, "--size", "m=6", "--size", "n=512")
    monkeypatch.delenv("FUSER_DUMP")
    (dumped,) = Path("dump").glob("*/*[0-9]-schedule.mlir")
    text = dumped.read_text()
    assert "blocks of 128 threads" in command(run, str(dumped), "--check", "--bench")

    edited = text.replace("split i by 2", "split i by 6")
    Path("edited.mlir").write_text(edited)
    output = command(run, "edited.mlir", "--check", "--bench")
    assert "matches the reference" in output and "blocks of 384 threads" in output
    assert ("GB/s" if DEVICE == "cuda" else "not timed") in output

    Path("edited.mlir").write_text(text.replace("split i by 2", "split i by 60"))
    assert "the device allows 1024" in command(run, "edited.mlir", "--check", "--bench", fails=True)


def test_half_a_schedule_is_refused(command):
    text = command(opt, SOFTMAX, "-p", "fusion-to-gpu", "--stop-after", "schedule")
    Path("half.mlir").write_text(re.sub(r"sched\.(loops|place).*", "", text))
    assert "no sched.loops" in command(opt, "half.mlir", "-p", "fusion-to-gpu", fails=True)


def test_check_of_a_schedule_finds_a_difference(command):
    Path("graph.mlir").write_text(Path(SOFTMAX).read_text().replace("32768, n = 4096", "3, n = 50"))
    command(opt, "graph.mlir", "-p", "fusion-to-gpu", "--stop-after", "schedule", "-o", "a.mlir")
    Path("b.mlir").write_text(Path("a.mlir").read_text().replace("reduce sum", "reduce max"))
    assert "output 0 differs" in command(run, "b.mlir", "--reference", "a.mlir", fails=True)


def test_the_gpu_level_needs_a_reference_file(command):
    command(opt, SOFTMAX, "-p", "fusion-to-gpu", "-o", "gpu.mlir")
    assert "--reference FILE" in command(run, "gpu.mlir", "--check", fails=True)


def test_kernels_refuse_sizes_that_they_were_not_compiled_for(command):
    command(opt, SOFTMAX, "-p", "fusion-to-gpu", "-o", "gpu.mlir")
    errors = command(run, "gpu.mlir", "--size", "m=2", "--size", "n=3", fails=True)
    assert "compiled for other inputs" in errors


@pytest.mark.parametrize(
    "layout",
    ["", "strides [1, m]", "strides [n + 3, 1]", "strides [a, b] offset o", "offset 3"],
)
@pytest.mark.parametrize("stored", ["<f4 C", "<f4 F", ">f4 C"])
@pytest.mark.sweep
def test_npy_inputs_get_the_declared_layout(command, layout, stored):
    x = np.arange(12.0).reshape(3, 4)
    np.save("x.npy", x.astype(stored[:3], order=stored[-1]))
    command(run, scale(f"%x: f32[m, n] {layout}"), "--save", "out", "x.npy", "k.npy")
    assert np.array_equal(np.load("out/output0.npy"), 2 * x)


def test_bfloat16_travels_as_float32(command):
    np.save("x.npy", np.float32([[1.001, 3.0]]))
    command(run, scale("%x: bf16[m, n]", "bf16"), "x.npy", "k.npy", "--save", "out")
    assert np.load("out/output0.npy").tolist() == [[2.0, 6.0]]


def test_expanded_input_must_repeat(command):
    file = scale("%x: f32[expanded m, n]")
    np.save("x.npy", np.float32([[1, 2], [1, 2]]))
    assert "[2. 4. 2. 4.]" in command(run, file, "x.npy", "k.npy")
    np.save("x.npy", np.float32([[1, 2], [3, 4]]))
    assert "share an address" in command(run, file, "x.npy", "k.npy", fails=True)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("x.npy", "expected 2 .npy files, got 1"),
        ("missing.npy k.npy", "No such file"),
        ("scale.mlir k.npy", "scale.mlir is no .npy file"),
        ("short.npy k.npy", "short.npy is no .npy file"),
        ("words.npy k.npy", "words.npy is no .npy file"),
        ("objects.npy k.npy", "objects.npy is no .npy file"),
        ("archive.npz k.npy", "archive.npz is no .npy file"),
        ("double.npy k.npy", "input 0: expected dtype torch.float32, got torch.float64"),
        ("flat.npy k.npy", "input 0: expected rank 2, got rank 1"),
        ("x.npy x.npy", "input 1: expected a Python scalar"),
        ("x.npy k.npy --size m=3", "--size is for random inputs"),
        ("x.npy k.npy --save x.npy", "File exists"),
        ("x.npy k.npy --device tpu", "--device"),
        ("x.npy k.npy --device cuda:99", "cuda:99"),
        ("--size m=2", "pass --size n=N"),
        ("--size m=2 --size q=2", "with NAME among ['m', 'n']"),
        ("--size m=two", "expected NAME=N"),
        ("--size m=-2 --size n=2", "negative size"),
        ("--size m=99999999999 --size n=99999999999", "no memory"),
    ],
)
def test_run_refuses(command, arguments, message):
    x = np.ones((2, 3), np.float32)
    arrays = {"x": x, "double": np.float64(x), "flat": x[0], "words": ["a"], "objects": [None]}
    for name, array in arrays.items():
        np.save(name, array)
    np.savez("archive", x)
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    errors = command(run, scale(), *arguments.split(), fails=True)
    assert errors.startswith("fuser-run: error: ") and message in errors


def test_run_reports_bad_ir_with_its_place(command):
    Path("bad.mlir").write_text(Path(SOFTMAX).read_text().replace("dims [1]", "dims [2]"))
    assert command(run, "bad.mlir", fails=True).startswith("bad.mlir:6:3: error: fusion.max: ")


@pytest.mark.slow
def test_demo():
    output = subprocess.check_output([sys.executable, EXAMPLES / "rmsnorm.py"], text=True)
    assert "__global__" in output and "matches torch" in output
    assert "def rmsnorm" in output and "#line" not in output
    assert len(output.splitlines()) <= 64


def test_a_rank_past_the_limit_is_refused(command):
    kind = f"f32[{', '.join('1' * 65)}]"
    Path("wide.mlir").write_text(f"fusion.func @f(%x: {kind}) -> ({kind}) {{ fusion.return %x }}")
    error = command(opt, "wide.mlir", fails=True)
    assert error.startswith("wide.mlir:1:1: error:") and "rank 65; the limit is 64" in error


@pytest.mark.parametrize("tool", [opt, run])
def test_an_index_constant_past_64_bits_is_refused(command, tool):
    lowered = command(opt, SOFTMAX, "-p", "fusion-to-gpu")
    Path("huge.mlir").write_text(lowered.replace("constant 8 :", f"constant {2**64} :", 1))
    error = command(tool, "huge.mlir", fails=True)
    assert re.match(r"huge.mlir:\d+:\d+: error: arith.constant: \d+ does not fit in 64", error)
