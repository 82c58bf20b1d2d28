"""The trace, dumps and repro files."""

import logging
import re
import shlex
import tempfile

import pytest
from support import define, randn
from support.programs import centered, check_centered, program_of

from fuser.dialects.text import parse_module
from fuser.passes.scheduling.schedule import SchedulePass
from fuser.runtime.common.diagnostics import InternalError, log
from fuser.runtime.compile import binaries
from fuser.runtime.compile.nvrtc import compile_source
from fuser.runtime.program import Program, clear_caches
from fuser.tools import opt


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    clear_caches()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    log.setLevel(logging.NOTSET)


def crash(*args):
    raise IndexError("planted")


def test_the_trace_names_each_step_and_the_reason_for_a_recompile(monkeypatch, caplog):
    fd = define(centered, [randn(4, 8)])
    fd.execute([randn(4, 8)])
    assert not caplog.records
    monkeypatch.setenv("FUSER_TRACE", "1")
    fd.execute([randn(1, 8)])
    assert re.search(r"does not fit: .* = 1 is the size of dimension 0 of input 0", caplog.text)
    assert re.search(r"\d s  pass segment \.\.\.\n.*pass segment took [\d.]+ ms", caplog.text)


def test_the_trace_ends_with_the_step_that_did_not_finish(monkeypatch, caplog):
    monkeypatch.setenv("FUSER_TRACE", "1")
    monkeypatch.setattr(SchedulePass, "apply", crash)
    with pytest.raises(InternalError):
        define(centered, [randn(4, 8)]).execute([randn(4, 8)])
    assert caplog.messages[-1].endswith("pass schedule ...")


def test_a_dump_replays_to_the_same_cuda(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("FUSER_DUMP", str(tmp_path / "dump"))
    define(centered, [randn(4, 8)], index_bits=64, exact=True).execute([randn(4, 8)])
    (folder,) = (tmp_path / "dump").iterdir()
    levels = [path.read_text() for path in sorted(folder.glob("*.mlir"))]
    for op in "fusion.hint", "fusion.call", "sched.kernel", "gpu.func":
        parse_module(next(text for text in levels if op in text))
    words = shlex.split((folder / "replay.sh").read_text().partition("&& ")[2])
    monkeypatch.chdir(folder)
    assert words[0] == "fuser-opt" and opt.main(words[1:-1]) == 0
    assert [capsys.readouterr().out] == [path.read_text() for path in folder.glob("*.cu")]


@pytest.mark.parametrize("rank, dumps", [("0", 1), ("1", 0)])
def test_only_the_first_local_rank_dumps(monkeypatch, tmp_path, rank, dumps):
    monkeypatch.setenv("FUSER_DUMP", str(tmp_path))
    monkeypatch.setenv("LOCAL_RANK", rank)
    define(centered, [randn(4, 8)]).execute([randn(4, 8)])
    assert len(list(tmp_path.iterdir())) == dumps


def test_a_dump_that_cannot_be_written_costs_one_warning(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSER_DUMP", str(tmp_path / "file"))
    x = randn(4, 8)
    check_centered(define(centered, [x]).execute([x]), x)
    assert len(caplog.records) == 1 and "cannot dump" in caplog.text


@pytest.mark.parametrize("place", [(SchedulePass, "apply"), (binaries, "compile_source")])
@pytest.mark.sweep
def test_an_internal_error_names_a_file_that_replays(monkeypatch, tmp_path, capsys, place):
    run = program_of(define(centered, [randn(4, 8)]))
    with monkeypatch.context() as patch, pytest.raises(InternalError, match="planted") as caught:
        patch.setattr(*place, crash)
        run.prepare([randn(4, 8)]).executable.binaries()
    (repro,) = tmp_path.glob("fuser-repro-*.mlir")
    words = shlex.split(str(caught.value).partition("To replay: ")[2])
    assert words[1] == str(repro) and opt.main(words[1:]) == 0
    assert "__global__" in capsys.readouterr().out


def test_names_that_mean_something_in_python_or_cuda_are_harmless():
    text = """
    fusion.func @float(%int: f32[inputs, target], %t0: f32[inputs, target]) -> (f32[inputs, target]) {
      %return = fusion.add %int, %t0 : f32[inputs, target]
      fusion.return %return
    }"""  # noqa: E501
    run, x = Program(parse_module(text)), randn(3, 5)
    assert run([x, x])[0].equal(2 * x)
    assert compile_source(run.last_plan.kernels[0].unit, 90).registers
