"""Random products with random epilogues and tiles, against the reference evaluator."""

import random

import pytest
import torch
from support import DEVICE
from support.products import generated, integers, needs_wgmma, program_with, steps_of, tile

from fuser import DataType
from fuser.passes.products.choose import shapes
from fuser.runtime.compile.compiler import Refusal

SEEDS = range(120 if DEVICE == "cuda" else 10)
UNARY = ["relu", "neg", "abs", "tanh", "sigmoid", "silu"]
BINARY = ["add", "sub", "mul", "maximum"]
STORED = [DataType.BFloat16, DataType.Half, DataType.Float]


def draw(rng, prologues=(None, None, "relu", "abs")):
    """A function for `define`, and its inputs."""
    dtype = rng.choice([torch.bfloat16, torch.float16])
    batch = rng.choice([(), (), (2,)])
    m, n = (rng.choice([8 * rng.randint(1, 18), rng.randint(2, 140)]) for _ in range(2))
    inputs, steps = [], []

    def operand(*shape, **keywords):
        inputs.append(integers(*shape, **{"dtype": dtype, **keywords}))
        return len(inputs) - 1

    def product(lhs=None):
        k = inputs[lhs].shape[-1] if lhs is not None else rng.randint(2, 150)
        lhs = operand(*batch, m, k, transposed=rng.random() < 0.3) if lhs is None else lhs
        prologue, computed = rng.choice(prologues), rng.randrange(2)
        stored = rng.choice([dtype, torch.int8]) if prologue and computed else dtype
        rhs = operand(*rng.choice([batch, ()]), k, n, dtype=stored, transposed=rng.random() < 0.5)

        def multiply(ops, x):
            factors = [x[lhs], x[rhs]]
            if prologue:
                factors[computed] = ops.cast(
                    getattr(ops, prologue)(factors[computed]), x[0].dtype()
                )
            return ops.matmul(*factors)

        return multiply

    def side():
        if rng.random() < 0.25:
            return product(rng.choice([0, None]))
        dims = rng.choice([(-2, -1), (-2, -1), (-1,), (-2,)])
        kept = [dim % (len(batch) + 2) for dim in dims]
        shape = [(*batch, m, n)[dim] for dim in kept]
        stored, is_transposed = rng.choice([dtype, dtype, torch.float32]), rng.random() < 0.2
        position = operand(*shape, dtype=stored, transposed=is_transposed and len(shape) > 1)
        return lambda ops, x: lambda like: ops.broadcast_in_dim(x[position], like.shape(), kept)

    first = product()
    for _ in range(rng.randint(0, 4)):
        name = rng.choice(UNARY + 2 * BINARY)
        stored = rng.choice(STORED) if rng.random() < 0.2 else None
        steps.append((name, side() if name in BINARY else None, stored))
    last, reduced = rng.choice(STORED), rng.choice([None, None, None, -1, -2])

    def function(ops, *x):
        value, outputs = first(ops, x), []
        for name, other, stored in steps:
            others = [other(ops, x)] if other else []
            value = getattr(ops, name)(value, *(o(value) if callable(o) else o for o in others))
            outputs += [ops.cast(value, stored)] if stored else []
        outputs.append(ops.cast(ops.neg(value), last))
        return (
            [*outputs, ops.sum(ops.cast(value, DataType.Float), [reduced])] if reduced else outputs
        )

    return function, inputs


@needs_wgmma
@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_product(seed):
    rng = random.Random(seed)
    function, inputs = draw(rng)
    fd = generated(function, inputs)
    expected = fd.validate(inputs)
    shape = rng.choice([each for each in shapes() if each.rows * each.columns <= 128 * 128])
    cluster = shape.cluster_rows, shape.cluster_columns
    settings = tile(shape.rows, shape.columns - rng.choice([0, 0, 16, 32]), shape.teams, cluster)
    parts = rng.choice([1, 1, 2, 3])
    swaps = int(parts == 1 and rng.random() < 0.5)
    program = program_with(fd, **settings, split_k=parts, swap_sides=swaps)
    try:
        outputs = program(inputs)
    except Refusal as refusal:
        assert any(words in str(refusal) for words in ("does not fit", "prologue"))
    else:
        assert "matmul" in steps_of(program.last_plan)
        torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_product_on_mma_sync(seed):
    function, inputs = draw(random.Random(seed), prologues=[None])
    first = inputs[0]
    inputs[0] = torch.cat([first[..., :1], first], -1)[..., 1:]  # TMA cannot start there
    fd = generated(function, inputs)
    fd.validate(inputs)
    assert any("mma_sync(" in kernel.source for kernel in fd.explain(inputs).kernels)


@needs_wgmma
@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS[::3])
def test_random_groups(seed):
    rng = random.Random(seed)
    m, n, k, groups = (
        rng.randint(2, 300),
        *(8 * rng.randint(1, 12) for _ in "nk"),
        rng.randint(2, 9),
    )
    ends = sorted(rng.choice([rng.randint(0, m), m // 2]) for _ in range(groups - 1))
    ends = torch.tensor([*ends, m], dtype=torch.int32, device=DEVICE)
    weights = integers(groups, k, n, transposed=rng.random() < 0.5)
    name, stored = rng.choice(BINARY), rng.choice(STORED)

    def function(ops, x, w, dy, ends):
        y = getattr(ops, name)(ops.grouped_mm(x, w, ends), dy)
        return ops.cast(y, stored), ops.grouped_mm(ops.permute(x, [1, 0]), dy, ends)

    fd = generated(function, inputs := [integers(m, k), weights, integers(m, n), ends])
    fd.validate(inputs)
    assert [kernel.scheduler for kernel in fd.explain(inputs).kernels] == ["matmul"] * 2
