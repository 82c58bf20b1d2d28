"""What we rely on in each private function of torch's. A new version of torch fails here first."""

import ast
import inspect
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import DEVICE, needs_gpu, randn
from support.programs import run_python
from torch import fx
from torch.compiler._cache import CacheArtifactManager
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from fuser.runtime.common import torch_caches as caches
from fuser.runtime.common import torch_graphs as graphs
from fuser.runtime.common import torch_private as private

aten = torch.ops.aten
needs_dynamo = pytest.mark.slow


@pytest.mark.parametrize("alias", ["private", "caches", "graphs"])
def test_each_name_has_a_test(alias):
    module = ast.parse(inspect.getsource(source := globals()[alias]))
    names = {node.name for node in module.body if isinstance(node, ast.FunctionDef)}
    names |= {node.target.id for node in module.body if isinstance(node, ast.AnnAssign)}
    text = Path(__file__).read_text()
    names.update(getattr(source, "__all__", ()))
    assert [name for name in names if name[0] != "_" and f"{alias}.{name}" not in text] == []


def test_classes():
    assert isinstance(aten.mm.default, private.OpOverload)
    assert isinstance(aten.mm, private.OpOverloadPacket)
    assert isinstance(torch.ops.higher_order.cond, private.HigherOrderOperator)
    assert isinstance(torch.nn.InstanceNorm2d(2), private.InstanceNorm)
    assert isinstance(dist.HashStore(), private.Store)
    assert not private.is_traceable_wrapper_subclass(torch.ones(1))
    assert private.tree_leaves({"a": [1, (None, 2)]}) == [1, None, 2]
    assert private.tree_map(abs, {"a": [-1]}) == {"a": [1]}


@needs_dynamo
def test_inductors_modes_and_options():
    assert private.inductor_modes()["reduce-overhead"] == {"triton.cudagraphs": True}
    assert {"epilogue_fusion", "triton.cudagraphs"} < set(private.inductor_options())


@needs_dynamo
@pytest.mark.parametrize("is_on", [False, True])
def test_keeping_draws(is_on):
    graph = fx.Graph()
    graph.call_function(aten.rand.default, ([2],))
    graph.output(())
    with torch._guards.tracing(torch._guards.TracingContext(None)), private.keeping_draws(is_on):
        assert graph.eliminate_dead_code() != is_on


@needs_dynamo
def test_traced_as():
    from torch._dispatch.python import enable_python_dispatcher

    op, x = aten.upsample_bilinear2d.default, torch.ones(1, 1, 2, 2, requires_grad=True)

    def gradient_op():
        with enable_python_dispatcher():
            return op(x, [4, 4], False).grad_fn.name()

    with private.traced_as({op: None}, {op: lambda x, *_: x.new_empty(7)}):
        assert gradient_op() == "UpsampleBilinear2DBackward0"
        with enable_python_dispatcher():
            assert op(x.detach().to("meta"), [4, 4], False).shape == (7,)
    with private.traced_as({op: lambda x, *_: x.exp()}, {}):
        assert gradient_op() == "ExpBackward0"
    assert gradient_op() not in ("UpsampleBilinear2DBackward0", "ExpBackward0")


def test_without_dispatch_modes():
    with private.FakeTensorMode(), private.without_dispatch_modes():
        assert type(torch.ones(1)) is torch.Tensor


def test_is_dispatched():
    assert private.is_dispatched(aten.mm.default) and private.is_dispatched(aten.linear.default)
    assert not private.is_dispatched(aten.save.default)


@needs_dynamo
def test_shape_environment():
    shapes = [[torch.export.Dim.DYNAMIC(max=9)]]
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(4),), dynamic_shapes=shapes)
    (size,) = program.graph.find_nodes(op="placeholder")[0].meta["val"].shape
    environment, symbol = private.ShapeEnvironment(size), size.node.expr
    assert environment.bounds(symbol) == environment.bounds(symbol, program.range_constraints)
    assert environment.bounds(symbol) == (2, 9) and environment.integer(symbol, 4) % 2 == 0
    assert [bool(environment.guards()[-1].subs(symbol, n)) for n in (5, 6)] == [False, True]


def test_view_base():
    x = torch.ones(2, 2)
    assert private.view_base(x[0][1:]) is private.view_base(x) is x


@needs_dynamo
def test_mutated_views():
    @torch.library.custom_op("private::clear", mutates_args=["rows", "absent"])
    def clear(rows: list[torch.Tensor], absent: torch.Tensor | None) -> None: ...

    def describe(base, view):
        return base, view.shape, view.storage_offset()

    def inspect_graph(module, inputs):
        (node,) = [node for node in module.graph.nodes if "_all_bases" in node.kwargs]
        examples = fx.map_arg(node.kwargs, lambda each: each.meta["val"])
        found.update(private.mutated_views(node.args[0], examples, describe))
        return private.boxed(lambda args: module(*args))

    def backend(module, inputs):
        return private.trace_with_aot_autograd(module, inputs, {}, fw_compiler=inspect_graph)

    found = {}
    torch.compile(lambda x: clear([x[1], x[2:]], None), backend=backend)(torch.ones(4, 3))
    assert found == {"rows": [(0, (3,), 3), (0, (2, 3), 6)], "absent": None}


def test_inductors_prims():
    private.register_inductor_prims()
    assert torch.ops.prims.fma(*torch.tensor([2.0, 3.0, 4.0])) == 10


def test_fake_tensors():
    with private.FakeTensorMode() as mode:
        assert isinstance(x := torch.ones(2), private.FakeTensor) and x.fake_mode is mode
        with private.unset_fake_temporarily():
            assert type(real := torch.ones(2)) is torch.Tensor
        with private.allowing_real_tensors():
            assert isinstance(x + real, private.FakeTensor)


def test_a_dispatch_mode_sees_ops():
    seen = []

    class Recorder(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Recorder():
        x.neg_()
    assert seen == [aten.neg_.default]


def test_layouts():
    x = torch.arange(12.0).view(3, 1, 4)
    private.assert_layout(x, (3, 1, 4), (4, 99, 1))
    for sizes, strides in (((3, 1, 4), (1, 4, 3)), ((3, 1, 5), (4, 4, 1)), ((12,), (1,))):
        with pytest.raises(AssertionError):
            private.assert_layout(x, sizes, strides)
    assert private.reinterpret(x[1], (2,), (2,), 1).tolist() == [5, 7]


def test_storages():
    key = private.storage_key(x := torch.ones(4))
    assert private.storage_key(x[1:]) == key != private.storage_key(x.clone())
    before, view = private.storage_use_count(key), x[1:]
    assert private.storage_use_count(key) == before + 1 and view.numel()


@pytest.mark.parametrize(
    "holder", [lambda x: x, lambda x: x[1:], torch.detach, torch.Tensor.untyped_storage, torch.sin]
)
def test_is_only_holder(holder):
    tensors = [torch.ones(3, requires_grad=True)]
    assert private.is_only_holder(tensors, 0)
    held = holder(tensors[0])
    assert not private.is_only_holder(tensors, 0)
    del held
    assert private.is_only_holder(tensors, 0)


def test_lazy_zeros():
    assert private.is_lazy_zero(torch._efficientzerotensor(2))
    assert not private.is_lazy_zero(torch.zeros(2))


def test_copy_each():
    targets, sources = [randn(2), randn(3)], [randn(2), randn(3)]
    private.copy_each(targets, sources)
    assert_close(targets, sources)


def test_grouped_mm():
    a, b = randn(8, 16).bfloat16(), randn(2, 16, 16).bfloat16().mT
    offsets = torch.tensor([3, 8], dtype=torch.int32, device=DEVICE)
    assert_close(private.grouped_mm(a, b, offsets), torch.cat([a[:3] @ b[0], a[3:] @ b[1]]))


def test_cudnn_attention_on_meta_tensors():
    q, k = (torch.ones(1, n, 16, 64, device="meta", requires_grad=True) for n in (4, 2))
    private.cudnn_attention(q, k, k, None, 0.0, True, None).sum().backward()
    assert (q.grad.shape, k.grad.shape) == (q.shape, k.shape)


def test_efficient_attention_on_meta_tensors():
    q, bias = (torch.ones(1, 4, 16, n, device="meta", requires_grad=True) for n in (64, 16))
    private.efficient_attention(q, q, q, bias, 0.0, False, None).sum().backward()
    assert (q.grad.shape, bias.grad.shape) == (q.shape, bias.shape)


def test_the_timeout_of_a_group():
    timeout = timedelta(seconds=7)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        assert private.timeout_of(dist.group.WORLD) == timeout
    finally:
        dist.destroy_process_group()


def test_strided_shards():
    placement = private.strided_shard(1, 2)
    assert (placement.dim, placement.split_factor) == (1, 2)


def test_waited_for():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    x = torch.ones(2)
    assert private.waited_for(x) is x
    assert type(private.waited_for(AsyncCollectiveTensor(x))) is torch.Tensor


@needs_gpu
def test_devices_streams_and_allocation():
    enter, leave = private.device_switches()
    leave(previous := enter(0))
    assert previous == torch.cuda.current_device()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.raw_stream_getter()(0) == stream.cuda_stream
        private.spin(100_000_000)
        assert not stream.query()
    x = private.cuda_allocator()((2, 3), (1, 2), torch.half)
    assert (x.shape, x.stride(), x.dtype, x.is_cuda) == ((2, 3), (1, 2), torch.half, True)


@needs_gpu
def test_cublas_workspaces_are_freed():
    x = randn(8, 8)
    x @ x
    before = torch.cuda.memory_allocated()
    private.clear_cublas_workspaces()
    assert torch.cuda.memory_allocated() < before


@pytest.mark.slow
def test_record_stream_is_watched():
    """In a process of its own, since the op takes only one watcher."""
    script = """
import torch
from fuser.runtime.common import torch_private as private
watcher = private.watch_record_stream(lambda tensor, stream: print(len(tensor), stream.device))
try:
    torch.ones(3)[1:].record_stream(torch.Stream(device="cpu"))
except NotImplementedError as error:
    print("'CPU' backend" in str(error))
"""
    assert run_python(script).split() == ["2", "cpu", "True"]


def test_operators():
    assert private.schema_of(aten.add_.Tensor).is_mutable
    assert private.unboxed(aten.neg.default)(torch.tensor(2)) == -2
    assert private.has_own_kernel(aten.mm.default)
    assert not private.has_own_kernel(aten.linear.default)
    x = randn(3)
    assert_close(private.decompositions_of_torch()[aten.silu.default](x), F.silu(x))


def test_versions():
    x = torch.ones(2, requires_grad=True)
    with private.below_autograd():
        assert not x.mul_(2).sin().requires_grad
    with private.preserving_versions([x]):
        x.detach().mul_(2)
    assert x._version == 0 and x.tolist() == [4, 4]


def test_sequence_numbers():
    x, expected = torch.ones(2, requires_grad=True), private.next_sequence_number()
    assert private.sequence_number(x.sin().grad_fn) == expected


def test_a_module_without_code_can_be_called():
    traced = fx.symbolic_trace(lambda x: x + 1)
    assert private.module_without_code(traced, traced.graph)(1) == 2


@needs_dynamo
def test_dynamos_frames():
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    seen = []

    def backend(module, examples):
        assert isinstance(private.fake_mode_of_tracing(), private.FakeTensorMode)
        seen.append((private.code_being_traced(), private.ends_in_graph_break(module)))
        return module.forward

    run = torch.compile(function, backend=backend)
    run(torch.ones(2))
    assert seen[0] == (function.__code__, True) and not seen[1][1]
    private.forget_compiled(function.__code__)
    run(torch.ones(2))
    assert len(seen) > 2 and not private.is_autograd_compiled()
    assert private.uncompiled(torch.compile(model := torch.nn.ReLU())) is model


@needs_dynamo
def test_aot_autograd_takes_our_hooks():
    asked, arguments = [], []

    class Lists:
        def __init__(self, usual):
            self._usual = usual

        def __getattr__(self, name):
            asked.append(name)
            return getattr(self._usual, name)

    def compile_graph(module, examples):
        return private.boxed(lambda args: arguments.append(type(args)) or module(*args))

    def partition(joint, inputs, **settings):
        return private.min_cut_partition(joint, inputs, Lists, **settings)

    def backend(module, examples):
        hooks = {"fw_compiler": compile_graph, "partition_fn": partition}
        return private.trace_with_aot_autograd(module, examples, {"cse": False}, **hooks)

    x = torch.ones(2, requires_grad=True)
    torch.compile(lambda x: x.sin().sin(), backend=backend)(x).sum().backward()
    assert_close(x.grad, x.sin().cos() * x.cos())
    assert arguments == [list, list] and {"is_fusible", "is_recomputable"} <= set(asked)


@needs_dynamo
def test_with_flat_inputs():
    module = fx.symbolic_trace(lambda pair: pair[0] - pair[1])
    pair, counts = [torch.ones(1), torch.zeros(1)], []

    def compile_flat(flat, inputs):
        counts.append(len(inputs))
        return lambda args: flat(*args)

    assert private.with_flat_inputs(module, [pair], compile_flat)(pair) == 1 and counts == [2]


def test_versions_and_hooks():
    x = torch.ones(2)
    before = private.version(x)
    x[0].neg_()
    assert private.version(x) > before and not private.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()


def test_running_autograd_node():
    y, seen = torch.ones((), requires_grad=True).sin(), []
    y.grad_fn.register_prehook(lambda _: seen.append(private.running_autograd_node()))
    y.backward()
    assert seen == [y.grad_fn] and private.running_autograd_node() is None


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor.exp()
        return x * ctx.factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor.sin(), None


@needs_dynamo
def test_nodes_can_be_added_to_a_joint_graph():
    def partition(joint, inputs, **settings):
        (exp,) = joint.graph.find_nodes(op="call_function", target=aten.exp.default)
        with private.tracing_with([exp.meta["val"]]):
            assert aten.full.default([], 1.0).fake_mode is exp.meta["val"].fake_mode
        traced = private.trace_again(lambda x: x.sum(0), [exp.meta["val"]], {})
        assert [node.target for node in traced.graph.nodes][1:-1] == [aten.sum.dim_IntList]
        with joint.graph.inserting_after(exp):
            again = joint.graph.node_copy(exp)
        private.assign_to_pass(again, is_backward=True)
        (gradient,) = joint.graph.find_nodes(op="call_function", target=aten.mul.Tensor)
        gradient.update_arg(1, again)
        graphs = private.min_cut_partition(joint, inputs, lambda usual: usual, **settings)
        assert all(aten.exp.default in {n.target for n in each.graph.nodes} for each in graphs)
        return graphs

    def backend(module, inputs):
        def as_it_is(graph, _):
            return private.boxed(lambda args: graph(*args))

        hooks = {"fw_compiler": as_it_is, "partition_fn": partition}
        return private.trace_with_aot_autograd(module, inputs, {"cse": False}, **hooks)

    x = torch.ones(2, requires_grad=True)
    torch.compile(lambda x: x.exp(), backend=backend, fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.exp())


@needs_dynamo
def test_what_a_joint_graph_tells():
    def function(x, factor):
        return Stashing.apply(x.mul_(2), factor)

    def partition(joint, inputs, **settings):
        graph, x, factor = joint.graph, private.Port(True, 0), private.Port(True, 1)
        assert [*private.joint_inputs(graph).values()] == [x, factor]
        assert [port for _, port in private.joint_results(graph)] == [x, private.Port(False, 0)]
        assert private.differentiated_inputs(graph) == {x}
        (exp,) = graph.find_nodes(op="call_function", target=aten.exp.default)
        assert [user in private.backward_nodes(graph) for user in exp.users] == [False, True]
        assert private.is_saved_without_version(exp)
        return private.min_cut_partition(joint, inputs, lambda usual: usual, **settings)

    def backend(module, inputs):
        def as_it_is(graph, _):
            return private.boxed(lambda args: graph(*args))

        hooks = {"fw_compiler": as_it_is, "partition_fn": partition}
        return private.trace_with_aot_autograd(module, inputs, {}, **hooks)

    x = torch.ones(2, requires_grad=True) * 1
    y = torch.compile(function, backend=backend, fullgraph=True)(x, torch.ones(2))
    assert private.runs_aot_graph(y.grad_fn) and not private.runs_aot_graph(x.grad_fn)


@needs_gpu
def test_object_by_index():
    stream, found = torch.cuda.Stream(), []

    def backend(module, examples):
        marks = (node.meta.get("custom", {}).get("stream") for node in module.graph.nodes)
        index = next(mark for mark in marks if mark is not None)
        return lambda *args: found.append(private.object_by_index(index)) or module(*args)

    def function(x):
        with torch.cuda.stream(stream):
            return x.sin()

    torch.compile(function, backend=backend, fullgraph=True)(randn(2))
    assert found == [stream]


@needs_dynamo
def test_no_grad_is_traced_as_set_grad_enabled():
    targets = []

    def backend(module, inputs):
        targets.extend((node.target, node.args) for node in module.graph.nodes)
        return module

    def function(x):
        with torch.no_grad():
            return x + 1

    torch.compile(function, backend=backend)(torch.ones(2))
    assert (private.SET_GRAD_ENABLED, (False,)) in targets


@needs_dynamo
def test_pickled_graphs_keep_their_example_values():
    def function(x):
        return x[0].sin(), x[1]

    traced = make_fx(function, tracing_mode="symbolic")(torch.ones(3, 4))
    x = traced.graph.find_nodes(op="placeholder")[0]
    x.meta["val"] = next(iter(x.users)).meta["val"]  # a part comes before its whole storage
    module = graphs.unpickle_graph(graphs.pickle_graph(traced, ["val"]))
    assert all(node.meta.keys() <= {"val"} for node in module.graph.nodes)
    part, first, sine, second = (node.meta["val"] for node in list(module.graph.nodes)[:-1])
    assert len({*map(private.storage_key, (part, first, second, sine))}) == 2
    assert second.storage_offset().node.hint == 4
    assert part.untyped_storage().nbytes().node.hint == 48


@needs_dynamo
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.t()[1:, None].expand(-1, 5, -1),
        lambda x: x.conj().imag,
        lambda x: torch.view_as_real(x).view(torch.int16)[2],
        lambda x: x[:0].clone(),
        lambda x: x.real.nonzero().t()[1],
    ],
)
def test_pickled_graphs_keep_each_layout(function, mode):
    def described(module):
        values = (node.meta.get("val") for node in module.graph.nodes)
        return [
            str((x, x.stride(), x.storage_offset(), x.untyped_storage().nbytes()))
            + str((x.is_conj(), x.is_neg()))
            for x in filter(torch.is_tensor, values)
        ]

    traced = make_fx(function, tracing_mode=mode)(torch.ones(3, 4, dtype=torch.complex64))
    restored = graphs.unpickle_graph(graphs.pickle_graph(traced, ["val"]))
    assert described(restored) == described(traced) != []


@pytest.fixture
def torchs_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with CacheArtifactManager.with_fresh_cache():
        yield


def negating(error=None):
    """A compiled graph for an entry. It joins `LOADS` if it is loaded."""

    class Negating(caches.output_code_class()):
        _time_taken_ns = 0

        def __call__(self, args):
            return [-args[-1]]  # Symbolic sizes come first.

        def __reduce__(self):
            return negating, (error,)

        def prepare_for_serialization(self):
            if error:
                raise error

        def post_compile(self, *_):
            LOADS.append(self)

    return private.boxed(Negating())


LOADS = []


def trace_negating(module, inputs, key, error=None):
    hooks = {"fw_compiler": lambda *_: negating(error=error)}
    with caches.caching_aot_autograd(module, key):
        return private.trace_with_aot_autograd(module, inputs, {}, **hooks)


@needs_dynamo
def test_caching_aot_autograd(torchs_cache, monkeypatch):
    monkeypatch.setattr("torch._inductor.codecache.FxGraphHashDetails.__init__", pytest.fail)
    functions = []

    def is_hit(key, error=None):
        def backend(module, inputs):
            functions.append(trace_negating(module, inputs, key, error))
            return functions[-1]

        LOADS.clear(), torch.compiler.reset()
        assert torch.compile(lambda x: -x, backend=backend)(torch.ones(())) == -1
        return bool(LOADS)

    assert [is_hit(key) for key in ("a", "a", "b", None, None)] == [False, True, *[False] * 3]
    assert not is_hit("c", caches.cache_bypass("no")) and not is_hit("c")
    saved = caches.save_aot_function(functions[0])
    assert caches.load_aot_function(saved)(torch.ones(())) == [-1] and LOADS
    with pytest.raises(RuntimeError, match="cannot be saved"):
        caches.save_aot_function(functions[3])


@needs_dynamo
def test_before_tracing(torchs_cache):
    def traces(key):
        def backend(module, inputs):
            with caches.before_tracing(callback):
                return trace_negating(module, inputs, key)

        callback = Mock()
        torch.compiler.reset()
        torch.compile(lambda x: -x, backend=backend)(torch.ones(()))
        return callback.call_count

    assert [traces(key) for key in ("a", "a", None)] == [1, 0, 1]


@needs_dynamo
def test_the_key_holds_what_tracing_reads(torchs_cache, monkeypatch):
    def backend(module, inputs):
        return trace_negating(module, inputs, "key")

    def is_hit(x, function=lambda x: -x):
        LOADS.clear(), torch.compiler.reset()
        torch.compile(function, backend=backend)(x)
        return bool(LOADS)

    def with_hint(hint):
        torch._dynamo.mark_dynamic(x := torch.ones(4), 0, hint_override=hint)
        return x

    x = torch.ones(2, 2)
    assert not is_hit(x) and is_hit(x) and not is_hit(x, lambda x: x + 1)
    assert not any(map(is_hit, [x.t(), x.double(), torch.ones(3, 2)]))
    assert [is_hit(with_hint(hint)) for hint in (8, 8, 16)] == [False, True, False]
    with torch._inductor.config.patch(unbacked_symint_fallback=7):
        assert not is_hit(x)
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert not is_hit(x)
    monkeypatch.setattr("torch._inductor.codecache.torch_key", lambda: b"another torch")
    assert not is_hit(x)


@needs_dynamo
def test_effects_can_do_without_tokens():
    counts = []

    def count_inputs(graph, inputs):
        counts.append(len(inputs))
        return private.boxed(lambda args: graph(*args))

    module = fx.symbolic_trace(lambda x: (aten.linalg_inv.default(x),))
    settings = {"unlift_effect_tokens": True}
    private.trace_with_aot_autograd(module, [torch.eye(2)], settings, fw_compiler=count_inputs)
    assert counts == [1]


@needs_dynamo
def test_donating_nothing():
    def backend(module, inputs):
        def as_it_is(graph, _):
            return private.boxed(lambda args: graph(*args))

        settings = {"force_non_lazy_backward_lowering": True}
        with private.donating_nothing():
            return private.trace_with_aot_autograd(module, inputs, settings, fw_compiler=as_it_is)

    x = torch.ones(2, requires_grad=True)
    loss = torch.compile(lambda x: x.sin().sin().sum(), backend=backend)(x)
    assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))


@needs_dynamo
def test_precompiling():
    def backend(module, inputs):
        assert caches.is_precompiling()
        made = caches.serializable_module(module)
        assert isinstance(made, caches.serializable_class())
        return made

    with torch._dynamo.config.patch(enable_aot_compile=True):  # It is off in torch 2.11.
        run = torch.compile(lambda x: -x, backend=backend, fullgraph=True)
        assert run.aot_compile(((torch.ones(()),), {}))(torch.ones(())) == -1
    assert not caches.is_precompiling()


@needs_dynamo
def test_artifacts(torchs_cache):
    alive = torch.ones(())
    caches.offer_artifact("one", alive, lambda x: b"replaced")
    caches.offer_artifact("one", alive, lambda x: b"%d" % x)
    alive += 1
    artifacts, _ = torch.compiler.save_cache_artifacts()
    assert caches.loaded_artifacts("one") == []
    torch.compiler.load_cache_artifacts(artifacts)
    assert caches.loaded_artifacts("one") == [b"2"]


@needs_dynamo
def test_uncacheable_call():
    def calling(function):
        graph = fx.Graph()
        graph.output(graph.call_function(function))
        return fx.GraphModule({}, graph)

    assert caches.uncacheable_call(calling(torch.rand)) is None
    assert "checkpoint" in caches.uncacheable_call(calling(torch.utils.checkpoint.checkpoint))


def test_attention_priorities():
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
        assert caches.attention_priorities()[0] == int(SDPBackend.CUDNN_ATTENTION)
