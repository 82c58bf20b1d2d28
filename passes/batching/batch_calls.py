"""Turns many equal, independent calls into one call with a batch, which is then one launch.

    %a = fusion.call @segment0 %x : f32[8, 4]       %a, %b = fusion.call @batch0 %x, %y
    %b = fusion.call @segment1 %y : f32[5]     ->       batch [[length = 32], [length = 5]]

That is all that a multi-tensor optimizer is. Calls are equal if their functions have the same
form. They move only so far that the peak of memory stays as it is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import count

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from fuser.dialects.common.base import map_exprs
from fuser.dialects.common.batch import MIN_ENTRIES, BatchConstant, BatchEntry
from fuser.dialects.common.expr import symbol
from fuser.dialects.common.locations import fused_location
from fuser.dialects.common.tensor import TensorType, tensor
from fuser.dialects.fusion.attention import TensorCoreOp
from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.fusion.products import ContractOp
from fuser.dialects.fusion.program import CallOp, FuncOp, entry_of, functions_of
from fuser.dialects.sched.params import ParamsOp
from fuser.passes.analysis.facts import Facts
from fuser.passes.batching.footprint import Footprint
from fuser.passes.batching.forms import Form
from fuser.passes.batching.gather import gather, is_at_an_end
from fuser.passes.batching.order import in_groups
from fuser.passes.batching.windows import Windows
from fuser.passes.buffers.callees import signature_of

# An SM moves this much in about 20 microseconds. A longer kernel loses little to its launch, so it
# joins a batch only if it is flat, where that also saves compiling it.
_MAX_BYTES_PER_SM = 500_000
# A call that moves away from its neighbours no longer finds their tensors in the L2 cache.
_MAX_MOVED_BYTES_PER_SM = 250_000


@dataclass(frozen=True)
class BatchCallsPass(ModulePass):
    """Make one call of many independent ones that differ only in lengths and constants."""

    name = "batch-calls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        batch_calls(op)


def batch_calls(module: ModuleOp) -> dict[Operation, CallOp]:
    """Gives, for each call that it replaced, the batch that took it in."""
    host = entry_of(module).block
    if any(isinstance(op, GraphOp) for op in host.ops):
        raise PassFailedException("batch-calls needs a segmented module; run segment first")
    if sum(isinstance(op, CallOp) for op in host.ops) < MIN_ENTRIES:
        return {}
    return _Batcher(module).run()


class _Batcher:
    def __init__(self, module: ModuleOp) -> None:
        self._module, self._host, self._facts = module, entry_of(module).block, Facts(module)
        self._functions = {func.sym_name.data: func for func in functions_of(module)}
        self._with_settings = {op.kernel for op in module.ops if isinstance(op, ParamsOp)}
        self._forms: dict[Hashable, tuple[Form, int]] = {}
        """For the signature of a call, its form and the number of that form's key."""
        self._kinds: dict[Hashable, int] = {}
        self._made: dict[Hashable, tuple[str, list[BatchEntry]]] = {}
        self._symbols: set[str] = set()
        self._batch_of: dict[Operation, CallOp] = {}

    def run(self) -> dict[Operation, CallOp]:
        small = [op for op in self._host.ops if isinstance(op, CallOp) and self._may_move(op)]
        gather(self._host, self._kinds_of(small), Footprint(self._host, self._facts))
        for window in list(Windows(self._host, self._facts)):
            calls = [op for op in window if isinstance(op, CallOp)]
            if len(calls) >= MIN_ENTRIES:
                self._regroup(window, self._kinds_of(calls))
        called = {op.callee for op in self._host.ops if isinstance(op, CallOp)}
        for callee in {op.callee for op in self._batch_of if isinstance(op, CallOp)} - called:
            Rewriter.erase_op(self._functions[callee.root_reference.data])
        return self._batch_of

    def _kinds_of(self, calls: Sequence[CallOp]) -> dict[Operation, int]:
        """For the calls that enough others are equal to."""
        kinds = {call: self._form_of(call)[1] for call in calls if self._may_join(call)}
        sizes = Counter(kinds.values())
        return {call: kind for call, kind in kinds.items() if sizes[kind] >= MIN_ENTRIES}

    def _may_join(self, call: CallOp) -> bool:
        if call.batch or call.because or call.callee in self._with_settings:
            return False
        body = self._functions[call.callee.root_reference.data].block
        if any(isinstance(op, ContractOp | TensorCoreOp) for op in body.ops):
            return False  # a table has no room for tensor maps
        return self._form_of(call)[0].is_flat or self._bytes_per_sm(call) <= _MAX_BYTES_PER_SM

    def _may_move(self, call: CallOp) -> bool:
        return is_at_an_end(call) and self._bytes_per_sm(call) <= _MAX_MOVED_BYTES_PER_SM

    def _bytes_per_sm(self, call: CallOp) -> float:
        values = *call.args, *call.results
        traffic = sum(self._facts.estimate(tensor(value).stored_bytes) for value in values)
        return traffic / self._facts.device.sms

    def _form_of(self, call: CallOp) -> tuple[Form, int]:
        if (signature := signature_of(call)) not in self._forms:
            form = Form(self._functions[call.callee.root_reference.data], call)
            self._forms[signature] = form, self._kinds.setdefault(form.key, len(self._kinds))
        return self._forms[signature]

    def _regroup(self, window: list[Operation], kinds: dict[Operation, int]) -> None:
        groups = list(in_groups(window, kinds)) if kinds else []
        if all(len(group) < MIN_ENTRIES for group in groups):
            return
        end = window[-1].next_op
        assert end is not None
        for group in groups:
            if len(group) < MIN_ENTRIES:
                self._host.insert_ops_before([self._host.detach_op(op) for op in group], end)
            else:
                calls = [op for op in group if isinstance(op, CallOp)]
                self._host.insert_op_before(self._join(calls), end)

    def _join(self, calls: list[CallOp]) -> CallOp:
        # The layers of a model have equal batches, which share a function.
        if (key := tuple(map(signature_of, calls))) not in self._made:
            self._made[key] = self._outline([self._form_of(call)[0] for call in calls])
        name, entries = self._made[key]
        operands = [call.args[p] for call in calls for p in self._form_of(call)[0].positions]
        results = [tensor(result) for call in calls for result in call.results]
        ties = self._form_of(calls[0])[0].ties
        puts, into = (tuple(each) or None for each in (ties.keys(), ties.values()))
        batch = CallOp.of(operands, results, callee=name, batch=entries, puts=puts, into=into)
        batch.location = fused_location(calls)
        new_results = iter(batch.results)
        for call in calls:
            Rewriter.replace_op(call, [], [next(new_results) for _ in call.results])
            self._batch_of[call] = batch
        return batch

    def _outline(self, forms: list[Form]) -> tuple[str, list[BatchEntry]]:
        """Adds the function for a batch, and gives its name and the entries."""
        first, copies = forms[0], dict[SSAValue, SSAValue]()
        block = Block(arg_types=first.block.arg_types)
        copies.update(zip(first.block.args, block.args))
        block.add_ops(op.clone(copies) for op in first.block.ops)
        columns = _share_constants(block, [copies[op.result] for op in first.constants], forms)
        name = next(name for n in count() if (name := f"batch{n}") not in self._functions)
        self._functions[name] = func = FuncOp.get(name, block, first.outputs)
        self._module.body.block.add_op(func)

        names = {own: self._fresh(own.partition(".")[0]) for own in first.sizes}
        renamed = {own: symbol(new) for own, new in names.items()}
        for op in func.walk():
            map_exprs(op, lambda expr: expr.substitute(renamed))
        return name, [
            BatchEntry(
                sizes=tuple((names[own], size) for own, size in form.sizes.items()),
                constants=tuple(column[number] for column in columns),
            )
            for number, form in enumerate(forms)
        ]

    def _fresh(self, stem: str) -> str:
        self._symbols.add(name := self._facts.fresh(stem, self._symbols))
        return name


def _share_constants(
    block: Block, constants: Sequence[SSAValue], forms: Sequence[Form]
) -> list[tuple[BatchConstant, ...]]:
    """Turns the constants that differ among `forms` into leading arguments, and gives the values
    of each. Constants that are equal in every form become one."""
    merged: dict[tuple[BatchConstant, ...], SSAValue] = {}
    varying: list[tuple[BatchConstant, ...]] = []
    for value, column in zip(constants, zip(*(form.numbers for form in forms))):
        if column not in merged and len(set(column)) > 1:
            merged[column] = block.insert_arg(TensorType(column[0].declared), len(varying))
            varying.append(column)
        if merged.setdefault(column, value) is not value:
            assert isinstance(value.owner, Operation)
            Rewriter.replace_op(value.owner, [], [merged[column]])
    return varying
