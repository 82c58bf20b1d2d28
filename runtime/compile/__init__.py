"""From a module to a plan, and from its CUDA to machine code."""
