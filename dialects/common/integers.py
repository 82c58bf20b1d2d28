"""Integer arithmetic that tilings and layouts share."""

from collections.abc import Sequence


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def next_power_of_two(number: int) -> int:
    """The least power of two that is not below `number`."""
    return 1 << max(number - 1, 0).bit_length()


def largest_power_of_two_dividing(number: int) -> int:
    return number & -number


def previous_power_of_two(number: int) -> int:
    """The greatest power of two that is not above `number`, and 1 if there is none."""
    return 1 << max(number.bit_length() - 1, 0)


def span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last, gaps included."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
