"""Ways to build `fusion` IR from Python."""
