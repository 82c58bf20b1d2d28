"""Answers imports of nvFuser's modules with modules of this package."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_IN_TORCH = "torch._C._nvfuser"
_PACKAGES = ("nvfuser", "nvfuser_direct")

# Each module's public names come from a module here, or from `module:object`.
_SOURCES = {
    _IN_TORCH: "legacy.in_torch",
    "nvfuser": "legacy",
    "nvfuser._C": "legacy",
    "nvfuser.benchmark_utils": "common.placeholders:benchmark_utils",
    "nvfuser.contrib": None,
    "nvfuser.contrib.nn": "normalization",
    "nvfuser.contrib.nn.normalization": "normalization",
    "nvfuser.nvfuser_version": "common.versions",
    "nvfuser.pytorch_utils": "pytorch_utils",
    "nvfuser_direct": "direct",
    "nvfuser_direct._C_DIRECT": "direct",
    "nvfuser_direct.benchmark_utils": "common.placeholders:benchmark_utils",
    "nvfuser_direct.idm": "common.placeholders:idm",
    "nvfuser_direct.multidevice": "direct:multidevice",
    "nvfuser_direct.nvf_cutlass": "common.placeholders:nvf_cutlass",
    "nvfuser_direct.nvfuser_direct_version": "common.versions",
    "nvfuser_direct.ops": "direct:current_ops",
    "nvfuser_direct.pytorch_utils": "pytorch_utils",
    "nvfuser_direct.schedule": "direct:current_sched",
}


class _Importer(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.displaced: dict[str, ModuleType] = {}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _SOURCES:
            return None
        is_package = any(name.startswith(f"{fullname}.") for name in _SOURCES)
        return ModuleSpec(fullname, self, origin=__package__, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in _PACKAGES and all(package in sys.modules for package in _PACKAGES):
            warnings.warn(
                "both nvfuser and nvfuser_direct are imported; their definitions do not mix",
                stacklevel=2,
            )
        ours, _, member = (_SOURCES[name] or "").partition(":")
        source: object = import_module(f"{__package__}.{ours}") if ours else None
        source = getattr(source, member) if member else source
        exported = getattr(source, "__all__", ())
        vars(module).update({each: getattr(source, each) for each in exported})

        package = re.sub(r"\._C(_DIRECT)?$", "", name)  # a native part has its package's modules

        def find(attribute: str) -> Any:
            if f"{package}.{attribute}" in _SOURCES:
                return import_module(f"{package}.{attribute}")
            if member and not attribute.startswith("_"):
                return getattr(source, attribute)
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")

        vars(module)["__getattr__"] = find


_IMPORTER = _Importer()


def install() -> None:
    """Makes `nvfuser_direct`, `nvfuser` and `torch._C._nvfuser` import as fuser, even where
    nvFuser is installed. A second call changes nothing."""
    if _IMPORTER in sys.meta_path:
        return
    import_module("torch")

    _IMPORTER.displaced = _take_modules()
    if _IMPORTER.displaced:
        warnings.warn("nvFuser was imported before install(); those names keep it", stacklevel=2)
    sys.meta_path.insert(0, _IMPORTER)
    # `torch._C` is no package, so no finder is ever asked about a module below it.
    module = sys.modules[_IN_TORCH] = ModuleType(_IN_TORCH)
    module.__spec__ = ModuleSpec(_IN_TORCH, _IMPORTER)
    _IMPORTER.exec_module(module)
    vars(sys.modules["torch._C"])["_nvfuser"] = module


def uninstall() -> None:
    """Gives the names back to whatever had them before `install`."""
    if _IMPORTER not in sys.meta_path:
        return
    sys.meta_path.remove(_IMPORTER)
    _take_modules()
    vars(sys.modules["torch._C"]).pop("_nvfuser", None)
    sys.modules.update(_IMPORTER.displaced)


def _take_modules() -> dict[str, ModuleType]:
    names = [n for n in list(sys.modules) if n == _IN_TORCH or n.partition(".")[0] in _PACKAGES]
    return {name: sys.modules.pop(name) for name in names}
