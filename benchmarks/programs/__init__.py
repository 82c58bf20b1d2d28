"""Torch programs that `race.py` times under torch.compile. Each module registers one group."""

from programs import attention, decoding, indexing, other_families, products, updates, whole_models
from programs.common import PROGRAMS, Case

__all__ = [
    "PROGRAMS",
    "Case",
    "attention",
    "decoding",
    "indexing",
    "other_families",
    "products",
    "updates",
    "whole_models",
]
