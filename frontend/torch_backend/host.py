"""Writes the function that runs a split graph: straight-line Python.

def run(args):
    (x_, weight_, ) = args
    args.clear()
    with below_autograd():
        (mul_, ) = region_1.run((x_, ))
        del x_
        t_ = reinterpret(weight_, (64, 32), (1, 64), 0)
        mm_ = mm_2(mul_, t_)
        ...
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from keyword import iskeyword
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from fuser.frontend.torch_backend import aten
from fuser.frontend.torch_backend.dataflow import Role
from fuser.frontend.torch_backend.nodes import is_item, is_static, op_name, value_of
from fuser.frontend.torch_backend.regions import COPY, Region, Split, Step
from fuser.runtime.common.python_source import Source, integer, listed

Boxed = Callable[[list[Any]], Sequence[Any]]
"""Takes its arguments in a list and empties it, so that it can free each after its last use."""

_aten = torch.ops.aten
_guards: Any = torch._C._dynamo.guards
assert_layout: Callable[..., bool] = _guards.assert_size_stride
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor
"""`as_strided` without the dispatcher. Its offset counts from the tensor's own."""
# These take the op's own arguments, and skip the boxing that `torch.ops` does.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    _aten.addmm.default: torch.addmm,
    _aten.baddbmm.default: torch.baddbmm,
    _aten.bmm.default: torch.bmm,
    _aten.convolution.default: torch.convolution,
    _aten.embedding.default: torch.embedding,
    _aten.mm.default: torch.mm,
    _aten.sym_size.int: torch.Tensor.size,
    torch.ops.fuser.keys.default: aten.draw_keys,  # its results share memory, as no op's may
    COPY: torch.Tensor.copy_,
}


@dataclass(frozen=True)
class _Statement:
    text: str
    defines: Sequence[fx.Node]
    uses: Sequence[fx.Node]


class HostWriter:
    """Each of `runners` has a method `run`, from a tuple of its region's inputs to its outputs."""

    def __init__(self, module: fx.GraphModule, split: Split, runners: Mapping[Region, Any]) -> None:
        self.source = Source()
        self._module, self._split, self._flow, self._runners = module, split, split.flow, runners
        self._statements: list[_Statement] = []
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._defined = set(self._inputs)
        self._checked: set[fx.Node] = set()
        self._constants: dict[int, str] = {}

    def compile(self) -> Boxed:
        for is_update, steps in groupby(self._split.steps, self._is_update):
            if is_update:
                self._update([step for step in steps if isinstance(step, fx.Node)])
                continue
            for step in steps:
                if isinstance(step, Region):
                    self._region(step)
                else:
                    self._call(step)
        returned: list[fx.Node] = []
        results = self._argument(self._flow.output.args[0], returned, is_result=True)
        source = self.source
        with source.block("def run(args)"):
            source.line(f"{_names(self._inputs)} = args")
            source.line("args.clear()")
            # AOTAutograd has done the work of autograd, and counts the versions of inputs too.
            guard = self._constant("below_autograd", torch._C._AutoDispatchBelowADInplaceOrView)
            with source.block(f"with {guard}()"):
                self._write_statements(returned)
                source.line(f"return {results}")
        return source.compile("run")

    def _write_statements(self, returned: Sequence[fx.Node]) -> None:
        statements = [_Statement("", self._inputs, ()), *self._statements]
        last_use = {node: each for each in statements for node in (*each.defines, *each.uses)}
        for node in returned:
            last_use.pop(node, None)
        for each in statements:
            if each.text:
                self.source.line(each.text)
            values = dict.fromkeys((*each.uses, *each.defines))
            if dead := [_name(node) for node in values if last_use.get(node) is each]:
                self.source.line(f"del {', '.join(dead)}")

    def _emit(self, text: str, defines: Sequence[fx.Node], uses: Sequence[fx.Node]) -> None:
        self._statements.append(_Statement(text, defines, uses))
        self._defined.update(defines)

    def _region(self, region: Region) -> None:
        uses: list[fx.Node] = []
        inputs = self._argument(tuple(region.inputs), uses)
        runner = self._constant("region", self._runners[region])
        self._emit(f"{_names(region.outputs)} = {runner}.run({inputs})", region.outputs, uses)

    def _call(self, node: fx.Node) -> None:
        uses: list[fx.Node] = []
        args = [self._argument(arg, uses) for arg in node.args]
        for key, arg in node.kwargs.items():
            code = self._argument(arg, uses)
            args.append(f"**{{{key!r}: {code}}}" if iskeyword(key) else f"{key}={code}")
        if is_item(node):
            call = f"{args[0]}[{args[1]}]"
        else:
            call = f"{self._function(node)}({', '.join(args)})"
        self._emit(f"{_name(node)} = {call}", [node], uses)
        if self._flow.roles[node] is Role.CALL and isinstance(value_of(node), tuple | list | None):
            for item in filter(is_item, node.users):  # at once, so that unused items are freed
                self._call(item)

    def _function(self, node: fx.Node) -> str:
        target = node.target
        if not isinstance(target, OpOverload):
            return self._constant("call", target)
        is_plain = type(target) is OpOverload  # a subclass has work of its own in `__call__`
        function = _BINDINGS.get(target, target._op if is_plain else target)
        return self._constant(target._opname, function)

    def _is_update(self, step: Step) -> bool:
        if isinstance(step, Region) or step.target is not COPY or len(step.args) != 2:
            return False
        return [self._flow.roles[node] for node in step.all_input_nodes] == [Role.GIVEN, Role.FUSED]

    def _update(self, copies: Sequence[fx.Node]) -> None:
        """Copies results of regions over inputs, with one launch for those that are alike."""
        alike: dict[Any, list[fx.Node]] = {}
        for copy in copies:
            target = value_of(copy.all_input_nodes[0])
            alike.setdefault((target.device, target.dtype), []).append(copy)
        for batch in alike.values():
            if len(batch) == 1 or any(copy.users for copy in batch):
                for copy in batch:
                    self._call(copy)
                continue
            uses: list[fx.Node] = []
            targets = self._argument([copy.args[0] for copy in batch], uses)
            values = self._argument([copy.args[1] for copy in batch], uses)
            function = self._constant("copy", torch._foreach_copy_)
            self._emit(f"{function}({targets}, {values})", (), uses)

    def _argument(self, arg: Any, uses: list[fx.Node], is_result: bool = False) -> str:
        """The code for `arg`. The values that it names are made, and added to `uses`."""
        if isinstance(arg, fx.Node):
            uses.append(self._provide(arg, is_result))
            return _name(uses[-1])
        if isinstance(arg, tuple | list):
            items = [self._argument(item, uses, is_result) for item in arg]
            return listed(items) if isinstance(arg, tuple) else f"[{', '.join(items)}]"
        if isinstance(arg, dict):
            pairs = (self._argument(pair, uses) for pair in arg.items())
            return f"dict({listed(pairs)})"
        if isinstance(arg, slice):
            return f"slice{self._argument((arg.start, arg.stop, arg.step), uses)}"
        return repr(arg) if arg is None or type(arg) in (int, bool) else self._constant("c", arg)

    def _provide(self, node: fx.Node, is_result: bool) -> fx.Node:
        """The node whose variable holds the value. Views and scalars are made on first use."""
        if node in self._defined:
            return node
        if node.op == "get_attr":
            value = attrgetter(str(node.target))(self._module)
            self._emit(f"{_name(node)} = {self._constant('c', value)}", [node], ())
        elif base := self._static_base(node):
            return self._fold_views(node, self._provide(base, is_result), is_result)
        else:
            self._call(node)
        return node

    def _static_base(self, node: fx.Node) -> fx.Node | None:
        """What a chain of views starts from, if the layouts of both its ends are constants."""
        base = node
        while self._flow.roles[base] is Role.VIEW:
            base = base.all_input_nodes[0]
        view, whole = value_of(node), value_of(base)
        is_foldable = base is not node and is_static(view) and is_static(whole)
        return base if is_foldable and view.dtype is whole.dtype and view.numel() else None

    def _fold_views(self, node: fx.Node, base: fx.Node, is_result: bool) -> fx.Node:
        view, whole = value_of(node), value_of(base)
        shift = view.storage_offset() - whole.storage_offset()
        if not is_result and (view.shape, view.stride(), shift) == (whole.shape, whole.stride(), 0):
            return base
        if base not in self._checked and self._flow.roles[base] is not Role.FUSED:
            self._check_layout(base)
        function = self._constant("reinterpret", reinterpret)
        layout = f"{_numbers(view.shape)}, {_numbers(view.stride())}, {integer(shift)}"
        self._emit(f"{_name(node)} = {function}({_name(base)}, {layout})", [node], [base])
        return node

    def _check_layout(self, node: fx.Node) -> None:
        """`reinterpret` trusts a tensor to be laid out as tracing foresaw."""
        self._checked.add(node)
        name, value = _name(node), value_of(node)
        strides, restride = _numbers(value.stride()), self._constant("restride", with_strides)
        differs = f"{name}.stride() != {strides}"
        if value.is_contiguous():
            differs = f"not {name}.is_contiguous()"
        self._emit(f"if {differs}: {name} = {restride}({name}, {strides})", (), [node])
        if node.op == "call_function" and not op_name(node).startswith("aten."):
            check = self._constant("check", assert_layout)  # a custom op may misstate even sizes
            self._emit(f"{check}({name}, {_numbers(value.shape)}, {strides})", (), [node])

    def _constant(self, stem: str, value: object) -> str:
        if id(value) not in self._constants:
            self._constants[id(value)] = self.source.constant(stem, value)
        return self._constants[id(value)]


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """`tensor`, copied if its layout is not the one that tracing foresaw."""
    if all(size < 2 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides)):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def with_plain_memory(value: Any) -> Any:
    """`value`, copied if it is lazily conjugated, negated or zero, which tracing does not see."""
    is_lazy = isinstance(value, torch.Tensor) and (
        value.is_conj() or value.is_neg() or value._is_zerotensor()
    )
    return value.clone() if is_lazy else value


def _name(node: fx.Node) -> str:
    return f"{node.name}_"  # the names of constants end in a digit


def _names(nodes: Sequence[fx.Node]) -> str:
    return listed(map(_name, nodes))


def _numbers(numbers: Sequence[int]) -> str:
    return listed(map(integer, numbers))
