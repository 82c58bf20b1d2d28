"""The host's calls that are attention."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.tensor import Passing, tensor
from fuser.dialects.fusion.arguments import Operand, parse_arguments
from fuser.dialects.fusion.opaque import OpaqueOp

_FLASH = "aten._scaled_dot_product_flash_attention"
_WITH_BIAS = "attn_bias", "compute_log_sumexp", "dropout_p", "is_causal"
# The positional parameters after the queries, the keys and the values.
_PARAMETERS = {
    "aten._scaled_dot_product_cudnn_attention": _WITH_BIAS,
    "aten._scaled_dot_product_efficient_attention": _WITH_BIAS,
    _FLASH: ("dropout_p", "is_causal"),
    f"{_FLASH}_for_cpu": ("dropout_p", "is_causal"),
}


@dataclass(frozen=True)
class LibraryAttention:
    """`softmax(queries @ keys.mT * scale + bias) @ values`, on `[batch, heads, length, size]`.
    Several heads of the queries may share one of the keys and values."""

    op: OpaqueOp
    queries: SSAValue
    keys: SSAValue
    values: SSAValue
    bias: SSAValue | None
    scale: float | None


def as_attention(op: Operation) -> LibraryAttention | None:
    """Only a call without dropout or a causal mask, of which backward needs nothing."""
    if not isinstance(op, OpaqueOp) or op.into or op.fence or not op.unpacks:
        return None
    names = _PARAMETERS.get(op.operator.data.removesuffix(".default"))
    if names is None or any(result.uses for result in op.results[1:]):
        return None
    arguments = parse_arguments(op.arguments.data)
    pairs = *zip(("queries", "keys", "values", *names), arguments.positional), *arguments.named
    given = {name: op.args[a.position] if isinstance(a, Operand) else a for name, a in pairs}
    if given.get("dropout_p") or given.get("is_causal"):
        return None
    given.setdefault("attn_bias", given.get("attn_mask"))  # as it is called on the CPU
    match [*map(given.get, ("queries", "keys", "values", "attn_bias", "scale"))]:
        case [
            SSAValue() as q,
            SSAValue() as k,
            SSAValue() as v,
            SSAValue() | None as bias,
            float() | None as scale,
        ]:
            call = LibraryAttention(op, q, k, v, bias, scale)
            return call if _is_plain(call) else None
    return None


def _is_plain(call: LibraryAttention) -> bool:
    q, k, v = (tensor(value) for value in (call.queries, call.keys, call.values))
    types = [*map(tensor, call.op.args), tensor(call.op.results[0])]
    if any(t.passing is not Passing.MEMORY or t.is_empty or not t.dtype.is_float for t in types):
        return False
    if not (q.rank == k.rank == v.rank == 4 and q.dtype is k.dtype is v.dtype):
        return False
    groups = k.shape[1]
    is_grouped = q.shape[0] == k.shape[0] and q.shape[1] // groups * groups == q.shape[1]
    return is_grouped and k.shape[:3] == v.shape[:3] and q.dtype.widened is DType.f32
