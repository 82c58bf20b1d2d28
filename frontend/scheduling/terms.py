"""What a loop is made of: dimensions of tensors, split and merged.

Two loops are the same if their terms are equal. Terms are built in a normal form, in which a split
and the merge that undoes it cancel. `None` stands for a loop of one iteration.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from fuser.dialects.common.expr import Expr, product
from fuser.dialects.common.tensor import tensor


@dataclass(frozen=True)
class Dim:
    value: SSAValue
    index: int

    @property
    def extent(self) -> Expr:
        return tensor(self.value).shape[self.index]

    @property
    def is_uniform(self) -> bool:
        """Whether it has size 1, or is expanded."""
        return tensor(self.value).stored_shape[self.index] == 1


@dataclass(frozen=True)
class Merged:
    parts: tuple[Term, ...]

    @property
    def extent(self) -> Expr:
        return product(part.extent for part in self.parts)


@dataclass(frozen=True)
class TermSplit:
    source: Term
    factor: Expr
    is_inner_factor: bool = True
    """Whether `factor` is the extent of the inner part, or of the outer."""

    @property
    def parts(self) -> tuple[SplitPart, SplitPart]:
        return SplitPart(self, False), SplitPart(self, True)


@dataclass(frozen=True)
class SplitPart:
    cut: TermSplit
    is_inner: bool

    @property
    def extent(self) -> Expr:
        cut = self.cut
        is_factor = self.is_inner == cut.is_inner_factor
        return cut.factor if is_factor else cut.source.extent.ceil_div(cut.factor)


Term = Dim | Merged | SplitPart


def dims_of(value: SSAValue) -> list[Dim]:
    return [Dim(value, index) for index in range(tensor(value).rank)]


def parts_of(term: Term) -> tuple[Term, ...]:
    return term.parts if isinstance(term, Merged) else (term,)


def merged(terms: Iterable[Term | None]) -> Term | None:
    parts: list[Term] = []
    pending = [term for term in terms if term is not None][::-1]
    while pending:
        term = pending.pop()
        if isinstance(term, Merged):
            pending += term.parts[::-1]
        elif isinstance(term, SplitPart) and parts and (parts[-1], term) == term.cut.parts:
            parts.pop()
            pending.append(term.cut.source)
        else:
            parts.append(term)
    return Merged(tuple(parts)) if len(parts) > 1 else next(iter(parts), None)


def split(
    source: Term | None, factor: Expr, is_inner_factor: bool = True
) -> tuple[Term | None, Term | None]:
    if source is None:
        return None, None
    parts = parts_of(source)
    for at in range(1, len(parts)):
        sized = parts[at:] if is_inner_factor else parts[:at]
        extents = [part.extent for part in sized]
        # An extent of 1 may yet be stretched, so it proves nothing.
        if product(extents) == factor and all(extent != 1 for extent in extents):
            return merged(parts[:at]), merged(parts[at:])
    return TermSplit(source, factor, is_inner_factor).parts


def substitute(term: Term | None, image: Callable[[Dim], Term | None]) -> Term | None:
    match term:
        case Dim():
            return image(term)
        case Merged(parts):
            return merged(substitute(part, image) for part in parts)
        case SplitPart(cut, is_inner):
            return split(substitute(cut.source, image), cut.factor, cut.is_inner_factor)[is_inner]
    return None


def subterms(term: Term | None) -> Iterator[Term]:
    if term is not None:
        yield term
    if isinstance(term, Merged | SplitPart):
        for source in term.parts if isinstance(term, Merged) else (term.cut.source,):
            yield from subterms(source)


def dims_in(*terms: Term | None) -> set[Dim]:
    return {each for term in terms for each in subterms(term) if isinstance(each, Dim)}


class Nest:
    """Loops that are split and merged until they include the ones that are asked for."""

    def __init__(self, loops: Iterable[Term]) -> None:
        self.loops = list(loops)
        self.steps: list[TermSplit | tuple[Term, ...]] = []
        """The splits, and the loops that each merge took."""
        self._made = set(self.loops)
        self._merged_into: dict[Term, Term] = {}

    def add(self, term: Term) -> bool:
        """Whether `term` is now a loop, or was one before it was split or merged further."""
        if term in self._made:
            return True
        if isinstance(term, SplitPart):
            return self.add(term.cut.source) and self._split(term.cut)
        return isinstance(term, Merged) and all(map(self.add, term.parts)) and self._merge(term)

    def widened(self, term: Term, own: set[Dim]) -> Term:
        """The nest's loop for `term`, whose tensor has only the dimensions `own`. Other tensors
        may have merged those with dimensions that it lacks."""
        if isinstance(term, SplitPart):
            return replace(term, cut=replace(term.cut, source=self.widened(term.cut.source, own)))
        wider = self._widest(parts_of(term)[0])
        return wider if dims_in(wider) & own == dims_in(term) != dims_in(wider) else term

    def _split(self, cut: TermSplit) -> bool:
        if cut.source not in self.loops:
            return False
        self._replace([cut.source], cut.parts)
        self.steps.append(cut)
        return True

    def _merge(self, term: Merged) -> bool:
        sources = tuple(dict.fromkeys(map(self._widest, term.parts)))
        if len(sources) == 1:  # a wider merge has them all
            wider = parts_of(sources[0])
            start = wider.index(term.parts[0])
            return wider[start : start + len(term.parts)] == term.parts
        if merged(sources) != term or not all(source in self.loops for source in sources):
            return False
        self._replace(sources, [term])
        self._merged_into.update(dict.fromkeys(sources, term))
        self.steps.append(sources)
        return True

    def _widest(self, term: Term) -> Term:
        return self._widest(self._merged_into[term]) if term in self._merged_into else term

    def _replace(self, old: Iterable[Term], new: Iterable[Term]) -> None:
        places = sorted(map(self.loops.index, old))
        self.loops = [loop for at, loop in enumerate(self.loops) if at not in places]
        self.loops[places[0] : places[0]] = new
        self._made.update(self.loops)
