"""`sdpfa_fwd` as it was called before `bias` and `mask` became its fourth and fifth operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuser.frontend.handles import TensorView


def either_sdpfa_fwd(current: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    options = args[3:]
    is_current = len(options) > 3 or any(isinstance(option, TensorView) for option in options)
    if is_current or all(option is None for option in options):
        return current(*args, **kwargs)
    return current(*args[:3], **dict(zip(("dropout_p", "is_causal", "scale"), options)), **kwargs)
