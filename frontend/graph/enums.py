"""What nvFuser's enums have from pybind11, beyond Python's own."""

from __future__ import annotations

from enum import Enum


def add_entries(*enums: type[Enum]) -> None:
    """`__entries` maps each name to its member and a docstring."""
    for enum in enums:
        entries = {name: (member, None) for name, member in enum.__members__.items()}
        setattr(enum, "__entries", entries)
