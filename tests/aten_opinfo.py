"""Checks each translated ATen op against torch, on the samples of torch's own OpInfo tables.

    python tests/aten_opinfo.py --jobs 16 --device cuda
    python tests/aten_opinfo.py --only 'layer_norm|softmax' --dtypes float32 bfloat16

Each sample runs forward and backward in eager torch, which shows the ATen calls that it makes.
Those that we translate or decompose are traced, compiled and compared one by one.
"""

import argparse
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
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from fuser import FusionDefinition
from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.frontend.torch_backend import aten as translator
from fuser.frontend.torch_backend.aten.nodes import UNDECLARED_VIEWS
from fuser.frontend.torch_backend.aten.rules import RULES
from fuser.frontend.torch_backend.graphs.nodes import is_mutation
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
    aten.fill_.Scalar: aten.fill.Scalar,
    aten.fill_.Tensor: aten.fill.Tensor,
    aten.normal_.default: aten.normal_functional.default,
    aten.uniform_.default: aten.uniform.default,
    aten.zero_.default: aten.zero.default,
}


@cache
def translated_ops():
    return {*RULES, *translator.decompositions()}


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

    def __str__(self):
        def describe(x):
            return f"{x.dtype}{list(x.shape)}/{list(x.stride())}@{x.device.type}"

        args, kwargs = tree_map_only(torch.Tensor, describe, (self.args, self.kwargs))
        return f"{self.op}{args}{kwargs or ''}".replace("torch.", "").replace("'", "")

    @property
    def key(self):
        """Calls that differ only in ordinary values count as one."""
        is_finite = [bool(x.isfinite().all()) for x in self.tensors if x.itemsize > 1]
        return f"{self}{is_finite}"

    @property
    def tensors(self):
        return tensors_in((self.args, self.kwargs))

    def on(self, *tensors):
        leaves, spec = tree_flatten((self.args, self.kwargs))
        fresh = iter(tensors)
        leaves = [next(fresh) if isinstance(x, torch.Tensor) else x for x in leaves]
        args, kwargs = tree_unflatten(leaves, spec)
        results = tensors_in(self.op(*args, **kwargs))
        # A view is translated only for a kernel to read through it.
        is_view = self.op.is_view or self.op in UNDECLARED_VIEWS
        return [result.clone() for result in results] if is_view else results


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
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = Call(*as_traced(op, args), kwargs or {})
        is_wanted = call.op in translated_ops() and all(
            is_plain(x) and x.numel() <= MAX_ELEMENTS for x in call.tensors
        )
        if is_wanted:
            call = Call(call.op, *tree_map_only(torch.Tensor, snapshot, (call.args, call.kwargs)))
        result = op(*args, **(kwargs or {}))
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


class LeftToAten(Exception):
    pass


def trace(function, tensors, is_dynamic=False):
    mode = "symbolic" if is_dynamic else "fake"
    with enable_python_dispatcher():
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


def check(call, is_dynamic=False):
    """Raises `AssertionError` if the compiled call differs from torch's, or `LeftToAten`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = call.on(*call.tensors)
        module = trace(call.on, call.tensors, is_dynamic)
        if not expected:
            raise LeftToAten("it has no results")
        definition, inputs, outputs = compile_graph(module)
        eager = torch.fx.Interpreter(module, garbage_collect_values=False)
        by_nodes = eager.run(*call.tensors)
        actual = definition.execute([eager.env[n] for n in inputs], device=expected[0].device)
        if torch.Tag.nondeterministic_seeded in call.op.tags:
            for theirs, ours in zip(expected, by_nodes, strict=True):
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            expected = by_nodes  # from the same key
        compare(call, actual, expected, [node.meta["val"] for node in outputs])


def compare(call, actual, expected, examples):
    exact = cache(partial(in_double, call))
    for position, (ours, theirs, example) in enumerate(
        zip(actual, expected, examples, strict=True)
    ):
        if call.op is aten._native_batch_norm_legit_functional.default:
            ours = ours.to(theirs.dtype)  # a traced graph has float32 statistics, and casts them
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {position}"
        strides = zip(ours.shape, ours.stride(), example.stride())
        assert not ours.numel() or all(n == 1 or a == int(b) for n, a, b in strides), "strides"
        assert not any(torch._C._is_alias_of(ours, x) for x in call.tensors), "an alias"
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


def outcome(call, is_dynamic):
    """`("passed", "")`, `("left", why)` or `("failed", how)`."""
    try:
        check(call, is_dynamic)
    except LeftToAten as reason:
        return "left", f"{call.op}, for {reason}"
    except Exception as error:
        how = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return "failed", f"{call}{' (dynamic)' if is_dynamic else ''}\n    {how}"
    return "passed", ""


_seen = set()


def run_opinfo(options, name):
    """The outcomes of the calls that this process has not yet made."""
    torch.set_num_threads(1)
    outcomes = []
    for dtype in (getattr(torch, each) for each in options.dtypes):
        if time.time() > options.deadline:
            break
        calls = calls_of(opinfos()[name], dtype, options.device, options.samples, options.extreme)
        random.Random(options.seed).shuffle(calls)
        counts = Counter()
        for call in calls:
            text = call.key
            if text in _seen or not re.search(options.ops, str(call.op)):
                continue
            counts[call.op] += 1
            if counts[call.op] <= options.calls and time.time() < options.deadline:
                _seen.add(text)
                is_dynamic = zlib.crc32(text.encode(), options.seed) % 3 == 0
                outcomes.append((str(call.op), *outcome(call, is_dynamic)))
    return outcomes if time.time() < options.deadline else [*outcomes, (name, "unfinished", "")]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--jobs", type=int, default=1, help="processes")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtypes", nargs="+", default=DTYPES, choices=[*DTYPES, "int8", "int16", "complex128"])
    add("--only", default="", metavar="REGEX", help="the OpInfos to take samples from")
    add("--ops", default="", metavar="REGEX", help="the ATen ops to check")
    add("--extreme", action="store_true", help="add OpInfo's odd layouts, infinities and NaN")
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
