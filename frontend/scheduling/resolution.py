"""Turns the schedules of the tensors into the one schedule of their kernel.

The kernel's axes are the dimensions of one tensor, and each scheduled axis is a term over those.
The loop nest is the coarsest that has all these terms. A tensor, or a serial axis, that says less
than the others follows them. Two that contradict each other are refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import count

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.common.expr import maximum
from fuser.dialects.fusion.ops import ReductionOp
from fuser.dialects.fusion.program import entry_of
from fuser.dialects.sched.placement import PlaceOp, Scope
from fuser.dialects.sched.schedule import (
    Binding,
    BoundOp,
    LoopsOp,
    Memory,
    MergeOp,
    SpaceOp,
    SplitOp,
)
from fuser.frontend.graph.handles import value_of
from fuser.frontend.scheduling.dim_maps import DimMaps, upstream
from fuser.frontend.scheduling.domains import Axis, Domain
from fuser.frontend.scheduling.graph import SchedulableGraph
from fuser.frontend.scheduling.terms import (
    Dim,
    Nest,
    Term,
    TermSplit,
    dims_in,
    dims_of,
    merged,
    subterms,
)
from fuser.frontend.scheduling.tiles import is_tiled, tile_schedule
from fuser.frontend.scheduling.types import LoadStoreOpType, MemoryType, ParallelType
from fuser.passes.segmentation.segment import is_scheduled_by_hand

# From the outermost to the innermost. An axis that is given two of the last four gets the later.
_BINDINGS = {
    ParallelType.grid_z: Binding.GRID,
    ParallelType.grid_y: Binding.GRID,
    ParallelType.grid_x: Binding.GRID,
    ParallelType.block_z: Binding.THREAD,
    ParallelType.block_y: Binding.THREAD,
    ParallelType.block_x: Binding.THREAD,
    ParallelType.serial: Binding.SERIAL,
    ParallelType.unswitch: Binding.UNROLL,
    ParallelType.unroll: Binding.UNROLL,
    ParallelType.vectorize: Binding.VECTOR,
}
_RANKS = {parallel_type: rank for rank, parallel_type in enumerate(_BINDINGS)}

Bound = dict[Term, Axis]
"""Maps each loop that is not serial to an axis that has its parallel type."""


class Conflict(NotImplementedError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"one loop nest cannot express this schedule: {reason}. A kernel has one iteration "
            "space; schedule one tensor, and use transform_like and parallelize_like for the others"
        )


def scheduled_module(graph: SchedulableGraph) -> ModuleOp:
    """The graph, ending in its schedule. Without any calls, that is a nest of serial loops."""
    module = graph.module()
    entry = entry_of(module)
    if is_scheduled_by_hand(module) or len([op for op in module.ops if op.regions]) > 1:
        return module  # it was defined as IR, with its schedule
    values: dict[SSAValue, SSAValue] = dict(
        zip((value_of(v) for v in graph.inputs), entry.block.args)
    )
    for old, new in zip(_block(graph).ops, entry.block.ops):
        values.update(zip(old.results, new.results))
    domains = list(graph.domains.values())
    if sharded := next((domain for domain in domains if domain.is_sharding), None):
        raise NotImplementedError(
            f"{sharded} is on a device mesh, and a sharded definition cannot be scheduled by "
            "hand; use execute, with no other scheduling calls"
        )
    if is_tiled(domains):
        ops = tile_schedule(domains, _space(graph), _memories(graph), values)
    else:
        ops = _Resolution(graph).ops(values)
    entry.block.insert_ops_before(ops, entry.terminator)
    return module


class _Resolution:
    def __init__(self, graph: SchedulableGraph) -> None:
        self._graph = graph
        domains = graph.domains.values()
        # Later domains decide the order of the loops: the reordered ones, and the widest.
        self._domains = sorted(
            (domain for domain in domains if domain.is_transformed or domain.is_factored),
            key=lambda domain: (domain.is_reordered, len(domain.loop)),
        )
        self._maps = _space(graph)
        self._nest = Nest(self._maps.dims)
        self._terms: dict[Axis, Term] = {}
        for domain in self._domains:
            if self._maps.open_dims(domain.value):
                self._maps.guess(domain.value)
        for domain in sorted(self._domains, key=lambda d: (-len(self._span(d)), -len(d.loop))):
            self._add(domain)
        self._names: dict[Term, str] = {}
        self._taken: set[str] = set()

    def _span(self, domain: Domain) -> set[Dim]:
        return dims_in(*map(self._maps.term, dims_of(domain.value)))

    def _add(self, domain: Domain) -> None:
        maps, span = self._maps, self._span(domain)
        for axis in domain.loop:
            if (term := maps.term(axis.meaning)) is None:
                has_calls = axis.is_bound or axis not in domain.logical
                if has_calls and not axis.is_broadcast and maps.open_dims(domain.value):
                    raise Conflict(f"axis {axis} of {domain} is none of the kernel's axes")
            elif self._nest.add(term := self._nest.widened(term, span)):
                self._terms[axis] = term
            else:
                raise Conflict(
                    f"{domain} and {self._rival(axis, term)} are transformed differently"
                )

    def _rival(self, axis: Axis, term: Term) -> Domain:
        """The tensor whose transforms took a part of `term` another way."""
        for other, theirs in self._terms.items():
            if _is_finer(theirs, term):
                return other.domain
        return axis.domain

    def ops(self, values: Mapping[SSAValue, SSAValue]) -> list[Operation]:
        order = self._order()
        bound, before_exchange = self._bind_around_exchange()
        start = self._maps.start
        axes = self._name_axes(start)
        ops: list[Operation] = [SpaceOp.of([values[start]], over=axes), *self._transforms(bound)]
        units = [(name, Binding.SERIAL) for name in axes if name not in self._names.values()]
        ops.append(LoopsOp.of(order=[*units, *self._bindings(order, bound)]))
        for value, memory in _memories(self._graph).items():
            if before_exchange is not None and memory is Memory.SHARED:
                loops = self._bindings(order, before_exchange)
                inside = [(name, binding) for name, binding in loops if binding is not Binding.GRID]
                ops.append(PlaceOp.exchange(values[value], inside))
            else:
                ops.append(PlaceOp.get(values[value], memory, scope=Scope.ROW))
        return ops

    def _order(self) -> list[Term]:
        loops = list(self._nest.loops)

        def order_in(domain: Domain) -> list[Term]:
            terms = (self._terms[axis] for axis in domain.loop if axis in self._terms)
            return list(dict.fromkeys(k for term in terms for k in loops if term in subterms(k)))

        for domain in self._domains:
            own = order_in(domain)
            for at, loop in zip(sorted(map(loops.index, own)), own):
                loops[at] = loop
        bound = {term for axis, term in self._terms.items() if axis.is_bound}
        for domain in self._domains:
            terms = (self._terms.get(axis) for axis in domain.loop)
            serial = [term for term in terms if term in loops and term not in bound]
            if domain.is_reordered and serial != [loop for loop in loops if loop in serial]:
                raise Conflict(f"{domain} and {self._domains[-1]} order their loops differently")
        return loops

    def _bind_around_exchange(self) -> tuple[Bound, Bound | None]:
        """The bindings of the kernel and, if they differ, those of the tensors that lead up to
        shared memory, where the threads of a block exchange values."""
        try:
            return self._bind(self._domains), None
        except Conflict:
            shared = [domain for domain in _placed(self._graph) if domain.is_shared]
            if not shared or any(isinstance(v.owner, ReductionOp) for v in _live(self._graph)):
                raise
        last = {domain.value: domain.copies for domain in shared}
        sources = upstream(last)
        before = [
            domain
            for domain in self._domains
            if domain.value in sources and domain.copies <= last.get(domain.value, domain.copies)
        ]
        launches = [axis for axis in self._terms if _BINDINGS[axis.parallel_type] is Binding.GRID]
        after = [domain for domain in self._domains if domain not in before]
        return self._bind(after, launches), self._bind(before, launches)

    def _bind(self, domains: Iterable[Domain], also: Sequence[Axis] = ()) -> Bound:
        bound: Bound = {}
        for axis in (*also, *(axis for domain in domains for axis in domain.loop)):
            if not axis.is_bound or (term := self._terms.get(axis)) is None:
                continue
            if term not in self._nest.loops:
                others = sorted(self._terms.items(), key=lambda pair: term not in subterms(pair[1]))
                finer = next(other for other, theirs in others if _is_finer(theirs, term))
                raise Conflict(f"{axis.domain} binds an axis that {finer.domain} transforms")
            pair = sorted((bound.get(term, axis), axis), key=lambda a: _RANKS[a.parallel_type])
            first, second = (each.parallel_type for each in pair)
            if first is not second and first.is_launch_dimension:
                raise Conflict(f"{_both(*pair)} bind one axis twice: {first.name}, {second.name}")
            bound[term] = pair[1]
        owners: dict[ParallelType, Axis] = {}
        for axis in bound.values():
            parallel_type = axis.parallel_type
            is_unique = parallel_type.is_launch_dimension or parallel_type is ParallelType.vectorize
            if is_unique and owners.setdefault(parallel_type, axis) is not axis:
                tensors = _both(owners[parallel_type], axis)
                raise Conflict(f"{parallel_type.name} is bound twice, to two axes of {tensors}")
        return bound

    def _bindings(self, order: Sequence[Term], bound: Bound) -> list[tuple[str, Binding]]:
        types = {k: bound[k].parallel_type if k in bound else ParallelType.serial for k in order}
        for loop, parallel_type in types.items():
            # Unswitching says nothing of the extent, so only a constant one is unrolled.
            if parallel_type is ParallelType.unswitch:
                is_constant = loop.extent.constant is not None
                types[loop] = ParallelType.unroll if is_constant else ParallelType.serial
        loops = sorted(order, key=lambda loop: _RANKS[types[loop]])
        return [(self._names[loop], _BINDINGS[types[loop]]) for loop in loops]

    def _name_axes(self, start: SSAValue) -> list[str]:
        """Names axes as `form-kernels` does: r if they are reduced, and else i, j, k."""
        users = (use.operation for use in start.uses)
        reduced = next((op.dims.data for op in users if isinstance(op, ReductionOp)), ())
        letters = iter("ijkl")
        wishes = ("r" if dim.index in reduced else next(letters, "i") for dim in dims_of(start))
        names = list(map(self._fresh, wishes))
        self._names = {dim: names[dim.index] for dim in self._maps.dims}
        return names

    def _transforms(self, bound: Bound) -> list[Operation]:
        """Each loop is named after its axes and its parallel type, or else its origin."""
        ops: list[Operation] = []

        def name(term: Term, stem: str, origin: str) -> str:
            suffix = f"_{bound[term].parallel_type.name}" if term in bound else origin
            self._names[term] = self._fresh(stem + suffix)
            return self._names[term]

        for step in self._nest.steps:
            if isinstance(step, TermSplit):
                loop, (outer, inner) = self._names[step.source], step.parts
                stem = loop.partition("_")[0]
                into = name(outer, stem, "_outer"), name(inner, stem, "_inner")
                ops.append(SplitOp.of(loop=loop, by=maximum(inner.extent, 1), into=into))
                if not step.is_inner_factor and step.factor.constant:
                    ops.append(BoundOp.of(loop=into[0], to=step.factor.constant))
            elif term := merged(step):
                loops = [self._names[source] for source in step]
                stem = "".join(dict.fromkeys(loop.partition("_")[0] for loop in loops))
                ops.append(MergeOp.of(loops=loops, into=name(term, stem, "")))
        return ops

    def _fresh(self, wish: str) -> str:
        names = (f"{wish}{number or ''}" for number in count())
        self._taken.add(name := next(each for each in names if each not in self._taken))
        return name


def _placed(graph: SchedulableGraph) -> list[Domain]:
    return [domain for domain in graph.domains.values() if domain.memory]


def _memories(graph: SchedulableGraph) -> dict[SSAValue, Memory]:
    memories: dict[SSAValue, Memory] = {}
    outputs = [handle for handle, _ in graph.outputs]
    for domain in sorted(_placed(graph), key=lambda domain: domain.is_shared):
        is_global = domain.memory is MemoryType["global"]
        if is_global != (domain.tensor in (*graph.inputs, *outputs)):
            raise NotImplementedError(
                f"{domain.describe()}: inputs and outputs are in global memory, and no other "
                "tensor is; see cache_after and cache_before"
            )
        if domain.copied_by is not LoadStoreOpType.set and not domain.is_shared:
            raise RuntimeError(
                f"{domain.copied_by.name} needs shared memory, and there is {domain.describe()}"
            )
        if not is_global:
            memory = Memory.SHARED if domain.is_shared else Memory.REGISTERS
            memories[value_of(domain.tensor)] = memory
    return memories


def _is_finer(a: Term, b: Term) -> bool:
    """Whether `a` goes on from a part of `b` in a way that `b` does not."""
    return a not in subterms(b) and not set(subterms(a)).isdisjoint(subterms(b))


def _both(a: Axis, b: Axis) -> str:
    return " and ".join(dict.fromkeys(str(axis.domain) for axis in (a, b)))


def _block(graph: SchedulableGraph) -> Block:
    return graph.block if graph.adopted is None else entry_of(graph.adopted).block


def _results(graph: SchedulableGraph) -> list[SSAValue]:
    return [*(value_of(handle) for handle, _ in graph.outputs), *graph.updates.values()]


def _live(graph: SchedulableGraph) -> list[SSAValue]:
    needed = upstream(_results(graph))
    return [result for op in _block(graph).ops for result in op.results if result in needed]


def _space(graph: SchedulableGraph) -> DimMaps:
    """The iteration space: that of a reduction's operand or of a result, whichever leaves the
    fewest dimensions of the others unmatched."""
    reductions = (value.owner for value in _live(graph))
    spans = {
        op.input: [dim for dim in dims_of(op.input) if dim.extent != 1]
        for op in reductions
        if isinstance(op, ReductionOp)
    }
    for value in _results(graph):
        spans.setdefault(value, [dim for dim in dims_of(value) if not dim.is_uniform])
    choices = (DimMaps(value, graph.known, dims) for value, dims in spans.items())
    return min(choices, key=lambda maps: sum(len(maps.open_dims(value)) for value in spans))
