"""The file of an exported model: its first version, damage, and what it may call."""

import json
import random
import zipfile
from itertools import product
from pathlib import Path

import pytest
import torch
from support import randn

import fuser
from fuser.dialects.common.expr import at_most, equal, minimum, symbol
from fuser.frontend.exporting.size_grid import SizeGrid
from fuser.runtime.exported.manifest import Symbol
from fuser.runtime.exported.permissions import only_computes

RELEASED = Path(__file__).parents[1] / "fixtures" / "exported-v1.fuser"
"""It was exported on the CPU, by a compiler whose plans no later one reads."""
TABLE = torch.arange(24.0).view(6, 4) / 8 - 1


def call(model, ids, shift=None):
    shift = torch.zeros(4) if shift is None else shift
    return model(ids, options={"scale": 0.5, "shift": shift})


def rewritten(source, target, edit):
    """A copy with valid checksums, in which `edit(name, data)` has replaced each entry."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            if (data := edit(name, old.read(name))) is not None:
                new.writestr(name, data)
    return target


def test_the_first_version_is_compiled_again_from_its_ir():
    model, total = fuser.load(RELEASED), torch.ones(4)
    for ids, activation in (([5, 4, 3], torch.sin), ([0, 1], torch.cos)):
        x = TABLE[ids] * 0.5 + 0.125
        total += x.sum(0)
        results = call(model, torch.tensor(ids), torch.full([4], 0.125))
        torch.testing.assert_close(results["out"].logits, activation(x) * total @ TABLE.T)
        assert (results["out"].steps, results["nothing"]) == (len(ids), [None])
    assert model.weights["table.weight"] is model.weights["head.weight"]
    torch.testing.assert_close(model.weights["total"], total)


@pytest.mark.parametrize(
    "ids, message",
    [
        (torch.zeros(7, dtype=torch.int64), r"shape\[0\] is 7, but the model was exported for 2"),
        (torch.zeros(4, dtype=torch.int64), r"shape\[0\] is 4, but the model was traced for"),
        (torch.zeros(3), r"args\[0\]: expected dtype torch.int64, got torch.float32"),
        (torch.zeros(3, 1, dtype=torch.int64), r"expected rank 1, got shape \[3, 1\]"),
        (torch.zeros(3, dtype=torch.int64, device="meta"), "on cpu, got one on meta"),
        (torch.zeros(3, dtype=torch.int64).to_sparse(), "expected a plain dense tensor"),
        ([1, 2, 3], "expected a tensor, got list"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(ids, message):
    model = fuser.load(RELEASED)
    with pytest.raises(RuntimeError, match=message):
        call(model, ids)
    assert model.weights["total"].tolist() == [1] * 4


def test_a_static_size_and_the_number_of_arguments_are_checked():
    model, ids = fuser.load(RELEASED), torch.tensor([1, 2])
    with pytest.raises(RuntimeError, match=r"\['shift'\].shape\[0\] is 5, but must be 4"):
        call(model, ids, torch.zeros(5))
    with pytest.raises(RuntimeError, match="args: expected a length of 1, got 2"):
        model(ids, {})


@pytest.mark.slow
def test_damage_is_found_or_does_no_harm(tmp_path):
    """Some bytes are never read, such as the dates and another compiler's plans."""
    data, path, draw = RELEASED.read_bytes(), tmp_path / "damaged.fuser", random.Random(0)
    weight = data.index(TABLE.numpy().tobytes())
    places = [weight, *range(0, 400, 7), *draw.sample(range(len(data) - 1200, len(data)), 60)]
    flipped = [data[:n] + bytes([data[n] ^ 0x41]) + data[n + 1 :] for n in places]
    truncated = [data[:n] for n in (0, 1, 2, 100, weight, len(data) - 1)]
    for content in (*flipped, *truncated):
        path.write_bytes(content)
        try:
            model = fuser.load(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert len(content) == len(data) and torch.equal(model.weights["head.weight"], TABLE)


@pytest.mark.parametrize(
    "entry, old, new, message",
    [
        ("format.json", b'"version": 1', b'"version": 2', "has format version 2; this reads 1"),
        ("format.json", b"fuser-export", b"other", "is no file that fuser saved"),
        ("manifest.json", b'"offset": 0', b'"offset": 99', "has bad contents"),
        ("manifest.json", b'"float32"', b'"load"', "torch has no dtype load"),
        ("manifest.json", b'"cpu"', b'"cuda:99"', "exported on cuda:99, which this process"),
        ("manifest.json", b"fusion.func", b"fusion.nothing", "has bad contents"),
        ("manifest.json", b'"aten.mm.default"', b'"aten.from_file.default"', "may not call"),
        ("manifest.json", b'aten.mm.default\\"', b'aten.from_file.default\\"', "may not call"),
    ],
)
def test_wrong_contents_are_refused(tmp_path, entry, old, new, message):
    def edit(name, data):
        return data.replace(old, new) if name == entry else data

    with pytest.raises(ValueError, match=message):
        fuser.load(rewritten(RELEASED, tmp_path / "wrong.fuser", edit))


def test_another_archive_is_refused(tmp_path):
    torch.save(TABLE, tmp_path / "table.pt")
    with pytest.raises(ValueError, match="is no file that fuser saved"):
        fuser.load(tmp_path / "table.pt")


def test_only_operators_that_compute_are_permitted():
    permitted = "aten.mm.default aten.sym_size.int prims.iota.default higher_order.cond call"
    refused = """aten.from_file.default aten.from_file.out aten.save.default aten._print.default
        aten.warn.default aten.mm.overloads prim.PythonOp.default load_library stream.enter
        higher_order.triton_kernel_wrapper_mutation debugprims.load_tensor.default"""
    assert all(map(only_computes, permitted.split()))
    assert not any(map(only_computes, refused.split()))


@pytest.mark.slow
def test_the_plans_are_checked_too_and_another_device_ignores_them(tmp_path):
    path, x = tmp_path / "model.fuser", randn(3, 5)
    fuser.export(lambda x: torch.linalg.matrix_exp(x[:, :3]) + 1, (x,), path)

    def with_plans(old, new):
        def edit(name, data):
            return data.replace(old, new) if name.startswith("plans/") else data

        return fuser.load(rewritten(path, tmp_path / "edited.fuser", edit))

    with pytest.raises(ValueError, match="may not call"):
        with_plans(b"aten.linalg_matrix_exp.default", b"aten.from_file.default")(x)

    with zipfile.ZipFile(path) as archive:
        head = json.loads(archive.read("plans/0/0").partition(b"\n")[0])
    sms = b'"sms": %d' % head["value"]["device_spec"]["sms"]
    model, before = with_plans(sms, b'"sms": 1'), fuser.stats().compiles
    torch.testing.assert_close(model(x), torch.linalg.matrix_exp(x[:, :3]) + 1)
    assert fuser.stats().compiles == before + 1


def test_a_grid_of_sizes_agrees_with_the_conditions():
    m, n = symbol("m"), symbol("n")
    covered = [at_most(3, m), equal(n % 2, 0), at_most(minimum(m * n, 40) // m, 7)]
    required = equal((m + n) % 3, 0)
    grid = SizeGrid([Symbol("m", 0, 6), Symbol("n", 2, 12)])
    grid.discard(covered)
    grid.require(required)
    left = []
    while point := grid.largest():
        left.append(point)
        grid.discard([equal(m, point["m"]), equal(n, point["n"])])
    points = [{"m": a, "n": b} for a, b in product(range(7), range(2, 13))]
    expected = [p for p in points if required.evaluate(p)]
    assert left[::-1] == [p for p in expected if not all(c.evaluate(p) for c in covered)]
    assert grid.divisor(8 * m + 4 * n) == 4
