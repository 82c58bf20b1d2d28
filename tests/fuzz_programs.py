"""Compares random torch programs under torch.compile with eager. Prints each failure as a script.

python tests/fuzz_programs.py --first 0 --count 2000 --jobs 16 --device cpu
"""

import enum
import sys
import textwrap
import time
from collections import defaultdict
from functools import partial

import torch
from support.program_generator import generate
from support.program_source import compare, effects
from support.seeds import error_of, map_seeds, seed_parser, shrink


class Verdict(enum.Enum):
    SAME = "equal to eager"
    EAGER_REFUSES = "refused by eager"
    TORCH_REFUSES = "refused by torch's tracing"
    TORCH_DIFFERS = "wrong under aot_eager too"
    FAILS = "failed"


def judge(source, device):
    """The verdict on a program, and the error behind it."""
    names = source.load()
    error = error_of(compare, names, device)
    if error is None:
        return Verdict.SAME, None
    if isinstance(error, torch.AcceleratorError):  # after it, eager would fail too
        return Verdict.FAILS, error
    if refusal := error_of(effects, names, names["program"], device):
        return Verdict.EAGER_REFUSES, refusal
    # This backend traces as ours does, and then runs torch's own kernels.
    match error_of(compare, names, device, "aot_eager"):
        case None:
            return Verdict.FAILS, error
        case AssertionError() as difference if not _is_from_torch(difference):
            # torch's fault must not hide one of ours, so we have to be wrong in the same way.
            ours = error_of(compare, names, device, "fuser", "aot_eager")
            return (Verdict.FAILS, ours) if ours else (Verdict.TORCH_DIFFERS, difference)
        case refusal:
            return Verdict.TORCH_REFUSES, refusal


def _is_from_torch(error):
    """Whether an error arose outside the comparison, as torch's internal assertions do."""
    trace = error.__traceback__
    while trace and not trace.tb_frame.f_code.co_name.startswith("assert_same"):
        trace = trace.tb_next
    return trace is None


def _failure(device, source):
    verdict, error = judge(source, device)
    return error if verdict is Verdict.FAILS else None


def report(seed, device, shrinks):
    """The verdict on a seed, and the text to print for it."""
    source = generate(seed)
    verdict, error = judge(source, device)
    if verdict is Verdict.SAME:
        return verdict, ""
    if verdict is not Verdict.FAILS:
        return verdict, f"# seed {seed} is {verdict.value}: {error!r:.200}"
    if shrinks:
        source, error = shrink(source, error, partial(_failure, device))
    heading = f"seed {seed} failed: {type(error).__name__}: {error!s:.1500}"
    return verdict, f"{textwrap.indent(heading, '# ')}\n{source.script(device)}"


def main():
    args = seed_parser(__doc__).parse_args()
    start, seeds_with = time.monotonic(), defaultdict(list)
    each = partial(report, device=args.device, shrinks=args.shrink)
    for done, (seed, (verdict, text)) in enumerate(map_seeds(each, args), 1):
        seeds_with[verdict].append(seed)
        if text:
            print(text, flush=True)
        if done % 100 == 0:
            print(f"# {done} done, in {time.monotonic() - start:.0f} s", flush=True)
    for verdict in Verdict:
        found = seeds_with[verdict]
        listed = f": {found}" if found and verdict is not Verdict.SAME else ""
        print(f"# {len(found)} of {args.count} {verdict.value}{listed}")
    return bool(seeds_with[Verdict.FAILS])


if __name__ == "__main__":
    sys.exit(main())
