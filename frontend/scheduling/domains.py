"""The axes of one tensor, and what the scheduling calls have made of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from typing import Any

from fuser.dialects.common.expr import Expr, product
from fuser.dialects.common.tensor import tensor as type_of
from fuser.dialects.fusion.library import LibraryOp
from fuser.dialects.fusion.ops import PadOp, PermuteOp, ReductionOp, ReshapeOp, SliceOp
from fuser.frontend.graph.handles import Statement, TensorView, Val, wrap_dim
from fuser.frontend.scheduling import terms
from fuser.frontend.scheduling.places import groups_of
from fuser.frontend.scheduling.terms import Term, dims_of
from fuser.frontend.scheduling.types import MemoryType, ParallelType


class Kind(Enum):
    ITERATION = "i"
    REDUCTION = "r"
    BROADCAST = "b"


class IterDomain(Statement):
    """One axis of a tensor."""

    def __init__(self, domain: TensorDomain, kind: Kind, size: Expr, term: Term | None) -> None:
        self._domain, self._kind, self._size = domain, kind, size
        self.term = term
        """Over the dimensions of its own tensor."""
        self.meaning = term
        """The loop that it stands for. `transform_like` makes that the reference's."""
        self.parallel_type = ParallelType.serial
        self._definition: Split | Merge | None = None
        domain.axes.append(self)

    def parallelize(self, parallel_type: ParallelType | str) -> None:
        domain = self._domain
        if self not in domain.loop:
            raise RuntimeError(f"parallelize: {self} has been split or merged; use tv.axis(index)")
        domain.tensor._sched.parallelize(domain.tensor, domain.loop.index(self), parallel_type)

    def extent(self) -> Val:
        domain = self._domain
        return domain.tensor._sched._extent(domain.tensor, domain.axes.index(self))

    def is_reduction(self) -> bool:
        return self._kind is Kind.REDUCTION

    def is_broadcast(self) -> bool:
        return self._kind is Kind.BROADCAST

    def definition(self) -> Split | Merge | None:
        return self._definition

    @property
    def is_bound(self) -> bool:
        return self.parallel_type is not ParallelType.serial

    def __repr__(self) -> str:
        binding = f" {self.parallel_type.name}" if self.is_bound else ""
        return f"{self._kind.value}{{{self._size}}}{binding}"


@dataclass(frozen=True, eq=False)
class _Transform(Statement):
    _inputs: tuple[IterDomain, ...]
    _outputs: tuple[IterDomain, ...]

    def __post_init__(self) -> None:
        assert isinstance(self, Split | Merge)
        for axis in self._outputs:
            axis._definition = self

    def input(self, index: int) -> IterDomain:
        return self._inputs[wrap_dim(index, len(self._inputs), "input")]

    def output(self, index: int) -> IterDomain:
        return self._outputs[wrap_dim(index, len(self._outputs), "output")]

    def outer(self) -> IterDomain:
        return max(self._inputs, self._outputs, key=len)[0]

    def inner(self) -> IterDomain:
        return max(self._inputs, self._outputs, key=len)[1]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._inputs)} -> {list(self._outputs)})"


class Split(_Transform):
    """`outer` and `inner` are what it gives."""


class Merge(_Transform):
    """`outer` and `inner` are what it takes."""


def split_axis(axis: IterDomain, factor: Expr, is_inner_factor: bool = True) -> list[IterDomain]:
    rest = axis._size.ceil_div(factor)
    sizes = (rest, factor) if is_inner_factor else (factor, rest)
    own, meant = (terms.split(t, factor, is_inner_factor) for t in (axis.term, axis.meaning))
    parts = [IterDomain(axis._domain, axis._kind, size, term) for size, term in zip(sizes, own)]
    for part, meaning in zip(parts, meant):
        part.meaning = meaning
    Split((axis,), tuple(parts))
    return parts


def merge_axes(outer: IterDomain, inner: IterDomain) -> IterDomain:
    kind = inner._kind if outer.is_broadcast() or inner.is_reduction() else outer._kind
    term = terms.merged([outer.term, inner.term])
    axis = IterDomain(outer._domain, kind, outer._size * inner._size, term)
    axis.meaning = terms.merged([outer.meaning, inner.meaning])
    Merge((outer, inner), (axis,))
    return axis


class TensorDomain(Statement):
    """A tensor's axes. Those of a reduction's result include the reduced ones."""

    def __init__(self, tensor: TensorView) -> None:
        self.tensor = tensor
        self.value = tensor._value
        """The tensor whose dimensions its terms name: for a reduction, the operand."""
        self.axes: list[IterDomain] = []
        """All that it has ever had."""
        op, reduced = self.value.owner, tuple[int, ...]()
        if isinstance(op, ReductionOp) and tensor._was_reduced:
            self.value, reduced = op.input, op.dims.data
        self.logical = [
            IterDomain(self, self._kind_of(dim, reduced), dim.extent, dim)
            for dim in dims_of(self.value)
            if dim.index not in reduced or dim.extent != 1
        ]
        if isinstance(op, LibraryOp) and op.function.data in ("matmul", "linear"):
            depth = type_of(op.args[0]).shape[-1]
            self.logical.append(IterDomain(self, Kind.REDUCTION, depth, None))
        self.loop = list(self.logical)
        self.root: list[IterDomain] | None = None
        self.is_reordered = False
        self.is_factored = False
        """Whether it holds the partial results of an `rfactor`."""
        self.inlined: int | None = None
        """How many leading axes are inlined, once a call has said so."""
        self.memory: MemoryType | None = None
        """That of a cache, or the one that was set."""
        self.needs_shared = False
        self.copies = 0
        """Orders a tensor and its caches, which all stand for one value."""
        self.mesh: list[Any] | None = None

    @staticmethod
    def _kind_of(dim: terms.Dim, reduced: Sequence[int]) -> Kind:
        if dim.index in reduced:
            return Kind.REDUCTION
        return Kind.BROADCAST if dim.is_uniform else Kind.ITERATION

    def find_root(self) -> None:
        """Gives the result of a view the axes of its operand, and the way from those to its own."""
        op, known = self.tensor._value.owner, self.tensor._graph.known
        if not isinstance(op, ReshapeOp | PermuteOp | SliceOp | PadOp):
            return
        root = [IterDomain(self, self._kind_of(d, ()), d.extent, None) for d in dims_of(op.input)]
        for old, new in groups_of(op, op.input, op.result, known):
            targets = [self.logical[dim] for dim in new]
            if len(old) == len(new) == 1 and root[old[0]]._size == targets[0]._size:
                root[old[0]] = targets[0]
            elif old and new and len(old) + len(new) > 2:
                made = [reduce(merge_axes, (root[dim] for dim in old))]
                for at in range(1, len(new)):
                    made += split_axis(made.pop(), product(axis._size for axis in targets[at:]))
                for dim, axis, target in zip(new, made, targets):
                    axis._size, axis.term, axis.meaning = target._size, target.term, target.term
                    self.logical[dim] = self.loop[dim] = axis
        self.root = root

    @property
    def has_reduction(self) -> bool:
        return any(axis.is_reduction() for axis in self.loop)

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
        at = self._free(axis, "split")
        if self.loop[at].is_bound:
            raise RuntimeError(f"split: axis {axis} of {self} is parallelized; split it first")
        self.loop[at : at + 1] = split_axis(self.loop[at], factor, is_inner_factor)

    def merge(self, axis_o: int, axis_i: int) -> None:
        places = self._free(axis_o, "merge"), self._free(axis_i, "merge")
        outer, inner = (self.loop[at] for at in places)
        if outer is inner:
            raise RuntimeError(f"merge: axis {axis_o} of {self} cannot be merged with itself")
        if outer.is_bound and inner.is_bound:
            raise RuntimeError(f"merge: axes {axis_o} and {axis_i} of {self} are both parallelized")
        if {outer._kind, inner._kind} == {Kind.ITERATION, Kind.REDUCTION}:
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
                self._free(old, "reorder")
        self.loop, self.is_reordered = [self.loop[old] for old in order], True

    def rfactor(self, axes: Iterable[int], partials: TensorView) -> TensorDomain:
        """Moves the reduction over `axes` to the domain of `partials`."""
        taken = [self.loop[self._free(axis, "rfactor")] for axis in axes]
        reduced = [axis for axis in self.loop if axis.is_reduction()]
        if not reduced:
            raise RuntimeError(f"rfactor: {self} is not the result of a reduction")
        if not taken or not set(taken) <= set(reduced):
            raise RuntimeError(f"rfactor: expected reduction axes of {self}, got {list(axes)}")
        if set(taken) == set(reduced):
            raise RuntimeError(f"rfactor: at least one reduction axis of {self} must remain")
        root = self.logical
        self.logical = [axis for axis in root if not axis.is_reduction()] + reduced
        producer = copy(self)
        producer.tensor, producer.axes, producer.memory = partials, [], None
        producer.is_factored = True
        twins: dict[IterDomain, IterDomain] = {}
        producer.root, producer.logical, producer.loop = (
            [producer._twin(axis, twins) for axis in each]
            for each in (root, self.logical, self.loop)
        )
        for axis in set(reduced) - set(taken):
            twins[axis]._kind = Kind.ITERATION
        self.logical = [axis for axis in self.logical if axis not in taken]
        self.loop = [axis for axis in self.loop if axis not in taken]
        return producer

    def _twin(self, axis: IterDomain, twins: dict[IterDomain, IterDomain]) -> IterDomain:
        """A copy of an axis of another tensor, and of the transforms that led to it."""
        if axis not in twins:
            made = axis.definition()
            for each in made._outputs if made else (axis,):
                twin = twins[each] = copy(each)
                twin._domain = self
                self.axes.append(twin)
            if made:
                inputs = tuple(self._twin(each, twins) for each in made._inputs)
                type(made)(inputs, tuple(twins[each] for each in made._outputs))
        return twins[axis]

    def _free(self, axis: int, op: str) -> int:
        at = self.position(axis, op)
        if at < (self.inlined or 0):
            raise RuntimeError(f"{op}: axis {axis} of {self} is inlined; inline last")
        return at

    @property
    def name(self) -> str:
        """As in `repr(fd)`."""
        number = self.tensor._graph.recording.numbers.get(self.tensor)
        return "the reduction" if number is None else f"tv{number}"

    def __repr__(self) -> str:
        return f"{self.name} {self.loop}"

    def describe(self) -> str:
        notes = [f" in {self.memory.name} memory"] if self.memory else []
        notes += [f" inlined at {self.inlined}"] if self.inlined else []
        notes += [f" on mesh {self.mesh}"] if self.mesh is not None else []
        return f"{self}{''.join(notes)}"

    @property
    def is_shared(self) -> bool:
        return self.memory is MemoryType.shared


def domain_of(tensor: TensorView) -> TensorDomain:
    domains = tensor._graph.recording.domains
    if tensor not in domains:
        domains[tensor] = TensorDomain(tensor)
        domains[tensor].find_root()
    return domains[tensor]
