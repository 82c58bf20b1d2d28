"""Runs a plan: its guards, allocations and launches, as generated Python."""
