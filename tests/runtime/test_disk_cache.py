"""The disk cache: what it spares, what its key covers, and what it survives."""

import errno
import json
import os
import time
from dataclasses import replace

import pytest
import torch
from support import TOY_DEVICE, define, randn
from support.programs import centered, check_centered, counting, program_of, start_python

from fuser.runtime.cache import plan_cache
from fuser.runtime.compile import binaries, disk_cache, identity
from fuser.runtime.compile.identity import digest
from fuser.runtime.program import clear_caches


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FUSER_CACHE_MB", "64")
    return tmp_path / "cache"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def compiles_from_scratch(shape=(6, 40), **options):
    """How often the passes and NVRTC run for a call that finds nothing in memory."""
    clear_caches()
    x = randn(*shape)
    run = program_of(define(centered, [randn(6, 40)]), **options)
    with counting() as grown:
        check_centered(run([x]), x)
        run.prepare([x]).executable.binaries()
    return grown.compiles, grown.kernel_compiles


@pytest.mark.slow
def test_a_stored_plan_serves_the_sizes_that_its_guards_allow(folder):
    assert compiles_from_scratch() == (1, 1)
    assert compiles_from_scratch((1, 40)) == (1, 1)
    assert [compiles_from_scratch(shape) for shape in ((6, 40), (7, 40), (1, 40))] == [(0, 0)] * 3
    assert len(files(folder)) == 4 and folder.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_the_key_covers_options_device_compiler_and_nvrtc(monkeypatch):
    compiles_from_scratch()
    specs = TOY_DEVICE, replace(TOY_DEVICE, sms=3)
    for options in (
        {"exact": True},
        {"index_bits": 64},
        *({"device_spec": device_spec} for device_spec in specs),
    ):
        assert compiles_from_scratch(**options)[0] == 1
    monkeypatch.setattr(plan_cache, "COMPILER_ID", "another")
    assert compiles_from_scratch() == (1, 0), "the CUDA came out the same"
    monkeypatch.setattr(binaries, "NVRTC_ID", "another")
    assert compiles_from_scratch() == (0, 1)


def test_the_compiler_is_named_by_the_contents_of_its_files(monkeypatch, tmp_path):
    monkeypatch.setattr(identity, "_ROOT", tmp_path)
    for name in "dialects", "passes", "lowering/cuda/prelude", "runtime":
        (tmp_path / name).mkdir(parents=True)

    def name_after(path, text, imported_at):
        (tmp_path / path).write_text(text)
        monkeypatch.setattr("fuser.runtime.compile.identity.IMPORTED_AT", time.time() + imported_at)
        return identity._identify()

    edits = [("passes/a.py", "1"), ("passes/a.py", "2"), ("lowering/cuda/prelude/b.cuh", "1")]
    names = [name_after(*edit, imported_at=60) for edit in edits]
    assert len(set(names)) == 3 and name_after(*edits[-1], imported_at=60) == names[-1]
    assert name_after(*edits[-1], imported_at=-60) not in names


def test_no_plan_is_stored_by_a_compiler_that_was_edited_while_it_ran(monkeypatch):
    monkeypatch.setattr("fuser.runtime.compile.identity.IMPORTED_AT", 0.0)
    assert [compiles_from_scratch()[0] for _ in range(2)] == [1, 1]


def sealed(path, data):
    return digest(path.name, data).encode() + b"\n" + data


DAMAGES = {
    "empty": lambda path, other: b"",
    "truncated": lambda path, other: path.read_bytes()[:-9],
    "one bit": lambda path, other: path.read_bytes().replace(b"3", b"2", 9),
    "another entry": lambda path, other: other.read_bytes(),
    "no JSON": lambda path, other: sealed(path, b"\x80\x04pickle"),
    "other JSON": lambda path, other: sealed(path, b'{"value": [], "exprs": []}\n[]'),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.sweep
def test_a_damaged_entry_is_compiled_again_and_replaced(folder, damage):
    compiles_from_scratch()
    a, b = files(folder)
    for path, content in {a: DAMAGES[damage](a, b), b: DAMAGES[damage](b, a)}.items():
        path.write_bytes(content)
    assert [compiles_from_scratch() for _ in range(2)] == [(1, 1), (0, 0)]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda plan: plan["value"].update(outputs=["t0]; print('ran'); [t0"]),
        lambda plan: plan["value"].update(outputs=[99]),
        lambda plan: plan["value"]["steps"].append(["exec", {}]),
        lambda plan: plan["value"]["steps"].reverse(),
        lambda plan: plan["exprs"].append([["print('ran')"]]),
        lambda plan: plan["exprs"].append([[1, ["**", 0, 0]]]),
        lambda plan: plan["exprs"][-1].append([1, "print('ran')"]),
    ],
)
def test_a_plan_that_is_not_well_formed_is_refused(spoil):
    plan, _ = program_of(define(centered, [randn(6, 40)])).plan([randn(6, 40)], torch.device("cpu"))
    data = json.loads(json.dumps(plan_cache.plan_to_json(plan)))
    assert plan_cache.plan_from_json(data) == plan
    spoil(data)
    with pytest.raises(ValueError):
        plan_cache.plan_from_json(data)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
@pytest.mark.sweep
def test_a_disk_that_takes_no_writes_costs_one_warning(monkeypatch, folder, caplog, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    compiles_from_scratch()
    before = files(folder)
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [compiles_from_scratch(), compiles_from_scratch((1, 40))] == [(0, 0), (1, 1)]
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert os.strerror(code) in caplog.text and files(folder) == before


def test_a_cache_folder_that_is_a_file_costs_one_warning(folder, caplog):
    folder.write_text("mine")
    assert compiles_from_scratch() == (1, 1)
    assert len(caplog.records) == 1 and folder.read_text() == "mine"


def test_the_cap_evicts_what_was_used_least_recently_and_nothing_foreign(monkeypatch, folder):
    monkeypatch.setenv("FUSER_CACHE_MB", "1")
    kept, data = digest("kept"), bytes(10_000)
    disk_cache.store(kept, data)
    ((path, _),) = disk_cache.entries(kept)
    foreign, abandoned = path.with_name("notes.txt"), path.with_suffix(f".{'0' * 16}.tmp")
    for each in foreign, abandoned:
        each.touch()
        os.utime(each, (0, 0))
    for number in range(300):
        disk_cache.store(digest(str(number)), data)
        disk_cache.mark_used(path)
    assert 1 << 19 < sum(each.stat().st_size for each in files(folder)) <= 1 << 20
    assert path.exists() and foreign.exists() and not abandoned.exists()


def test_the_cache_is_in_the_users_folder_and_can_be_turned_off(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSER_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("FUSER_CACHE_MB", "0")
    compiles_from_scratch()
    assert not files(tmp_path)
    monkeypatch.delenv("FUSER_CACHE_MB")
    compiles_from_scratch()
    assert len(files(tmp_path / "fuser")) == 2


# One import serves all eight: the workers are forks. Half of them die in the middle of a write.
FILL = """
import json, os, signal, sys, torch
from support.programs import centered, check_centered, program_of
from support import define

torch.set_num_threads(1)
inputs = [torch.randn(shape) for shape in json.loads(sys.argv[1])]
run = program_of(define(centered, inputs[:1]))

def die_at(count, replace=os.replace):
    left = iter(range(count))
    def dying(partial, path):
        if next(left, None) is None:
            os.truncate(partial, os.path.getsize(partial) // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        replace(partial, path)
    os.replace = dying

def work(number):
    if number % 2:
        die_at(number // 4)
    for x in inputs[number % 3 :] + inputs[: number % 3]:
        check_centered(run([x]), x)
        run.prepare([x]).executable.binaries()

children = []
for number in range(8):
    if not (child := os.fork()):
        work(number)
        os._exit(0)
    children.append(child)
print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children))
"""


@pytest.mark.slow
def test_eight_processes_fill_one_cache_while_some_are_killed(folder):
    shapes = [(6, 40), (1, 40), (6, 41)]
    process = start_python(FILL, json.dumps(shapes), CUDA_VISIBLE_DEVICES="")
    codes = process.communicate(timeout=200)[0].split()
    assert codes[::2] == ["0"] * 4 and "-9" in codes and set(codes) == {"0", "-9"}
    for path in files(folder):
        checksum, _, data = path.read_bytes().partition(b"\n")
        assert path.suffix == ".tmp" or checksum.decode() == digest(path.name, data)

    clear_caches()
    run = program_of(define(centered, [torch.randn(6, 40)]))
    with counting() as grown:
        for x in map(torch.randn, shapes):
            check_centered(run([x]), x)
            run.prepare([x]).executable.binaries()
    assert (grown.compiles, grown.kernel_compiles, grown.disk_hits) == (0, 0, 3)
