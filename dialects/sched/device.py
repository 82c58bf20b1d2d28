"""The limits of the GPU that a module is compiled for."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import ClassVar, Self

from xdsl.dialects.builtin import ModuleOp
from xdsl.irdl import irdl_op_definition, prop_def, traits_def
from xdsl.traits import HasParent

from fuser.dialects.common.attributes import BindingsAttr
from fuser.dialects.common.base import ClauseOp, require
from fuser.dialects.common.expr import as_expr

WARP = 32


@dataclass(frozen=True)
class DeviceSpec:
    """The defaults are those of an H100."""

    arch: int = 90
    sms: int = 132
    block_threads: int = 1024
    sm_threads: int = 2048
    sm_registers: int = 65536
    block_shared: int = 232448
    sm_shared: int = 233472
    cluster_blocks: int = 16

    @property
    def has_dependent_launch(self) -> bool:
        return self.arch >= 90

    @property
    def has_fast_doubles(self) -> bool:
        """The others have only a few units for f64."""
        return self.arch in (80, 90, 100)

    @property
    def has_wgmma(self) -> bool:
        """Later architectures have other instructions in its place."""
        return self.arch == 90


@irdl_op_definition
class DeviceSpecOp(ClauseOp):
    """Names the limits that differ from those of an H100."""

    name = "sched.card"
    LEADING: ClassVar = "limits"
    limits = prop_def(BindingsAttr)
    traits = traits_def(HasParent(ModuleOp))

    @classmethod
    def get(cls, device: DeviceSpec) -> Self:
        return cls.of(limits=[(name, as_expr(value)) for name, value in asdict(device).items()])

    def verify_(self) -> None:
        known = [field.name for field in fields(DeviceSpec)]
        for name, value in self.limits.data:
            require(name in known, f"unknown limit {name}; the limits are {', '.join(known)}")
            require((value.constant or 0) > 0, f"{name} must be a positive number")
        require(self.device.block_threads >= WARP, "a block must hold at least one warp")

    @property
    def device(self) -> DeviceSpec:
        return DeviceSpec(**{name: value.constant or 0 for name, value in self.limits.data})


def device_spec_of(module: ModuleOp) -> DeviceSpec:
    return next((op.device for op in module.ops if isinstance(op, DeviceSpecOp)), DeviceSpec())
