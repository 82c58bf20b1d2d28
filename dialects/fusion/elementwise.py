"""The elementwise ops. One row here makes the IR op, its verifier and its `fd.ops` function."""

from dataclasses import dataclass
from enum import Enum, auto

from fuser.dialects.common.dtypes import Category, DType


class Promotion(Enum):
    """What the front end does to the operands' common type. In IR, operands already agree."""

    KEEP = auto()
    ARITH = auto()  # narrow floats become f32
    FLOAT = auto()  # narrow floats, booleans and integers become f32


class Result(Enum):
    """The dtype of the result, from that of the operands."""

    SAME = auto()
    BOOL = auto()
    COMPONENT = auto()
    COMPLEX = auto()


@dataclass(frozen=True)
class Elementwise:
    name: str
    arity: int
    promotion: Promotion
    accepts: frozenset[DType]
    result: Result = Result.SAME

    @property
    def is_predicate(self) -> bool:
        return self.result is Result.BOOL

    def takes(self, dtype: DType) -> bool:
        return dtype in self.accepts

    def result_for(self, dtype: DType) -> DType:
        match self.result:
            case Result.SAME:
                return dtype
            case Result.BOOL:
                return DType.i1
            case Result.COMPONENT:
                return dtype.component
            case Result.COMPLEX:
                return dtype.as_complex


def _of(category: Category) -> frozenset[DType]:
    return frozenset(dtype for dtype in DType if dtype.category is category)


_FLOAT, _COMPLEX = _of(Category.FLOAT), _of(Category.COMPLEX)
_BITS = _of(Category.INTEGER) | {DType.i1}
_WIDE_FLOAT = frozenset({DType.f32, DType.f64})
_INEXACT, _REAL, _ALL = _FLOAT | _COMPLEX, _BITS | _FLOAT, frozenset(DType)


def _rows(
    names: str,
    arity: int,
    promotion: Promotion,
    accepts: frozenset[DType],
    result: Result = Result.SAME,
) -> dict[str, Elementwise]:
    return {name: Elementwise(name, arity, promotion, accepts, result) for name in names.split()}


def float_row(name: str, arity: int) -> Elementwise:
    return Elementwise(name, arity, Promotion.FLOAT, _FLOAT)


ELEMENTWISE: dict[str, Elementwise] = {
    **_rows("acos acosh asin asinh atan atanh cos cosh sin sinh", 1, Promotion.FLOAT, _INEXACT),
    **_rows("tan tanh exp exp2 expm1 log log10 log1p log2", 1, Promotion.FLOAT, _INEXACT),
    **_rows("reciprocal rsqrt sqrt sigmoid", 1, Promotion.FLOAT, _INEXACT),
    **_rows("erf erfc erfinv erfcinv lgamma", 1, Promotion.FLOAT, _FLOAT),
    **_rows("ceil floor trunc round frac silu sign", 1, Promotion.KEEP, _ALL),
    **_rows("relu", 1, Promotion.KEEP, _REAL),
    **_rows("abs", 1, Promotion.KEEP, _ALL, Result.COMPONENT),
    **_rows("real imag", 1, Promotion.KEEP, _COMPLEX, Result.COMPONENT),
    **_rows("neg", 1, Promotion.ARITH, _ALL),
    **_rows("isfinite isinf isnan", 1, Promotion.KEEP, _ALL, Result.BOOL),
    **_rows("isneginf isposinf signbit", 1, Promotion.KEEP, _REAL, Result.BOOL),
    **_rows("bitwise_not", 1, Promotion.KEEP, _BITS),
    **_rows("add sub mul div pow", 2, Promotion.ARITH, _ALL),
    **_rows("minimum maximum fmod remainder", 2, Promotion.ARITH, _REAL),
    **_rows("atan2", 2, Promotion.FLOAT, _FLOAT),
    # Narrow floats are computed in f32, which would give the wrong next value.
    **_rows("nextafter", 2, Promotion.KEEP, _WIDE_FLOAT),
    **_rows("complex", 2, Promotion.ARITH, _WIDE_FLOAT, Result.COMPLEX),
    **_rows("eq ne", 2, Promotion.ARITH, _ALL, Result.BOOL),
    **_rows("lt le gt ge", 2, Promotion.ARITH, _REAL, Result.BOOL),
    **_rows("bitwise_and bitwise_or bitwise_xor", 2, Promotion.KEEP, _BITS),
    **_rows("bitwise_left_shift bitwise_right_shift", 2, Promotion.KEEP, _of(Category.INTEGER)),
    **_rows("logical_right_shift gcd", 2, Promotion.KEEP, _of(Category.INTEGER)),
    # philox(seed, offset, i) is the 32-bit word `i` of that random stream.
    **_rows("philox", 3, Promotion.KEEP, frozenset({DType.i64})),
}
