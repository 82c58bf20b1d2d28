"""The elementwise ops. One row here makes the IR op, its verifier and its `fd.ops` function."""

from dataclasses import dataclass
from enum import Enum, auto

from fuser.dialects.dtypes import Category, DType


class Promotion(Enum):
    """What the front end does to the operands' common type. In IR, operands already agree."""

    KEEP = auto()
    ARITH = auto()  # 16-bit floats become f32
    FLOAT = auto()  # so do booleans and integers


@dataclass(frozen=True)
class Elementwise:
    name: str
    arity: int
    promotion: Promotion
    accepts: frozenset[Category]
    is_predicate: bool = False

    def takes(self, dtype: DType) -> bool:
        # The next float cannot be computed in a wider type, as all narrow arithmetic is.
        return dtype.category in self.accepts and not (
            self.name == "nextafter" and dtype.is_narrow_float
        )


_FLOAT = frozenset({Category.FLOAT})
_INTEGER = frozenset({Category.INTEGER})
_BITS = _INTEGER | {Category.BOOL}
_REAL = _BITS | _FLOAT


def _rows(
    names: str,
    arity: int,
    promotion: Promotion,
    accepts: frozenset[Category],
    is_predicate: bool = False,
) -> dict[str, Elementwise]:
    return {n: Elementwise(n, arity, promotion, accepts, is_predicate) for n in names.split()}


ELEMENTWISE: dict[str, Elementwise] = {
    **_rows("acos acosh asin asinh atan atanh cos cosh sin sinh", 1, Promotion.FLOAT, _FLOAT),
    **_rows("tan tanh exp exp2 expm1 log log10 log1p log2", 1, Promotion.FLOAT, _FLOAT),
    **_rows("erf erfc erfinv erfcinv lgamma", 1, Promotion.FLOAT, _FLOAT),
    **_rows("reciprocal rsqrt sqrt sigmoid", 1, Promotion.FLOAT, _FLOAT),
    **_rows("ceil floor trunc round frac relu silu abs sign", 1, Promotion.KEEP, _REAL),
    **_rows("neg", 1, Promotion.ARITH, _REAL),
    **_rows("isfinite isinf isnan isneginf isposinf signbit", 1, Promotion.KEEP, _REAL, True),
    **_rows("bitwise_not", 1, Promotion.KEEP, _BITS),
    **_rows("add sub mul div pow minimum maximum fmod remainder", 2, Promotion.ARITH, _REAL),
    **_rows("atan2", 2, Promotion.FLOAT, _FLOAT),
    **_rows("nextafter", 2, Promotion.KEEP, _FLOAT),
    **_rows("eq ne lt le gt ge", 2, Promotion.ARITH, _REAL, True),
    **_rows("bitwise_and bitwise_or bitwise_xor", 2, Promotion.KEEP, _BITS),
    **_rows("bitwise_left_shift bitwise_right_shift", 2, Promotion.KEEP, _INTEGER),
    **_rows("logical_right_shift gcd", 2, Promotion.KEEP, _INTEGER),
}
