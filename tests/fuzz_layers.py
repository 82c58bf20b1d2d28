"""Compares random networks under torch.compile with float64, and prints each one that fails.

python tests/fuzz_layers.py --first 0 --count 500 --jobs 16 --device cpu
"""

import sys
from functools import partial

from support.layer_generator import generate
from support.layer_source import compare, preview
from support.seeds import error_of, map_seeds, seed_parser, shrink


def report(args, seed):
    """The text to print for a seed that fails."""
    source = generate(seed, args.large)
    check = preview if args.large else partial(compare, device=args.device)
    if not (error := error_of(check, source)):
        return None
    if args.shrink:
        source, error = shrink(source, error, partial(error_of, check))
    return f"# seed {seed} failed: {error!r:.1500}\n{source}"


def main():
    parser = seed_parser(__doc__)
    parser.add_argument("--large", action="store_true", help="only compile, at a model's sizes")
    args, failures = parser.parse_args(), 0
    for _, text in map_seeds(partial(report, args), args):
        if text:
            failures += 1
            print(text, flush=True)
    print(f"# {failures} of {args.count} networks failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
