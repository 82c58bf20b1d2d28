"""nvFuser's parameter objects, as views of one kernel's settings.

A field reads as the heuristic chose it until it is assigned. Only assignments reach the compiler,
so the other fields follow them, and follow the inputs of each call.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from numbers import Integral
from typing import Any, ClassVar, Self, TypeVar

from fuser.dialects.sched.kernel import kernels_of
from fuser.dialects.sched.params import SETTINGS, Settings, Value, complaint
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.enums import add_entries
from fuser.passes.heuristics.edits import decide
from fuser.runtime.autotune.draft import Draft
from fuser.runtime.common.facade import Facade, facade_of, state_of
from fuser.runtime.common.ir_lock import working_on_ir
from fuser.runtime.compile.plan import Plan
from fuser.runtime.program import Program

SchedulerType = Enum(
    "SchedulerType",
    "none no_op pointwise reduction inner_persistent outer_persistent inner_outer_persistent "
    "transpose resize matmul expr_eval",
)
add_entries(SchedulerType)

INDEX_BITS = {DataType.Int32: 32, DataType.Int: 64}
_INDEX_TYPES = {bits: index_type for index_type, bits in INDEX_BITS.items()}
_UNSET = -1
_MAX_REGISTERS = 255


@dataclass(eq=False)
class Fields:
    """The state of a parameter object. Its fields are the keys of `aliases` and of `fixed`."""

    aliases: dict[str, str]
    """Maps each field that can be edited to its setting."""
    fixed: dict[str, object]
    """The fields that cannot be edited, with their values."""
    chosen: Mapping[str, Any] | None = None
    """The settings as the heuristic chose them, if there is a kernel."""
    edits: dict[str, Any] = field(default_factory=dict)
    """The settings that the user has assigned."""


@dataclass(eq=False, kw_only=True)
class Proposal(Fields):
    """The state of `HeuristicParams`: what a scheduler proposes for one kernel, or for none."""

    draft: Draft
    program_key: str
    given: Settings
    """The settings that pick this kind of schedule."""
    lparams: LaunchParams
    cparams: CompileParams
    compiled: tuple[object, Program] | None = None
    """The latest program with these parameters, and the key that it was made for."""

    def settings(self) -> dict[str, dict[str, Value]]:
        """The settings that reach the compiler, by the kernel's name."""
        edits = {name: value for name, value in self.edits.items() if name in SETTINGS}
        return {kernel: {**self.given, **edits} for kernel in self.draft.problems}

    def plan(self) -> Plan:
        return self.draft.plan(self.settings())


class _View(Facade[Fields]):
    """Shows `Fields` as attributes, and checks what is assigned to them."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._state.fixed:
            return self._state.fixed[name]
        setting = self._setting(name)
        return self._state.edits.get(setting, (self._state.chosen or {}).get(setting))

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or isinstance(getattr(type(self), name, None), property):
            super().__setattr__(name, value)
        elif name in self._state.fixed:
            if value != self._state.fixed[name]:
                raise NotImplementedError(
                    f"{type(self).__name__}.{name} can only be {self._state.fixed[name]} in fuser; "
                    f"the fields to edit are {self._editable()}"
                )
        else:
            self._assign(name, self._setting(name), value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _View) or type(other) is not type(self):
            return NotImplemented
        names = {*self._state.aliases, *self._state.fixed, *state_of(other).aliases}
        return all(getattr(self, name, None) == getattr(other, name, None) for name in names)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._state.aliases, *self._state.fixed]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._state.aliases)
        return f"{type(self).__name__}({fields})"

    def _setting(self, name: str) -> str:
        if name not in self._state.aliases:
            raise AttributeError(
                f"{type(self).__name__} has no field {name} for this kernel; "
                f"the fields to edit are {self._editable()}"
            )
        return self._state.aliases[name]

    def _editable(self) -> str:
        return ", ".join(self._state.aliases) or "none"

    def _assign(self, name: str, setting: str, value: Any) -> None:
        value = int(value) if isinstance(value, Integral) else value
        if reason := complaint(setting, value):
            raise ValueError(reason if name == setting else f"{name}: {reason}")
        if self._state.chosen is not None and setting not in self._state.chosen:
            if value == 1:
                return  # a dimension that the kernel lacks already has one thread and one block
            raise ValueError(f"{name}: this kernel has no setting {setting}")
        self._state.edits[setting] = value


class LaunchParams(_View):
    """`x` is the kernel's inner dimension and `y` its outer one. -1 leaves a field to fuser."""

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
        self._state = Fields(dict(self._ALIASES), fixed={"gdimz": 1, "bdimz": 1})
        self.gdimx, self.gdimy, self.gdimz = gdimx, gdimy, gdimz
        self.bdimx, self.bdimy, self.bdimz = bdimx, bdimy, bdimz

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) or _UNSET

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or value != _UNSET:
            super().__setattr__(name, value)
        elif name not in self._state.fixed:
            self._state.edits.pop(self._setting(name), None)


class CompileParams(_View):
    _ALIASES: ClassVar = {"index_type": "index_type", "maxrregcount": "max_registers"}
    _FIXED: ClassVar = {"enable_magic_zero": False, "enable_ptxas_verbose": False, "device": None}

    def __init__(
        self, index_type: DataType | None = None, maxrregcount: int = _MAX_REGISTERS, **others: Any
    ) -> None:
        defaults = {"index_type": None, "max_registers": _MAX_REGISTERS}
        self._state = Fields(dict(self._ALIASES), dict(self._FIXED), chosen=defaults)
        self.index_type = index_type
        if maxrregcount != _MAX_REGISTERS:
            self.maxrregcount = maxrregcount
        for name, value in others.items():
            setattr(self, name, value)

    def _assign(self, name: str, setting: str, value: Any) -> None:
        if setting != "index_type":
            super()._assign(name, setting, value)
        elif value is None:
            self._state.edits.pop(setting, None)
        elif isinstance(value, DataType) and value in INDEX_BITS:
            self._state.edits[setting] = value
        else:
            raise ValueError(f"index_type must be DataType.Int32 or DataType.Int, got {value!r}")


class HeuristicParams(_View):
    """From `compute_heuristics`. Each setting of the kernel is a field."""

    _state: Proposal

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(f"{type(self).__name__} come from sched.compute_heuristics")

    @property
    def lparams(self) -> LaunchParams:
        return self._state.lparams

    @lparams.setter
    def lparams(self, other: LaunchParams) -> None:
        _copy_edits(other, self._state.lparams)

    @property
    def cparams(self) -> CompileParams:
        return self._state.cparams

    @cparams.setter
    def cparams(self, other: CompileParams) -> None:
        _copy_edits(other, self._state.cparams)

    @property
    def is_edited(self) -> bool:
        return bool(self._state.edits)

    def __copy__(self) -> Self:
        proposal = self._state
        other = propose(type(self), self.scheduler_type, proposal.draft, proposal.program_key)
        state_of(other).edits.update(proposal.edits)
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __repr__(self) -> str:
        own = (name for name, setting in self._state.aliases.items() if name == setting)
        fields = "".join(f", {name}={getattr(self, name)!r}" for name in own)
        return f"{type(self).__name__}({self.scheduler_type.name}{fields})"


def _copy_edits(source: _View, target: _View) -> None:
    if type(source) is not type(target):
        raise TypeError(f"expected {type(target).__name__}, got {type(source).__name__}")
    edits = dict(state_of(source).edits)
    for name, setting in state_of(target).aliases.items():
        state_of(target).edits.pop(setting, None)
        if setting in edits:
            setattr(target, name, edits[setting])


class PointwiseParams(HeuristicParams):
    pass


class TransposeParams(HeuristicParams):
    pass


class ReductionParams(HeuristicParams):
    pass


P = TypeVar("P", bound=HeuristicParams)


def proposal_of(params: HeuristicParams) -> Proposal:
    proposal = state_of(params)
    assert isinstance(proposal, Proposal)
    return proposal


def propose(cls: type[P], scheduler_type: SchedulerType, draft: Draft, program_key: str) -> P:
    """The parameters that the heuristics choose for `draft`, which has one kernel or none."""
    given: Settings = {"transpose": 0} if cls is PointwiseParams else {}
    chosen: dict[str, Any] = {}
    with working_on_ir():
        for problem, kernel in zip(draft.problems.values(), kernels_of(draft.module)):
            chosen |= decide(problem, given).settings(problem)
            chosen["index_type"] = _INDEX_TYPES[kernel.index_bits.data]

    nvfuser_names, nvfuser_values = _nvfuser_fields(cls, draft, chosen)
    aliases = {name: name for name in SETTINGS if name in chosen and name != "transpose"}
    aliases |= {name: setting for name, setting in nvfuser_names.items() if setting in chosen}
    fixed: dict[str, object] = {name: 1 for name in nvfuser_names if name not in aliases}
    fixed |= {"scheduler_type": scheduler_type, **nvfuser_values}
    proposal = Proposal(
        aliases,
        fixed,
        chosen,
        draft=draft,
        program_key=program_key,
        given=given,
        lparams=LaunchParams(),
        cparams=CompileParams(),
    )
    # An edit of `lparams` or `cparams` is an edit of the whole.
    for part in (state_of(proposal.lparams), state_of(proposal.cparams)):
        part.chosen, part.edits = chosen, proposal.edits
    return facade_of(cls, proposal)


def _nvfuser_fields(
    cls: type[HeuristicParams], draft: Draft, chosen: Settings
) -> tuple[Mapping[str, str], Mapping[str, object]]:
    """nvFuser's names for our settings, and the values of its fields that are no settings here."""
    if cls is PointwiseParams:
        has_rows = "outer_threads" in chosen
        return _POINTWISE, {
            "break_point": int(has_rows),
            "split_block": has_rows,
            "split_grid_y_dim": False,
            "flip_grid_binding": False,
        }
    if cls is TransposeParams:
        return _TRANSPOSE, {}
    if cls is ReductionParams:
        (problem,) = draft.problems.values()
        is_inner = problem.innermost in problem.reduced
        return (_INNER_REDUCTION if is_inner else _OUTER_REDUCTION), {
            "fastest_dim": is_inner,
            "persistent_kernel": problem.walks_rows_again,
            "vectorize_inner_reduction": is_inner,
            "vectorize_iter_dom": not is_inner,
            "schedule_3D": False,
            "flip_grid": False,
        }
    return {}, {}


_TRANSPOSE = {"vectorization_factor": "pack", "tile_size": "tile"}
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
