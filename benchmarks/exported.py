"""Exports `decode_1b`, and times its first token in a new process that has an empty disk cache.

    python benchmarks/exported.py

The clock runs from `import fuser` until the token is on the host. torch is imported and the GPU's
context is made before that, and the time for reading the weights is given apart.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class _Exported(Exception):
    """Ends the program's step, which would go on to capture a CUDA graph."""


class _WeightsClock(logging.Handler):
    """Times the step of the trace in which the weights are read."""

    def emit(self, record):
        if "reading the weights ..." in record.getMessage():
            self._start = time.perf_counter()
        elif "reading the weights took" in record.getMessage():
            self.seconds = time.perf_counter() - self._start


def export(folder, tiny):
    from programs import PROGRAMS

    import fuser

    def compiler(function):
        def export_and_stop(*inputs):
            start = time.perf_counter()
            fuser.export(function, inputs, folder / "model.fuser")
            megabytes = (folder / "model.fuser").stat().st_size / 1e6
            print(f"export              {time.perf_counter() - start:7.2f} s, {megabytes:.0f} MB")
            torch.save((inputs, function(*inputs)), folder / "example.pt")
            raise _Exported

        return export_and_stop

    program = PROGRAMS["decode_1b"]
    try:
        program.build(compiler, *(program.tiny if tiny else program.full)).step()
    except _Exported:
        sys.stdout.flush()


def first_token(folder):
    inputs, expected = torch.load(folder / "example.pt")
    weights = _WeightsClock()
    logging.getLogger("fuser").addHandler(weights)
    start = time.perf_counter()
    import fuser

    model = fuser.load(folder / "model.fuser")
    loaded = time.perf_counter()
    logits = model(*inputs)
    logits.argmax().item()
    first = time.perf_counter()
    model(*inputs).argmax().item()
    second = time.perf_counter()

    stats = fuser.stats()
    error = ((logits - expected).float().norm() / expected.float().norm()).item()
    print(f"weights             {weights.seconds:7.2f} s")
    print(f"imports and load    {loaded - start - weights.seconds:7.2f} s")
    print(f"first call          {first - loaded:7.2f} s")
    print(f"first token         {first - start - weights.seconds:7.2f} s, weights aside")
    print(f"second call         {(second - first) * 1e3:7.2f} ms")
    print(f"compiles            {stats.compiles} plans, {stats.kernel_compiles} kernels")
    print(f"Dynamo imported     {'torch._dynamo' in sys.modules}")
    print(f"error of the logits {error:.1e}, relative to eager's norm")
    # Rounding to bf16 adds up over the layers. Unrelated logits would have an error of 1.4.
    if stats.compiles or stats.kernel_compiles or not error < 0.1:
        sys.exit("the loaded model compiled, or differs from eager")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true", help="the default without a GPU")
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.load:
        return first_token(args.load)
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "simulator", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        export(Path(folder), args.tiny or DEVICE == "cpu")
        environment = os.environ | {"FUSER_CACHE_DIR": f"{folder}/cache", "FUSER_TRACE": "1"}
        command = [sys.executable, __file__, "--load", folder]
        sys.exit(subprocess.run(command, env=environment).returncode)


if __name__ == "__main__":
    main()
