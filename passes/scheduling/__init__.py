"""Passes that give each kernel its schedule, from a heuristic or from the user."""
