"""Finds a call its plan: in memory, on the disk, or by compiling."""
