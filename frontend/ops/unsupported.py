"""nvFuser's ops for block-scaled fp8 and fp4, which exist here only by name."""

from __future__ import annotations

from typing import NoReturn

UNSUPPORTED = (
    "scaled_mm",
    "cutlass_nvfp4_grouped_mm",
    "nv_block_quantize",
    "nv_grouped_block_quantize",
    "preprocess_grouped_matmul_input_sf",
)


def refusal(op: str) -> NotImplementedError:
    """It is a `RuntimeError` too."""
    return NotImplementedError(
        f"{op} is not supported: there is no block-scaled arithmetic. "
        "Cast to DataType.BFloat16 and apply the scales with mul"
    )


def refuse(op: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise refusal(op)
