"""Runs GPU-level IR in NumPy and checks it as it goes. It is slow: for testing and teaching."""

from fuser.runtime.simulator.launch import Simulator
from fuser.runtime.simulator.memory import SimulationError, Traffic, record_traffic

__all__ = ["SimulationError", "Simulator", "Traffic", "record_traffic"]
