"""Compiles plans and runs them, on a GPU or on the simulator."""
