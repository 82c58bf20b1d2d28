"""What the scripts share that check a range of seeds."""

import argparse
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from support import DEVICE


def seed_parser(doc):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=DEVICE)
    parser.add_argument("--shrink", action="store_true", help="print a small case that fails")
    return parser


def _start_worker():
    torch.set_num_threads(1)
    gc.freeze()  # or every full collection walks all of torch


def map_seeds(check, args):
    """Each seed with what `check` gives for it, in order."""
    seeds = range(args.first, args.first + args.count)
    if args.jobs == 1:
        _start_worker()
        yield from zip(seeds, map(check, seeds))
        return
    with ProcessPoolExecutor(
        args.jobs, multiprocessing.get_context("spawn"), _start_worker
    ) as pool:
        yield from zip(seeds, pool.map(check, seeds))


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    return None


def shrink(source, error, failure):
    """A smaller source for which `failure` gives the same type of error, and that error."""
    candidates = source.smaller()
    while candidate := next(candidates, None):
        if type(other := failure(candidate)) is type(error):
            source, error, candidates = candidate, other, candidate.smaller()
    return source, error
