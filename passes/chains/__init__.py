"""Kernels in which products feed products, as in attention: their masks and their tiles."""
