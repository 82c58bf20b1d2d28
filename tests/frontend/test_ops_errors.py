"""Promotion, and what each op refuses, with nvFuser's exception classes."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import DEVICE, define
from support.ops import on_device, run

from fuser import DataType, FusionDefinition


def evaluate(source):
    """`source` is an expression of the ops, the dtypes and these inputs."""
    with FusionDefinition() as fd:
        names = {name: getattr(fd.ops, name) for name in dir(fd.ops) if not name.startswith("_")}
        names |= {**DataType.__members__, "inf": math.inf}
        matrices = {"x": "Float", "h": "Half", "bf": "BFloat16", "d": "Double", "b": "Bool"}
        matrices |= {"i": "Int", "i32": "Int32", "u8": "UInt8", "i8": "Int8", "u64": "UInt64"}
        matrices |= {"z": "ComplexFloat", "f8": "Float8_e5m2"}
        for name, dtype in matrices.items():
            names[name] = fd.define_tensor([2, 3], dtype=DataType[dtype])
        for name, shape in {"x0": [], "v": [4], "column": [3, 1], "free": [-1, -1]}.items():
            names[name] = fd.define_tensor(shape)
        names["d0"] = fd.define_tensor([], dtype=DataType.Double)
        names["rows"] = fd.define_tensor([2], dtype=DataType.Int32)
        names["q"] = fd.define_tensor([1, 2, 4, 8])
        return eval(source, names)


PROMOTIONS = {
    "Float": [
        *("add(h, h)", "mul(bf, 2.0)", "neg(h)", "exp(f8)", "add(x, d0)", "add(h, bf)", "sin(i)"),
        *("truediv(i, i32)", "var(h, [0])", "abs(z)", "var_mean(z, [0])[0]", "mul(sum(x), d0)"),
        "addcmul(h, h, h, 2.0)",
    ],
    "Half": ["abs(h)", "clamp(h, 0, 1.0)", "where(b, h, 0.0)", "sum(h, 0)", "cumsum(h, 0)"],
    "Double": [
        "add(i, 1.0)",
        "truediv(b, 2.0)",
        "where(b, 1.0, 0.0)",
        "add(x0, d0)",
        "var(i, [0])",
    ],
    "Int": ["add(b, 1)", "sum(i32)", "prod(b, 0)", "div(i, i32)", "argsort(x, 0)"],
    "Int32": ["add(i32, 1)", "max(i32)", "cumsum(i32, 0)", "gcd(i32, b)"],
    "Int16": ["add(u8, i8)"],
    "UInt64": ["add(u64, i)", "mul(u64, 2)"],
    "Bool": ["add(b, b)", "bitwise_and(b, b)", "lt(h, i)", "logical_or(x, z)"],
    "ComplexFloat": ["add(x, 1j)", "mul(z, d0)", "add(z, i)", "complex(x, x)"],
    "ComplexDouble": ["add(z, d)", "add(i, 1j)", "mul(d, 1j)"],
}


@pytest.mark.parametrize("dtype", PROMOTIONS)
def test_promotion(dtype):
    results = evaluate(f"[{', '.join(PROMOTIONS[dtype])}]")
    for source, result in zip(PROMOTIONS[dtype], results):
        assert result.dtype() is DataType[dtype], source


REFUSED = {
    RuntimeError: [
        *("add(x, v)", "bitwise_and(x, i)", "bitwise_left_shift(b, b)", "nextafter(h, h)"),
        *("where(i, x, x)", "imag(x)", "complex(x, d)", "gcd(x, x)"),
        *("sum(x, [])", "sum(x, 2)", "sum(x, [0, -2])", "max(x, 0, False, Double)", "max(z)"),
        *("var(x, [0], -1)", "var_mean(h, [0])", "welford(x, [2])"),
        *("cumsum(x0, 0)", "cummax(z, 0)", "cumsum(expand(column, [3, 5]), 1)"),
        *("topk(x, 4)", "topk(x, -1)", "topk(x, 1, 2)", "argsort(x, -3)"),
        *("broadcast(x, [True, False])", "expand(x, [3])", "expand(x, [4, 3])"),
        *("broadcast_in_dim(x, [2, 3], [0, 0])", "broadcast_in_dim(x, [2, 3], [0, 2])"),
        *("reshape(x, [-1, -1])", "reshape(x, [4, -1])", "reshape(x, [-2, 3])"),
        *("reshape(x, [2.0, 3])", "permute(x, [0])", "permute(x, [1, 1])", "size(x, 2)"),
        *("squeeze(x, [0])", "squeeze(free, [0])", "squeeze(expand(column, [3, 5]), [1])"),
        *("slice(x, [0], [1])", "slice(x, [-1, 0], [2, 3])", "slice(x, [2, 0], [1, 3])"),
        *("slice(x, [0, 0], [2, 3], [0, 1])", "stride_order(x, [0, 0])", "at(shape(x), 2)"),
        *("pad(x, [1])", "pad(v, [1, 1, 1, 1])", "pad(x, [1, 1], 1)", "pad(x, [-2, -2])"),
        *("cat([])", "cat([x, h])", "cat([x, v])", "cat([x, column])", "cat([x], 2)"),
        *("cat([x, column], 0, True)", "triu(v)", "select(x, 3, 1)", "select(x0, 0, 0)"),
        *("gather(x, x, 0)", "gather(x, rows, 0)", "gather(x0, i, 0)", "index_select(x, i, 0)"),
        *("take_along_axis(x, rows, 0)", "embedding_fwd(i, v)", "embedding_fwd(x, x)"),
        *("scatter(x, i, h, 0)", "scatter(column, i, x, 0)", "index_put_accumulate(x, i, x)"),
        *("full([-1], 0, Float)", "iota(-1)", "iota(3, 0.5)", "iota(3, 0, 0)"),
        *("iota(3, inf, 1.0, Float)", "uniform(0, 1, [2], dtype=Int)", "rand_like(i)"),
        *("normal(0, 1, [2], rng_seed=1)", "matmul(x, x)", "matmul(x0, x)", "matmul(column, free)"),
        *("linear(x, h)", "linear(x, x, v)", "linear(x, x, x0)", "grouped_mm(x, column, i)"),
        *("sdpfa_fwd(x, x, x)", "sdpfa_fwd(q, q, q, q)", "sdpfa_fwd(q, q, q, x0, dropout_p=0.5)"),
        "batch_norm(x, x, None, None, None, 0.1, 0.1, True)",
    ],
    TypeError: [
        *("add(x)", "add(x, 'one')", "exp(x=x)", "sum(x, 1.0)", "sum(x, axis=0)", "sum(1.0)"),
        *("clamp(x, x, None)", "triu(x, 0.5)", "var(x, [0], 0.5)", "full([2], x, Float)"),
    ],
    NotImplementedError: [
        "scaled_mm(x, x, x, x)",
        "grouped_mm(x, x, rows, x, x)",
        "nv_block_quantize(x)",
    ],
}


@pytest.mark.parametrize(
    "source, error", [(source, error) for error, sources in REFUSED.items() for source in sources]
)
def test_an_error_names_the_op(source, error):
    op = source.partition("(")[0]
    with pytest.raises(error, match=op) as caught:
        evaluate(source)
    assert caught.type is error


@pytest.mark.parametrize("dtype", ["Float8_e8m0fnu", "Float4_e2m1fn", "Float4_e2m1fn_x2"])
def test_a_dtype_that_is_only_a_name_says_so(dtype):
    with pytest.raises(NotImplementedError, match=f"{dtype} is not supported"):
        evaluate(f"cast(x, {dtype})")


def test_dropping_an_imaginary_part_warns():
    with pytest.warns(UserWarning, match="imaginary"):
        evaluate("cast(z, Float)")


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda ops, x, n: ops.topk(x, n), "topk"),
        (lambda ops, x, n: ops.select(x, n, 0), "select"),
        (lambda ops, x, n: ops.matmul(x, x), "contracted"),
        (lambda ops, x, n: ops.full([ops.neg(n)], 0, DataType.Int), "negative"),
        (lambda ops, x, n: ops.pad(x, [ops.neg(n), 0]), "negative"),
        (lambda ops, x, n: ops.erf(ops.complex(x, x)), "erf: "),
    ],
)
def test_errors_that_wait_for_a_run(function, message):
    inputs = [on_device(torch.ones(2, 3)), 4]
    fd = define(function, inputs)
    with pytest.raises(RuntimeError, match=message):
        fd.execute(inputs)


INDEXING = {
    "gather": lambda ops, x, i: ops.gather(x, i, 0),
    "index_select": lambda ops, x, i: ops.index_select(x, i, 0),
    "scatter": lambda ops, x, i: ops.scatter(x, i, 1.0, 0),
}


def index_beyond(op, index):
    # The neighbours of the tensor are valid memory, so only a check can object.
    inputs = [on_device(torch.ones(12))[4:8], on_device(torch.tensor([0, index]))]
    define(INDEXING[op], inputs).execute(inputs)[0].cpu()


@pytest.mark.parametrize(
    "op, index", [("gather", 4), ("gather", -1), ("index_select", 2**32), ("scatter", 4)]
)
def test_an_index_out_of_range_is_an_error(op, index):
    if DEVICE == "cpu":
        with pytest.raises((RuntimeError, IndexError), match=r"out of (range|bounds)"):
            index_beyond(op, index)
        return
    # A device-side assertion leaves the CUDA context unusable.
    code = f"import frontend.{__name__} as tests; tests.index_beyond({op!r}, {index})"
    child = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert child.returncode and "assert" in child.stderr.lower(), child.stderr


def test_an_op_that_no_output_needs_cannot_fail():
    def outputs(ops, x, i):
        ops.gather(x, i, 0)
        return ops.neg(x)

    assert run(outputs, torch.ones(2), torch.tensor([7]))[0].tolist() == [-1, -1]
