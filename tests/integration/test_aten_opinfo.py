"""A seeded subset of what `tests/aten_opinfo.py` checks in full."""

import random
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
import torch
from aten_opinfo import (
    Call,
    calls_of,
    check,
    compile_graph,
    error_calls_of,
    long_dimensions,
    opinfos,
    outcome,
    tensors_in,
    trace,
    translated_ops,
    variants_of,
)
from support import DEVICE, randn
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import fuser.frontend.torch_backend.compiler  # noqa: F401  (some ops are defined with their rewrites)
from fuser.frontend.torch_backend.aten import decompositions
from fuser.frontend.torch_backend.aten.rules import RULES, overloads

# These take long, and call our ops only in passing.
LIBRARY_CALLS = re.compile(
    r"linalg\.(?!vector_norm|cross)|fft|sparse|lowrank|conv|pool|grid_sampl|attention|interpolate"
    r"|upsample|ormqr|^(lu|svd|qr|cov|corrcoef|cholesky|masked\.|histogram)"
)
WINDOWS = re.compile(r"(avg|max)_pool|interpolate|upsample")
CUDA_ONLY = {*overloads("_fused_rms_norm.default _fused_rms_norm_backward")}
"""OpInfo reaches these on a GPU alone, so they have tests of their own."""


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def pair():
    return [randn(3, 2), randn(5)]


POOLING = [3], [2], [1], [1], False
NO_OPINFO = {
    "OpInfo's samples give this operand as a tensor only": {
        "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar": lambda: (ints(5, -6, 7), 3),
        "bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar": (
            lambda: (ints(5, -60), 2)
        ),
        "bitwise_and.Scalar_Tensor bitwise_or.Scalar_Tensor bitwise_xor.Scalar_Tensor"
        " bitwise_left_shift.Scalar_Tensor bitwise_right_shift.Scalar_Tensor": (
            lambda: (-77, ints(0, 1, 5))
        ),
        "clamp_max.default floor_divide.Scalar fmod.Scalar special_xlog1py.other_scalar"
        " xlogy.Scalar_Other": lambda: (randn(9), 0.3),
        "remainder.Scalar_Tensor special_xlog1py.self_scalar xlogy.Scalar_Self": (
            lambda: (2.5, randn(9))
        ),
        "scatter.value_reduce": lambda: (randn(4), 0, ints(3, 0, 3), 1.5, {"reduce": "multiply"}),
        "clamp.default": lambda: (randn(9), -0.3, 0.5),
        "div.Scalar_mode": lambda: (randn(9), 0.3, {"rounding_mode": "floor"}),
    },
    "OpInfo's samples give this operand as a number only": {
        "fill.Tensor": lambda: (randn(3, 2), randn()),
        "bernoulli.Tensor": lambda: (randn(3, 20), randn(20).sigmoid()),
    },
    "its OpInfo calls another op, or one in place": {
        "__lshift__.Scalar __rshift__.Scalar": lambda: (ints(5, -60), 2),
        "__lshift__.Tensor __rshift__.Tensor": lambda: (ints(5, -60), ints(1, 3)),
        "_foreach_copy": lambda: (pair(), [x.half() for x in pair()]),
        "_foreach_powsum": lambda: (pair(), 3),
        "_foreach_zero": lambda: (pair(),),
        "_foreach_pow.ScalarAndTensor": lambda: (0.9, pair()),
        "native_dropout": lambda: (randn(4, 9).T, 0.3, True),
        "rand.default": lambda: ([4, 9], {"dtype": torch.float16, "device": DEVICE}),
        "rand_like.default": lambda: (randn(4, 9).T,),
        "_weight_norm_interface": lambda: (randn(4, 6), randn(4, 1), 0),
    },
    "only tracing makes it": {
        "detach_copy lift_fresh_copy": lambda: (randn(3, 2),),
        "select_copy.int": lambda: (randn(3, 4), 1, -1),
        "slice_copy": lambda: (randn(3, 9), 1, -7, 8, 2),
        "split_copy": lambda: (randn(5, 2), 2),
        "squeeze_copy.dims": lambda: (randn(1, 2, 1), [0, 1]),
        "unsafe_split_with_sizes": lambda: (randn(2, 5), [1, 0, 4], -1),
        "_reshape_alias _reshape_alias_copy": lambda: (randn(3, 4), [2, 6], [6, 1]),
        "_unsafe_index": lambda: (randn(3, 4), [None, ints(3, 0)]),
        "_unsafe_index_put": lambda: (randn(3, 4), [None, ints(3, 0)], randn(2)),
        "prims::broadcast_in_dim": lambda: (randn(3, 1), [2, 3, 4], [1, 2]),
        "prims::convert_element_type": lambda: (randn(5), torch.bfloat16),
        "prims::fma": lambda: (randn(3, 4), randn(4), randn(3, 1)),
        "prims::scalar_tensor": lambda: (2.5, {"dtype": torch.float16, "device": DEVICE}),
        "prims::iota": lambda: (
            5,
            {
                "start": 3,
                "step": -2,
                "dtype": torch.int32,
                "device": DEVICE,
                "requires_grad": False,
            },
        ),
        "fuser::associative_scan": lambda: ([randn(9, 2), randn(9, 2)], "a0 * b0, a1 * b0 + b1"),
        "fuser::max_pool": lambda: (randn(2, 7, 6), 2, *POOLING),
        "fuser::max_pool_backward": lambda: (
            randn(2, 4, 3),
            randn(2, 7, 6),
            2,
            *POOLING,
            torch.ops.fuser.max_pool(randn(2, 7, 6), 2, *POOLING)[1],
        ),
        "fuser::normalize_channels": lambda: (
            randn(2, 4, 5),
            randn(2, 2),
            randn(2, 2),
            randn(4),
            None,
        ),
        "fuser::normalize_rows": lambda: (randn(3, 5), randn(3, 1), randn(3, 1), None, randn(5)),
        "fuser::uniform": lambda: (ints(-5, 2**40), [3, 7], torch.float64),
    },
}
OWN_SAMPLES = {
    op: make
    for group in NO_OPINFO.values()
    for names, make in group.items()
    for op in overloads(names)
}


@cache
def calls_by_op(dtype):
    found = defaultdict(list)
    for name, info in opinfos().items():
        if not LIBRARY_CALLS.search(name):
            for call in calls_of(info, dtype, DEVICE, 40 if dtype is torch.float32 else 3):
                found[call.op].append(call)
    return found


@cache
def window_calls_by_op():
    """Their rules refuse many samples, such as those with large windows."""
    found = defaultdict(list)
    for info in (info for name, info in opinfos().items() if WINDOWS.search(name)):
        for call in calls_of(info, torch.float32, DEVICE, 18):
            if WINDOWS.search(str(call.op)):
                found[call.op].append(call)
    return found


def shortened(call):
    """Each tensor of a `_foreach` op's lists takes a kernel of its own."""
    if "_foreach" not in str(call.op):
        return call
    return Call(call.op, [a[:2] if isinstance(a, list) else a for a in call.args], call.kwargs)


@pytest.mark.skipif(DEVICE == "cuda", reason="the list of samples here is for the CPU's OpInfos")
def test_every_op_is_reached_by_an_opinfo_or_has_a_sample_here():
    reached = {
        *calls_by_op(torch.float32),
        *calls_by_op(torch.int64),
        *calls_by_op(torch.complex64),
        *window_calls_by_op(),
    }
    missing = translated_ops() - reached - OWN_SAMPLES.keys() - CUDA_ONLY
    assert not sorted(map(str, missing))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "complex64"])
def test_one_call_of_each_op(dtype):
    dtype, results = getattr(torch, dtype), []
    for op, calls in calls_by_op(dtype).items():
        chance = random.Random(f"{op} {dtype}")  # a new op then changes no other op's call
        # Most samples are tiny or empty, which the full run covers.
        fitting = [c for c in calls if any(x.dtype is dtype and x.numel() > 1 for x in c.tensors)]
        if fitting or dtype is torch.float32:
            results.append(
                outcome(shortened(chance.choice(fitting or calls)), chance.random() < 0.3)
            )
    assert not [detail for verdict, detail in results if verdict == "failed"]
    left = [detail for verdict, detail in results if verdict == "left"]
    assert len(results) - len(left) > 100
    left = [detail for detail in left if "only allocates" not in detail]  # nothing fills these here
    assert dtype.is_complex or len(left) <= 5, left  # many rules take no complex numbers


def test_one_call_of_each_op_with_windows():
    chance = random.Random(0)
    for op, calls in window_calls_by_op().items():
        calls = [call for call in calls if call.tensors[0].numel()]
        outcomes = (outcome(call, False) for call in chance.sample(calls, len(calls)))
        assert next((each for each in outcomes if each[0] != "left"), op) == ("passed", "")


def test_one_call_of_each_op_with_another_layout_or_dtype():
    results = []
    for op, calls in calls_by_op(torch.float32).items():
        chance = random.Random(str(op))
        if variants := variants_of(shortened(max(calls, key=long_dimensions))):
            is_compiled = chance.random() < 0.2
            results.append(outcome(chance.choice(variants), False, is_compiled))
    assert len(results) > 200
    assert not [detail for verdict, detail in results if verdict == "failed"]


@pytest.mark.skipif(DEVICE == "cuda", reason="a device-side assertion ends the CUDA context")
def test_error_inputs_raise():
    calls = {call.key: call for info in opinfos().values() for call in error_calls_of(info, DEVICE)}
    results = [outcome(call, False) for call in calls.values()]
    assert len(results) > 100
    assert not [detail for verdict, detail in results if verdict == "failed"]


@pytest.mark.parametrize("op", OWN_SAMPLES, ids=str)
def test_op_without_an_opinfo(op):
    args = OWN_SAMPLES[op]()
    check(Call(op, args[:-1], args[-1]) if isinstance(args[-1], dict) else Call(op, args, {}))


def test_rms_norm():
    def forward(x, weight):
        results = torch.ops.aten._fused_rms_norm.default(x, [8], weight, None)
        return [results[0], results[1]]

    # Where the op has no kernel, `trace` would break it up.
    module, tensors = torch.fx.symbolic_trace(forward), [randn(3, 8) * 1e-3, randn(8)]
    FakeTensorProp(module).propagate(*tensors)
    torch.testing.assert_close(compile_graph(module)[0].execute(tensors), forward(*tensors))


@pytest.mark.parametrize("weight_shape", [None, [4, 8]], ids=str)
def test_rms_norm_backward(weight_shape):
    grad, x = randn(3, 5, 4, 8), randn(3, 5, 4, 8).requires_grad_()
    leaves = [x, randn(*weight_shape).requires_grad_()] if weight_shape else [x]
    y = torch.nn.functional.rms_norm(x, [4, 8], *leaves[1:], eps=1e-5)
    rstd = (x.square().mean((2, 3), keepdim=True) + 1e-5).rsqrt()

    def backward(grad, rstd, x, *weight):
        args = grad, x, [4, 8], rstd, *(weight or [None]), [True, bool(weight)]
        return tensors_in(torch.ops.aten._fused_rms_norm_backward(*args))

    tensors = [each.detach() for each in (grad, rstd, *leaves)]
    definition, *_ = compile_graph(trace(backward, tensors))
    torch.testing.assert_close(definition.execute(tensors), torch.autograd.grad(y, leaves, grad))


def test_the_docs_list_exactly_the_ops():
    page = (Path(__file__).parents[2] / "docs/aten-ops.md").read_text()
    tables = page[page.index("## Ops") : page.index("## What stays")]
    cells = " ".join(re.findall(r"^\|[^|]*\| `([^`]*)`", tables, re.MULTILINE))
    names = {op.overloadpacket.__name__ for op in (*RULES, *decompositions())}
    twins = {name for name in names if name.removesuffix("_copy") in names - {name}}
    twins.remove("index_copy")  # it is a write, and no copy of `index`
    per_tensor = {name for name in names if name.startswith("_foreach_")}
    assert set(cells.split()) == names - twins - per_tensor
    assert all(name.removeprefix("_foreach_") in page for name in per_tensor)
