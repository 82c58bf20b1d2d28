"""Checks each translated ATen op against torch, on the samples of torch's own OpInfo tables.

    python tests/aten_opinfo.py --jobs 16 --device cuda
    python tests/aten_opinfo.py --only 'layer_norm|softmax' --dtypes float32 bfloat16

Each sample runs forward and backward in eager torch, which shows the ATen calls that it makes.
Those that we translate or decompose are traced, compiled and compared one by one, also with
operands of other layouts and dtypes. A call that raises on an error input must raise here too.
"""

import argparse
import logging
import multiprocessing
import random
import re
import sys
import time
import warnings
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fuser import FusionDefinition
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.frontend.torch_backend import aten as translator
from fuser.frontend.torch_backend.aten.nodes import UNDECLARED_VIEWS
from fuser.frontend.torch_backend.aten.rules import RULES, overloads
from fuser.frontend.torch_backend.graphs.nodes import hint, is_mutation
from fuser.frontend.torch_backend.graphs.subgraphs import extract
from fuser.frontend.torch_backend.translation import translate

aten = torch.ops.aten
DTYPES = "float32 bfloat16 float16 float64 int64 int32 uint8 bool complex64".split()  # noqa: SIM905
MAX_ELEMENTS = 200_000
BATCH_NORMS = (
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten.cudnn_batch_norm.default,
)
FUNCTIONAL_TWINS = {
    aten.bernoulli_.Tensor: aten.bernoulli.Tensor,
    aten.copy_.default: aten.copy.default,
    aten.exponential_.default: aten.exponential.default,
    aten.fill_.Scalar: aten.fill.Scalar,
    aten.fill_.Tensor: aten.fill.Tensor,
    aten.normal_.default: aten.normal_functional.default,
    aten.uniform_.default: aten.uniform.default,
    aten.zero_.default: aten.zero.default,
}


@cache
def translated_ops():
    """Those that are translated even without a neighbour. The others have tests of their own."""
    attention = "fuser::attend fuser::block_mask fuser::chain fuser::scores"
    in_context = {*overloads(f"convolution.default convolution_backward.default {attention}")}
    return {*RULES, *translator.decompositions()} - in_context


@cache
def opinfos():
    from torch.testing._internal import common_methods_invocations as tables

    kinds = "unary", "binary", "pointwise", "reduce", "other"
    foreach = [info for kind in kinds for info in getattr(tables, f"foreach_{kind}_op_db")]
    infos = (info for info in (*tables.op_db, *foreach) if "jiterator" not in info.name)
    return {info.full_name: info for info in infos}


@dataclass
class Call:
    op: torch._ops.OpOverload
    args: tuple
    kwargs: dict
    is_error: bool = False
    """Eager raises."""

    def __str__(self):
        def describe(x):
            return f"{x.dtype}{list(x.shape)}/{list(x.stride())}@{x.device.type}"

        args, kwargs = tree_map_only(torch.Tensor, describe, (self.args, self.kwargs))
        return f"{self.op}{args}{kwargs or ''}".replace("torch.", "").replace("'", "")

    @property
    def key(self):
        """Calls that differ only in ordinary values count as one."""
        is_finite = [bool(x.flatten().isfinite().all()) for x in self.tensors if x.itemsize > 1]
        return f"{self}{is_finite}"

    @property
    def tensors(self):
        return tensors_in((self.args, self.kwargs))

    def on(self, *tensors):
        call = self.with_tensors(tensors)
        results = tensors_in(self.op(*call.args, **call.kwargs))
        # A view is translated only for a kernel to read through it.
        is_view = self.op.is_view or self.op in UNDECLARED_VIEWS
        return [result.clone() for result in results] if is_view else results

    def with_tensors(self, tensors):
        fresh = iter(tensors)
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(fresh), (self.args, self.kwargs))
        return Call(self.op, args, kwargs)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def as_traced(op, args):
    """The op that stands for an eager call in a functionalized graph."""
    if op in BATCH_NORMS:
        if args[3] is None or args[4] is None:
            return aten._native_batch_norm_legit.no_stats, (*args[:3], *args[5:])
        if args[5]:
            return aten._native_batch_norm_legit_functional.default, args
        return aten._native_batch_norm_legit_no_training.default, (*args[:5], *args[6:])
    if op is aten.bernoulli_.float:
        return aten.bernoulli.p, (*args, 0.5)[:2]
    return FUNCTIONAL_TWINS.get(op, op), args


def snapshot(x):
    """The same layout and alignment, on memory of its own."""
    copy = x.new_empty(0).set_(x.untyped_storage().clone())
    return copy.as_strided(x.shape, x.stride(), x.storage_offset())


def is_plain(x):
    is_lazy = x.is_conj() or x.is_neg() or x._is_zerotensor()
    return x.layout is torch.strided and not is_lazy and not x.is_nested and not x.is_meta


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.failed_calls = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = Call(*as_traced(op, args), kwargs or {})
        is_wanted = call.op in translated_ops() and all(
            is_plain(x) and x.numel() <= MAX_ELEMENTS for x in call.tensors
        )
        if is_wanted:
            call = Call(call.op, *tree_map_only(torch.Tensor, snapshot, (call.args, call.kwargs)))
        try:
            result = op(*args, **(kwargs or {}))
        except Exception:
            self.failed_calls += [replace(call, is_error=True)] if is_wanted else []
            raise
        self.calls += [call] if is_wanted else []
        return result


def calls_of(info, dtype, device, max_samples=None, is_extreme=False):
    """The distinct calls to translated ops that the samples of `info` make."""
    if dtype not in info.supported_dtypes(device):
        return []
    has_grad = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    recorder, make = Recorder(), info.reference_inputs if is_extreme else info.sample_inputs
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # torch itself refuses some samples, and cannot make others with the libraries at hand.
        with suppress(Exception):
            for sample in islice(make(device, dtype, requires_grad=has_grad), max_samples):
                with suppress(Exception):
                    run_sample(info, sample, recorder)
    return list({call.key: call for call in recorder.calls}.values())


def run_sample(info, sample, recorder):
    with recorder:
        outputs = tensors_in(info.op(sample.input, *sample.args, **sample.kwargs))
    outputs = [y for y in outputs if y.requires_grad and y.layout is torch.strided]
    inputs = [x for x in tensors_in((sample.input, sample.args, sample.kwargs)) if x.requires_grad]
    if outputs and inputs:
        grads = [torch.randn_like(y) for y in outputs]
        with recorder:
            torch.autograd.grad(outputs, inputs, grads, allow_unused=True)


def transposed(x):
    dims = list(reversed(range(x.ndim)))
    return x.permute(dims).contiguous().permute(dims)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x


def with_gaps(x):
    return torch.stack([x, x], -1)[..., 1]


def expanded(x):
    return x[:1].clone().expand(x.shape) if x.ndim else x


def of_another_dtype(x):
    others = {torch.float32: torch.float64, torch.int64: torch.int32, torch.bool: torch.bool}
    return x.to(others.get(x.dtype, torch.float32)) if not x.is_complex() else x


VARIATIONS = transposed, channels_last, with_gaps, expanded, of_another_dtype


NEVER_VARIED = {
    aten._weight_norm_interface.default,
    aten.adaptive_max_pool2d_backward.default,
    aten.adaptive_max_pool3d_backward.default,
    aten.hardtanh_backward.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
    aten.native_group_norm_backward.default,
    aten.threshold_backward.default,
}
"""For these, torch's kernel or meta function assumes the operands that torch itself passes."""


def variants_of(call):
    """The call with its first tensor varied, and with all others, where torch accepts that."""
    first, others = call.tensors[:1], call.tensors[1:]
    variants = {}
    for vary in () if call.op in NEVER_VARIED else VARIATIONS:
        for tensors in ([*map(vary, first), *others], [*first, *map(vary, others)]):
            variant = call.with_tensors(tensors)
            if str(variant) != str(call) and not raises(variant.on, *tensors):
                variants[str(variant)] = variant
    return list(variants.values())


def raises(function, *args):
    try:
        with warnings.catch_warnings(action="ignore"):
            function(*args)
    except Exception:
        return True
    return False


def error_calls_of(info, device):
    """The calls to translated ops that raise in the error inputs of `info`."""
    recorder = Recorder()
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        for error in info.error_inputs(device) if info.error_inputs_func else ():
            sample = error.sample_input
            with suppress(Exception), recorder:
                info.op(sample.input, *sample.args, **sample.kwargs)
    return recorder.failed_calls


class LeftToAten(Exception):
    pass


def trace(function, tensors, is_dynamic=False):
    mode = "symbolic" if is_dynamic else "fake"
    with enable_python_dispatcher(), translator.keeping_ops_whole():
        return make_fx(function, translator.decompositions(), tracing_mode=mode)(*tensors)


def compile_graph(module):
    """One definition for the whole graph, with the nodes of its inputs and outputs."""
    module.graph.eliminate_dead_code()
    *graph, end = module.graph.nodes
    nodes, inputs, outputs = [], [], []
    for node in graph:
        reason, example = translator.objection(node), node.meta.get("val")
        assert not is_mutation(node), f"a decomposition left {node.target} in a functional graph"
        if not reason:
            nodes.append(node)
        elif isinstance(example, torch.types.py_sym_types) or is_given(node):
            inputs.append(node)
        else:
            raise LeftToAten(f"{node.target}: {reason}")
    for node in end.args[0]:
        if node not in nodes or translator.is_view(node):  # the backend would copy nothing
            with module.graph.inserting_before(end):
                node = module.graph.call_function(aten.clone.default, (node,))
            node.meta["val"] = node.args[0].meta["val"].clone()
            nodes.append(node)
        outputs.append(node)
    part = torch.fx.GraphModule(module, extract(inputs, nodes, outputs))
    translated = translate(part, translator.device_of(outputs[0]), lambda node: True)
    if any(isinstance(op, OpaqueOp) for op in translated.module.walk()):
        raise LeftToAten("it is a view that the host makes")
    with FusionDefinition() as definition:
        definition.define_ir(str(translated.module))
    return definition, inputs, outputs


def is_given(node):
    return node.op != "call_function" or node.target is aten.randint.low


def check_error(call):
    """Tracing must raise, or a kernel, or an op that stays with ATen."""
    try:
        module = trace(call.on, call.tensors)
        definition, inputs, outputs = compile_graph(module)
        given = dict(zip(module.graph.find_nodes(op="placeholder"), call.tensors))
        operands = [given.get(node, node) for node in inputs]
        operands = [x if torch.is_tensor(x) else x.target(*x.args, **x.kwargs) for x in operands]
        definition.execute(operands, device=outputs[0].meta["val"].device)
    except LeftToAten:
        assert raises(module, *call.tensors), "eager raises, and the traced graph does not"
    except Exception:
        return
    else:
        raise AssertionError("eager raises, and the kernel does not")


def check_metadata(call, module, expected):
    """A traced graph's example values decide the dtypes, strides and aliasing of the results."""
    examples = [node.meta["val"] for node in module.graph.output_node().args[0]]
    operands = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    for position, (ours, theirs) in enumerate(zip(examples, expected, strict=True)):
        if call.op is not aten._native_batch_norm_legit_functional.default:  # see `compare`
            assert ours.dtype == theirs.dtype, f"result {position} is {ours.dtype}"
        if None in map(hint, ours.shape):
            raise LeftToAten("a size depends on the data")
        assert [*map(hint, ours.shape)] == [*theirs.shape], f"result {position} is {ours.shape}"
        if "backward" not in str(call.op):  # autograd takes a gradient in any layout
            assert has_strides(theirs, ours.stride()), f"{ours.stride()}, not {theirs.stride()}"
        is_fresh = not is_alias(theirs, [*call.tensors, *expected[:position]])
        assert not (is_fresh and is_alias(ours, [*operands, *examples[:position]])), "an alias"


def has_strides(x, strides):
    return not x.numel() or all(
        n == 1 or a == hint(b) for n, a, b in zip(x.shape, x.stride(), strides)
    )


def is_alias(x, others):
    return any(x.untyped_storage() is other.untyped_storage() for other in others)


def check(call, is_dynamic=False, is_compiled=True):
    """Raises `AssertionError` if the compiled call differs from torch's, or `LeftToAten`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if call.is_error:
            return check_error(call)
        expected = call.on(*call.tensors)
        module = trace(call.on, call.tensors, is_dynamic)
        if not expected:
            raise LeftToAten("it has no results")
        check_metadata(call, module, expected)
        if not is_compiled:
            return
        definition, inputs, outputs = compile_graph(module)
        eager = torch.fx.Interpreter(module, garbage_collect_values=False)
        by_nodes = eager.run(*call.tensors)
        actual = definition.execute([eager.env[n] for n in inputs], device=expected[0].device)
        if torch.Tag.nondeterministic_seeded in call.op.tags:
            expected = by_nodes  # from the same key
        if call.op in STABLE_FORMS:
            expected = STABLE_FORMS[call.op](*call.args)
        compare(call, actual, expected, [node.meta["val"] for node in outputs])


def stable_sort(x, dim=-1, descending=False):
    return x.sort(dim=dim, descending=descending, stable=True)


def stable_topk(x, k, dim=-1, largest=True, is_sorted=True):
    return [each.narrow(dim, 0, k) if x.ndim else each for each in stable_sort(x, dim, largest)]


STABLE_FORMS = {aten.sort.default: stable_sort, aten.topk.default: stable_topk}
"""torch's own may put equal elements in any order. Ours must keep it."""


def compare(call, actual, expected, examples):
    exact = cache(partial(in_double, call))
    for position, (ours, theirs, example) in enumerate(
        zip(actual, expected, examples, strict=True)
    ):
        if call.op is aten._native_batch_norm_legit_functional.default:
            ours = ours.to(theirs.dtype)  # a traced graph has float32 statistics, and casts them
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {position}"
        assert has_strides(ours, example.stride()), "the kernel's strides"
        assert not is_alias(ours, call.tensors), "the kernel's result is an alias"
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError:
            # torch rounds between the steps of some ops, and then is the one that is off.
            if not is_as_accurate(ours, theirs, exact(), position):
                raise


def in_double(call):
    def widen(x):
        return x.to(torch.promote_types(x.dtype, torch.float64)) if is_inexact(x.dtype) else x

    kwargs = {k: v for k, v in call.kwargs.items() if k != "dtype" or not v or not is_inexact(v)}
    try:
        return Call(call.op, call.args, kwargs).on(*map(widen, call.tensors))
    except RuntimeError:
        return None


def is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def is_as_accurate(ours, theirs, exact, position):
    """Whether each element is torch's, or as near to the float64 result as torch's worst."""
    if exact is None or not is_inexact(ours.dtype):
        return False
    exact = exact[position]
    worst = (theirs - exact).abs().nan_to_num(0, 0, 0).max()
    rtol, atol = torch.testing._comparison.default_tolerances(ours.dtype)
    close = partial(torch.isclose, ours, rtol=rtol, equal_nan=True)
    is_torchs = close(theirs, atol=atol)
    return bool((is_torchs | close(exact.to(ours.dtype), atol=atol + 2 * float(worst))).all())


def outcome(call, is_dynamic, is_compiled=True):
    """`("passed", "")`, `("left", why)` or `("failed", how)`."""
    try:
        check(call, is_dynamic, is_compiled)
    except LeftToAten as reason:
        return "left", f"{call.op}, for {reason}"
    except Exception as error:
        how = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return "failed", f"{call}{' (dynamic)' if is_dynamic else ''}\n    {how}"
    return "passed", ""


_seen = set()


def chosen_calls(options, info):
    """The calls to check, without those that this process has already made."""

    def is_new(call):
        return call.key not in _seen and re.search(options.ops, str(call.op))

    if options.errors:
        yield from filter(is_new, error_calls_of(info, options.device))
        return
    for dtype in (getattr(torch, each) for each in options.dtypes):
        calls = calls_of(info, dtype, options.device, options.samples, options.extreme)
        random.Random(options.seed).shuffle(calls)
        if options.variants:  # a layout shows only where several dimensions have a size above 1
            calls.sort(key=lambda call: -long_dimensions(call))
        counts = Counter()
        for call in filter(is_new, calls):
            counts[call.op] += 1
            if counts[call.op] <= options.calls:
                yield from filter(is_new, variants_of(call)) if options.variants else [call]


def long_dimensions(call):
    return sum(size > 1 for x in call.tensors if x.numel() for size in x.shape)


def run_opinfo(options, name):
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)  # torch logs each call that it refuses to trace
    outcomes, calls = [], chosen_calls(options, opinfos()[name])
    while time.time() < options.deadline:
        if (call := next(calls, None)) is None:
            return outcomes
        _seen.add(call.key)
        is_dynamic = zlib.crc32(call.key.encode(), options.seed) % 3 == 0
        outcomes.append((str(call.op), *outcome(call, is_dynamic, not options.trace_only)))
    return [*outcomes, (name, "unfinished", "")]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--jobs", type=int, default=1, help="processes")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtypes", nargs="+", default=DTYPES, choices=[*DTYPES, "int8", "int16", "complex128"])
    add("--only", default="", metavar="REGEX", help="the OpInfos to take samples from")
    add("--ops", default="", metavar="REGEX", help="the ATen ops to check")
    add("--extreme", action="store_true", help="add OpInfo's odd layouts, infinities and NaN")
    add("--variants", action="store_true", help="vary the layouts and dtypes of the operands")
    add("--errors", action="store_true", help="check OpInfo's error inputs instead")
    add("--trace-only", action="store_true", help="compare dtypes, strides and aliasing only")
    add("--samples", type=int, help="at most this many for each OpInfo and dtype")
    add("--calls", type=int, default=sys.maxsize, help="at most this many to each op from those")
    add("--seconds", type=float, default=float("inf"), help="start nothing new after this time")
    add("--seed", type=int, default=0, help="chooses the calls, and those with dynamic sizes")
    return parser.parse_args()


def main():
    options = parse_arguments()
    options.deadline = time.time() + options.seconds
    names = [name for name in opinfos() if re.search(options.only, name)]
    random.Random(options.seed).shuffle(names)
    totals, reasons, passed = Counter(), Counter(), set()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        each = pool.map if options.jobs > 1 else map
        for outcomes in each(partial(run_opinfo, options), names):
            for op, verdict, detail in outcomes:
                totals[verdict] += 1
                passed.update([op] if verdict == "passed" else [])
                reasons.update([detail] if verdict == "left" else [])
                if verdict == "failed":
                    print("FAILED", detail, flush=True)
    for reason, count in sorted(reasons.items()):
        print(f"left to ATen, {count} times: {reason}")
    print(f"{len(names)} OpInfos, {len(passed)} of {len(translated_ops())} ops:", dict(totals))
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
