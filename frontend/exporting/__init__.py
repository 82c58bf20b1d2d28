"""`fuser.export`: a model, its weights and its kernels as one file."""

from fuser.frontend.exporting.exporter import export

__all__ = ["export"]
