"""Records the calls of a definition as a `fusion` function."""
