"""Each elementwise op in each dtype: against torch in float64 or Python's integers, and NVRTC."""

import cmath
import math
import operator

import pytest
import torch
from support import DEVICE, define, slow_except
from support.ops import (
    COMPLEX,
    DTYPES,
    FLOATS,
    FP8,
    INTEGERS,
    SPECIAL,
    assert_matches,
    check_cases,
    run,
    sample,
    wide,
)
from xdsl.context import Context
from xdsl.parser import Parser

from fuser import DataType
from fuser.dialects.common.attributes import NumberAttr
from fuser.dialects.fusion.elementwise import ELEMENTWISE
from fuser.frontend.graph.data_type import from_torch

ANALYTIC = [
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan"),
    *("tanh", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "reciprocal", "rsqrt"),
    *("sqrt", "sigmoid"),
]
REAL_FUNCTIONS = ["erf", "erfc", "erfinv", "erfcinv", "lgamma"]
KEEPING = ["ceil", "floor", "trunc", "round", "frac", "relu", "silu", "abs", "sign", "real", "set"]
TESTS = ["isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal", "signbit", "logical_not"]
FIELD = ["add", "sub", "mul", "div", "truediv", "pow"]
ARITHMETIC = [*FIELD, "minimum", "maximum", "fmod", "mod", "remainder", "atan2"]
RELATIONS = ["eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or"]
IN_TORCH = {
    "erfcinv": lambda x: torch.erfinv(1 - x),
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "set": torch.clone,
    "truediv": torch.div,
    "mod": torch.fmod,
}


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def integer_power(base, exponent):
    if exponent >= 0:
        return pow(base, exponent, 2**64)
    return base ** (-exponent % 2) if abs(base) == 1 else 0


def on_integers(bits):
    """Of two operands, though some ignore the second. None marks an undefined result."""

    def shift(b):
        return b if 0 <= b < bits else bits

    return {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
        **dict.fromkeys(("ceil", "floor", "trunc", "round", "real"), lambda a, b: a),
        **dict.fromkeys(("fmod", "mod"), lambda a, b: a - b * truncated(a, b) if b else None),
        "div": lambda a, b: truncated(a, b) if b else None,
        "remainder": lambda a, b: a % b if b else None,
        "pow": integer_power,
        "minimum": min,
        "maximum": max,
        "gcd": math.gcd,
        "bitwise_and": operator.and_,
        "bitwise_or": operator.or_,
        "bitwise_xor": operator.xor,
        "bitwise_left_shift": lambda a, b: a << shift(b),
        "bitwise_right_shift": lambda a, b: a >> shift(b),
        "logical_right_shift": lambda a, b: a % 2**bits >> shift(b),
        "bitwise_not": lambda a, b: ~a,
        "neg": lambda a, b: -a,
        "abs": lambda a, b: abs(a),
        "sign": lambda a, b: (a > 0) - (a < 0),
        "relu": lambda a, b: max(a, 0),
        "frac": lambda a, b: 0,
    }


def call(name):
    is_unary = name in (*KEEPING, *TESTS) or (name in ELEMENTWISE and ELEMENTWISE[name].arity == 1)
    return lambda ops, *args: getattr(ops, name)(*args[: 1 if is_unary else 2])


def case(name, dtype, *args):
    if args[0].is_complex() and name in ANALYTIC and hasattr(cmath, name):  # torch's lose digits
        exact = list(map(getattr(cmath, name), args[0].tolist()))
        return call(name), torch.tensor(exact, dtype=torch.complex128), dtype
    function = IN_TORCH.get(name) or getattr(torch, name)
    return call(name), function(*map(wide, args)), dtype


def pairs_of(values):
    return values.repeat_interleave(len(values)), values.repeat(len(values))


@pytest.mark.parametrize("dtype", slow_except(FLOATS, [torch.float32]), ids=str)
@pytest.mark.slow
def test_floats(dtype):
    values = torch.tensor([*SPECIAL, *(torch.randn(9) * 2).tolist()], dtype=torch.float64)
    a, b = (x.to(dtype) for x in pairs_of(values))
    widened = dtype if dtype.itemsize >= 4 else torch.float32
    cases = {name: case(name, widened, a) for name in (*ANALYTIC, *REAL_FUNCTIONS, "neg")}
    cases |= {name: case(name, dtype, a) for name in KEEPING}
    cases |= {name: case(name, torch.bool, a) for name in TESTS}
    cases |= {name: case(name, widened, a, b) for name in ARITHMETIC}
    cases |= {name: case(name, torch.bool, a, b) for name in RELATIONS}
    cases["signbit"] = (
        lambda ops, x, _: ops.signbit(ops.where(ops.isnan(x), 0.0, x)),
        wide(a).nan_to_num().signbit(),
    )
    if dtype is widened:
        cases["nextafter"] = call("nextafter"), torch.nextafter(a, b)
        cases["complex"] = lambda ops, x, y: ops.imag(ops.complex(x, y)), b
    # Between -10 and -2, where lgamma has roots, CUDA bounds only its absolute error.
    special = {"lgamma": {"atol": 8 * torch.finfo(widened).eps}}
    check_cases(cases, a, b, arch=80, ulps=16, special=special)


@pytest.mark.parametrize("dtype", slow_except(INTEGERS, [torch.int32]), ids=str)
@pytest.mark.slow
def test_integers(dtype):
    info = torch.iinfo(dtype)
    values = [0, 1, 2, 7, 12, info.bits - 1, info.bits, info.max, info.max - 5, info.max // 2 + 1]
    values += [-1, -2, -7, -18, info.min + 1] if dtype.is_signed else []
    pairs = [(a, b) for a in values for b in values]
    a, b = (torch.tensor(column, dtype=dtype) for column in zip(*pairs))
    exact = on_integers(info.bits)
    tests = {name: getattr(operator, name) for name in RELATIONS[:6]}
    tests |= {"signbit": lambda a, b: a < 0, "isfinite": lambda a, b: True}
    tests |= dict.fromkeys(("isinf", "isnan", "isposinf", "isneginf"), lambda a, b: False)

    def outputs(ops, x, y):
        divisor = ops.where(ops.eq(y, 0), 1, y)
        divides = ("div", "fmod", "mod", "remainder")
        return [call(n)(ops, x, divisor if n in divides else y) for n in (*exact, *tests)]

    for got, (name, function) in zip(run(outputs, a, b, arch=80), (exact | tests).items()):
        assert got.dtype is (torch.bool if name in tests else dtype), name
        for pair, value in zip(pairs, got.tolist()):
            expected = function(*pair)
            assert expected is None or (value - expected) % 2**info.bits == 0, (name, pair, value)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64], ids=str)
@pytest.mark.sweep
def test_float_functions_of_integers(dtype):
    a, b = sample(dtype, 33), sample(dtype, 33)
    cases = {n: case(n, torch.float32, a.double()) for n in ("sin", "sqrt", "erf", "sigmoid")}
    cases |= {n: case(n, torch.float32, a.double(), b.double()) for n in ("truediv", "atan2")}
    cases["silu"] = call("silu"), (a * a.double().sigmoid()).trunc(), dtype
    check_cases(cases, a, b, arch=80)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
def test_clamping_integers_to_bounds_that_they_cannot_hold(dtype):
    x = sample(dtype, 21)
    cases = {
        "infinite": (lambda ops, x: ops.clamp(x, -math.inf, math.inf), x),
        "large": (lambda ops, x: ops.clamp(x, 2, 300), x.clamp(min=2)),
    }
    check_cases(cases, x)


@pytest.mark.slow
def test_booleans():
    a, b = pairs_of(torch.tensor([False, True]))
    expected = {
        **dict.fromkeys(("add", "maximum", "bitwise_or", "logical_or"), a | b),
        **dict.fromkeys(("mul", "minimum", "bitwise_and", "logical_and"), a & b),
        **dict.fromkeys(("sub", "bitwise_xor", "ne"), a ^ b),
        **dict.fromkeys(("bitwise_not", "logical_not"), ~a),
        **dict.fromkeys(("neg", "abs", "sign", "relu", "ceil", "floor", "round", "trunc"), a),
        **{name: getattr(torch, name)(a, b) for name in ("eq", "lt", "le", "gt", "ge")},
        "pow": a | ~b,
    }
    check_cases({name: (call(name), value) for name, value in expected.items()}, a, b, arch=80)


@pytest.mark.parametrize("dtype", slow_except(COMPLEX, [torch.complex64]), ids=str)
@pytest.mark.slow
def test_complex(dtype):
    parts = torch.tensor([0.0, -0.0, 1e-3, 0.5, -0.75, 2.0, -3.0], dtype=torch.float64)
    on_cuts = torch.complex(*pairs_of(parts))
    a = torch.cat([on_cuts[on_cuts != 0], sample(torch.complex128, 52) * 2]).to(dtype)
    b = sample(dtype, len(a))
    cases = {name: case(name, dtype, a) for name in (*ANALYTIC, "silu", "neg")}
    cases |= {name: case(name, dtype.to_real(), a) for name in ("abs", "real", "imag")}
    cases |= {name: case(name, dtype, a, b) for name in FIELD}
    cases["sign"] = call("sign"), torch.sgn(wide(a)), dtype
    cases["floor"] = call("floor"), torch.complex(a.real.floor(), a.imag.floor())
    cases["constant"] = lambda ops, x, _: ops.mul(x, 2 - 1j), wide(a) * (2 - 1j), dtype
    cases["lerp"] = lambda ops, x, y: ops.lerp(x, y, 0.25), wide(a).lerp(wide(b), 0.25), dtype
    check_cases(cases, a, b, arch=80, ulps=64)


@pytest.mark.parametrize("name", "exp sqrt log sin cosh tanh asin acos acosh atan atanh".split())  # noqa: SIM905
@pytest.mark.sweep
def test_complex_functions_of_infinite_and_nan_parts(name):
    a = torch.complex(*pairs_of(torch.tensor([0, 0.5, -2, math.inf, -math.inf, math.nan])))
    if name in ("acosh", "tanh"):  # C17 changed these values, and torch's GPU kernels follow C99
        a = a[(a.real != 0) | a.imag.isfinite()]
    # For one element torch calls the C library, whose values the standard lays down.
    expected = torch.cat([getattr(torch, name)(z[None]) for z in a])
    (actual,) = run(lambda ops, z: [getattr(ops, name)(z)], a)
    parts = torch.view_as_real(torch.stack([actual, expected]))
    # Beside a NaN, the standard leaves the sign of the other part open.
    parts = torch.where(expected.isnan()[:, None], parts.abs(), parts)
    torch.testing.assert_close(*parts, equal_nan=True)


def test_complex_sigmoid_of_an_infinite_part():
    a = torch.tensor([complex(-math.inf, 0.5), complex(math.inf, -2), complex(-math.inf, math.inf)])
    # These are the values of torch on a GPU. On the CPU it gives NaN for 0.
    fd = define(lambda ops, z: [ops.sigmoid(z)], [a])
    assert fd.execute([a.to(DEVICE)])[0].tolist() == [0, 1, 0]


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
@pytest.mark.sweep
def test_complex_at_extremes(dtype):
    a = torch.complex(*pairs_of(torch.tensor(SPECIAL, dtype=dtype.to_real())))
    names = ("isnan", "isinf", "isfinite", "isreal", "logical_not")
    cases = {name: case(name, torch.bool, a) for name in names}
    cases |= {name: case(name, torch.bool, a, a.flip(0)) for name in ("eq", "ne")}
    check_cases(cases, a, a.flip(0), arch=80)

    big = torch.finfo(dtype).max / 8
    a = torch.tensor([complex(big, big), complex(-big, 1), 0, 50 + 1j, 1 + 1e-6j], dtype=dtype)
    cases = {name: case(name, dtype, a) for name in ("sqrt", "asin", "acosh")}
    cases["abs"] = case("abs", dtype.to_real(), a)
    cases["div"] = lambda ops, x: ops.div(x, ops.add(x, 0.5j)), wide(a) / (wide(a) + 0.5j), dtype
    cases["pow"] = lambda ops, x: ops.pow(x, 0), torch.ones_like(a)
    check_cases(cases, a, ulps=64)


@pytest.mark.filterwarnings("ignore:.*imaginary part")
@pytest.mark.parametrize("source", DTYPES, ids=str)
@pytest.mark.sweep
def test_casts(source):
    x = sample(source, 48)
    x = wide(x).abs().to(source) if source in FLOATS else x  # negative to unsigned is undefined
    x = torch.complex(x.real.abs(), x.imag) if source in COMPLEX else x
    cases = {
        str(target): (lambda ops, x, to=target: ops.cast(x, from_torch(to)), wide(x), target)
        for target in DTYPES
    }
    for target in set(DTYPES) - {torch.bool, *COMPLEX} if source in COMPLEX else ():
        cases[str(target)] = cases[str(target)][0], wide(x).real, target
    check_cases(cases, x, arch=80, ulps=0)


@pytest.mark.parametrize("dtype", FP8, ids=str)
@pytest.mark.sweep
def test_fp8_conversions_are_exact(dtype):
    codes = torch.arange(256).to(torch.uint8).view(dtype)
    steps = codes.float()[:128]
    ties = torch.cat([(steps[1:] + steps[:-1]) / 2, torch.tensor([464, 61440, 1e9, math.inf])])
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), steps])
    x = torch.cat([x, -x])[:1040]

    def outputs(ops, x, codes):
        narrowed = [ops.cast(y, from_torch(dtype)) for y in (x, ops.slice(x, [1], [1040], [3]))]
        return *narrowed, ops.cast(codes, DataType.Float)

    packed, single, widened = run(outputs, x, codes, arch=90)
    assert_matches(packed, x, "in packs", dtype, ulps=0)
    assert_matches(single, x[1::3], "one by one", dtype, ulps=0)
    assert_matches(widened, codes.float(), "widened", ulps=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.sweep
def test_ops_of_three_operands(dtype):
    a, b, c = (torch.cat([sample(dtype, 30), torch.tensor([math.nan], dtype=dtype)]) for _ in "abc")
    x, y, z, widened = wide(a), wide(b), wide(c), torch.promote_types(dtype, torch.float32)
    cases = {
        "where": (lambda ops, a, b, c: ops.where(ops.gt(a, 0), b, 0.5), torch.where(a > 0, b, 0.5)),
        "lerp": (lambda ops, a, b, c: ops.lerp(a, b, c), x.lerp(y, z), widened),
        "addcmul": (lambda ops, a, b, c: ops.addcmul(a, b, c, 0.5), x + y * z / 2, widened),
        "add_alpha": (lambda ops, a, b, c: ops.add_alpha(a, b, 3), x + 3 * y, widened),
        "sub_alpha": (lambda ops, a, b, c: ops.sub_alpha(a, b, 3), x - 3 * y, widened),
        "clamp": (lambda ops, a, b, c: ops.clamp(a, -0.5, 1), a.clamp(-0.5, 1)),
        "clamp below": (lambda ops, a, b, c: ops.clamp(a, 0, None), a.clamp(min=0)),
        "clamp crossed": (lambda ops, a, b, c: ops.clamp(a, 1, -1), a.clamp(1, -1)),
        "threshold": (lambda ops, a, b, c: ops.threshold(a, 0.5, 7), torch.threshold(a, 0.5, 7)),
    }
    check_cases(cases, a, b, c, atol=8 * torch.finfo(widened).eps)


@pytest.mark.parametrize("dtype", [torch.uint8, *FP8[:1], torch.float16, *COMPLEX], ids=str)
@pytest.mark.sweep
def test_layouts(dtype):
    """Empty, single, odd, offset, strided, transposed and expanded operands."""
    base = sample(dtype, 19, 40)
    views = [base[:0], base[:1, :1], base[1:, 3:], base[::2, ::3], base.T, base[2].expand(5, 40)]
    views += [base, base[3, 4]]

    def outputs(ops, *handles):
        return [ops.cast(ops.add(x, x), from_torch(dtype)) for x in handles]

    for number, (got, x) in enumerate(zip(run(outputs, *views, arch=90), views)):
        assert_matches(got, 2 * wide(x), f"view {number}", dtype, ulps=0)


@pytest.mark.parametrize("number", [1.5 - 2j, complex(-0.0, -math.inf), complex(1e-30, math.nan)])
def test_a_complex_constant_survives_text(number):
    text = NumberAttr.of(number).bare()
    assert repr(NumberAttr(NumberAttr.parse_bare(Parser(Context(), text))).value) == repr(number)


def test_scalar_inputs_of_each_kind():
    x = sample(torch.float32, 5)
    cases = {
        "bool": (lambda ops, x, b, n, f, z: ops.where(b, x, 0.0), x),
        "int": (lambda ops, x, b, n, f, z: ops.mul(x, ops.div(n, 2)), x * -3),
        "float": (lambda ops, x, b, n, f, z: ops.add(x, ops.sqrt(f)), x + 1.5),
        "complex": (lambda ops, x, b, n, f, z: ops.mul(x, ops.neg(z)), x * (-1 - 2j)),
    }
    check_cases(cases, x, True, -7, 2.25, 1 + 2j, arch=90)
