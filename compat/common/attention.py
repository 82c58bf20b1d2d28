"""The older signature of `sdpfa_fwd`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def with_dropout_fourth(sdpfa_fwd: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the signature from before January 2026, when `bias` and `mask` were put first."""
    options = zip(("dropout_p", "is_causal", "scale"), args[3:])
    given = {name: value for name, value in options if value is not None}
    return sdpfa_fwd(*args[:3], **given, **kwargs)
