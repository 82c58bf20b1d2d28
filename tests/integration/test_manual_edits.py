"""A scheduled kernel that is edited by hand is refused with a reason, or computes the same.

For a longer run:
`PYTHONPATH=tests python tests/integration/test_manual_edits.py FIRST_SEED LAST_SEED`.
"""

import contextlib
import io
import random
import re
import sys
from functools import cache

import pytest
import torch
from support import define, randn
from support.schedule_cases import CASES
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.sched.schedule import Binding
from fuser.dialects.text import IRError, parse_module
from fuser.runtime.program import Options, Program

SIZES = [{"m": 6, "k": 3, "n": 40}, {"m": 19, "k": 2, "n": 131}]
DECISION = re.compile(r"\s*sched\.(split|merge|peel|bound|loops|keep|exchange|buffer|occupancy) ")


@cache
def automatic(name, sizes):
    case = CASES[name]
    inputs = [randn(*map(SIZES[sizes].get, shape)) for shape in case.inputs.split()]
    fd = define(lambda *args: case.define(*args)[1:], inputs)
    expected = fd.validate(inputs)
    return fd.fec.get_scheduled_ir(inputs), inputs, expected


def edit(rng, lines):
    """Changes, drops or adds one decision of the first kernel."""
    start = next(at for at, line in enumerate(lines) if "sched.kernel" in line)
    end = lines.index("  }", start)
    decisions = [at for at in range(start, end) if DECISION.match(lines[at])]
    values = re.findall(r"%\w+", "".join(lines[start:end]))
    loops = re.findall(r"\w+: (?:thread|unroll|vector)", "".join(lines[start:end]))

    def replace_one(pattern, choices):
        if places := [(n, found) for n in decisions for found in re.finditer(pattern, lines[n])]:
            n, found = rng.choice(places)
            lines[n] = f"{lines[n][: found.start()]}{rng.choice(choices)}{lines[n][found.end() :]}"

    move = rng.random()
    if move < 0.3:
        replace_one(r"(?<=by |to )\w+", [0, 1, 2, 3, 4, 5, 8, 16, 33, 64, 2048, "s0", "s0 - 6"])
    elif move < 0.6:
        replace_one(r"(?<=: )\w+", list(Binding))
    elif move < 0.65 and decisions:
        del lines[rng.choice(decisions)]
    else:
        value, order = rng.choice(values), ", ".join(rng.sample(loops, len(loops)))
        additions = [
            f"keep {value} in registers",
            f"keep {value} in shared",
            f"stage {value}",
            f"stage {value}",
            f"buffer {value}",
            f"exchange {value} loops [{order}]",
            f"occupancy {rng.choice([0, 1, 4, 100])}",
        ]
        lines.insert(end, f"    sched.{rng.choice(additions)}")


def check(name, seed):
    """Gives the reason if the edit is refused."""
    rng = random.Random(f"{name} {seed}")
    text, inputs, expected = automatic(name, rng.randrange(len(SIZES)))
    lines = text.splitlines()
    for _ in range(rng.randint(1, 2)):
        edit(rng, lines)
    print(text := "\n".join(lines))
    try:
        outputs = Program(parse_module(text), Options(verify_each=True))(inputs)
    except (IRError, PassFailedException) as error:
        assert "malformed" not in str(error), "a verifier crashed"
        return str(error)
    torch.testing.assert_close(outputs, expected, rtol=1e-3, atol=1e-3)
    return None


@pytest.mark.parametrize("name", CASES)
def test_an_edit_is_refused_or_changes_no_result(name):
    for seed in range(12):
        check(name, seed)


if __name__ == "__main__":
    torch.set_num_threads(1)
    failures = ran = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        for name in CASES:
            try:
                with contextlib.redirect_stdout(text := io.StringIO()):
                    ran += check(name, seed) is None
            except Exception as error:
                failures += 1
                print(f"// {name}, seed {seed}: {error!r}\n{text.getvalue()}// -----")
    print(f"{ran} edits ran")
    sys.exit(f"{failures} edits failed" if failures else 0)
