"""The ATen rules of other packages."""

import pytest
import torch
from support import randn
from support.backend import aten_calls, compiled, fresh_dynamo  # noqa: F401
from support.extensions import fresh_registries  # noqa: F401

from fuser.extend import register_aten_rule, register_op

aten = torch.ops.aten


@torch.library.custom_op("fuser_rules::centre", mutates_args=())
def centre(x: torch.Tensor, scale: float) -> torch.Tensor:
    return (x - x.mean(-1, keepdim=True)) * scale


centre.register_fake(lambda x, scale: torch.empty_like(x))


@pytest.mark.parametrize("scale, is_fused", [(2.0, True), (-1.0, False)])
def test_a_custom_op_fuses_unless_its_rule_declines(scale, is_fused):
    @register_aten_rule(torch.ops.fuser_rules.centre.default)
    def rule(out, x, scale):
        return (x - x.mean([x.rank - 1])) * scale if scale > 0 else NotImplemented

    def function(x):
        return centre(x.sin(), scale).cos()

    x, run = randn(4, 10), compiled(function, dynamic=False)
    torch.testing.assert_close(run(x), function(x))
    with aten_calls() as calls:
        run(x)
    assert ("mean" not in calls) == is_fused


@pytest.mark.parametrize("op", [aten.mish.default, aten.erf.default], ids=str)
def test_a_rule_replaces_our_decomposition_or_rule(op):
    x = randn(4, 6).t()
    torch.testing.assert_close(compiled(lambda x: op(x))(x), op(x))
    torch.compiler.reset()
    triple = register_op("test.triple")(lambda x: 3 * x)
    register_aten_rule(op)(lambda out, x: triple(x))
    torch.testing.assert_close(compiled(lambda x: op(x))(x), 3 * x, check_stride=True)


@pytest.mark.parametrize(
    "op, message",
    [
        (aten.mish, "expected an overload"),
        (aten.mish_.default, "writes to or views"),
        (aten.t.default, "writes to or views"),
        (aten.square.default, "the ops that it calls"),
    ],
    ids=str,
)
def test_an_op_that_cannot_have_a_rule_is_refused(op, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_aten_rule(op)
