"""Settings that overrule what the heuristics would choose for a kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Self

from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, prop_def, traits_def
from xdsl.parser import AttrParser
from xdsl.traits import HasParent

from fuser.dialects.common.attributes import BareAttr, format_list, parse_list, parse_name
from fuser.dialects.common.base import ClauseOp, require

Value = int | str
Settings = Mapping[str, Value]

MAX_SPLIT_K = 32
_SIZE = range(1, 2**31)
_COUNT = range(2**31)
_SWITCH = (0, 1)
_PER_DIMENSION = {"threads": _SIZE, "unroll": _SIZE, "cluster": _SIZE, "blocks": _COUNT}
SETTINGS: dict[str, range | tuple[Value, ...]] = {
    "pack": (1, 2, 4, 8, 16),
    **{f"inner_{name}": values for name, values in _PER_DIMENSION.items()},
    **{f"outer_{name}": values for name, values in _PER_DIMENSION.items()},
    "keep": ("none", "registers", "shared"),
    "keep_weights": _SWITCH,
    "buffer": _SWITCH,
    "prefetch": _SWITCH,
    "occupancy": _COUNT,
    "max_registers": range(16, 256),
    "start_early": _SWITCH,
    "transpose": _SWITCH,
    "tile": _SIZE,
    "tile_lanes": _SIZE,
    "tile_rows": (64, 128, 192, 256),
    "tile_columns": range(16, 385, 16),
    "teams": (1, 2),
    "swap_sides": (0, 1),
    "cluster_rows": (1, 2),
    "cluster_columns": (1, 2),
    "split_k": range(1, MAX_SPLIT_K + 1),
}
"""The values that each setting can have. docs/tuning.md says what they mean."""


def complaint(name: str, value: object) -> str | None:
    """What is wrong with a setting, whatever the kernel."""
    if name not in SETTINGS:
        return f"unknown setting {name}; the settings are {', '.join(SETTINGS)}"
    values = SETTINGS[name]
    if type(value) is type(values[0]) and value in values:
        return None
    if isinstance(values, range):
        return f"{name} must be an integer from {values[0]} to {values[-1]}, got {value!r}"
    return f"{name} must be one of {', '.join(map(str, values))}, got {value!r}"


@irdl_attr_definition
class SettingsAttr(BareAttr[tuple[tuple[str, Value], ...]]):
    """`[inner_threads = 128, keep = shared]`."""

    name = "sched.settings"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[tuple[str, Value], ...]:
        def setting(parser: AttrParser) -> tuple[str, Value]:
            name = parse_name(parser)
            parser.parse_punctuation("=")
            number = parser.parse_optional_integer(allow_boolean=False)
            return name, parse_name(parser, "a number or a word") if number is None else number

        return parse_list(parser, setting)

    def bare(self) -> str:
        return format_list(f"{name} = {value}" for name, value in self.data)


@irdl_op_definition
class ParamsOp(ClauseOp):
    """Names a kernel that may not exist yet. The `schedule` pass consumes it."""

    name = "sched.params"
    LEADING: ClassVar = "kernel"
    kernel = prop_def(SymbolRefAttr)
    settings = prop_def(SettingsAttr, prop_name="set")
    traits = traits_def(HasParent(ModuleOp))

    @classmethod
    def get(cls, kernel: str, settings: Settings) -> Self:
        return cls.of(kernel=kernel, set=sorted(settings.items()))

    def verify_(self) -> None:
        names = [name for name, _ in self.settings.data]
        for name, value in self.settings.data:
            reason = complaint(name, value)
            require(reason is None, str(reason))
            require(names.count(name) == 1, f"{name} is set twice")


def add_params(module: ModuleOp, by_kernel: Mapping[str, Settings]) -> ModuleOp:
    ops = [ParamsOp.get(kernel, settings) for kernel, settings in by_kernel.items() if settings]
    first_function = next(op for op in module.ops if op.regions)
    module.body.block.insert_ops_before(ops, first_function)
    return module
