"""Programs that update their inputs in place."""

import torch

from programs.common import Case, inference, program, randint, randn, randn32, rope, uncompiled


@program(full=(2**26,), tiny=(100,))
def ema_in_place(compiler, length):
    def update(average, value):
        return average.mul_(0.99).add_(value, alpha=0.01)

    average, value = randn32(length), randn32(length)
    return inference(compiler, update, average, value, floor_bytes=3 * average.nbytes)


@program(full=(16, 8, 8192, 128), tiny=(1, 2, 8, 8))
def cache_update(compiler, batch, heads, length, width):
    """Writes the key of one token into a KV cache."""

    def update(cache, key, cos, sin, position):
        cache[:, :, position] = rope(key, cos[position], sin[position])
        return key + 1

    key, cache = randn(batch, heads, 1, width), randn(batch, heads, length, width)
    cos, sin, position = randn(length, width), randn(length, width), randint(length, 1)
    case = inference(compiler, update, cache, key, cos, sin, position, floor_bytes=3 * key.nbytes)
    return Case(lambda: [*case.step(), cache], case.floor_bytes)


@program(full=(12, 768), tiny=(1, 8))
def clip_adamw(compiler, layers, width):
    """Gradient clipping and AdamW on the parameters of a GPT-2. Eager uses torch's fused AdamW."""
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer = [shape for n, k in linears for shape in [(n, k), (n,), (k,)]]
    shapes = [(50 * width, width), *layer * layers]
    parameters = [torch.nn.Parameter(randn32(*shape)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    implementation = {"fused": True} if compiler is uncompiled else {"foreach": True}
    optimizer = torch.optim.AdamW(parameters, lr=0.1, **implementation)

    @compiler
    def update():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    def step():
        update()
        return parameters[:8]

    # The norm reads the gradients. The update reads and writes them, the parameters and 2 moments.
    return Case(step, floor_bytes=9 * sum(parameter.nbytes for parameter in parameters))
