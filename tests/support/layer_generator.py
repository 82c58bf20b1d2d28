"""Draws small networks from the layers of real models, wired in ways that no model would be.

Each step adds one line of Python. It is tried on meta tensors, and dropped if torch refuses it.
"""

import random
from contextlib import suppress
from dataclasses import replace

import torch

from support.layer_source import PRELUDE, Input, LayerSource, Line

# For each scale: the batches, the lengths, the widths, and the most elements of a value.
_SIZES = {
    False: ((1, 1, 2, 3), (1, 1, 3, 8, 20, 33, 48), (16, 24, 32, 64, 100, 256, 512), 2**14),
    True: (
        (1, 1, 2, 8, 13),
        (1, 1, 4, 16, 197, 512, 1000, 2048),
        (64, 128, 768, 1000, 1024, 2560, 4096, 5001),
        2**28,
    ),
}
_UNARY = (
    "F.gelu({0})",
    "F.silu({0})",
    "{0}.tanh()",
    "{0}.sigmoid()",
    "{0} * 0.5",
    "1 - {0}",
    "{0}.float().sin().to({0}.dtype)",
    "{0}.detach()",
    "{0}.contiguous()",
    "{0}.clone()",
)
_MASKS = (
    "{0}",
    "{0}.masked_fill(distance({0}) < 0, -torch.inf)",
    "{0}.masked_fill(distance({0}).abs() > 9, -1e4)",
    "torch.where(distance({0}) >= 0, {0}, torch.finfo({0}.dtype).min)",
    "{0} - 0.1 * distance({0}).abs()",
    "5 * ({0} / 5).tanh()",
)


class _Generator:
    def __init__(self, seed, is_large):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        batches, self.lengths, self.widths, self.most = _SIZES[is_large]
        self.dtype = self.pick([torch.bfloat16] * 4 + [torch.float16, torch.float32])
        self.trains = self.chance(0.5)
        self.inputs, self.lines, self.values, self.weights = [], [], [], []
        self.names = {}
        exec(PRELUDE, self.names)
        shape = self.pick(batches), self.pick(self.lengths), self.pick(self.widths)
        self.values.append(self.input(*shape[self.chance(0.3) :]))

    def chance(self, probability):
        return self.random.random() < probability

    def input(self, *shape, **how):
        how = {"dtype": self.dtype, "has_gradient": self.trains and self.chance(0.9)} | how
        new = Input(f"x{len(self.inputs)}", shape, **how)
        self.inputs.append(new)
        self.names[new.name] = new.make("meta")
        return new.name

    def indices(self, limit, *shape):
        return self.input(*shape, dtype=torch.int64, limit=limit, has_gradient=False)

    def value(self):
        name = self.values[-1] if self.chance(0.6) else self.pick(self.values)
        return name, self.names[name].shape

    def alike(self, shape):
        """An earlier value of this shape, or a new input."""
        found = [name for name in self.values if self.names[name].shape == shape]
        return self.pick(found) if found and self.chance(0.8) else self.input(*shape)

    def dim(self, shape):
        return len(shape) - 1 if self.chance(0.5) else self.random.randrange(len(shape))

    def add(self, text):
        result = eval(text, self.names)
        if not (0 < result.numel() <= self.most and 2 <= result.ndim <= 5):
            raise ValueError("no later step could use it")
        name = f"v{len(self.lines)}"
        self.names[name] = result
        self.lines.append(Line(name, text, tuple(result.shape), result.dtype))
        self.values.append(name)
        return name

    def weight(self, n, k):
        earlier = [text for text, shape in self.weights if shape == (n, k)]
        if earlier and self.chance(0.3):
            return self.pick(earlier)
        scale, integers = k**-0.5, {"limit": 100, "has_gradient": False}
        match self.random.randrange(10):
            case 0:
                text = f"{self.input(k, n, scale=scale)}.t()"
            case 1:
                text = f"{self.input(n + 24, k, scale=scale)}[{self.pick([3, 8, 24])}:][:{n}]"
            case 2:
                text = f"{self.input(n, 2 * k, scale=scale)}.chunk(2, 1)[{self.pick([0, 1])}]"
            case 3:
                text = f"{self.input(n, k, scale=scale, dtype=torch.float32)}.to({self.dtype})"
            case 4:
                levels = self.input(n, k, dtype=torch.int8, **integers)
                scales = self.input(*self.pick([(n, 1), (k,), (1,)]), scale=scale / 30)
                text = f"(({levels}.to({self.dtype}) - 50) * {scales})"
            case 5:
                text = f"{self.input(3, n, k, scale=scale)}[1]"
            case _:
                text = self.input(n, k, scale=scale)
        self.weights.append((text, (n, k)))
        return text

    def project(self, x, n):
        bias = self.input(n) if self.chance(0.3) else None
        return self.add(f"F.linear({x}, {self.weight(n, self.names[x].shape[-1])}, {bias})")

    def linear(self, x, shape):
        for _ in range(self.pick([1, 1, 1, 2, 3])):
            self.project(x, self.pick([shape[-1], *self.widths]))

    def gate(self, x, shape):
        n = self.pick(self.widths)
        if self.chance(0.5):
            return self.add(f"F.silu({self.project(x, n)}) * {self.project(x, n)}")
        both = self.project(x, 2 * n)
        pairs = f"{both}[..., ::2] * {both}[..., 1::2].sigmoid()"
        self.add(self.pick([f"F.glu({both})", pairs]))

    def product(self, x, shape):
        other = self.alike(shape)
        rows, columns = (size**-0.5 for size in shape[-2:])
        self.add(self.pick([f"{x} @ {other}.mT * {columns:.3f}", f"{x}.mT @ {other} * {rows:.3f}"]))

    def pointwise(self, x, shape):
        self.add(self.pick(_UNARY).format(x))

    def binary(self, x, shape):
        sizes = [size if self.chance(0.6) else 1 for size in shape]
        other = self.alike(shape) if self.chance(0.6) else self.input(*sizes[self.chance(0.5) :])
        self.add(f"{x} {self.pick('++-*')} {other}")

    def norm(self, x, shape):
        dim, weight = self.dim(shape), self.input(shape[-1])
        scale = f"({x}.float().square().mean({dim}, True) + 0.1).rsqrt().to({x}.dtype)"
        forms = (
            f"F.layer_norm({x}, {x}.shape[-1:], {weight}, eps=0.1)",
            f"{x} * {scale} * {weight}",
            f"F.group_norm({x}, 1, eps=0.1)",
            f"F.batch_norm({x}, None, None, training=True, eps=0.1)",
            f"{x}.softmax({dim})",
            f"{x}.log_softmax({dim})",
        )
        self.add(self.pick(forms))

    def reduction(self, x, shape):
        kind = self.pick(["mean", "logsumexp", "square().mean"])
        self.add(f"{x}.{kind}({self.dim(shape)}, keepdim={self.chance(0.7)})")

    def view(self, x, shape):
        dim, other = self.dim(shape), self.dim(shape)
        forms = (
            f"{x}.transpose({dim}, {other})",
            f"{x}.unflatten({dim}, ({self.pick([1, 2, 4])}, -1))",
            f"{x}.flatten({dim - 1}, {dim})",
            f"{x}.chunk(2, {dim})[-1]",
            f"{x}.movedim({dim}, -1)[..., 1:].movedim(-1, {dim})",
            f"{x}.select({dim}, -1)",
            f"{x}.roll(1, {dim})",
            f"{x}.flip({dim})",
            f"{x}.repeat_interleave(2, {dim})",
            f"{x}.expand(2, *{x}.shape)",
            f"F.pad({x}, ({self.pick([0, 3])}, 8))",
            f"torch.cat([{x}, {self.alike(shape)}], {dim})",
        )
        self.add(self.pick(forms))

    def heads(self, x, count, size):
        y = self.add(f"{self.project(x, count * size)}.unflatten(-1, ({count}, -1))")
        y = self.add(f"{y}.transpose(-2, -3)")
        if self.chance(0.3):
            cos, sin = (self.input(*self.names[y].shape[-2:], has_gradient=False) for _ in "cs")
            y = self.add(f"{y} * {cos} + {self.pick(['halves', 'pairs'])}({y}) * {sin}")
        return y

    def cached(self, x):
        *outer, length, size = self.names[x].shape
        if self.trains or length > 20 or self.chance(0.3):
            return x
        cache = self.input(*outer, length + 30 + self.pick(self.lengths), size)
        places = f"{self.indices(30, 1)} + torch.arange({x}.shape[-2], device={x}.device)"
        return self.add(f"{cache}.index_copy_(-2, {places}, {x})")

    def attention(self, x, shape):
        sizes = (16, 40, 64, 128) if self.most > 2**20 else (8, 16, 24)
        heads, shared, size = self.pick([1, 2, 3]), self.pick([1, 1, 2, 4]), self.pick(sizes)
        q = self.heads(x, heads * shared, size)
        state = self.random.getstate()
        k = self.cached(self.heads(x, heads, size))
        self.random.setstate(state)  # The values get a cache of the same length.
        v = self.cached(self.heads(x, heads, size))
        if shared > 1:
            k, v = (self.add(f"{each}.repeat_interleave({shared}, -3)") for each in (k, v))
        *outer, rows, _ = self.names[q].shape
        sides = [size if self.chance(0.5) else 1 for size in (*outer, rows)]
        bias = self.input(*sides, self.names[k].shape[-2])
        if self.chance(0.4):
            mask = self.pick(["None", "is_causal=True", bias, f"{bias} > -1"])
            y = self.add(f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask})")
        else:
            scores = f"({q} @ {k}.mT * {size**-0.5:.3f}{f' + {bias}' if self.chance(0.3) else ''})"
            masked = self.pick(_MASKS).format(self.add(scores))
            weights = self.add(f"({masked}).softmax(-1).to({v}.dtype)")
            y = self.add(f"{weights} @ {v}")
            self.values.remove(weights)
        self.add(f"{y}.transpose(-2, -3).flatten(-2)")

    def scan(self, x, shape):
        dim = self.dim(shape)
        forms = f"{x}.cumsum({dim}) * {shape[dim] ** -0.5:.3f}", f"{x}.logcumsumexp({dim})"
        ranked = f"{x}.detach().topk(2, {dim})[0]", f"{x}.detach().sort({dim})[0]"
        self.add(self.pick([*forms, *ranked, f"{x}.detach().cummax({dim})[0]"]))

    def indexing(self, x, shape):
        dim, size = self.dim(shape), self.pick(self.lengths)
        other = [*shape[:dim], size, *shape[dim + 1 :]]
        match self.random.randrange(4):
            case 0:
                self.add(f"{x}.index_select({dim}, {self.indices(shape[dim], size)})")
            case 1:
                self.add(f"{x}.gather({dim}, {self.indices(shape[dim], *other)})")
            case 2:
                target, places = self.input(*other), self.indices(size, shape[dim])
                self.add(f"{target}.index_add({dim}, {places}, {x})")
            case _:
                target, places = self.input(*other), self.indices(size, *shape)
                self.add(f"{target}.scatter_add({dim}, {places}, {x})")

    def window(self, x, shape):
        if len(shape) not in (3, 4):
            return
        rank, side = len(shape) - 2, self.pick([1, 2, 3, 4])
        if self.chance(0.5):
            x = self.add(f"{x}.movedim(-1, 1)")
        channels = self.names[x].shape[1]

        def filters(count, inputs):
            return self.input(count, inputs, *[side] * rank, scale=(inputs * side**rank) ** -0.5)

        match self.random.randrange(4):
            case 0:
                options = f"stride={self.pick([1, 2])}, padding={side // 2}, groups={channels}"
                self.add(f"F.conv{rank}d({x}, {filters(channels, 1)}, {options})")
            case 1:
                self.add(f"F.conv{rank}d({x}, {filters(32, channels)}, {self.input(32)}, {side})")
            case 2:
                self.add(f"F.avg_pool{rank}d({x}, {side}, {self.pick([1, 2])})")
            case _:
                mode = self.pick(["nearest", "linear" if rank == 1 else "bilinear"])
                self.add(f"F.interpolate({x}, scale_factor=2, mode={mode!r})")

    def update(self, x, shape):
        state = self.input(*shape, has_gradient=False)
        self.add(f"{state}.mul_(0.9).add_({x}.detach())")

    def step(self):
        steps = {self.linear: 6, self.gate: 1, self.product: 1, self.attention: 2, self.norm: 3}
        steps |= {self.pointwise: 3, self.binary: 4, self.reduction: 2, self.view: 4}
        steps |= {self.scan: 1, self.indexing: 2, self.window: 1, self.update: 1}
        (step,) = self.random.choices([*steps], [*steps.values()])
        with suppress(RuntimeError, ValueError, IndexError):
            step(*self.value())


def generate(seed, is_large=False):
    """A large network has the sizes of a real model's, and is only for compiling."""
    generator = _Generator(seed, is_large)
    steps = generator.random.randint(3, 24 if is_large else 9)
    while (steps := steps - 1) >= 0 or not generator.lines:
        generator.step()
    source = LayerSource(
        seed,
        tuple(generator.inputs),
        tuple(generator.lines),
        is_dynamic=generator.chance(0.35),
        matmul=generator.pick(["auto", "generated"]),
    )
    read = {name for line in source.lines for name in line.operands}
    results = (k.name for k in source.lines if k.name not in read or generator.chance(0.1))
    return replace(source, results=tuple(results)).pruned()
