"""Element types."""

from __future__ import annotations

from enum import Enum, IntEnum

Number = bool | int | float | complex


class Category(IntEnum):
    """In the order of promotion."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


class DType(Enum):
    """The member's name is its spelling in IR."""

    i1 = "bool", 1, Category.BOOL
    u8 = "uint8", 1, Category.INTEGER
    i8 = "int8", 1, Category.INTEGER
    i16 = "int16", 2, Category.INTEGER
    i32 = "int32", 4, Category.INTEGER
    i64 = "int64", 8, Category.INTEGER
    u64 = "uint64", 8, Category.INTEGER
    f8e4m3 = "float8_e4m3fn", 1, Category.FLOAT
    f8e5m2 = "float8_e5m2", 1, Category.FLOAT
    f16 = "float16", 2, Category.FLOAT
    bf16 = "bfloat16", 2, Category.FLOAT
    f32 = "float32", 4, Category.FLOAT
    f64 = "float64", 8, Category.FLOAT
    c64 = "complex64", 8, Category.COMPLEX
    c128 = "complex128", 16, Category.COMPLEX

    __hash__ = object.__hash__  # members are unique, and `Enum` would hash the name in Python

    def __init__(self, torch_name: str, itemsize: int, category: Category) -> None:
        self.torch_name = torch_name
        self.itemsize = itemsize
        self.category = category

    def __str__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.category is Category.FLOAT

    @property
    def is_integer(self) -> bool:
        return self.category is Category.INTEGER

    @property
    def is_unsigned(self) -> bool:
        return self in (DType.i1, DType.u8, DType.u64)

    @property
    def is_complex(self) -> bool:
        return self.category is Category.COMPLEX

    @property
    def component(self) -> DType:
        """The type of a complex number's two parts. Any other type is its own."""
        return {DType.c64: DType.f32, DType.c128: DType.f64}.get(self, self)

    @property
    def as_complex(self) -> DType:
        """The complex type that is as precise as this float."""
        return DType.c128 if self.component is DType.f64 else DType.c64

    @property
    def is_narrow_float(self) -> bool:
        return self.is_float and self.itemsize < 4

    @property
    def widened(self) -> DType:
        """The type that arithmetic on this one is done in."""
        if self.itemsize >= 4:
            return self
        return DType.f32 if self.is_float else DType.i32

    @property
    def limits(self) -> tuple[Number, Number]:
        """The least and the greatest value."""
        if self.category >= Category.FLOAT:
            return float("-inf"), float("inf")
        if self is DType.i1:
            return False, True
        count = 1 << 8 * self.itemsize
        return (0, count - 1) if self.is_unsigned else (-count // 2, count // 2 - 1)

    def coerce(self, value: Number) -> Number:
        """`value` as the Python type that holds this dtype. Integers wrap; floats stay exact."""
        if self is DType.i1:
            return bool(value)
        if self.is_float:
            return float(value.real)
        if self.is_complex:
            return complex(value)
        low, high = (int(limit.real) for limit in self.limits)
        return (int(value.real) - low) % (high - low + 1) + low
