"""A fusion compiler for NVIDIA GPUs. The names in `__all__` are its public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fuser.frontend.data_type import DataType
    from fuser.frontend.definition import FusionDefinition

__all__ = ["DataType", "FusionDefinition"]
__version__ = "0.1.0"

# Imported on first use, so that `fuser-opt` starts without torch.
_HOMES = {
    "DataType": "fuser.frontend.data_type",
    "FusionDefinition": "fuser.frontend.definition",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fuser' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value
