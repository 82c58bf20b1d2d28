"""Any schedule that the verifier accepts computes the same as torch.

The heuristics write few of the schedules that the `sched` dialect can express, so these are drawn
at random. For a longer run: `python tests/fuzz/test_random_schedules.py FIRST_SEED LAST_SEED`.
"""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import pytest
import torch
from support import DEVICE, slow_except

from fuser.dialects.common.integers import next_power_of_two
from fuser.dialects.text import IRError, parse_module
from fuser.runtime.program import Options, Program


@dataclass(frozen=True)
class Kernel:
    """A body over the axes `i < m` and `j < n`. It has `%x[i, j]`, `%row[j]` and `%column[i]`,
    widened to f32, and defines those of `%full[i, j]`, `%rows[i]`, `%columns[j]` and `%all` that
    `expected` gives."""

    body: str
    expected: Callable
    keepable: tuple[str, ...] = ()
    may_merge: bool = False
    needs_powers_of_two: bool = False


KERNELS = {
    "pointwise": Kernel(
        """%scaled = fusion.mul %x, %row : f32
        %full = fusion.add %scaled, %column : f32
        %rows = fusion.neg %column : f32""",
        lambda x, row, column: {"full": x * row + column, "rows": -column[:, 0]},
        may_merge=True,
    ),
    "shifted": Kernel(
        """%l = sched.load %X at i*n + j + o - 1 mask [j >= 1] : T
        %left = fusion.cast %l : f32
        %full = fusion.sub %x, %left : f32""",
        lambda x, *_: {"full": x.diff(prepend=x[:, :1] * 0)},
        may_merge=True,
    ),
    "row_sum": Kernel(
        """%full = fusion.add %x, %row : f32
        %total = sched.reduce sum %full over [j] : f32
        %rows = fusion.mul %total, %column : f32""",
        lambda x, row, column: {"full": x + row, "rows": (x + row).sum(1) * column[:, 0]},
    ),
    "column_max": Kernel(
        """%moved = fusion.add %x, %column : f32
        %columns = sched.reduce max %moved over [i] : f32""",
        lambda x, row, column: {"columns": (x + column).amax(0)},
    ),
    "full_welford": Kernel(
        """%mean, %m2 = sched.reduce welford %x over [i, j] : f32, f32
        %all = fusion.add %mean, %m2 : f32""",
        lambda x, *_: {"all": x.mean() + (x - x.mean()).square().sum()},
        may_merge=True,
    ),
    "softmax": Kernel(
        """%top = sched.reduce max %x over [j] : f32
        %shifted = fusion.sub %x, %top : f32
        %e = fusion.exp %shifted : f32
        %rows = sched.reduce sum %e over [j] : f32
        %full = fusion.div %e, %rows : f32""",
        lambda x, *_: {"full": x.softmax(1), "rows": (x - x.amax(1, True)).exp().sum(1)},
        ("%x0", "%e"),
    ),
    "center_columns": Kernel(
        """%mean, %columns = sched.reduce welford %x over [i] : f32, f32
        %centered = fusion.sub %x, %mean : f32
        %full = fusion.mul %centered, %column : f32""",
        lambda x, row, column: {
            "full": (x - x.mean(0)) * column,
            "columns": (x - x.mean(0)).square().sum(0),
        },
        ("%x0", "%x", "%column0"),
    ),
    "inner_outer": Kernel(
        """%weighted = fusion.mul %x, %row : f32
        %total = sched.reduce sum %weighted over [j] : f32
        %full = fusion.sub %x, %total : f32
        %columns = sched.reduce sum %x over [i] carried : f32""",
        lambda x, row, column: {"full": x - (x * row).sum(1, True), "columns": x.sum(0)},
        ("%x0", "%row0"),
    ),
    "argmax": Kernel(
        """%coarse = fusion.floor %x : f32
        %j = sched.index j : i64
        %top, %place = sched.reduce argmax %coarse, %j over [j] : f32, i64
        %rows = fusion.cast %place : f32""",
        lambda x, *_: {"rows": x.floor().argmax(1)},
    ),
    "scan_and_sum": Kernel(
        """%top = sched.reduce max %x over [j] : f32
        %shifted = fusion.sub %x, %top : f32
        %prefix = sched.scan logsumexp %shifted over [j] : f32
        %rows = sched.reduce sum %prefix over [j] : f32
        %full = fusion.add %prefix, %rows : f32""",
        lambda x, *_: {
            "full": (prefix := (x - x.amax(1, True)).logcumsumexp(1)) + prefix.sum(1, True),
            "rows": prefix.sum(1),
        },
        ("%x0", "%prefix"),
    ),
    "scan_up_columns": Kernel(
        """%moved = fusion.mul %x, %column : f32
        %prefix = sched.scan sum %moved over [i] reverse : f32
        %full = fusion.add %prefix, %row : f32""",
        lambda x, row, column: {"full": (x * column).flip(0).cumsum(0).flip(0) + row},
    ),
    "running_argmin": Kernel(
        """%coarse = fusion.floor %x : f32
        %j = sched.index -j : i64
        %least, %place = sched.scan argmin %coarse, %j over [j] : f32, i64
        %full = fusion.cast %place : f32
        %rows = sched.reduce sum %least over [j] : f32""",
        lambda x, *_: {"full": -(run := x.floor().cummin(1)).indices, "rows": run.values.sum(1)},
    ),
    "sort": Kernel(
        """%sorted, %place = sched.sort %x0 over [j] descending : T, i32
        %wide = fusion.cast %place : f32
        %full = fusion.add %wide, %x : f32""",
        lambda x, *_: {"full": x.argsort(dim=1, descending=True, stable=True) + x},
        ("%x0",),
        needs_powers_of_two=True,
    ),
    "least_three": Kernel(
        """%sorted, %place = sched.sort %x over [j] first 4 : f32, i32
        %is_taken = sched.holds [j < 3] : i1
        %zero = fusion.constant 0.0 : f32
        %taken = fusion.where %is_taken, %sorted, %zero : f32
        %rows = sched.reduce sum %taken over [j] : f32""",
        lambda x, *_: {"rows": x.sort(1).values[:, :3].sum(1)},
        needs_powers_of_two=True,
    ),
}
ORDERED = ["argmax", "scan_and_sum", "scan_up_columns", "running_argmin", "sort", "least_three"]
UNORDERED = [name for name in KERNELS if name not in ORDERED]
UNBUFFERED = {"scan_up_columns", "sort", "least_three"}
OUTPUTS = {
    "full": ("[m, n]", "i*n + j"),
    "rows": ("[m]", "i"),
    "columns": ("[n]", "j"),
    "all": ("", "0"),
}
BUDGETS = {"thread": 256, "unroll": 12, "vector": 8, "cluster": 4, "serial": 12, "grid": 1000}


@dataclass(frozen=True)
class Loop:
    name: str
    extent: int
    is_constant: bool = False


def draw_loops(rng, kernel, m, n):
    """Merges, peels, splits and bounds."""
    steps, loops, phase = [], [Loop("i", m), Loop("j", n)], "i*n + o"
    if kernel.may_merge and rng.random() < 0.4:
        order = rng.choice(["i, j", "i, j", "j, i"])
        steps, loops, phase = [f"sched.merge [{order}] into ij"], [Loop("ij", m * n)], "o"
    if rng.random() < 0.25:
        last, width = loops.pop(), rng.choice([2, 4, 8])
        steps.append(f"sched.peel {last.name} by {width} phase {phase} into [p, lane]")
        loops += [Loop("p", max(last.extent // width, 1)), Loop("lane", width, True)]
    for _ in range(rng.randint(1, 5)):
        at = rng.randrange(len(loops))
        name, extent, is_constant = vars(loops[at]).values()
        if rng.random() < 0.1 and kernel.may_merge and at:
            before = loops[at - 1]
            steps.append(f"sched.merge [{before.name}, {name}] into {before.name}_{name}")
            is_constant &= before.is_constant
            merged = Loop(f"{before.name}_{name}", before.extent * extent, is_constant)
            loops[at - 1 : at + 1] = [merged]
            continue
        by = rng.choice([1, 2, 2, 3, 4, 4, 5, 8, 8, 16, 32, 64])
        by = next_power_of_two(by) if kernel.needs_powers_of_two else by
        steps.append(f"sched.split {name} by {by} into [{name}o, {name}i]")
        outer = Loop(f"{name}o", -(-extent // by), is_constant)
        loops[at : at + 1] = [outer, Loop(f"{name}i", by, True)]
    for at, loop in enumerate(loops):
        if not loop.is_constant and rng.random() < 0.5:
            extent = loop.extent + rng.choice([0, 0, 1, 3])
            extent = next_power_of_two(extent) if kernel.needs_powers_of_two else extent
            loops[at] = replace(loop, extent=extent, is_constant=True)
            steps.append(f"sched.bound {loop.name} to {loops[at].extent}")
    return steps, loops


def draw_bindings(rng, loops):
    bound = {binding: [] for binding in BUDGETS}
    order = []
    for loop in reversed(loops):
        choices = ["grid", "serial"]
        if loop.is_constant:
            choices += (
                ["thread"] * 5 + ["unroll"] * 3 + ["cluster"] + ["vector"] * (0 if order else 12)
            )
        fits = [b for b in choices if prod(bound[b]) * loop.extent <= BUDGETS[b]]
        binding = rng.choice(fits or ["grid"])
        bound[binding].append(loop.extent)
        order.insert(0, f"{loop.name}: {binding}")
    if rng.random() < 0.3:
        rng.shuffle(order)
    return order


def draw_buffered(rng, kernel, n):
    """Blocks take runs of rows, and split the columns in any way."""
    steps, rest, order = [], "i", []
    levels = [*rng.sample(["thread", "unroll"], 2), "serial", "grid"]
    for binding in (level for level in levels if rng.random() < 0.7):
        by = rng.choice([2, 3, 4, 8])
        steps.append(f"sched.split {rest} by {by} into [{rest}o, i_{binding}]")
        rest, order = f"{rest}o", [f"i_{binding}: {binding}", *order]
    is_batched = "i_serial: serial" in order
    order.insert(0, f"{rest}: {'serial' if is_batched or rng.random() < 0.5 else 'grid'}")
    lanes = rng.choice([1, 2, 3, 4, 8])
    steps.append(f"sched.split j by {lanes} into [jo, ji]")
    steps.append(f"sched.bound jo to {-(-n // lanes) + rng.choice([0, 1])}")
    order += rng.choice([["jo: unroll", "ji: thread"], ["jo: thread", "ji: vector"]])
    arguments = ["%X", "%COLUMN", *(["%FULL"] if "%full" in kernel.body else [])]
    buffers = rng.sample(arguments, rng.randint(1, len(arguments)))
    return steps, order, [f"sched.place {name} in shared" for name in buffers]


def module_text(kernel, outputs, dtype, sizes, schedule):
    inputs = "%X: T[m, n] offset o, %ROW: T[n], %COLUMN: T[m]"
    kinds = {name: f"f32{OUTPUTS[name][0]}" for name in outputs}
    results = ", ".join(f"%{name.upper()}" for name in outputs)
    lines = [
        f"fusion.hint [{', '.join(f'{name} = {size}' for name, size in sizes.items())}]",
        "fusion.guard m >= 1\nfusion.guard n >= 1",
        *(f"fusion.guard {name} mod 8 == 0" for name in "no" if sizes[name] % 8 == 0),
        f"fusion.func @main({inputs}) -> ({', '.join(kinds.values())}) {{",
        *(f"%{name.upper()} = fusion.alloc : {kind}" for name, kind in kinds.items()),
        f"sched.launch @drawn %X, %ROW, %COLUMN, {results}",
        f"fusion.return {results}\n}}",
        f"sched.kernel @drawn({inputs}, ",
        ", ".join(f"%{name.upper()}: {kind}" for name, kind in kinds.items()),
        ") over [i = m, j = n] {",
        *(
            f"%{name}0 = sched.load %{name.upper()} at {at} : T\n"
            f"%{name} = fusion.cast %{name}0 : f32"
            for name, at in [("x", "i*n + j + o"), ("row", "j"), ("column", "i")]
        ),
        kernel.body,
        *(f"sched.store %{name}, %{name.upper()} at {OUTPUTS[name][1]}" for name in outputs),
        *schedule,
        "}",
    ]
    return "\n".join(lines).replace(": T", f": {dtype}")


def draw(name, seed, is_buffered=False):
    """The text of a module that verifies, its inputs and its expected outputs."""
    rng, kernel = random.Random(f"{name} {seed}"), KERNELS[name]
    m, n = rng.choice([1, 2, 5, 8, 19, 40]), rng.choice([1, 3, 8, 13, 32, 64, 77, 200])
    sizes = {"m": m, "n": n, "o": rng.choice([0, 0, 1, 3])}
    dtype, torch_dtype = rng.choice([("f32", torch.float32), ("bf16", torch.bfloat16)])
    torch.manual_seed(seed)
    counts = (m * n + sizes["o"], n, m)
    x, row, column = (torch.randn(count).to(DEVICE, torch_dtype) for count in counts)
    inputs = [x[sizes["o"] :].view(m, n), row, column]
    expected = kernel.expected(inputs[0].double(), row.double(), column.double()[:, None])
    has_exchange = " over " not in kernel.body and rng.random() < 0.4 and not is_buffered
    while True:
        if is_buffered:
            steps, order, buffers = draw_buffered(rng, kernel, n)
        else:
            steps, loops = draw_loops(rng, kernel, m, n)
            order, buffers = draw_bindings(rng, loops), []
        steps += [f"sched.loops [{', '.join(order)}]", *buffers]
        steps += [step for step in ("sched.unswitch", "sched.lockstep") if rng.random() < 0.4]
        if has_exchange:
            in_block = [loop for loop in order if loop.endswith(("thread", "unroll", "vector"))]
            rng.shuffle(in_block)
            steps.append(f"sched.place %x0 in shared for iteration by [{', '.join(in_block)}]")
        for value in kernel.keepable:
            if place := rng.choice([None, "registers", "shared"]):
                steps.append(f"sched.place {value} in {place} for row")
        text = module_text(kernel, expected, dtype, sizes, steps)
        try:
            parse_module(text)
        except IRError as error:
            assert "sched.kernel:" in str(error), "only the schedule may be at fault"
        else:
            return text, inputs, list(expected.values())


def check(text, inputs, expected):
    outputs = Program(parse_module(text), Options(verify_each=True))(inputs)
    for output, wanted in zip(outputs, expected, strict=True):
        torch.testing.assert_close(output, wanted.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ORDERED)
def test_schedule_changes_no_order(name, seed):
    check(*draw(name, seed))


@pytest.mark.parametrize("seed", slow_except(range(8), [0, 1]))
@pytest.mark.parametrize("name", UNORDERED)
@pytest.mark.sweep
def test_schedule_changes_no_result(name, seed):
    text, inputs, expected = draw(name, seed)
    print(text)
    check(text, inputs, expected)


@pytest.mark.parametrize("seed", slow_except(range(3), [0]))
@pytest.mark.parametrize("name", UNORDERED)
@pytest.mark.sweep
def test_buffers_change_no_result(name, seed):
    text, inputs, expected = draw(name, seed, is_buffered=True)
    print(text)
    check(text, inputs, expected)


def test_row_shorter_than_a_pack_still_gets_its_result():
    x, row, column = (torch.randn(shape, device=DEVICE) for shape in [(5, 3), 3, 5])
    kernel = KERNELS["row_sum"]
    expected = kernel.expected(x, row, column[:, None])
    schedule = [
        "sched.peel j by 8 phase i*n + o into [packs, lane]",
        "sched.bound packs to 1",
        "sched.loops [i: grid, packs: thread, lane: vector]",
    ]
    text = module_text(kernel, expected, "f32", {"m": 5, "n": 3, "o": 0}, schedule)
    check(text, [x, row, column], list(expected.values()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        for name in KERNELS:
            text, inputs, expected = draw(name, seed, seed % 3 == 0 and name not in UNBUFFERED)
            try:
                check(text, inputs, expected)
            except Exception as error:
                failures += 1
                print(f"// {name}, seed {seed}: {error!r}\n{text}\n// -----")
    sys.exit(f"{failures} schedules failed" if failures else 0)
