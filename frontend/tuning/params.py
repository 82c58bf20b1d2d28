"""nvFuser's parameter objects, as views of one kernel's settings.

A field reads as the heuristic chose it until it is assigned. Only assignments reach the compiler,
so the other fields follow them, and follow the inputs of each call.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from numbers import Integral
from typing import Any, ClassVar, Self

from fuser.dialects.sched.kernel import kernels_of
from fuser.dialects.sched.params import SETTINGS, Settings, Value, complaint
from fuser.frontend.graph.data_type import DataType
from fuser.passes.heuristics.edits import decide
from fuser.runtime.autotune.draft import Draft
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.program import Program

SchedulerType = Enum(
    "SchedulerType",
    "none no_op pointwise reduction inner_persistent outer_persistent inner_outer_persistent "
    "transpose resize matmul expr_eval",
)

INDEX_BITS = {DataType.Int32: 32, DataType.Int: 64}
_INDEX_TYPES = {bits: index_type for index_type, bits in INDEX_BITS.items()}
_UNSET = -1

_Fields = tuple[Mapping[str, str], Mapping[str, object]]
"""Other names for settings, and the values that cannot be edited."""


class _View:
    """Fields are settings, under their own names or under `_aliases`, or else `_fixed` values."""

    _ALIASES: ClassVar[Mapping[str, str]] = {}
    _FIXED: ClassVar[Mapping[str, object]] = {}

    def __init__(self, chosen: Mapping[str, Any] | None, edits: dict[str, Any]) -> None:
        self._chosen, self._edits = chosen, edits
        self._aliases, self._fixed = dict(self._ALIASES), dict(self._FIXED)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._fixed:
            return self._fixed[name]
        setting = self._setting(name)
        return self._edits.get(setting, (self._chosen or {}).get(setting))

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or isinstance(getattr(type(self), name, None), property):
            super().__setattr__(name, value)
        elif name in self._fixed:
            if value != self._fixed[name]:
                raise NotImplementedError(
                    f"{type(self).__name__}.{name} can only be {self._fixed[name]} in fuser; "
                    f"the fields to edit are {self._editable()}"
                )
        else:
            self._assign(name, self._setting(name), value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _View) or type(other) is not type(self):
            return NotImplemented
        names = {*self._aliases, *self._fixed, *other._aliases}
        return all(getattr(self, name, None) == getattr(other, name, None) for name in names)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._aliases, *self._fixed]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._aliases)
        return f"{type(self).__name__}({fields})"

    def _setting(self, name: str) -> str:
        if name not in self._aliases:
            raise AttributeError(
                f"{type(self).__name__} has no field {name} for this kernel; "
                f"the fields to edit are {self._editable()}"
            )
        return self._aliases[name]

    def _editable(self) -> str:
        return ", ".join(self._aliases) or "none"

    def _assign(self, name: str, setting: str, value: Any) -> None:
        value = int(value) if isinstance(value, Integral) else value
        if reason := complaint(setting, value):
            raise ValueError(reason if name == setting else f"{name}: {reason}")
        if self._chosen is not None and setting not in self._chosen:
            if value == 1:
                return  # one thread or block along axes that do not exist
            raise ValueError(f"{name}: this kernel has no setting {setting}")
        self._edits[setting] = value


class LaunchParams(_View):
    """`x` is the inner side of the kernel and `y` the outer one. -1 leaves a field to fuser."""

    _ALIASES: ClassVar = {
        "gdimx": "inner_blocks",
        "gdimy": "outer_blocks",
        "bdimx": "inner_threads",
        "bdimy": "outer_threads",
    }

    def __init__(
        self,
        gdimx: int = _UNSET,
        gdimy: int = _UNSET,
        gdimz: int = _UNSET,
        bdimx: int = _UNSET,
        bdimy: int = _UNSET,
        bdimz: int = _UNSET,
    ) -> None:
        super().__init__(None, {})
        self._fixed = {"gdimz": 1, "bdimz": 1}
        self.gdimx, self.gdimy, self.gdimz = gdimx, gdimy, gdimz
        self.bdimx, self.bdimy, self.bdimz = bdimx, bdimy, bdimz

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) or _UNSET

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or value != _UNSET:
            super().__setattr__(name, value)
        elif name not in self._fixed:
            self._edits.pop(self._setting(name), None)


class CompileParams(_View):
    _ALIASES: ClassVar = {"index_type": "index_type", "maxrregcount": "max_registers"}
    _FIXED: ClassVar = {"enable_magic_zero": False, "enable_ptxas_verbose": False, "device": None}

    def __init__(
        self, index_type: DataType | None = None, maxrregcount: int = 255, **others: Any
    ) -> None:
        super().__init__({"index_type": None, "max_registers": 255}, {})
        self.index_type = index_type
        if maxrregcount != 255:
            self.maxrregcount = maxrregcount
        for name, value in others.items():
            setattr(self, name, value)

    def _assign(self, name: str, setting: str, value: Any) -> None:
        if setting != "index_type":
            super()._assign(name, setting, value)
        elif value is None:
            self._edits.pop(setting, None)
        elif isinstance(value, DataType) and value in INDEX_BITS:
            self._edits[setting] = value
        else:
            raise ValueError(f"index_type must be DataType.Int32 or DataType.Int, got {value!r}")


class HeuristicParams(_View):
    """From `compute_heuristics`. Each setting of the kernel is a field."""

    _GIVEN: ClassVar[Settings] = {}
    """The settings that pick this kind of schedule."""
    _draft: Draft
    _source: str
    _compiled: tuple[object, Program] | None
    _lparams: LaunchParams
    _cparams: CompileParams

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(f"{type(self).__name__} come from sched.compute_heuristics")

    @property
    def lparams(self) -> LaunchParams:
        return self._lparams

    @lparams.setter
    def lparams(self, other: LaunchParams) -> None:
        _copy_edits(other, self._lparams)

    @property
    def cparams(self) -> CompileParams:
        return self._cparams

    @cparams.setter
    def cparams(self, other: CompileParams) -> None:
        _copy_edits(other, self._cparams)

    @property
    def is_edited(self) -> bool:
        return bool(self._edits)

    @classmethod
    def _of(cls, scheduler_type: SchedulerType, draft: Draft, source: str) -> Self:
        """`draft` has one kernel or none. `source` is the key of its program."""
        chosen: dict[str, Any] = {}
        with working_on_ir():
            for problem, kernel in zip(draft.problems.values(), kernels_of(draft.module)):
                chosen |= decide(problem, cls._GIVEN).settings(problem)
                chosen["index_type"] = _INDEX_TYPES[kernel.index_bits.data]
        self = cls.__new__(cls)
        _View.__init__(self, chosen, {})
        self._draft, self._source, self._compiled = draft, source, None
        self._lparams, self._cparams = LaunchParams(), CompileParams()
        for part in (self._lparams, self._cparams):
            part._chosen, part._edits = chosen, self._edits

        aliases, fixed = self._nvfuser_fields(chosen)
        self._aliases = {name: name for name in SETTINGS if name in chosen and name != "transpose"}
        self._aliases |= {name: setting for name, setting in aliases.items() if setting in chosen}
        self._fixed = {name: 1 for name in aliases if name not in self._aliases}
        self._fixed |= {"scheduler_type": scheduler_type, **fixed}
        return self

    def _nvfuser_fields(self, chosen: Settings) -> _Fields:
        return {}, {}

    def _settings(self) -> dict[str, dict[str, Value]]:
        """By the kernel's name."""
        edits = {name: value for name, value in self._edits.items() if name in SETTINGS}
        return {kernel: {**self._GIVEN, **edits} for kernel in self._draft.problems}

    def __copy__(self) -> Self:
        other = self._of(self.scheduler_type, self._draft, self._source)
        other._edits.update(self._edits)
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __repr__(self) -> str:
        own = (name for name, setting in self._aliases.items() if name == setting)
        fields = "".join(f", {name}={getattr(self, name)!r}" for name in own)
        return f"{type(self).__name__}({self.scheduler_type.name}{fields})"


def _copy_edits(source: _View, target: _View) -> None:
    if type(source) is not type(target):
        raise TypeError(f"expected {type(target).__name__}, got {type(source).__name__}")
    edits = dict(source._edits)
    for name, setting in target._aliases.items():
        target._edits.pop(setting, None)
        if setting in edits:
            setattr(target, name, edits[setting])


class PointwiseParams(HeuristicParams):
    _GIVEN: ClassVar = {"transpose": 0}

    def _nvfuser_fields(self, chosen: Settings) -> _Fields:
        has_rows = "outer_threads" in chosen
        return _POINTWISE, {
            "break_point": int(has_rows),
            "split_block": has_rows,
            "split_grid_y_dim": False,
            "flip_grid_binding": False,
        }


class TransposeParams(HeuristicParams):
    def _nvfuser_fields(self, chosen: Settings) -> _Fields:
        return {"vectorization_factor": "pack", "tile_size": "tile"}, {}


class ReductionParams(HeuristicParams):
    def _nvfuser_fields(self, chosen: Settings) -> _Fields:
        (problem,) = self._draft.problems.values()
        is_inner = problem.innermost in problem.reduced
        return _INNER_REDUCTION if is_inner else _OUTER_REDUCTION, {
            "fastest_dim": is_inner,
            "persistent_kernel": problem.walks_rows_again,
            "vectorize_inner_reduction": is_inner,
            "vectorize_iter_dom": not is_inner,
            "schedule_3D": False,
            "flip_grid": False,
        }


_POINTWISE = {
    "vectorization_factor": "pack",
    "unroll_factor_inner": "inner_unroll",
    "unroll_factor_outer": "outer_unroll",
}
_INNER_REDUCTION = {
    "unroll_factor_inner_reduction": "pack",
    "unroll_factor_top_of_vectorization": "inner_unroll",
    "batches_per_block_inner_reduction": "inner_unroll",
    "unroll_factor_iter_dom": "outer_unroll",
}
_OUTER_REDUCTION = {
    "unroll_factor_inner_reduction": "outer_unroll",
    "batches_per_block_inner_reduction": "outer_unroll",
    "unroll_factor_iter_dom": "pack",
}
