"""From a segment of a graph to a kernel: one iteration space, and each value at an index."""
