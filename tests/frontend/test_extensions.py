"""`fuser.ir`, and the ops and passes of other packages."""

import subprocess
import sys

import pytest
import torch
from support import DEVICE, define, randn
from support.extensions import fresh_registries  # noqa: F401
from xdsl.pattern_rewriter import RewritePattern

import fuser
from fuser import ir
from fuser.dialects.common.expr import equal
from fuser.dialects.common.tensor import tensor
from fuser.extend import GraphPass, apply_patterns, register_op, register_pass, replace
from fuser.runtime.program import clear_caches
from fuser.tools import opt

EXP = """
fusion.hint [n = 64]
fusion.func @main(%x: f32[n]) -> (f32[n]) {
  %y = fusion.exp %x : f32[n]
  fusion.return %y
}
"""


def exp_becomes(formula):
    class Pattern(RewritePattern):
        def match_and_rewrite(self, op, rewriter, /):
            if op.name == "fusion.exp":
                replace(op, rewriter, formula, *op.operands)

    class Pass(GraphPass):
        name = "test-exp"

        def rewrite(self, func, facts):
            apply_patterns(func, [Pattern()])

    return Pass


def exp(ops, x):
    return ops.exp(x)


@pytest.mark.parametrize("passes", ["", "concretize,segment", "fusion-to-gpu"])
def test_each_level_prints_parses_and_runs(passes):
    module, x = ir.parse(EXP), randn(64)
    before, after = str(module), ir.run_passes(module, passes)
    torch.testing.assert_close(ir.compile(ir.parse(str(after)))(x), [x.exp()])
    assert "__global__" in ir.to_cuda(after)
    assert str(module) == before


def test_bad_input_gets_clear_errors():
    with pytest.raises(ir.IRError, match=r"mine\.mlir:4:"):
        ir.parse(EXP.replace("fusion.exp", "absent.exp"), "mine.mlir")
    with pytest.raises(ValueError, match="no-such-pass"):
        ir.run_passes(ir.parse(EXP), "no-such-pass")
    with pytest.raises(ir.IRError, match="no example value"):
        ir.to_cuda(ir.parse(EXP.replace("fusion.hint [n = 64]", "")))
    with pytest.raises(TypeError, match="expected a module"):
        ir.compile(EXP)


@pytest.mark.slow
def test_neither_module_imports_torch():
    script = "import sys, fuser.ir, fuser.extend\n"
    script += "print({'torch', 'cuda.bindings'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_an_op_promotes_broadcasts_prints_and_clones():
    square = register_op("test.square")(lambda x: x * x)
    register_op("test.hypot")(lambda a, b: (square(a) + square(b)).sqrt())
    inputs = [randn(4, 6).bfloat16(), torch.arange(6, device=DEVICE)]
    fd, copy = define(lambda ops, a, b: ops.test.hypot(a, b), inputs), fuser.FusionDefinition()
    fuser.clone(fd, copy)
    torch.testing.assert_close(copy.validate(inputs), [torch.hypot(*(x.float() for x in inputs))])
    assert "fd.ops.test.hypot(" in repr(fd) and "test.hypot %" in fd.fusion.print_math()


def test_an_op_on_narrow_floats_rounds_once_and_checks_sizes():
    register_op("test.gap")(lambda a, b: (a + b) - a)
    run = ir.compile(
        ir.parse("""
        fusion.func @main(%a: bf16[m], %b: bf16[n]) -> (bf16[m]) {
          %y = test.gap %a, %b : bf16[m]
          fusion.return %y
        }""")
    )
    ones = torch.ones(3, dtype=torch.bfloat16, device=DEVICE)
    torch.testing.assert_close(run(1024 * ones, ones), [ones])
    with pytest.raises(RuntimeError, match=r"test\.gap: sizes differ"):
        run(ones, ones[:1])


def test_an_op_that_gives_its_operand_still_gives_new_memory():
    register_op("test.same")(lambda x: x)
    x = randn(5)
    (y,) = define(lambda ops, x: ops.test.same(x), [x]).execute([x])
    assert torch.equal(x, y) and x.data_ptr() != y.data_ptr()


def test_an_op_can_be_scheduled_by_hand():
    register_op("test.cube")(lambda x: x * x * x)
    x = randn(64)
    with fuser.FusionDefinition() as fd:
        fd.add_output(y := fd.ops.test.cube(fd.from_pytorch(x)))
        y.split(0, 32)
        y.axis(1).parallelize(fuser.ParallelType.block_x)
    torch.testing.assert_close(fd.manual_execute([x]), [x**3])


@pytest.mark.parametrize(
    "name, formula, message",
    [
        ("plain", lambda x: x, "a name like"),
        ("fusion.mine", lambda x: x, "your package's name"),
        ("test.op", lambda *xs: xs[0], "by position"),
        ("test.op", lambda x: 1.0, "must return a Value"),
        ("test.op", lambda x: x.unsqueeze(0).sum([0]), "must be elementwise"),
        ("test.op", lambda x: x if x > 0 else -x, "use `where`"),
    ],
)
def test_a_bad_op_is_refused(name, formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        register_op(name)(formula)
    assert not hasattr(fuser.FusionDefinition().ops, "test")


def test_no_cache_outlives_a_change_to_an_op_or_a_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_MB", "10")
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    x = randn(7)
    for factor in (2, 3, 2):
        clear_caches()
        hits = fuser.stats().disk_hits
        register_op("test.scale")(scaling(factor))
        register_pass(exp_becomes(scaling(10 * factor)))
        outputs = define(lambda ops, x: [ops.test.scale(x), ops.exp(x)], [x]).execute([x])
        torch.testing.assert_close(outputs, [factor * x, 10 * factor * x])
    assert fuser.stats().disk_hits == hits + 1


def scaling(factor):
    return lambda x: x * factor


def test_a_saved_file_holds_only_plain_ir(tmp_path):
    register_op("test.scale")(scaling(2))
    x = randn(7)
    define(lambda ops, x: ops.test.scale(x), [x]).save(tmp_path / "saved")
    assert "test.scale %" not in (tmp_path / "saved").read_text()
    torch.testing.assert_close(fuser.load(tmp_path / "saved").execute([x]), [2 * x])


def test_saved_plans_do_not_serve_what_a_pass_rewrote(tmp_path):
    x = randn(9)
    fd = define(exp, [x])
    fd.execute([x])
    fd.save(tmp_path / "saved")
    register_pass(exp_becomes(scaling(5)))
    torch.testing.assert_close(fuser.load(tmp_path / "saved").execute([x]), [5 * x])


def test_validate_finds_a_wrong_pass():
    x = randn(7)
    register_pass(exp_becomes(lambda x: x.expm1() + 1))
    define(exp, [x]).validate([x.abs()])
    register_pass(exp_becomes(lambda x: x.expm1()))
    with pytest.raises(AssertionError):
        define(exp, [x]).validate([x])


def test_a_registered_pass_learns_nothing_from_hints():
    @register_pass
    class Asks(GraphPass):
        name = "test-asks"

        def rewrite(self, func, facts):
            facts.holds(equal(tensor(func.block.args[0]).shape[0], 64))

    assert "fusion.guard" in str(ir.run_passes(ir.parse(EXP), "test-asks"))
    with pytest.raises(ir.IRError, match="test-asks, which sees no hints"):
        ir.to_cuda(ir.parse(EXP))


def test_a_pass_that_leaves_bad_ir_is_named():
    @register_pass
    class Breaks(GraphPass):
        name = "test-breaks"

        def rewrite(self, func, facts):
            func.block.first_op.operands = [func.block.args[0]] * 2

    with pytest.raises(Exception, match="test-breaks left bad IR"):
        ir.compile(ir.parse(EXP))


def test_a_module_that_does_not_load_is_reported(capsys):
    assert opt.main(["--load", "no_such_package"]) == 1
    assert "--load no_such_package: ModuleNotFoundError" in capsys.readouterr().err
