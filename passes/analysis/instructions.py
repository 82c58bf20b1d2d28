"""How many instructions an elementwise op takes, for the choices of what to compute where."""

from __future__ import annotations

from fuser.dialects.fusion.ops import ElementwiseOp

_INSTRUCTIONS = {
    name: count
    for count, names in {
        0.0: "abs neg",
        0.75: "add sub mul",  # some pairs become one fused multiply-add
        1.0: """relu minimum maximum eq ne lt le gt ge bitwise_and bitwise_or ceil floor round trunc
            isfinite isinf isnan isneginf isposinf signbit""",
        2.0: "bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift logical_right_shift",
        6.0: "exp exp2 rsqrt reciprocal div",
        11.0: "sigmoid silu tanh",
        13.0: "erf",
        40.0: "pow",
        100.0: "philox",
    }.items()
    for name in names.split()
}
_OTHER_INSTRUCTIONS = 20.0
_DOUBLE_FACTOR = 4


def instructions_of(op: ElementwiseOp) -> float:
    """For each element."""
    is_double = op.type.dtype.is_float and op.type.dtype.itemsize > 4
    count = _INSTRUCTIONS.get(op.ROW.name, _OTHER_INSTRUCTIONS)
    return count * _DOUBLE_FACTOR if is_double else count
