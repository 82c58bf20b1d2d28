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


def _parameters(layers, width):
    """Those of a GPT-2, each with a gradient."""
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer = [shape for n, k in linears for shape in [(n, k), (n,), (k,)]]
    shapes = [(50 * width, width), *layer * layers]
    parameters = [torch.nn.Parameter(randn32(*shape)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def _updating(update, parameters, passes):
    """`update` changes `parameters`, and must move their bytes `passes` times."""

    def step():
        with torch.no_grad():
            update()
        return parameters[:8]

    return Case(step, floor_bytes=passes * sum(parameter.nbytes for parameter in parameters))


@program(full=(12, 768), tiny=(1, 8))
def clip_adamw(compiler, layers, width):
    """Gradient clipping and AdamW on the parameters of a GPT-2. Eager uses torch's fused AdamW."""
    parameters = _parameters(layers, width)
    implementation = {"fused": True} if compiler is uncompiled else {"foreach": True}
    optimizer = torch.optim.AdamW(parameters, lr=0.1, **implementation)

    @compiler
    def update():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    # The norm reads the gradients. The update reads and writes them, the parameters and 2 moments.
    return _updating(update, parameters, passes=9)


@program(full=(12, 768), tiny=(1, 8))
def ema_of_model(compiler, layers, width):
    averages, parameters = _parameters(layers, width), _parameters(layers, width)
    update = compiler(lambda: torch._foreach_lerp_(averages, parameters, 0.01))
    return _updating(update, averages, passes=3)


@program(full=(12, 509), tiny=(1, 7))
def lion_odd(compiler, layers, width):
    """An optimizer that is written as a loop, on parameters of odd sizes."""
    parameters = _parameters(layers, width)
    momenta = [torch.zeros_like(parameter) for parameter in parameters]

    @compiler
    def update():
        for parameter, momentum in zip(parameters, momenta):
            direction = momentum.lerp(parameter.grad, 0.1).sign()
            parameter.mul_(0.999).sub_(direction, alpha=0.01)
            momentum.lerp_(parameter.grad, 0.01)

    return _updating(update, parameters, passes=5)


@program(full=(8, 768), tiny=(1, 8))
def factored_update(compiler, layers, width):
    """Like Adafactor, it keeps second moments only for the rows and the columns of a matrix."""
    matrices = [parameter for parameter in _parameters(layers, width) if parameter.ndim == 2]
    moments = [[matrix.new_ones(size) for size in matrix.shape] for matrix in matrices]

    @compiler
    def update():
        for matrix, (rows, columns) in zip(matrices, moments):
            rows.lerp_(matrix.grad.square().mean(1), 0.1)
            columns.lerp_(matrix.grad.square().mean(0), 0.1)
            scales = (rows / rows.mean()).rsqrt()[:, None] * columns.rsqrt()
            matrix.sub_(matrix.grad * scales, alpha=0.01)

    return _updating(update, matrices, passes=4)
