"""Programs in each of nvFuser's three generations."""

import importlib
import operator
import re
import subprocess
import sys
import warnings

import pytest
import torch
from packaging.version import Version
from support import DEVICE, needs_gpu, randn
from torch.testing import assert_close

import fuser
import fuser.compat


@pytest.fixture(autouse=True)
def installed():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # another test may have imported the real one
        fuser.compat.install()
    yield
    fuser.compat.uninstall()


@pytest.fixture
def nvfuser():
    module = importlib.import_module("nvfuser")
    module.FusionCache.reset()
    return module


@pytest.fixture
def direct():
    return importlib.import_module("nvfuser_direct")


def run_script(text):
    exec(text.replace("'cuda'", repr(DEVICE)), scope := {})
    return scope


def rebuilt(nvfuser, fd):
    source = repr(fd)
    exec(source, scope := {"FusionDefinition": None, "DataType": nvfuser.DataType})
    with nvfuser.FusionDefinition() as new:
        scope[re.findall(r"nvfuser_fusion_id\d+", source.split("\n")[1])[0]](new)
    return new


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


TRIVIAL_REDUCTIONS = """
import torch
from torch._C._nvfuser import Fusion, FusionDefinition, DataType

def nvfuser_fusion(fd : FusionDefinition) -> None :
    T0 = fd.define_tensor(symbolic_sizes=[-1, -1, 1, 1], contiguous=[True, True, True, True],
                          dtype=DataType.Float, is_cpu=False)
    T1 = fd.define_tensor(symbolic_sizes=[-1, -1, 1, 1], contiguous=[True, True, True, True],
                          dtype=DataType.Float)
    T2 = fd.ops.add(T0, T1)
    S3 = fd.define_constant(0.00000)
    T4 = fd.ops.le(T2, S3)
    T5 = fd.ops.where(T4, fd.define_constant(0), T2)
    T6 = fd.ops.cast(T5, dtype=DataType.Float)
    T7 = fd.ops.sum(T6, axes=[3, 2], keepdim=False, dtype=DataType.Null)
    T8 = fd.ops.broadcast_in_dim(T7, output_shape=[64, 512, 1, 1], broadcast_dims=[0, 1])
    T9 = fd.ops.div(T8, fd.define_constant(1.00000))
    fd.add_output(T6)
    fd.add_output(T9)

inputs = [torch.randn(64, 512, 1, 1, device='cuda') for _ in range(2)]
fs = Fusion()
with FusionDefinition(fs) as fd:
    nvfuser_fusion(fd)
outputs = fs.execute(inputs)
"""

INPUT_AS_OUTPUT = """
import torch
from torch._C._nvfuser import Fusion, FusionDefinition, DataType

fs = Fusion()
with FusionDefinition(fs) as fd:
    T0 = fd.define_tensor(symbolic_sizes=[-1, -1], contiguous=[True, True], dtype=DataType.Int)
    T1 = fd.ops.view(T0, original_shape=[4, 1024], new_shape=[-1, 1024])
    T2 = fd.ops.cast(fd.ops.ne(T0, fd.define_constant(0)), dtype=DataType.Int)
    T3 = fd.ops.sum(T2, axes=[1], keepdim=False, dtype=DataType.Null)
    fd.add_output(T1)
    fd.add_output(fd.ops.sub(T3, fd.define_constant(1)))

x = torch.randint(0, 3, (4, 1024), device='cuda')
outputs = fs.execute([x])
"""


def test_a_2022_script_with_trivial_reductions_is_one_kernel():
    scope = run_script(TRIVIAL_REDUCTIONS)
    assert_close(scope["outputs"], [sum(scope["inputs"]).relu()] * 2)
    assert scope["fd"].last_cuda_code().count("__global__") == 1
    small = [randn(3, 5, 1, 1), randn(3, 5, 1, 1)]
    assert_close(scope["fs"].execute(small), [sum(small).relu()] * 2)


def test_a_2022_script_returns_a_view_of_its_input():
    scope = run_script(INPUT_AS_OUTPUT)
    x, outputs = scope["x"], scope["outputs"]
    assert_close(outputs, [x, (x != 0).sum(1) - 1])
    assert outputs[0].data_ptr() == x.data_ptr()
    with pytest.raises(RuntimeError, match=r"input 0.*int64.*float32"):
        scope["fs"].execute([x.float()])


def test_the_2022_spellings(capsys):
    import torch._C._nvfuser as old

    fs = old.Fusion()
    assert not fs.defined()
    with old.FusionDefinition(fs) as fd:
        a = fd.define_tensor(2, old.DataType.Int)
        b = fd.define_tensor([-1, 1, -1], [True, False, True])
        fd.add_output(fd.ops.div(fd.ops.squeeze(a, [3, 1], 1), fd.define_constant(2)))
        fd.add_output(fd.ops.var_mean(b, [2], 0, True)[0])
        fd.add_output(b.sum([0]))
    a, b = torch.arange(3, device=DEVICE)[:, None], randn(4, 2, 6)[:, :1]
    expected = [a[:, 0] / 2, b.var(2, correction=0, keepdim=True), b.sum(0)]
    assert_close(fs.execute([a, b]), expected)
    assert_close(old.Fusion(fs.id()).execute([a, b]), expected)
    assert old.compute_contiguity(b.shape, b.stride()) == [False, True, True]
    fs.print()
    old.FusionCache.get().print_stats()
    assert re.search(r"fusion\.func(.|\n)*Cache Hits", capsys.readouterr().out)
    assert "fd.ops.truediv(" in str(fd)


SCALED_CAT = """
import torch
from nvfuser import FusionDefinition, DataType

def nvfuser_fusion_id7(fd : FusionDefinition) -> None :
    S0 = fd.define_scalar(None, dtype=DataType.Double)
    unused = [fd.define_scalar(None, dtype=DataType.Int) for _ in range(7)]
    T8, T9 = (
        fd.define_tensor(shape=[-1, -1, -1, -1], contiguity=[True, True, True, True],
                         dtype=DataType.Float, is_cpu=False, stride_order=[3, 2, 1, 0])
        for _ in range(2)
    )
    T10 = fd.define_tensor(shape=[-1, -1, -1], contiguity=[True, True, True],
                           dtype=DataType.Float, is_cpu=False, stride_order=[2, 1, 0])
    T11 = fd.ops.permute(fd.ops.mul(T8, S0), dims=[0, 2, 1, 3])
    T12 = fd.ops.permute(fd.ops.mul(T9, S0), dims=[0, 1, 3, 2])
    T13 = fd.ops.permute(T12, dims=[0, 2, 1, 3])
    S14 = fd.define_scalar(4, dtype=DataType.Int)
    S15 = fd.define_scalar(8, dtype=DataType.Int)
    S16 = fd.define_scalar(48, dtype=DataType.Int)
    V17 = fd.define_vector([S14, S15, S16], dtype=DataType.Int)
    T18 = fd.ops.reshape(T11, new_shape=V17)
    T19 = fd.ops.reshape(T13, new_shape=V17)
    S20 = fd.define_scalar(0.00000, dtype=DataType.Double)
    T21 = fd.ops.pad(T18, [0, 96, 0, 0, 0, 0], S20)
    T22 = fd.ops.segment_set(fd.ops.pad(T19, [48, 48, 0, 0, 0, 0], S20))
    T23 = fd.ops.pad(T10, [96, 0, 0, 0, 0, 0], S20)
    T24 = fd.ops.cat([T21, T22, T23], dim=2, manual_padding=1)
    T25 = fd.ops.sum(T24, dims=[0, 1], keepdim=False, dtype=DataType.Null)
    fd.add_output(T24)
    fd.add_output(T25)

with FusionDefinition() as fd:
    nvfuser_fusion_id7(fd)

a, b, c = (torch.randn(s, device='cuda') for s in [(4, 3, 8, 16), (4, 3, 8, 16), (4, 8, 48)])
inputs = [0.5, *range(7), a, b, c]
parts = [(a / 2).permute(0, 2, 1, 3), (b / 2).permute(0, 3, 1, 2), c]
joined = torch.cat([part.reshape(4, 8, 48) for part in parts], 2)
expected = [joined, joined.sum((0, 1))]
"""

EMPTY_CATS = """
import torch
from nvfuser import FusionDefinition, DataType

with FusionDefinition() as fd:
    T0 = fd.define_tensor(shape=[-1], contiguity=[True], dtype=DataType.Int, is_cpu=False)
    T1 = fd.define_tensor(shape=[-1], contiguity=[True], dtype=DataType.Int, is_cpu=False)
    S2, S3, S4 = (fd.define_scalar(n, dtype=DataType.Int) for n in (0, 5, 10))
    T5 = fd.ops.add(T0, fd.ops.where(fd.ops.lt(T0, S2), S3, S2))
    T6 = fd.ops.segment_set(fd.ops.cat([T1, T5], dim=0, manual_padding=0))
    fd.add_output(fd.ops.add(T6, S4))
    fd.add_output(fd.ops.cat([fd.ops.cat([T1, T6], dim=0), fd.ops.add(T6, S3)], dim=0))

inputs = [torch.tensor(v, dtype=torch.int64, device='cuda') for v in ([-2, 1], [])]
expected = [torch.tensor(v, device='cuda') for v in ([13, 11], [3, 1, 8, 6])]
"""


@pytest.mark.parametrize("script", [SCALED_CAT, EMPTY_CATS], ids=["scaled", "empty"])
@pytest.mark.sweep
def test_a_cat_cut_off_from_its_pads_is_cloned_and_segmented_again(nvfuser, monkeypatch, script):
    scope = run_script(script)
    inputs, expected = scope["inputs"], scope["expected"]
    nvfuser.clone(scope["fd"], fd := nvfuser.FusionDefinition())
    segments = fd.segment(inputs)
    assert len(segments) > 1 and fd.segments == segments

    calls, execute = [], fuser.FusionDefinition.execute

    def spy(self, inputs, **options):
        calls.append((inputs, outputs := execute(self, inputs, **options)))
        return outputs

    with monkeypatch.context() as patch:
        patch.setattr(fuser.FusionDefinition, "execute", spy)
        assert_close(fd.execute(inputs), expected)
    for segment, (operands, results) in zip(segments, calls[:-1], strict=True):
        nvfuser.clone(segment, copy := nvfuser.FusionDefinition())
        for again in (segment, copy, rebuilt(nvfuser, segment)):
            assert again.segment(operands) == [] and len(again.inputs()) == len(operands)
            assert_close(again.execute(operands), results, check_stride=True)


@pytest.mark.parametrize(
    "old, in_torch",
    [
        ("ops.reshape(x, [4, 6], [3, -1])", "x.reshape(3, 8)"),
        ("ops.reshape(x, original_shape=[4, 6], new_shape=[24])", "x.flatten()"),
        ("ops.reshape(x, fd.define_vector([x.size(1), -1]))", "x.reshape(6, 4)"),
        ("ops.squeeze(ops.sum(x, axis=0, keepdim=True), [1, 6], [0])", "x.sum(0)"),
        ("ops.squeeze(ops.max(x, [1], True), original_shape=[4, 1], dims=[1])", "x.amax(1)"),
        ("ops.squeeze(ops.min(x, axes=[1], keepdim=True), [1], False)", "x.amin(1)"),
        ("ops.var(x, axes=[1], correction=1)", "x.var(1)"),
        ("ops.full(size=[2], arg=two, dtype=DataType.Float)", "x.new_full([2], 2)"),
        ("ops.full(x.shape(), ops.at(ops.shape(x), index=-1), DataType.Float)", "x * 0 + 6"),
        ("x * fd.define_vector([3, 5])[1] + ops.tensor_sizes(x)[0]", "x * 5 + 4"),
        ("ops.broadcast_in_dim(x, output_shape=[1, 4, 6], broadcast_dims=[1, 2])", "x[None]"),
        ("ops.uniform(two, two, [3], DataType.Half)", "x.new_full([3], 2).half()"),
        ("ops.triu(input=x, diagonal=1)", "x.triu(1)"),
        ("ops.gather(arg1=x, index=ops.argsort(x, 1), dim=1)", "x.sort(1).values"),
        ("ops.sub_alpha(x, ops.add_alpha(x, x, two), two)", "-5 * x"),
        ("x.relu().sum(axes=[0])", "x.relu().sum(0)"),
    ],
)  # fmt: skip
@pytest.mark.sweep
def test_an_old_spelling_runs_and_prints_as_the_same_fusion(nvfuser, old, in_torch):
    x = randn(4, 6)
    with nvfuser.FusionDefinition() as fd:
        names = {"x": fd.from_pytorch(x), "two": fd.define_scalar(2.0), "ops": fd.ops, "fd": fd}
        fd.add_output(eval(old, {**names, "DataType": nvfuser.DataType}))
    assert_close(fd.execute([x]), [eval(in_torch)])
    assert rebuilt(nvfuser, fd).id() == fd.id()


def test_handles_have_operators(nvfuser):
    names = "add sub mul mod pow eq ne lt le gt ge and_ or_ xor lshift rshift"
    binary = [getattr(operator, name) for name in names.split()]
    a, b = (torch.randint(1, 6, (9,), device=DEVICE) for _ in range(2))
    with nvfuser.FusionDefinition() as fd:
        x, y = fd.from_pytorch(a), fd.from_pytorch(b)
        for result in (*(op(x, y) for op in binary), -x, abs(-x), x / y):
            fd.add_output(result)
        assert isinstance(x.size(0) + y.size(0), nvfuser.Scalar) and isinstance(x, nvfuser.Tensor)
        assert isinstance(x.shape(), nvfuser.Vector) and x.shape().size == x.ndim == 1
    assert_close(fd.execute([a, b]), [*(op(a, b) for op in binary), -a, a, a // b])


@pytest.mark.parametrize("package", ["nvfuser", "nvfuser_direct"])
def test_attention_takes_dropout_fourth(package):
    q = randn(1, 2, 4, 8, dtype=torch.bfloat16)
    with importlib.import_module(package).FusionDefinition() as fd:
        x, options = fd.from_pytorch(q), [fd.define_scalar(value) for value in (0.0, True, 0.5)]
        fd.add_output(fd.ops.sdpfa_fwd(x, x, x, *options)[0])
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.5)
    assert_close(fd.execute([q]), [expected], atol=2e-2, rtol=2e-2)


def transposing(nvfuser, factor=2.0, **methods):
    def definition(self):
        x = self.define_tensor(shape=[-1, -1], contiguity=True)
        self.add_output(self.ops.mul(x, self.define_scalar(factor)), [0, 1])

    return type("Scale", (nvfuser.FusionDefinition,), {"definition": definition, **methods})()


def test_a_subclass_is_defined_by_its_first_run(nvfuser, capsys):
    fd, x = transposing(nvfuser), randn(3, 5)
    assert fd.id() is None and "nvfuser_incomplete_fusion" in repr(fd)
    (y,) = fd.execute([x], print_repro=True)
    assert_close(y, 2 * x)
    assert y.stride() == (1, 3)
    assert (fd.id(), fd.inputs(), fd.outputs(), fd.extents()) == (0, [0], [3], [-1, -2])
    assert run_script(capsys.readouterr().out)["fd"].id() == 0
    assert fd.last_cuda_code() == fd.cuda_code_for([x])
    assert fd.last_scheduled_fusion_ir() == fd.scheduled_fusion_ir_for([x])
    assert len(fd.getValTolerances([x])) == len(fd.validate([x], [2 * x])) == 1


def test_profiles_and_debug_output_are_those_of_the_last_call(nvfuser):
    fd, x = transposing(nvfuser, 2.125), randn(3, 5)
    fd.execute([x], profile=True, capture_debug_output=True)
    assert fd.profile().input_bytes == 60 and "needs a plan" in fd.debug_output()
    fd.execute([x])
    assert fd.debug_output() is None
    with pytest.raises(ValueError, match="profile=True"):
        fd.profile()


def test_the_errors_of_the_second_generation(nvfuser):
    with pytest.raises(NotImplementedError, match="definition"):
        nvfuser.FusionDefinition().execute([])
    with nvfuser.FusionDefinition(max_length=2) as fd:
        x = fd.define_tensor([-1, -1])
        with pytest.raises(RuntimeError, match="ascend"):
            fd.ops.broadcast_in_dim(x, [2, 2], [1, 0])
        with pytest.raises(RuntimeError, match="define_vector"):
            fd.define_vector([-2])
        with pytest.warns(DeprecationWarning, match="define_scalar"):
            fd.define_constant(1.0)
        with pytest.raises(RuntimeError, match="max_length"):
            fd.add_output(x)
    with pytest.raises(RuntimeError, match="finished"):
        fd.ops.neg(x)
    with pytest.raises(RuntimeError, match="no fusion has id 9"):
        nvfuser.FusionDefinition(9)
    nvfuser.FusionCache.get(max_fusions=1)
    with pytest.raises(RuntimeError, match="max_fusions"):
        transposing(nvfuser).execute([randn(2, 2)])


def test_a_serialised_cache_keeps_ids_and_kernels(nvfuser, tmp_path):
    inputs = [randn(*s, dtype=torch.bfloat16) for s in [(2, 4, 16), (8, 16), (2, 4, 8)]]

    def linear():
        with nvfuser.FusionDefinition() as fd:
            x, w, r = map(fd.from_pytorch, inputs)
            fd.add_output(fd.ops.linear(x, w) + r)
        return fd

    transposing(nvfuser).fusion_ir()
    expected, path = linear().execute(inputs), str(tmp_path / "cache")
    nvfuser.FusionCache.get().serialize(path)
    with pytest.raises(RuntimeError, match="reset"):
        nvfuser.FusionCache.get().deserialize(path)
    nvfuser.FusionCache.reset()
    (cache := nvfuser.FusionCache.get()).deserialize(path)
    before = fuser.stats()
    for fd in (linear(), nvfuser.FusionDefinition(1)):
        assert_close(fd.execute(inputs), expected)
        assert fd.id() == 1 and cache.num_fusions() == 2
    assert (fuser.stats().compiles, fuser.stats().disk_hits) == (before.compiles, before.disk_hits)


def test_automatic_serialisation_loads_what_was_written(nvfuser, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "new"))
    transposing(nvfuser).execute([randn(2, 2)])
    nvfuser.serialize()
    try:
        nvfuser.FusionCache.reset()
        nvfuser.enable_automatic_serialization()
        assert nvfuser.FusionCache.get().num_fusions() == 1
        nvfuser.FusionCache.reset()
        (tmp_path / "new" / "fusion-cache.fuser").write_text("damaged")
        with pytest.warns(UserWarning, match="not used"):
            nvfuser.enable_automatic_serialization()
    finally:
        nvfuser.disable_automatic_serialization()


@pytest.mark.parametrize(
    "rank, affine, tracks", [(1, False, False), (2, True, True), (3, True, False)]
)
@pytest.mark.sweep
def test_instance_norm_modules_match_torch(rank, affine, tracks):
    from nvfuser.contrib.nn import normalization

    x, grad = (randn(2, 3, *[4] * rank) for _ in range(2))
    results = []
    for home, suffix in ((normalization, "NVFuser"), (torch.nn, "")):
        kind = getattr(home, f"InstanceNorm{rank}d{suffix}")
        module, seen = kind(3, affine=affine, track_running_stats=tracks, device=DEVICE), []
        for parameter in module.parameters():
            parameter.data = torch.tensor([0.5, -2, 3], device=DEVICE)
        for is_training in (True, False):
            y = module.train(is_training)(x.requires_grad_())
            seen += [y, *torch.autograd.grad(y, [x, *module.parameters()], grad)]
        results.append([*seen, *module.buffers()])
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_direct_module_has_functions_of_a_current_fusion(direct):
    fusion = direct.Fusion()
    with direct.FusionGuard(fusion):
        x, scale = direct.define_tensor([-1]), direct.define_scalar()
        fusion.add_input(scale)
        fusion.add_input(x)
        fusion.add_output(y := direct.ops.broadcast(direct.ops.mul(x, scale), [True, False]))
    with pytest.raises(RuntimeError, match="no fusion is current"):
        direct.ops.neg(x)
    assert isinstance(y.definition(), direct.BroadcastOp) and isinstance(y, direct.Statement)

    inputs = [3.0, randn(5)]
    outputs = direct.FusionExecutorCache(fusion).execute(inputs)
    assert_close(outputs, [3 * inputs[1][None]])
    direct.validate_with_auto_inferred_outputs(fusion, outputs, inputs)
    with pytest.raises(AssertionError):
        direct.validate_with_auto_inferred_outputs(fusion, [outputs[0] + 1], inputs)
    ((atol, rtol),) = direct.get_val_tolerances(fusion, inputs)
    assert 0 < atol < 1e-3 and 0 < rtol < 1e-3

    exec(direct.translate_fusion(fusion), scope := dict(vars(direct)))
    with direct.FusionDefinition() as fd:
        scope["nvfuser_fusion"](fd)
    assert fd.fusion == fusion
    assert run_script(fd.repro_script_for(inputs))["fd"].fusion == fusion
    with direct.PythonProfiler():
        fd.execute(inputs)
    assert direct.get_fusion_profile().segments == 1
    direct.reset_profiler()
    with pytest.raises(RuntimeError, match="nothing was profiled"):
        direct.get_fusion_profile()


def test_versions_compare_as_versions(direct):
    from nvfuser_direct.nvfuser_direct_version import NvfuserVersion

    version = direct.version()
    assert isinstance(version, NvfuserVersion) and version is direct.__version__
    assert version == "0.2.36" and version > "0.2.4" and version < Version("0.10") and version != ""


def test_pytorch_utils(direct):
    from nvfuser_direct import pytorch_utils as utils

    assert utils.torch_dtype_to_nvfuser_dtype(torch.int64) is direct.DataType.Int
    assert utils.python_scalar_to_nvfuser_dtype(1j) is utils.torch_dtype_to_nvfuser_dtype(complex)
    assert (utils.DEVICE_PROPERTIES is None) == (DEVICE == "cpu")
    failures = [torch.OutOfMemoryError()]

    @utils.retry_on_oom_or_skip_test
    def test():
        if failures:
            raise failures.pop()
        return "passed"

    assert test() == "passed"


@needs_gpu
def test_device_properties(direct):
    assert direct.pytorch_utils.get_device_properties()["gpu_peak_bandwidth_gbps"] > 100


@pytest.mark.parametrize(
    "use",
    [
        "MatmulParams()",
        "idm.IdModel(None)",
        "nvf_cutlass.nvfp4_scaled_mm()",
    ],
)
def test_an_unsupported_name_imports_and_says_so_when_used(direct, use):
    with pytest.raises(NotImplementedError, match="is not supported: "):
        eval(f"direct.{use}")


def test_every_module_imports_and_uninstall_takes_all_back():
    from fuser.compat.importer import _SOURCES

    with pytest.warns(UserWarning, match="both nvfuser and nvfuser_direct"):
        modules = [importlib.import_module(name) for name in _SOURCES]
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("nvfuser.nothing")
    assert sys.modules["nvfuser_direct._C_DIRECT"].ops is sys.modules["nvfuser_direct.ops"]
    fuser.compat.install()
    assert modules == [sys.modules[name] for name in _SOURCES]
    fuser.compat.uninstall()
    assert not any(module in sys.modules.values() for module in modules)
    assert not hasattr(torch._C, "_nvfuser")


def test_importing_fuser_claims_no_name():
    code = "import fuser.compat, sys; print([n for n in sys.modules if 'nvfuser' in n])"
    assert python("-c", code).stdout == "[]\n"


@pytest.mark.slow
def test_the_command_runs_a_script_even_beside_an_installed_nvfuser(tmp_path):
    (tmp_path / "nvfuser.py").write_text("raise ImportError('the installed one')")
    (tmp_path / "sibling.py").write_text(INPUT_AS_OUTPUT.replace("'cuda'", repr(DEVICE)))
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, nvfuser, sibling\n"
        "print(__name__, sys.argv[1:], len(sibling.outputs))\n"
        "sys.exit(3)\n"
    )
    result = python("-m", "fuser.compat", str(script), "-m", "--flag")
    assert (result.stdout, result.returncode) == ("__main__ ['-m', '--flag'] 2\n", 3), result.stderr
    result = python("-m", "fuser.compat", str(tmp_path / "absent.py"))
    assert result.returncode == 2 and "no such file" in result.stderr
