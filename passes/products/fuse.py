"""Takes matrix products from the library, into the kernels that read them or write their factors.

    %h = fusion.library linear %x, %w
    %y = fusion.call @segment0 %h, %r      ->      %y = fusion.call @product0 %x, %w, %r

The new function holds a `fusion.contract` and the body of the old one. Segmentation has settled
what else shares that kernel, so the cost model compares two definite things: this kernel, and the
library's product followed by the old one. What is not worth it stays as it was.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count
from math import inf
from operator import attrgetter
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, at_most
from fuser.dialects.common.locations import fused_location
from fuser.dialects.common.tensor import Tensor, tensor
from fuser.dialects.fusion.ops import ConstantOp, PointwiseOp, ViewOp
from fuser.dialects.fusion.products import AllowTf32Op
from fuser.dialects.fusion.program import AliasOp, CallOp, FuncOp, base_of, entry_of, functions_of
from fuser.dialects.sched.params import ParamsOp
from fuser.dialects.sched.tensor_cores import FACTOR_DTYPES
from fuser.passes.analysis.facts import Facts
from fuser.passes.kernels.build import build_kernel
from fuser.passes.kernels.segment import Segment, Unfusable
from fuser.passes.kernels.softmax import merge_softmax
from fuser.passes.products import cost
from fuser.passes.products.calls import LibraryProduct, as_any_product
from fuser.passes.products.choose import ranked
from fuser.passes.products.merge import merge_products
from fuser.passes.products.modes import TakesMode
from fuser.passes.products.outline import Candidate, aliases_of, outline
from fuser.passes.products.placement import Memory, Placement, place
from fuser.passes.products.problem import ProductProblem, Unsuited
from fuser.passes.products.repack import copying_function, repacked_factors

_GROWTH = 8
_RIVALS = {
    (False, False): "the library",
    (False, True): "the library with a kernel after it",
    (True, False): "the library with a kernel before it",
    (True, True): "the library between two kernels",
}


class Choice(NamedTuple):
    op: Operation
    """The step of the host that computes the products."""
    flops: Expr
    reason: str


@dataclass(frozen=True)
class FuseProductsPass(TakesMode, ModulePass):
    """Generate matrix products, with their readers. `matmul` is auto, library or generated."""

    name = "fuse-products"
    exact: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.decide(op)

    def decide(self, module: ModuleOp) -> dict[Operation, Choice]:
        """Applies the pass, and says what became of each product and of each reader it took."""
        products = list(filter(None, map(as_any_product, entry_of(module).block.ops)))
        if self.matmul == "library" or not products:
            reason = 'the option matmul is "library"'
            return {each.op: Choice(each.op, each.flops, reason) for each in products}
        return _Fuser(module, products, self.matmul == "generated", self.exact).run()


class _Verdict(NamedTuple):
    func: FuncOp | None
    """None if the products stay with the library."""
    reason: str
    time: float | None = None
    """What the generated kernel should take, if the cost model knows."""


def _copies(candidate: Candidate, func: FuncOp) -> dict[SSAValue, Tensor]:
    """The operands that `func` takes in another layout."""
    pairs = zip(candidate.operands, func.block.args)
    return {value: tensor(argument) for value, argument in pairs if value.type != argument.type}


class _Fuser:
    def __init__(
        self, module: ModuleOp, products: list[LibraryProduct], is_forced: bool, is_exact: bool
    ) -> None:
        self._module, self._is_forced, self._is_exact = module, is_forced, is_exact
        self._facts, self._host = Facts(module), entry_of(module).block
        self._waiting = {product.result: product for product in products}
        self._functions = {func.sym_name.data: func for func in functions_of(module)}
        self._tuned = {op.kernel for op in module.ops if isinstance(op, ParamsOp)}
        self._allows_tf32 = any(isinstance(op, AllowTf32Op) for op in module.ops)
        self._copying = cache(copying_function)
        self._verdicts: dict[Hashable, _Verdict] = {}
        self._choices: dict[Operation, Choice] = {}

    @cached_property
    def _memory(self) -> Memory:
        return Memory(self._host, self._facts)

    def run(self) -> dict[Operation, Choice]:
        calls = [op for op in self._host.ops if isinstance(op, CallOp)]
        for call in calls:
            if call.callee not in self._tuned:
                any(map(self._try_with_writer, self._candidates(call)))
        for product in list(self._waiting.values()):
            if product.result.uses:
                self._try_with_writer(Candidate([self._refreshed(product)]))
        called = {op.callee for op in self._host.ops if isinstance(op, CallOp)}
        for callee in dict.fromkeys(call.callee for call in calls if call.callee not in called):
            Rewriter.erase_op(self._functions[callee.root_reference.data])
        return self._choices

    def _refreshed(self, product: LibraryProduct) -> LibraryProduct:
        """Its operands may have become the results of a new call."""
        return as_any_product(product.op) or product

    def _candidates(self, call: CallOp) -> Iterator[Candidate]:
        """The reader with all its products, and then with each by itself, the largest first."""
        read = (
            self._waiting[value] for value in dict.fromkeys(call.args) if value in self._waiting
        )
        products = [self._refreshed(product) for product in read]
        operands = {value for product in products for value in product.op.operands}
        if len(products) > 1 and operands.isdisjoint(product.result for product in products):
            yield Candidate(products, call)
        for product in sorted(products, key=lambda each: -self._facts.estimate(each.flops)):
            yield Candidate([product], call)

    def _callee_of(self, call: CallOp) -> FuncOp:
        return self._functions[call.callee.root_reference.data]

    def _try_with_writer(self, candidate: Candidate) -> bool:
        """A prologue slows the product, so it must also beat the generated kernel without it."""
        for side in (attrgetter("lhs"), attrgetter("rhs")):
            factors = [base_of(side(product)) for product in candidate.products]
            found = (self._writer_of(each, candidate, factors) for each in dict.fromkeys(factors))
            if writers := list(filter(None, found)):
                whole = replace(candidate, writers=writers)
                ours, plain = self._verdict(whole), self._verdict(candidate)
                apart = sum(cost.time_of_kernel(call, self._facts, 1.0) for call in writers)
                is_quicker = ours.time and ours.time < (plain.time or inf) + apart
                if is_quicker and self._try(whole, notes_refusal=False):
                    return True
        return self._try(candidate)

    def _writer_of(
        self, factor: SSAValue, candidate: Candidate, factors: list[SSAValue]
    ) -> CallOp | None:
        """The pointwise kernel, if any, that computes nothing but `factor`. The `factors` are those
        on its side of each product."""
        call = factor.owner
        if not isinstance(call, CallOp) or len(call.results) > 1 or call.callee in self._tuned:
            return None
        ops = list(self._callee_of(call).block.ops)[:-1]
        uses = [use for value in aliases_of(factor) for use in value.uses]
        readers = [use.operation for use in uses if not isinstance(use.operation, AliasOp)]
        takers = [each.op for each, own in zip(candidate.products, factors) if own is factor]
        is_pointwise = all(isinstance(op, ConstantOp | PointwiseOp | ViewOp) for op in ops)
        return call if is_pointwise and Counter(readers) == Counter(takers) else None

    def _try(self, candidate: Candidate, notes_refusal: bool = True) -> bool:
        try:
            func, reason, _ = self._verdict(candidate)
            if func:
                placement = place(candidate)
                if not self._is_forced and self._memory.raises_peak(
                    candidate, placement, _copies(candidate, func).values()
                ):
                    raise Unsuited("fusing it would raise the peak of memory")
        except Unsuited as objection:
            func, reason = None, str(objection)
        if not func:
            for product in candidate.products if notes_refusal else ():
                self._choices.setdefault(product.op, Choice(product.op, product.flops, reason))
            return False
        flops = candidate.flops
        choice = Choice(self._replace(candidate, func, placement), flops, reason)
        self._choices.update(dict.fromkeys(candidate.ops, choice))
        return True

    def _verdict(self, candidate: Candidate) -> _Verdict:
        """The layers of a model ask the same question, and get the same function."""
        values = [*candidate.operands, *candidate.inner]
        key = (
            tuple(value.type for value in values),
            tuple(value in candidate.results for value in values),
            *((*op.properties.values(), *map(values.index, op.operands)) for op in candidate.ops),
        )
        if key not in self._verdicts:
            try:
                self._verdicts[key] = self._judge(candidate)
            except (Unsuited, Unfusable) as objection:
                self._verdicts[key] = _Verdict(None, str(objection))
        return self._verdicts[key]

    def _judge(self, candidate: Candidate) -> _Verdict:
        facts = self._facts
        if (dtype := candidate.products[0].dtype) not in FACTOR_DTYPES:
            raise Unsuited(f"products of {dtype} are not generated")
        for product in (each for each in candidate.products if each.dtype is DType.f32):
            if product.is_convolution or not self._allows_tf32:  # cuDNN has a switch of its own
                raise Unsuited("products of f32 are not generated")
        if not self._is_forced and (reason := cost.objection(candidate, facts)):
            raise Unsuited(reason)
        if not self._is_forced and facts.estimate(candidate.flops) < cost.LEAST_FLOPS:
            return self._not_yet(candidate, "it is too small for a gain that repays compiling it")
        repacked = self._repacked(candidate)
        func = outline(candidate, self._callee_of, facts, self._is_exact, repacked)
        with facts.trial():  # the schedule asks again what it relies on
            kernel = build_kernel("trial", Segment.of(func), facts)
            merge_products(kernel)
            merge_softmax(kernel)
            problem = ProductProblem(kernel, facts)
            if problem.against_wgmma and not self._is_forced:  # the cost model knows only wgmma
                raise Unsuited(problem.against_wgmma)
            estimates = cost.estimates_of(ranked(problem)[0])
        if reason := problem.against_wgmma:
            return _Verdict(
                func, f'the option matmul is "generated"; it uses mma.sync, as {reason}'
            )
        times = (
            (
                each.time + sum(cost.time_of_copy(v, facts, each.scale) for v in repacked),
                cost.time_apart(candidate, facts, each.scale),
            )
            for each in estimates
        )
        ours, theirs = max(times, key=lambda pair: pair[0] / pair[1])  # the worst of the range
        rival = _RIVALS[bool(candidate.writers), bool(candidate.reader)]
        reason = f"a generated kernel should take {ours:.0f} us, and {rival} {theirs:.0f}"
        reason += "; ours first copies a factor that TMA cannot load" if repacked else ""
        if self._is_forced:
            return _Verdict(func, f'the option matmul is "generated"; {reason}', ours)
        is_win = cost.is_clear_win(ours, theirs)
        return _Verdict(func, reason, ours) if is_win else self._not_yet(candidate, reason)

    def _repacked(self, candidate: Candidate) -> dict[SSAValue, Tensor]:
        """`"generated"` asks for one kernel, which `mma.sync` can give for factors of 16 bits."""
        if self._is_forced and candidate.products[0].dtype.itemsize == 2:
            return {}
        found = (
            pair for each in candidate.products for pair in repacked_factors(each, self._facts)
        )
        return {factor: type_ for factor, type_ in found if factor in candidate.operands}

    def _not_yet(self, candidate: Candidate, reason: str) -> _Verdict:
        """The library is right for any sizes, but much larger ones deserve another look."""
        flops = max(self._facts.estimate(candidate.flops), cost.LEAST_FLOPS)
        self._facts.guard(at_most(candidate.flops, _GROWTH * flops))
        return _Verdict(None, reason)

    def _call(self, func: FuncOp, operands: list[SSAValue], candidate: Candidate) -> CallOp:
        """A function joins the module with its first call, and gets a number then."""
        if func.parent is None:
            names = (f"{func.sym_name.data}{number}" for number in count())
            func.sym_name = StringAttr(next(name for name in names if name not in self._functions))
            self._functions[func.sym_name.data] = func
            self._module.body.block.add_op(func)
        types = list(func.outputs.data)
        call = CallOp.of(operands, types, callee=func.sym_name.data)
        call.location = fused_location(candidate.ops)
        return call

    def _replace(self, candidate: Candidate, func: FuncOp, placement: Placement) -> CallOp:
        results, last = candidate.results, candidate.ops[-1]
        copies = {
            factor: self._call(self._copying(tensor(factor), type_), [factor], candidate)
            for factor, type_ in _copies(candidate, func).items()
        }
        operands = [copies[v].results[0] if v in copies else v for v in candidate.operands]
        call = self._call(func, operands, candidate)
        for op in (*placement.before, *placement.after):
            self._host.detach_op(op)
        steps = [*placement.before, *copies.values(), call, *placement.after]
        Rewriter.insert_op(steps, InsertPoint.after(last))
        if not self._is_forced:
            self._memory.note(call, copies.values(), candidate)
        for old, new in zip(results, call.results):
            new.name_hint = old.name_hint
            old.replace_all_uses_with(new)
        for op in reversed(candidate.ops):
            Rewriter.erase_op(op)
        for product in candidate.products:
            del self._waiting[product.result]
        return call
