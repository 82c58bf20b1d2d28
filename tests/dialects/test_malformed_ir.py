"""Whatever is wrong with an IR file, `fuser-opt` ends with a place, a reason and status 1.

For a longer run of the random typos:
`python tests/dialects/test_malformed_ir.py FIRST_SEED LAST_SEED`.
"""

import contextlib
import io
import random
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
from support import slow_except

from fuser.dialects import text
from fuser.tools import opt

SOFTMAX = (Path(__file__).parents[2] / "examples" / "softmax.mlir").read_bytes()
TO_CUDA = "-p", "fusion-to-gpu", "-t", "cuda"


def fuser_opt(data, *arguments):
    """The status, the output and the errors, for a file called `in.mlir`."""
    out, err = io.StringIO(), io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("in.mlir").write_bytes(data)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = opt.main(["in.mlir", *arguments])
    return status, out.getvalue(), err.getvalue()


def function(size):
    return b"fusion.func @f(%x: f32[" + size + b"]) -> () {\n  fusion.return\n}"


BROKEN = {
    "empty": (b"", "1:1: error: expected an operation"),
    "only a comment": (b"// nothing\n", "2:1: error: expected an operation"),
    "binary": (b"\x93NUMPY\x01\x00", "1:1: error: the file is not UTF-8 text"),
    "latin-1": (b"\n// caf\xe9\n" + SOFTMAX, "2:7: error: the file is not UTF-8 text"),
    "nul": (b"\0" + SOFTMAX, "1:1: error: "),
    "python": (b"import torch\n", "1:[0-9]+: error: .*import"),
    "cut short": (SOFTMAX[:300], "7:[0-9]+: error: "),
    "open string": (b'fusion.check n > 0 otherwise "oops\n', "1:30: error: "),
    "other dialect": (b"func.func @f() {}", "1:[0-9]+: error: .*func.func"),
    "no function": (b"fusion.hint [n = 1]", "1:1: error: the module has no fusion.func"),
    "no hint": (SOFTMAX.replace(b"fusion.hint", b"//"), "4:1: error: symbol m has no example"),
    "two of a name": (function(b"4") + b"\n" + function(b"4"), "[14]:1: error: .*f"),
    "huge number": (function(b"9" * 5000), "1:1: error: .*digits"),
    "deep size": (function(b"(" * 500 + b"4" + b")" * 500), "1:86: error: nested more than 64"),
    "deep regions": (b"builtin.module {\n" * 500, "65:16: error: nested more than 64"),
    "many signs": (function(b"-" * 5000 + b"4"), "1:1: error: .*nested too deeply"),
    "generic without properties": (
        b'"fusion.func"() ({\n"fusion.return"() : () -> ()\n}) : () -> ()',
        "[12]:1: error: ",
    ),
    "undefined value": (
        b'"cuda.check_index"(%nowhere) : (i1) -> ()',
        "1:[0-9]+: error: .*%nowhere",
    ),
    "use before definition": (
        b"%b = arith.addi %a, %a : i32\n%a = arith.constant 1 : i32",
        "1:1: error: arith.addi: an operand is not defined at this point",
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_file(name):
    data, message = BROKEN[name]
    status, out, err = fuser_opt(data, *TO_CUDA)
    assert (status, out) == (1, "")
    assert re.match(f"in.mlir:{message}", err) and len(err) < 1000


def test_file_past_the_size_limit(monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 1 << 20)
    expected = "in.mlir:1:1: error: the IR is larger than 1 MiB\n"
    assert fuser_opt(SOFTMAX + b" " * (1 << 20)) == (1, "", expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"], ids=repr)
def test_line_ends_and_byte_order_marks_change_nothing(encoding, newline):
    for data in (SOFTMAX, SOFTMAX.replace(b"dims [1]", b"dims [2]")):
        saved = data.decode().replace("\n", newline).encode(encoding)
        assert fuser_opt(saved) == fuser_opt(data)


@cache
def levels():
    sched = "concretize,segment,form-kernels,schedule"
    passes = ("", "concretize,segment", sched, "fusion-to-gpu")
    forms = [(), ("--print-op-generic",)]
    return [fuser_opt(SOFTMAX, "-p", each, *form)[1] for each in passes for form in forms]


def sort_of(part):
    return "word" if part[0].isalpha() else "number" if part[0].isdigit() else part[0]


def with_typo(seed):
    rng = random.Random(seed)
    source = rng.choice(levels())
    by_line = rng.random() < 0.3
    parts = source.splitlines(True) if by_line else re.findall(r"[%@]?[\w.]+\s*|\S\s*", source)
    a, b = rng.randrange(len(parts)), rng.randrange(len(parts))
    # A part of the same sort gets past the parser more often than any other.
    alike = [part for part in parts if sort_of(part) == sort_of(parts[a])]
    parts[a] = rng.choice(["", parts[a] * 2, parts[b], *rng.choices(alike, k=5)])
    return "".join(parts).encode()


def check_typo(seed):
    status, _, err = fuser_opt(with_typo(seed), *TO_CUDA)
    assert (status, err) == (0, "") or (
        status == 1 and re.match(r"in.mlir:\d+:\d+: error: ", err)
    ), err
    assert "internal error" not in err, err


@pytest.mark.parametrize("first", slow_except(range(0, 120, 40), [40]))
@pytest.mark.slow
def test_random_typos_at_every_level(first):
    for seed in range(first, first + 40):
        check_typo(seed)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            check_typo(seed)
        except AssertionError as error:
            print(f"seed {seed}: {str(error).strip()}")
