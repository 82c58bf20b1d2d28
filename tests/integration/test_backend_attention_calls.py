"""Attention loses a mask that its kernel does not need, and the copies of shared heads."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from support.backend import assert_like_eager, fresh_dynamo  # noqa: F401
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuser
from fuser.frontend.torch_backend.graphs.attention_calls import simplify_attention

LENGTH = 8


def positions():
    return torch.arange(LENGTH, device=DEVICE)


def causal():
    return positions()[:, None] >= positions()


def written(write):
    def mask():
        write(result := causal())
        return result

    return mask


def set_item(mask):
    mask[5, 0] = False


def repeated(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, width).reshape(batch, -1, length, width)


def tiled(x):
    """The same shapes, but in the wrong order for `enable_gqa`."""
    return x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)


def operands(kv_heads=4, dtype=torch.float32):
    heads = 4, kv_heads, kv_heads
    return [torch.randn(2, n, LENGTH, 16, device=DEVICE, dtype=dtype) for n in heads]


def simplified(function, inputs, dynamic=False):
    """The keywords of its call of attention. Its results must not have changed."""
    calls = []

    def backend(module, examples):
        simplify_attention(module)
        target = F.scaled_dot_product_attention
        calls.extend(module.graph.find_nodes(op="call_function", target=target))
        return module.forward

    actual = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*inputs)
    expected = function(*inputs)
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)
    assert actual.stride() == expected.stride()
    (call,) = calls
    return call.kwargs


MASKS = {
    "causal": (causal, True),
    "packed": (lambda: causal() & (positions()[:, None] // LENGTH == positions() * 0), True),
    "additive": (lambda: torch.full((LENGTH, LENGTH), -torch.inf, device=DEVICE).triu(1), True),
    "all true": (lambda: (positions()[:, None] >= 0).expand(2, 1, -1, LENGTH), False),
    "window": (lambda: causal() & (positions()[:, None] - positions() < 3), None),
    "bias": (lambda: torch.where(causal(), 0.0, -2.0), None),
    "written by an op": (written(lambda mask: mask[5].fill_(True)), None),
    "written by an index": (written(set_item), None),
    "drawn": (lambda: torch.rand(LENGTH, LENGTH, device=DEVICE) < 2, None),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_goes_only_if_it_is_constant_and_plain(name):
    mask, is_causal = MASKS[name]
    call = simplified(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, attn_mask=mask()), operands()
    )
    assert (call["attn_mask"] is None, call.get("is_causal")) == (is_causal is not None, is_causal)


def test_a_mask_from_an_input_stays():
    def attend(q, k, v, allowed):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=causal() & allowed)

    assert simplified(attend, [*operands(), causal()])["attn_mask"] is not None


@pytest.mark.parametrize(
    ("repeat", "dtype", "dynamic", "is_shared"),
    [
        (repeated, torch.bfloat16, False, True),
        (repeated, torch.float16, True, True),
        (lambda x: x.repeat_interleave(2, dim=1), torch.bfloat16, False, True),
        (tiled, torch.bfloat16, False, False),
        (repeated, torch.float32, False, False),
    ],
)
def test_repeated_heads_are_shared(repeat, dtype, dynamic, is_shared):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True)

    assert simplified(attend, operands(2, dtype), dynamic).get("enable_gqa", False) == is_shared


def test_a_chosen_kernel_gets_its_repeated_heads():
    def attend(q, k, v):
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(q, repeated(k), repeated(v))

    assert "enable_gqa" not in simplified(attend, operands(2, torch.bfloat16))


def test_gradients_and_layouts_are_eagers():
    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
        first = F.scaled_dot_product_attention(q, k, v, MASKS["all true"][0]())
        second = F.scaled_dot_product_attention(q, k, v, causal())
        return first, second.transpose(1, 2).contiguous().view(2, LENGTH, -1)

    assert_like_eager(attend, operands())


@pytest.mark.parametrize(("used", "is_stacked"), [((2, 0, 1), True), ((0, 1, 1), False)])
def test_the_gradients_of_all_slices_are_stacked(used, is_stacked):
    def mix(qkv):
        slices = qkv.transpose(0, 1)
        q, k, v = (slices[n] for n in used)
        return q * k.sin() + v.cos()

    qkv = torch.randn(4, 3, 8, device=DEVICE, requires_grad=True)
    assert_like_eager(mix, [qkv])
    regions = fuser.report(mix, qkv).graphs[1].regions
    assert any("aten.stack" in region.ops for region in regions) == is_stacked
