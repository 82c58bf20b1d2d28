"""Searches for better settings than the heuristics chose, by timing candidates."""
