"""Graph rewrites, segmentation, and the heuristics that write schedules."""
