"""Saved definitions: in a new process, under another compiler or device, and damaged."""

import json
import os
from dataclasses import replace

import pytest
import torch
from support import DEVICE, define, randn
from support.programs import (
    TESTS,
    centered,
    check_centered,
    counting,
    linear_plus,
    program_of,
    run_python,
)

from fuser.runtime import saved
from fuser.runtime.planning import planner
from fuser.runtime.program import clear_caches
from fuser.runtime.saved import Saved, SavedFileError, load, save


@pytest.fixture
def path(tmp_path):
    """A file with two plans of one definition."""
    clear_caches()
    run = program_of(define(centered, [randn(6, 40)]))
    for rows in 6, 1:
        run([randn(rows, 40)])
    save(tmp_path / "centered.fuser", [Saved(run, {"note": [1, None]})])
    clear_caches()
    return tmp_path / "centered.fuser"


def compiles_of(run):
    with counting() as grown:
        for x in randn(7, 40), randn(1, 40):
            check_centered(run([x]), x)
            run.prepare([x]).executable.binaries()
    return grown.compiles + grown.kernel_compiles


LOAD_AND_RUN = """
import sys, torch, fuser

fd = fuser.load(sys.argv[1])
*inputs, expected = torch.load(sys.argv[2])
assert torch.equal(fd.execute(inputs)[0], expected)
assert fd.execute([x.to("meta") for x in inputs])[0].shape == expected.shape
print(fuser.stats().compiles, fuser.stats().kernel_compiles)
assert "typedef i64 Index" in fd.explain(inputs).kernels[0].source
"""


@pytest.mark.slow
def test_a_linear_with_a_residual_runs_in_a_new_process_without_a_compile(tmp_path):
    inputs = [randn(*shape, dtype=torch.bfloat16) for shape in ((2, 8, 32), (16, 32), (2, 8, 16))]
    fd = define(linear_plus, inputs, index_bits=64)
    (output,) = fd.execute(inputs)
    torch.testing.assert_close(output, torch.nn.functional.linear(*inputs[:2]) + inputs[2])
    fd.save(tmp_path / "linear")
    torch.save([*inputs, output], tmp_path / "data")
    assert run_python(LOAD_AND_RUN, tmp_path / "linear", tmp_path / "data") == "0 0\n"


def test_loaded_plans_serve_an_equal_definition(path):
    (entry,) = load(path)
    assert entry.extra == {"note": [1, None]} and len(entry.program.plans) == 2
    assert compiles_of(program_of(define(centered, [randn(6, 40)]))) == 0


@pytest.mark.slow
def test_another_compiler_loads_the_definition_and_compiles_again(path, monkeypatch):
    monkeypatch.setattr(saved, "COMPILER_ID", "another")
    assert compiles_of(load(path)[0].program) == 4


@pytest.mark.slow
def test_another_device_loads_the_definition_and_compiles_again(path, monkeypatch):
    device_spec = replace(planner.device_spec_for(torch.empty(0, device=DEVICE).device), sms=100)
    monkeypatch.setattr(planner, "device_spec_for", lambda *args: device_spec)
    assert compiles_of(load(path)[0].program) == 4


def test_a_file_of_version_1_still_loads():
    (entry,) = load(TESTS / "fixtures" / "centered-v1.fuser")
    x = randn(3, 10)
    check_centered(entry.program([x]), x)
    assert entry.extra == {"note": "kept"} and entry.program.options.index_bits == 64


def resealed(content, **changes):
    header, body = map(json.loads, content.splitlines())
    body["definitions"][0] |= changes
    data = json.dumps(body).encode()
    return json.dumps(header | {"sha256": saved._checksum(data)}).encode() + b"\n" + data


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda content: b"", "no file that fuser saved"),
        (lambda content: b"\x80\x04" + content, "no file that fuser saved"),
        (lambda content: content[: len(content) // 2], "truncated or damaged"),
        (lambda content: content.replace(b"f32", b"f64"), "truncated or damaged"),
        (lambda content: content.replace(b'"version": 1', b'"version": 2'), "format version 2"),
        (lambda content: resealed(content, ir="fusion.func @"), "bad contents"),
        (lambda content: resealed(content, ir=""), "bad contents"),
        (lambda content: resealed(content, options={"exact": "yes"}), "bad contents"),
        (lambda content: resealed(content, plans=[7]), "bad contents"),
    ],
)
@pytest.mark.sweep
def test_a_bad_file_is_refused_by_name(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(SavedFileError, match=f"centered.fuser.*{message}"):
        load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def refuse(handle):
        raise OSError("disk full")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="disk full"):
        save(path, [])
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
