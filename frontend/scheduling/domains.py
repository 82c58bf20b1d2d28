"""The axes of one tensor, and what the scheduling calls have made of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from typing import TYPE_CHECKING, Any

from fuser.dialects.common.expr import Expr, product
from fuser.dialects.common.tensor import tensor as tensor_type
from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.ops import PadOp, PermuteOp, ReductionOp, ReshapeOp, SliceOp
from fuser.frontend.graph.handles import value_of, wrap_dim
from fuser.frontend.scheduling import terms
from fuser.frontend.scheduling.dim_maps import groups_of
from fuser.frontend.scheduling.terms import Term, dims_of
from fuser.frontend.scheduling.types import LoadStoreOpType, MemoryType, ParallelType
from fuser.runtime.common.facade import state_of

if TYPE_CHECKING:
    from fuser.frontend.scheduling.graph import SchedulableGraph
    from fuser.frontend.scheduling.handles import TensorView


class IterType(Enum):
    ITERATION = "i"
    REDUCTION = "r"
    BROADCAST = "b"


class Axis:
    """One axis of a tensor."""

    def __init__(self, domain: Domain, iter_type: IterType, size: Expr, term: Term | None) -> None:
        self.domain, self.iter_type, self.size = domain, iter_type, size
        self.term = term
        """How the axis is split and merged from the dimensions of its own tensor."""
        self.meaning = term
        """The loop that the axis stands for. `transform_like` makes that the reference's."""
        self.parallel_type = ParallelType.serial
        self.definition: Transform | None = None
        domain.axes.append(self)

    @property
    def is_reduction(self) -> bool:
        return self.iter_type is IterType.REDUCTION

    @property
    def is_broadcast(self) -> bool:
        return self.iter_type is IterType.BROADCAST

    @property
    def is_bound(self) -> bool:
        return self.parallel_type is not ParallelType.serial

    def __repr__(self) -> str:
        binding = f" {self.parallel_type.name}" if self.is_bound else ""
        return f"{self.iter_type.value}{{{self.size}}}{binding}"


@dataclass(frozen=True, eq=False)
class Transform:
    """A split or a merge. It becomes the definition of its outputs."""

    inputs: tuple[Axis, ...]
    outputs: tuple[Axis, ...]

    def __post_init__(self) -> None:
        for axis in self.outputs:
            axis.definition = self

    @property
    def is_split(self) -> bool:
        return len(self.outputs) > 1


def split_axis(axis: Axis, factor: Expr, is_inner_factor: bool = True) -> list[Axis]:
    rest = axis.size.ceil_div(factor)
    sizes = (rest, factor) if is_inner_factor else (factor, rest)
    own, meant = (terms.split(t, factor, is_inner_factor) for t in (axis.term, axis.meaning))
    parts = [Axis(axis.domain, axis.iter_type, size, term) for size, term in zip(sizes, own)]
    for part, meaning in zip(parts, meant):
        part.meaning = meaning
    Transform((axis,), tuple(parts))
    return parts


def merge_axes(outer: Axis, inner: Axis) -> Axis:
    iter_type = inner.iter_type if outer.is_broadcast or inner.is_reduction else outer.iter_type
    term = terms.merged([outer.term, inner.term])
    axis = Axis(outer.domain, iter_type, outer.size * inner.size, term)
    axis.meaning = terms.merged([outer.meaning, inner.meaning])
    Transform((outer, inner), (axis,))
    return axis


class Domain:
    """A tensor's axes. Those of a reduction's result include the reduced ones."""

    def __init__(self, graph: SchedulableGraph, tensor: TensorView) -> None:
        self.graph, self.tensor = graph, tensor
        self.value = value_of(tensor)
        """The tensor whose dimensions its terms name: for a reduction, the operand."""
        self.axes: list[Axis] = []
        """Every axis that the tensor has had, so that a recorded call can name one by number."""
        op, reduced = self.value.owner, tuple[int, ...]()
        if isinstance(op, ReductionOp) and state_of(tensor).was_reduced:
            self.value, reduced = op.input, op.dims.data
        self.logical = [
            Axis(self, self._iter_type_of(dim, reduced), dim.extent, dim)
            for dim in dims_of(self.value)
            if dim.index not in reduced or dim.extent != 1
        ]
        if isinstance(op, LibraryOp) and op.function.data in ("matmul", "linear"):
            depth = tensor_type(op.args[0]).shape[-1]
            self.logical.append(Axis(self, IterType.REDUCTION, depth, None))
        self.loop = list(self.logical)
        self.root: list[Axis] | None = None
        self.is_reordered = False
        self.is_factored = False
        """Whether it holds the partial results of an `rfactor`."""
        self.inlined: int | None = None
        """How many leading axes are inlined, once a call has said so."""
        self.memory: MemoryType | None = None
        """Set for a cache, and by `set_memory_type`."""
        self.copied_by = LoadStoreOpType.set
        """For a cache, the instruction that fills or empties it."""
        self.stages: int | None = None
        """Those of its circular buffer."""
        self.copies = 0
        """The place of the tensor in its chain of caches, which all stand for one value."""
        self.mesh: list[Any] | None = None

    @staticmethod
    def _iter_type_of(dim: terms.Dim, reduced: Sequence[int]) -> IterType:
        if dim.index in reduced:
            return IterType.REDUCTION
        return IterType.BROADCAST if dim.is_uniform else IterType.ITERATION

    def find_root(self) -> None:
        """Gives the result of a view the axes of its operand, and the way from those to its own."""
        op, known = value_of(self.tensor).owner, self.graph.known
        if not isinstance(op, ReshapeOp | PermuteOp | SliceOp | PadOp):
            return
        root = [Axis(self, self._iter_type_of(d, ()), d.extent, None) for d in dims_of(op.input)]
        for old, new in groups_of(op, op.input, op.result, known):
            targets = [self.logical[dim] for dim in new]
            if len(old) == len(new) == 1 and root[old[0]].size == targets[0].size:
                root[old[0]] = targets[0]
            elif old and new and len(old) + len(new) > 2:
                made = [reduce(merge_axes, (root[dim] for dim in old))]
                for at in range(1, len(new)):
                    made += split_axis(made.pop(), product(axis.size for axis in targets[at:]))
                for dim, axis, target in zip(new, made, targets):
                    axis.size, axis.term, axis.meaning = target.size, target.term, target.term
                    self.logical[dim] = self.loop[dim] = axis
        self.root = root

    @property
    def has_reduction(self) -> bool:
        return any(axis.is_reduction for axis in self.loop)

    @property
    def is_transformed(self) -> bool:
        return self.loop != self.logical or any(axis.is_bound for axis in self.loop)

    @property
    def is_sharding(self) -> bool:
        return self.mesh is not None or any(axis.parallel_type.is_mesh for axis in self.loop)

    @property
    def is_scheduled(self) -> bool:
        """Whether a call has said how a kernel is to compute it."""
        if self.memory or self.inlined is not None:
            return True
        if self.is_sharding:
            return any(axis.is_bound and not axis.parallel_type.is_mesh for axis in self.loop)
        return self.is_transformed or self.is_factored

    def position(self, axis: int, op: str) -> int:
        if type(axis) is int and not -len(self.loop) <= axis < len(self.loop):
            raise RuntimeError(f"{op}: there is no axis {axis} in {self}")
        return wrap_dim(axis, len(self.loop), op)

    def split(self, axis: int, factor: Expr, is_inner_factor: bool) -> None:
        at = self._position_to_transform(axis, "split")
        if self.loop[at].is_bound:
            raise RuntimeError(f"split: axis {axis} of {self} is parallelized; split it first")
        self.loop[at : at + 1] = split_axis(self.loop[at], factor, is_inner_factor)

    def merge(self, axis_o: int, axis_i: int) -> None:
        places = (
            self._position_to_transform(axis_o, "merge"),
            self._position_to_transform(axis_i, "merge"),
        )
        outer, inner = (self.loop[at] for at in places)
        if outer is inner:
            raise RuntimeError(f"merge: axis {axis_o} of {self} cannot be merged with itself")
        if outer.is_bound and inner.is_bound:
            raise RuntimeError(f"merge: axes {axis_o} and {axis_i} of {self} are both parallelized")
        if {outer.iter_type, inner.iter_type} == {IterType.ITERATION, IterType.REDUCTION}:
            raise RuntimeError(
                f"merge: the iteration types of axes {axis_o} and {axis_i} of {self} do not match; "
                "a reduction axis cannot be merged with an iteration axis"
            )
        axis = self.loop[min(places)] = merge_axes(outer, inner)
        axis.parallel_type = (outer if outer.is_bound else inner).parallel_type
        del self.loop[max(places)]

    def reorder(self, old2new: Mapping[int, int]) -> None:
        moves = {
            self.position(o, "reorder"): self.position(n, "reorder") for o, n in old2new.items()
        }
        if not len(old2new) == len(moves) == len(set(moves.values())):
            raise RuntimeError(f"reorder: a position is repeated in {dict(old2new)}")
        sources = {new: old for old, new in moves.items()}
        others = (old for old in range(len(self.loop)) if old not in moves)
        order = [sources[at] if at in sources else next(others) for at in range(len(self.loop))]
        for new, old in enumerate(order):
            if new != old:
                self._position_to_transform(old, "reorder")
        self.loop, self.is_reordered = [self.loop[old] for old in order], True

    def rfactor(self, axes: Iterable[int], partials: TensorView) -> Domain:
        """Moves the reduction over `axes` to the domain of `partials`."""
        taken = [self.loop[self._position_to_transform(axis, "rfactor")] for axis in axes]
        reduced = [axis for axis in self.loop if axis.is_reduction]
        if not reduced:
            raise RuntimeError(f"rfactor: {self} is not the result of a reduction")
        if not taken or not set(taken) <= set(reduced):
            raise RuntimeError(f"rfactor: expected reduction axes of {self}, got {list(axes)}")
        if set(taken) == set(reduced):
            raise RuntimeError(f"rfactor: at least one reduction axis of {self} must remain")
        root = self.logical
        self.logical = [axis for axis in root if not axis.is_reduction] + reduced
        producer = copy(self)
        producer.tensor, producer.axes, producer.memory = partials, [], None
        producer.is_factored = True
        twins: dict[Axis, Axis] = {}
        producer.root, producer.logical, producer.loop = (
            [_twin(axis, producer, twins) for axis in each]
            for each in (root, self.logical, self.loop)
        )
        for axis in set(reduced) - set(taken):
            twins[axis].iter_type = IterType.ITERATION
        self.logical = [axis for axis in self.logical if axis not in taken]
        self.loop = [axis for axis in self.loop if axis not in taken]
        return producer

    def _position_to_transform(self, axis: int, op: str) -> int:
        at = self.position(axis, op)
        if at < (self.inlined or 0):
            raise RuntimeError(f"{op}: axis {axis} of {self} is inlined; inline last")
        return at

    @property
    def name(self) -> str:
        """The tensor's name in `repr(fd)`."""
        number = self.graph.recording.numbers.get(self.tensor)
        return "the reduction" if number is None else f"tv{number}"

    def __repr__(self) -> str:
        return f"{self.name} {self.loop}"

    def describe(self) -> str:
        notes = [f" in {self.memory.name} memory"] if self.memory else []
        notes += [f" inlined at {self.inlined}"] if self.inlined else []
        notes += [f" on mesh {self.mesh}"] if self.mesh is not None else []
        return f"{self}{''.join(notes)}"

    @property
    def by_tma(self) -> bool:
        return self.copied_by is LoadStoreOpType.tma

    @property
    def is_shared(self) -> bool:
        return self.memory is MemoryType.shared


def _twin(axis: Axis, domain: Domain, twins: dict[Axis, Axis]) -> Axis:
    """Copies an axis into `domain`, with the transforms that led to it. `twins` has the copies."""
    if axis not in twins:
        transform = axis.definition
        for each in transform.outputs if transform else (axis,):
            twin = twins[each] = copy(each)
            twin.domain = domain
            domain.axes.append(twin)
        if transform:
            inputs = tuple(_twin(each, domain, twins) for each in transform.inputs)
            Transform(inputs, tuple(twins[each] for each in transform.outputs))
    return twins[axis]
