"""The generated functions that find a call its plan, without touching IR."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

import torch

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Condition
from fuser.dialects.common.tensor import ALIGNMENT, Passing, Tensor
from fuser.runtime.common.python_source import Arithmetic, Source, integer, listed
from fuser.runtime.common.signature import Measures, expectations
from fuser.runtime.common.torch_private import assert_layout
from fuser.runtime.common.torch_types import Input

Signature = Callable[[Sequence[Input], Hashable], Hashable]
Matcher = Callable[[Measures], dict[str, int] | None]

_PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))


def signature_function(declared: Sequence[Tensor], trusts_inputs: bool = False) -> Signature:
    """From the inputs and the device, a key that is equal for calls which differ only in their
    data. It is None for unusual inputs, so that those are examined at every call."""
    if trusts_inputs:
        return _trusting_signature_function(declared)
    return _signature_function(tuple((k.passing, k.dtype, k.binds is not None) for k in declared))


def _alignment_of(tensor: str) -> str:
    """Code for it. A tensor whose storage was freed has only its offset as an address, and gets a
    negative number. Most addresses are too high to need that test."""
    offset = f"{tensor}.storage_offset() * {tensor}.itemsize"
    has_memory = f"(p := {tensor}.data_ptr()) >> 40 or p != {offset}"
    return f"(p % {ALIGNMENT} if {has_memory} else ~(p % {ALIGNMENT}))"


def _trusting_signature_function(declared: Sequence[Tensor]) -> Signature:
    """A model has hundreds of inputs. A constant layout is quicker to check than to hash."""
    source = Source()
    check = source.constant("check", assert_layout)
    names = [f"a{position}" for position in range(len(declared))]
    parts = ["device"]
    with source.block("def signature(inputs, device)"):
        source.line(f"{listed(names)} = inputs")
        with source.block("try"):
            for a, kind in zip(names, declared):
                if kind.binds is not None:
                    parts.append(a)
                if kind.passing is not Passing.MEMORY:
                    continue
                sizes, strides = ([e.constant for e in each] for each in (kind.shape, kind.layout))
                if None in (*sizes, *strides):
                    parts += f"{a}.shape", f"{a}.stride()"
                elif kind.rank:
                    source.line(f"{check}({a}, {tuple(sizes)}, {tuple(strides)})")
                parts.append(_alignment_of(a))
                parts += [f"{a}.is_conj()"] if kind.dtype.is_complex else []
            source.line(f"return {listed(parts)}")
        source.line("except AssertionError: return None")
    return source.compile("signature")


@lru_cache(maxsize=256)
def _signature_function(kinds: tuple[tuple[Passing, DType, bool], ...]) -> Signature:
    source = Source()
    plain = source.constant("plain", _PLAIN_TENSORS)
    names = [f"a{position}" for position in range(len(kinds))]
    tests, parts = [], ["device"]
    for a, (passing, dtype, is_size) in zip(names, kinds):
        if passing is Passing.OBJECT:
            continue
        if passing is not Passing.SCALAR:
            tests.append(f"type({a}) in {plain}")
            parts += f"{a}.shape", f"{a}.stride()", f"{a}.dtype", f"{a}.device"
            parts += _alignment_of(a), f"{a}.is_neg()"
            parts += [f"{a}.is_conj()"] if dtype.is_complex else []
        elif is_size:
            tests.append(f"type({a}) is int")
            parts.append(a)
        else:
            parts.append(f"type({a})")
            if dtype.is_integer:
                low, high = (integer(int(limit.real)) for limit in dtype.limits)
                tests.append(f"{low} <= {a} <= {high}")
    with source.block("def signature(inputs, device)"):
        with source.block("try"):
            source.line(f"{listed(names)} = inputs")
            source.line(f"if {' and '.join(tests) or 'True'}: return {listed(parts)}")
        # The wrong number of inputs, a sparse tensor and so on. `measure` will say which.
        with source.block("except (TypeError, ValueError, RuntimeError)"):
            source.line("return None")
    return source.compile("signature")


def match_function(declared: Sequence[Tensor], conditions: Sequence[Condition]) -> Matcher:
    """Gives the symbols' values if the inputs fit and the conditions hold, and else None."""
    source = Source()
    arithmetic = Arithmetic(source.line)
    wanted = [expr for kind in declared for expr, _ in expectations(kind)]
    places: dict[str, list[int]] = {}
    for place, expr in enumerate(wanted):
        if expr is not None and expr.name:
            places.setdefault(expr.name, []).append(place)

    with source.block("def match(measures)"):
        source.line("numbers, matters = measures")
        for name, (first, *others) in places.items():
            source.line(f"{arithmetic.declare(name)} = numbers[{first}]")
            if others:
                with source.block(f"if not matters[{first}]"):
                    found = f"(numbers[p] for p in {listed(map(integer, others))} if matters[p])"
                    source.line(f"{arithmetic.declare(name)} = next({found}, numbers[{first}])")
        for place, expr in enumerate(wanted):
            if expr is not None and not (expr.name and places[expr.name][0] == place):
                value = arithmetic.value(expr)
                source.line(f"if numbers[{place}] != {value} and matters[{place}]: return None")
        for condition in conditions:
            value = arithmetic.value(condition.expr)
            source.line(f"if {value} {'!=' if condition.is_equality else '<'} 0: return None")
        values = listed(map(arithmetic.declare, places))
        source.line(f"return dict(zip({source.constant('names', tuple(places))}, {values}))")
    return source.compile("match")
