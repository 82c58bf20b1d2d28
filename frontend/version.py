"""The version of the package, which `fuser.__version__` shows."""

VERSION = "0.1.0"
