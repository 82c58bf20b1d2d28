"""Turns a whole ATen graph into one `fusion` function."""

from fuser.frontend.torch_backend.translation.function import Translated, translate

__all__ = ["Translated", "translate"]
