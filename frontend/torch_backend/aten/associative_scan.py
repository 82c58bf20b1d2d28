"""torch's `associative_scan`, whose combiner is a graph.

A rule takes only tensors and constants. So where the combiner is pointwise, the node first becomes
a call of an op of ours, which has the combiner as text.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor, fx

from fuser.dialects.common.tensor import Tensor as Layout
from fuser.dialects.common.tensor import TensorType
from fuser.dialects.fusion.combiners import spelled
from fuser.dialects.fusion.rows import ScanOp
from fuser.dialects.fusion.values import Body, Value, compute_type
from fuser.frontend.torch_backend.aten.application import apply_rule
from fuser.frontend.torch_backend.aten.nodes import device_of
from fuser.frontend.torch_backend.aten.objections import objection
from fuser.frontend.torch_backend.aten.random import define_op
from fuser.frontend.torch_backend.aten.rules import Result, overloads, rule
from fuser.frontend.torch_backend.aten.sizes import Sizes
from fuser.frontend.torch_backend.aten.types import Types
from fuser.frontend.torch_backend.graphs.nodes import attribute_of, hint, op_name, value_of
from fuser.runtime.common.torch_types import DTYPES, TORCH_DTYPES
from fuser.runtime.reference.reference import Evaluator
from fuser.runtime.reference.rows import scan_by

# One block walks along each row. With less than this many rows for each million elements of one,
# torch's many short kernels are faster.
_ELEMENTS_PER_ROW = 2**20


def _scan_in_torch(parts: Sequence[Tensor], combiner: str) -> list[Tensor]:
    wide = [x.to(TORCH_DTYPES[DTYPES[x.dtype].widened]) for x in parts]
    scanned = scan_by(combiner, wide, 0, Evaluator({}, parts[0].device).one)
    return [x.clone().copy_(y) for x, y in zip(parts, scanned)]


define_op(
    "associative_scan(Tensor[] parts, str combiner) -> Tensor[]",
    _scan_in_torch,
    lambda parts, combiner: [x.clone() for x in parts],
)
(_SCAN,) = overloads("fuser::associative_scan")


@rule("fuser::associative_scan")
def _scan(out: Result, parts: Sequence[Value], combiner: str) -> list[Value]:
    wide = [x.held_as(x.dtype.widened) for x in parts]
    return parts[0].along_rows(ScanOp.get_custom(combiner, wide, 0))


def spell_combiners(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.op == "call_function" and op_name(node) == "associative_scan":
            function, parts, _ = node.args
            body = attribute_of(module, function)
            if _suits_a_kernel([*map(value_of, parts)]) and (text := _combiner(body.graph, node)):
                node.target, node.args = _SCAN, (list(parts), text)
                if not function.users:
                    module.graph.erase_node(function)


def _suits_a_kernel(parts: Sequence[Tensor]) -> bool:
    length, *others = (hint(size) or 1 for size in parts[0].shape)
    is_alike = len({str(x.shape) for x in parts}) == 1
    is_real = all(x.dtype in DTYPES and not x.is_complex() for x in parts)
    return is_alike and is_real and length <= prod(others) * _ELEMENTS_PER_ROW


def _combiner(graph: fx.Graph, scan: fx.Node) -> str | None:
    body, values = Body(), dict[fx.Node, Any]()
    types, count = Types(Sizes(), device_of(scan)), len(value_of(scan))
    for node in graph.find_nodes(op="placeholder")[: 2 * count]:
        declared = types.declare(value_of(node))
        wide = TensorType(Layout(declared.dtype.widened, declared.shape))
        value = Value(body, body.block.insert_arg(wide, len(values)), declared.dtype)
        values[node] = Value(body, value.held_as(compute_type(value.dtype)), value.dtype)
    for node in graph.nodes:
        if node.op == "call_function":
            if not values.keys() >= set(node.all_input_nodes) or objection(node):
                return None
            values[node] = apply_rule(node, body, types, values.__getitem__)
    results: Any = graph.output_node().args[0]
    if not all(isinstance(values.get(each), Value) for each in results):
        return None
    return spelled(body.block, [values[each].ssa for each in results])
