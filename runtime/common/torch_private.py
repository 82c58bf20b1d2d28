"""All that we use of torch's private API, so that a new version of torch breaks few files.

The part for its caches is in `torch_caches.py`. `tests/runtime/test_torch_private.py` pins what
each name does. Dynamo and AOTAutograd are imported on first use, since they take seconds and a
`FusionDefinition` needs neither.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from types import CodeType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, fx
from torch._C._distributed_c10d import Store
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    fake_tensor_tls,
    unset_fake_temporarily,
)
from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNorm
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "InstanceNorm",
    "OpOverload",
    "OpOverloadPacket",
    "Store",
    "TorchDispatchMode",
    "is_traceable_wrapper_subclass",
    "tree_leaves",
    "tree_map",
    "unset_fake_temporarily",
]

_guards: Any = torch._C._dynamo.guards

# Tensors and memory

assert_layout: Callable[[Tensor, Sequence[int], Sequence[int]], bool] = _guards.assert_size_stride
"""Raises `AssertionError` unless a tensor has these sizes and, where they matter, strides."""
reinterpret: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = (
    _guards._reinterpret_tensor
)
"""`as_strided` without the dispatcher. Its offset counts from the tensor's own."""


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share a storage, even fake ones."""
    return int(tensor.untyped_storage()._cdata)


def storage_use_count(key: int) -> int:
    return int(torch._C._storage_Use_Count(key))


def is_only_holder(tensors: list[Tensor], position: int) -> bool:
    """Whether nothing but the list refers to one of its tensors, or to that tensor's memory."""
    # The argument of `getrefcount` is a reference too, and so is the storage's Python object.
    return (
        sys.getrefcount(tensors[position]) == 2
        and tensors[position]._use_count() == 1  # type: ignore[attr-defined]
        and storage_use_count((storage := tensors[position].untyped_storage())._cdata) == 2
        and sys.getrefcount(storage) <= 3
    )


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that autograd takes `tensor` to be a view of, or else `tensor`."""
    return tensor if tensor._base is None else tensor._base


def is_lazy_zero(tensor: Tensor) -> bool:
    """Autograd makes such tensors, which have no memory."""
    return bool(tensor._is_zerotensor())


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, offsets)


def _attend(
    kernel: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    result: Tensor = kernel(query, key, value, bias, True, dropout, is_causal, scale=scale)[0]
    return result


# The kernels behind `scaled_dot_product_attention` on an H100.
cudnn_attention = partial(_attend, torch._scaled_dot_product_cudnn_attention)
efficient_attention = partial(_attend, torch._scaled_dot_product_efficient_attention)


def waited_for(tensor: Tensor) -> Tensor:
    """The result of a functional collective, which may still be on its way."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def timeout_of(group: Any) -> timedelta:
    """That of a process group."""
    options = (getattr(group._get_backend(d), "options", None) for d in group._device_types)
    return min((each._timeout for each in options if each), default=dist.default_pg_timeout)


def strided_shard(dim: int, split_factor: int) -> Any:
    """A DTensor's placement for a dimension that is cut again by a later axis of the mesh."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=split_factor)


# CUDA. The public forms of these cost microseconds at each launch. A build of torch without CUDA
# lacks them, so each is looked up only when it is needed.


def device_switches() -> tuple[Callable[[int], int], Callable[[int], int]]:
    """One makes a device current, and gives the previous one. The other goes back to that."""
    return torch.cuda._exchange_device, torch.cuda._maybe_exchange_device


def raw_stream_getter() -> Callable[[int], int]:
    return torch._C._cuda_getCurrentRawStream


def cuda_allocator() -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """`empty_strided` on the current device."""
    allocate: Callable[..., Tensor] = _guards._empty_strided_cuda
    return allocate


def clear_cublas_workspaces() -> None:
    """The next product on each stream allocates a new one."""
    torch._C._cuda_clearCublasWorkspaces()


def watch_record_stream(note: Callable[[Tensor, torch.Stream], None]) -> torch.library.Library:
    """Calls `note` before each `record_stream`, for as long as the result is kept."""
    key = torch._C.DispatchKey.BackendSelect
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]

    def record_stream(keys: Any, tensor: Tensor, stream: torch.Stream) -> None:
        note(tensor, stream)
        torch.ops.aten.record_stream.default.redispatch(keys.remove(key), tensor, stream)

    library.impl("record_stream", record_stream, key.name, with_keyset=True)  # type: ignore[no-untyped-call]
    return library


def spin(cycles: int) -> None:
    """Keeps the current stream busy."""
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


# Operators


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def unboxed(op: OpOverload) -> Callable[..., Any]:
    """Skips a Python frame. A subclass has work of its own in `__call__`."""
    return op._op if type(op) is OpOverload else op


without_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
"""In it, ops are neither traced nor fake."""


def has_own_kernel(op: OpOverload) -> bool:
    """Ops of TorchScript alone have no kernel, and composite ones are gone once traced."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(op._name) and not op.has_kernel_for_dispatch_key(composite)


def is_dispatched(op: OpOverload) -> bool:
    """False for the ops of TorchScript alone."""
    return bool(torch._C._dispatch_has_kernel(op._name))


def mutated_views(
    op: OpOverload, kwargs: Mapping[str, Any], describe: Callable[[int, Tensor], Any]
) -> dict[str, Any]:
    """The arguments that `op` writes to, given the `kwargs` of an `auto_functionalized_v2` around
    it. `describe` is applied to each tensor, after the position of the base that it views."""
    from torch._higher_order_ops import auto_functionalize

    def described(view: Any) -> Any:
        if isinstance(view, list):
            return [*map(described, view)]
        return view and describe(view.base_index, view.regenerate_view(bases))

    bases, (names, types) = kwargs["_all_bases"], auto_functionalize.get_mutable_args(op)
    views = auto_functionalize.read_view_information_from_args(names, types, dict(kwargs), bases)
    return {name: described(view) for name, view in views.items()}


def register_inductor_prims() -> None:
    """Defines `prims::fma` and its kin, which torch itself does only once it needs one."""
    import torch._inductor.inductor_prims  # noqa: F401


def decompositions_of_torch() -> Mapping[Any, Callable[..., Any]]:
    from torch._decomp import decomposition_table

    return decomposition_table


@contextmanager
def traced_as(
    kernels: Mapping[OpOverload, Callable[..., Any] | None],
    fakes: Mapping[OpOverload, Callable[..., Any]],
) -> Iterator[None]:
    """torch's tracing breaks some ops up before autograd sees them, whatever the backend asks
    for. In this context each runs its kernel from `kernels` in that place, or stays whole for None.
    `fakes` give the results of ops on tensors without data."""
    key = torch._C.DispatchKey
    with ExitStack() as stack:
        for op in {*kernels, *fakes}:
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(patch.dict(op.py_kernels))
            op._dispatch_cache.clear()
        for op, kernel in kernels.items():
            for early in (key.Autograd, key.CompositeImplicitAutograd):
                if op.py_kernels.pop(early, None) and kernel:
                    op.py_kernels[early] = kernel
        for op, fake in fakes.items():
            op.py_kernels[key.Meta] = fake
        yield


# Autograd


below_autograd: Callable[[], AbstractContextManager[None]] = (
    torch._C._AutoDispatchBelowADInplaceOrView
)
"""In it, ops record no graph and bump no version."""


def preserving_versions(tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    """At its end, the tensors' version counters are as they were."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))  # type: ignore[attr-defined]


def next_sequence_number() -> int:
    """That of the next autograd node that this thread makes."""
    return int(torch._C._autograd._get_sequence_nr())


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_autograd_node() -> Any:
    """The node whose backward pass this thread is in, or None."""
    return torch._C._current_autograd_node()


SET_GRAD_ENABLED = torch._C._set_grad_enabled
"""What `torch.no_grad()` and its like become in Dynamo's graph."""


def version(tensor: Tensor) -> int:
    """It rises with each in-place op on the tensor or on a view of it."""
    return tensor._version


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


# Dynamo and AOTAutograd


def inductor_modes() -> Mapping[str, Mapping[str, Any]]:
    """The options that each `mode` of `torch.compile` stands for."""
    from torch._inductor import list_mode_options

    return list_mode_options()


def inductor_options() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def keeping_draws(is_on: bool) -> AbstractContextManager[None]:
    """While it is on, tracing keeps a draw that nothing reads, and gives a checkpointed block no
    generator of its own."""
    from torch._inductor import config

    patched: AbstractContextManager[None] = config.patch(fallback_random=is_on)
    return patched


def is_autograd_compiled() -> bool:
    return bool(torch._dynamo.config.compiled_autograd)


@contextmanager
def allowing_real_tensors() -> Iterator[None]:
    """In it, tracing takes a tensor that is not fake for a constant."""
    previous = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = previous


def with_flat_inputs(
    module: fx.GraphModule, inputs: Sequence[Any], compile_flat: Callable[..., Any]
) -> Callable[..., Any]:
    """Compiles a graph that takes lists as one that takes their items."""
    from torch._dynamo.utils import flatten_graph_inputs

    return flatten_graph_inputs(module, inputs, compile_flat)


def trace_with_aot_autograd(
    module: fx.GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any], **hooks: Any
) -> Callable[..., Any]:
    from torch._dynamo.utils import counters
    from torch._functorch import config
    from torch._functorch.aot_autograd import aot_module_simplified

    # By this count DDP's graph splitter knows that our first call will return fake tensors.
    counters["aot_autograd"]["total"] += 1
    with config.patch(dict(settings)):
        return aot_module_simplified(module, inputs, **hooks)


@contextmanager
def donating_nothing() -> Iterator[None]:
    """What is traced in it allows `retain_graph`. Turning `donated_buffer` off is not enough if
    backward is compiled at once, since its calls read that setting again."""
    from torch._functorch import config
    from torch._functorch._aot_autograd import graph_compile

    with (
        config.patch(donated_buffer=True),
        patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
    ):
        yield


class ShapeEnvironment:
    """What tracing knows about the symbols that a size belongs with."""

    def __init__(self, size: torch.SymInt) -> None:
        self._environment = size.node.shape_env

    def integer(self, symbol: Any, hint: int | None) -> torch.SymInt:
        made: torch.SymInt = self._environment.create_symintnode(symbol, hint=hint)
        return made

    def bounds(
        self, symbol: Any, declared: Mapping[Any, Any] | None = None
    ) -> tuple[int | None, int | None]:
        """The least and the greatest value, if any. `declared` ranges come before traced ones."""
        found = (declared or {}).get(symbol) or self._environment.var_to_range[symbol]
        low, high = (int(end) if end.is_Integer else None for end in (found.lower, found.upper))
        return low, high

    def guards(self) -> list[Any]:
        """The conditions that tracing has relied on so far, as sympy's expressions."""
        return [self._environment.replace(each.expr) for each in self._environment.guards]


def min_cut_partition(
    joint: fx.GraphModule, inputs: Any, op_types: Callable[[Any], Any], **settings: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """`op_types` is given the partitioner's own lists of ops, and returns those to use."""
    from torch._functorch import partitioners

    ours = op_types(partitioners.get_default_op_list())
    # The partitioner has no parameter for this. Dynamo compiles in one thread at a time.
    with patch.object(partitioners, "get_default_op_list", lambda: ours):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)


def runs_aot_graph(node: Any) -> bool:
    """Whether an autograd node is the one that AOTAutograd makes for a call of its graph."""
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


class Port(NamedTuple):
    """An argument or a result of the function that AOTAutograd returns."""

    is_input: bool
    position: int


def joint_inputs(joint: fx.Graph) -> dict[fx.Node, Port | None]:
    """The inputs of forward. One port feeds several if it takes a tensor subclass. The body of a
    nested region is partitioned by itself, and has no ports."""
    inputs = (node for node in joint.find_nodes(op="placeholder") if "desc" in node.meta)
    return {node: _port(node.meta["desc"]) for node in inputs if node.name.startswith("primals")}


def joint_results(joint: fx.Graph) -> list[tuple[fx.Node, Port]]:
    """What forward returns. The port is an input's if AOTAutograd copies the value to it."""
    if "desc" not in (end := joint.output_node()).meta:
        return []
    ports = zip(tree_leaves(end.args), map(_port, end.meta["desc"]), strict=True)
    return [(node, port) for node, port in ports if isinstance(node, fx.Node) and port]


def differentiated_inputs(joint: fx.Graph) -> set[Port | None]:
    outputs = joint.output_node().meta.get("desc", ())
    whole = (getattr(each, "base", each) for each in outputs)  # a subclass returns its parts
    return {_port(each.grad_of) for each in whole if hasattr(each, "grad_of")}


def _port(descriptor: Any) -> Port | None:
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput

    if isinstance(descriptor, PlainAOTInput | PlainAOTOutput):
        return Port(isinstance(descriptor, PlainAOTInput), descriptor.idx)
    for field in ("base", "base_of", "mutated_input"):
        if hasattr(descriptor, field):
            return _port(getattr(descriptor, field))
    return None


def backward_nodes(joint: fx.Graph) -> set[fx.Node]:
    """The incoming gradients, and the nodes that were traced during the backward pass. Those of
    an autograd function have no tag, so they are found through their neighbours."""
    tags = {node: node.meta.get("partitioner_tag") or "" for node in joint.nodes}
    found: set[fx.Node] = set()
    for node, tag in tags.items():
        is_gradient = node.op == "placeholder" and node.name.startswith("tangents")
        if is_gradient or tag.endswith("backward") or found.intersection(node.all_input_nodes):
            found.add(node)
    found.discard(joint.output_node())
    for node, tag in reversed(tags.items()):
        if not tag and node.op == "call_function" and found.intersection(node.users):
            found.add(node)
    return found


def assign_to_pass(node: fx.Node, is_backward: bool) -> None:
    """For a new node of a joint graph. The partitioner never moves one of backward ahead."""
    node.meta["partitioner_tag"] = "must_be_in_backward" if is_backward else "is_forward"


@contextmanager
def tracing_with(examples: Any) -> Iterator[None]:
    """In it, ops take and give tensors without data like these, whose sizes may be symbols."""
    from torch._dispatch.python import enable_python_dispatcher

    mode = torch._guards.detect_fake_mode(examples)
    with mode or nullcontext(), enable_python_dispatcher(), torch.no_grad():
        yield


def trace_again(
    function: Callable[..., Any], examples: Sequence[Any], decompositions: Mapping[Any, Any]
) -> fx.GraphModule:
    """The ATen graph of `function`, on the examples of some nodes of another graph."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with tracing_with(examples), torch._C._DisableAutocast():
        detached = [x.detach() if isinstance(x, Tensor) else x for x in examples]
        return make_fx(lambda *args: function(*args), decompositions)(*detached)


def is_saved_without_version(node: fx.Node) -> bool:
    """As an autograd function saves a tensor with `ctx.x = x`."""
    return bool(node.meta.get("saved_tensor_with_no_vc_check"))


def boxed(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd that `run` takes its arguments in a list."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def module_without_code(root: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    """It writes its Python only if it is called."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(root, graph)


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The module that `torch.compile` was given, if `model` is its result."""
    return getattr(model, "_orig_mod", model)


def code_being_traced() -> CodeType:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_code


def fake_mode_of_tracing() -> FakeTensorMode:
    mode = torch._guards.TracingContext.get().fake_mode
    assert mode is not None
    return mode


def ends_in_graph_break(module: fx.GraphModule) -> bool:
    """Whether the function that Dynamo took this graph from goes on after it."""
    reason: Any = module.compile_subgraph_reason
    return bool(reason.graph_break)


def forget_compiled(code: CodeType) -> None:
    from torch._C._dynamo.eval_frame import reset_code

    reset_code(code)


def object_by_index(index: int) -> Any:
    """Dynamo gives streams and events numbers, which are valid while its compiled code runs."""
    from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

    return get_external_object_by_index(index)
