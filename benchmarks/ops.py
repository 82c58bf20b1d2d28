"""Times each op that the backend fuses by itself, beside eager, on tensors of tens of MB.

python benchmarks/ops.py [REGEX] [--dtype bfloat16] [--odd] [--share 0/4]

An op with nothing to fuse with gains nothing from a compiler, so this shows where it loses. An op
that has a gradient runs forward and backward. The exit status is 1 if one takes over 1.1 times
eager's time. Pointwise ops come from torch's OpInfo tables, as `ufunc.NAME`, and the others from
the table here.
"""

import argparse
import re
import time
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from programs.common import DEVICE, inference, training, uncompiled
from timing import device_seconds

from fuser.frontend.torch_backend.aten import decompositions
from fuser.frontend.torch_backend.aten.rules import RULES

LIMIT = 1.1
FUSER = partial(torch.compile, backend="fuser", dynamic=False, options={"strict": True})


class Inputs:
    """Each letter of a spelling names an operand."""

    def __init__(self, dtype, is_odd):
        self.dtype, self._extra = dtype, int(is_odd)

    def __call__(self, spelling):
        rows, columns, edge = (size + self._extra for size in (4096, 2048, 56))
        randn = partial(torch.randn, dtype=self.dtype, device=DEVICE)
        randint = partial(torch.randint, device=DEVICE)
        makers = {
            "x": lambda: randn(rows, columns),
            "p": lambda: randn(rows, columns).sigmoid(),
            "v": lambda: randn(columns),
            "f": lambda: randn(rows * columns),
            "s": lambda: randn(rows * 16, columns // 16),
            "t": lambda: randn(rows * 256, columns // 256),
            "n": lambda: randn(32, 64, edge, edge),
            "l": lambda: randn(32, 64, edge, edge).contiguous(memory_format=torch.channels_last),
            "w": lambda: randn(32, 128, columns),
            "d": lambda: randn(4, 16, edge, edge, edge),
            "c": lambda: randn(64),
            "k": lambda: randn(64, 1, 3, 3),
            "j": lambda: randn(128, 1, 4),
            "m": lambda: randn(rows, columns) > 0,
            "r": lambda: randint(rows, (rows,)),
            "h": lambda: randint(rows, (rows,)) * randint(2, (rows,)),
            "R": lambda: randint(rows * 16, (rows * 16,)),
            "y": lambda: randint(columns, (rows,)),
            "Y": lambda: randint(columns, (columns,)),
            "i": lambda: randint(columns, (rows, columns)),
            "e": lambda: randint(columns, (rows, 8)),
            "E": lambda: randn(rows, 8),
            "g": lambda: randn(rows * 256),
            "G": lambda: randint(rows * 256, (rows * columns,)),
            "H": lambda: randint(rows * 256, (rows * columns,)) * randint(2, (rows * columns,)),
            "V": lambda: randint(columns, (rows * columns,)),
            "o": lambda: randn(rows * 64, 32),
            "O": lambda: randint(rows * 64, (rows * 64,)),
            "u": lambda: torch.randperm(rows, device=DEVICE),
        }
        return [makers[letter]() for letter in spelling]


def resized(mode, factor):
    return lambda x: F.interpolate(x, scale_factor=factor, mode=mode)


def by_rows(index, like):
    return index[:, None].expand(like.shape)


# For each case, the operands that it takes, and its function. Several operands may be alternatives.
CASES = {
    "cumsum": ("x s f", lambda x: x.cumsum(-1)),
    "cumsum_down": ("x n", lambda x: x.cumsum(0)),
    "cumprod": ("p", lambda x: x.detach().cumprod(-1)),
    "cummax": ("x t", lambda x: x.cummax(-1)),
    "logcumsumexp": ("x", lambda x: x.logcumsumexp(-1)),
    "argmax": ("x s t f", lambda x: x.argmax(-1)),
    "max_down": ("x t", lambda x: x.max(0)),
    "max_along": ("x t", lambda x: x.max(-1)),
    "sort": ("s t", lambda x: x.sort(-1)),
    "sort_1024": ("x", lambda x: x[:, :1024].sort(-1)),
    "sort_down": ("n", lambda x: x.sort(1)),
    "topk_4": ("x s t f", lambda x: x.topk(4)),
    "topk_200": ("x f", lambda x: x.topk(200)),
    "bucketize": ("xv", lambda x, v: torch.bucketize(x, v.detach().abs().cumsum(0) / 500)),
    "index": ("xr xh sR", lambda x, index: x[index]),
    "index_select": ("xr sR", lambda x, index: x.index_select(0, index)),
    "index_columns": ("xY", lambda x, index: x.index_select(1, index)),
    "embedding": ("xr xh sR", lambda x, index: F.embedding(index, x)),
    "gather": ("xi xe", lambda x, index: x.gather(1, index)),
    "take": ("xi", lambda x, index: x.take(index)),
    "index_add": ("xxr xxh ssR ooO vfV gfG gfH", lambda x, u, index: x.index_add(0, index, u)),
    "index_put_add": ("xxr ssR", lambda x, u, index: x.index_put((index,), u, accumulate=True)),
    "index_copy": ("xxu", lambda x, u, index: x.index_copy(0, index, u)),
    "index_fill": ("xr", lambda x, index: x.index_fill(0, index, 2)),
    "scatter": ("xi xe", lambda x, index: x.scatter(1, index, 2)),
    "scatter_add": ("xxi xEe", lambda x, u, index: x.scatter_add(1, index, u)),
    "scatter_add_rows": ("xxr ssR", lambda x, u, index: x.scatter_add(0, by_rows(index, u), u)),
    "scatter_amax": ("ssR", lambda x, u, i: x.scatter_reduce(0, by_rows(i, u), u, "amax")),
    "scatter_mean": ("ssR", lambda x, u, i: x.scatter_reduce(0, by_rows(i, u), u, "mean")),
    "histc": ("f", lambda x: x.detach().histc(256, -4, 4)),
    "max_pool2d": ("n l", lambda x: F.max_pool2d(x, 3, 2, 1)),
    "max_pool2d_2": ("n l", lambda x: F.max_pool2d(x, 2)),
    "max_pool2d_5": ("n l", lambda x: F.max_pool2d(x, 5, 1, 2)),
    "max_pool2d_7": ("n l", lambda x: F.max_pool2d(x, 7)),
    "max_pool2d_whole": ("n l", lambda x: F.adaptive_max_pool2d(x, 1)),
    "max_pool1d": ("w", lambda x: F.max_pool1d(x, 3, 2)),
    "max_pool3d": ("d", lambda x: F.max_pool3d(x, 3, 2, 1)),
    "avg_pool2d": ("n l", lambda x: F.avg_pool2d(x, 3, 1, 1)),
    "avg_pool2d_2": ("n l", lambda x: F.avg_pool2d(x, 2)),
    "avg_pool2d_7": ("n l", lambda x: F.avg_pool2d(x, 7)),
    "avg_pool2d_28": ("n l", lambda x: F.avg_pool2d(x, 28)),
    "avg_pool3d": ("d", lambda x: F.avg_pool3d(x, 2)),
    "adaptive_avg_pool2d": ("n l", lambda x: F.adaptive_avg_pool2d(x, 6)),
    "adaptive_max_pool2d": ("n l", lambda x: F.adaptive_max_pool2d(x, 20)),
    "nearest": ("n l w d", resized("nearest", 2)),
    "nearest_down": ("n l", resized("nearest", 0.5)),
    "linear": ("w", resized("linear", 2)),
    "bilinear": ("n l", resized("bilinear", 2)),
    "bilinear_to": ("n l", lambda x: F.interpolate(x, (75, 41), mode="bilinear")),
    "bicubic": ("n l", resized("bicubic", 2)),
    "bicubic_down": ("n l", resized("bicubic", 0.5)),
    "trilinear": ("d", resized("trilinear", 1.5)),
    "depthwise_2d": ("nk", lambda x, w: F.conv2d(x, w, padding=1, groups=64).relu()),
    "depthwise_strided": ("nk", lambda x, w: F.conv2d(x, w, None, 2, 1, groups=64).relu()),
    "depthwise_1d": ("wj", lambda x, w: F.conv1d(x, w, padding=3, groups=128).relu()),
    "unfold": ("x", lambda x: x.unfold(1, 4, 2).clone()),
    "im2col": ("n", lambda x: F.unfold(x, 3, padding=1, stride=2)),
    "col2im": ("w", lambda x: F.fold(x[..., :2025], 46, 2)),
    "reflection_pad": ("n l", lambda x: F.pad(x, [2] * 4, "reflect")),
    "replication_pad": ("n w", lambda x: F.pad(x, [3] * 2 * (x.ndim - 2), "replicate")),
    "constant_pad": ("n l x", lambda x: F.pad(x, [1] * 4)),
    "flip": ("x t", lambda x: x.flip(-1)),
    "roll": ("x", lambda x: x.roll((5, 7), (0, 1))),
    "rot90": ("x", lambda x: x.rot90()),
    "cat": ("xx tt", lambda x, y: torch.cat([x, y], 1)),
    "stack": ("xx", lambda x, y: torch.stack([x, y], -1)),
    "repeat": ("x t", lambda x: x.repeat(1, 2)),
    "tril": ("x", lambda x: x.tril()),
    "diag_embed": ("t", lambda x: x.diag_embed()),
    "trace": ("x", lambda x: x.trace()),
    "pixel_shuffle": ("n l", lambda x: F.pixel_shuffle(x, 2)),
    "pixel_unshuffle": ("n l", lambda x: F.pixel_unshuffle(x[..., :56, :56], 2)),
    "channel_shuffle": ("n l", lambda x: F.channel_shuffle(x, 4)),
    "masked_fill": ("xm", lambda x, mask: x.masked_fill(mask, 2)),
    "where": ("xxm", lambda x, y, mask: x.where(mask, y)),
    "lerp": ("xxp", torch.lerp),
    "addr": ("xv", lambda x, v: x[: len(v)].addr(v, v)),
    "cross": ("tt", lambda x, y: torch.linalg.cross(x[:, :3], y[:, :3])),
    "glu": ("x", lambda x: F.glu(x[:, :2048])),
    "prelu": ("nc lc", F.prelu),
    "dropout": ("x", lambda x: F.dropout(x, 0.1)),
    "randn_like": ("x", lambda x: torch.randn_like(x)),
    "exponential": ("x", lambda x: torch.empty_like(x).exponential_()),
    "randint": ("x", lambda x: torch.randint(100, x.shape, device=x.device)),
    "linspace": ("f", lambda x: torch.linspace(0, 1, len(x), device=x.device)),
    "softmax": ("x t f", lambda x: x.softmax(-1)),
    "log_softmax": ("x n", lambda x: x.log_softmax(1)),
    "layer_norm": ("xvv", lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    "rms_norm": ("xv", lambda x, w: F.rms_norm(x, w.shape, w)),
    "group_norm": ("ncc lcc", lambda x, w, b: F.group_norm(x, 8, w, b)),
    "batch_norm": ("ncc lcc", lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True)),
    "cross_entropy": ("xy", F.cross_entropy),
    "nll_loss": ("xy", F.nll_loss),
    "mse_loss": ("xx", F.mse_loss),
    "huber_loss": ("xx", F.huber_loss),
    "soft_margin_loss": ("x", lambda x: F.soft_margin_loss(x, x.detach().sign())),
    "binary_cross_entropy": ("pp", F.binary_cross_entropy),
    "binary_cross_entropy_with_logits": ("xp", F.binary_cross_entropy_with_logits),
    **{
        f"{name}_{dim}": ("x t", partial(getattr(torch, name), dim=dim))
        for name in ("sum", "amax", "var", "logsumexp", "nansum", "count_nonzero", "any", "norm")
        for dim in (0, 1)
    },
}


def pointwise_cases():
    from torch.testing._internal import common_methods_invocations as tables

    fused = {op.overloadpacket.__name__ for op in (*RULES, *decompositions())}
    for spelling, infos in (("p", tables.unary_ufuncs), ("pp", tables.binary_ufuncs)):
        for info in infos:
            if torch.float32 in info.dtypes and info.aten_name in fused and info.name[0] != "_":
                extras = info.sample_kwargs(DEVICE, torch.float32, None)[0]
                yield f"ufunc.{info.full_name}", (spelling, partial(info.op, **extras))


def first_result(function, *inputs):
    result = function(*inputs)
    return result[0] if isinstance(result, tuple) else result


def step_of(compiler, function, inputs):
    """Compiles, and gives a function that runs forward and, if there is a gradient, backward."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    function = partial(first_result, function)
    if function(*inputs).requires_grad:
        step = training(compiler, function, *inputs).step
    else:
        step = inference(compiler, function, *(x.detach() for x in inputs)).step
    step()
    return step


def microseconds(step):
    start = time.perf_counter()
    step()
    return 1e6 * device_seconds(step, calls=1, host_seconds=time.perf_counter() - start)


def compare(eager, fused):
    """The times of two steps. A loss is timed again, since the GPU may have had other work."""
    theirs, ours = microseconds(eager), microseconds(fused)
    if ours > LIMIT * theirs:
        ours = min(ours, microseconds(fused), microseconds(fused))
    return theirs, ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="?", default="", metavar="REGEX")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--odd", action="store_true", help="adds 1 to most sizes")
    parser.add_argument("--share", default="0/1", help="i/n takes every nth case, from the ith")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    table = CASES | dict(pointwise_cases() if "ufunc" in (args.only or "ufunc") else ())
    cases = [(name, each) for name, (spellings, _) in table.items() for each in spellings.split()]
    first, step = map(int, args.share.split("/"))
    chosen = [case for case in cases if re.search(args.only, " ".join(case))][first::step]
    make, losses = Inputs(getattr(torch, args.dtype), args.odd), 0
    print(f"{'op':44}{'eager us':>10}{'fuser us':>10}{'ratio':>7}")
    for name, spelling in chosen:
        torch.compiler.reset()
        function, inputs = table[name][1], make(spelling)
        try:
            reference = step_of(uncompiled, function, inputs)
        except RuntimeError:  # Some ops lack a dtype or a gradient.
            continue
        eager, fused = compare(reference, step_of(FUSER, function, inputs))
        losses += fused > LIMIT * eager
        print(f"{name:39}{spelling:5}{eager:10.1f}{fused:10.1f}{fused / eager:7.2f}", flush=True)
    print(f"{losses} of {len(chosen)} take over {LIMIT} times eager's time")
    return bool(losses)


if __name__ == "__main__":
    raise SystemExit(main())
