import torch

from fuser.extend import Value, register_aten_rule
from smooth import ops


@torch.library.custom_op("smooth::squareplus", mutates_args=())
def squareplus(x: torch.Tensor) -> torch.Tensor:
    upper = (x.abs() + (x * x + 4).sqrt()) * 0.5
    return torch.where(x < 0, 1 / upper, upper)


squareplus.register_fake(lambda x: x * 0.5)


@register_aten_rule(torch.ops.smooth.squareplus.default)
def translate(out, x: Value) -> Value:
    return ops.squareplus(out.of(x))
