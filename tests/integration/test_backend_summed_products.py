"""A large sum of products of two broadcast tensors is a matrix product."""

import pytest
import torch
from support import DEVICE
from support.backend import assert_like_eager, fresh_dynamo  # noqa: F401

import fuser
from fuser.frontend.torch_backend.aten import summed_products


@pytest.fixture(autouse=True)
def small_products_count(monkeypatch):
    monkeypatch.setattr(summed_products, "_MIN_PRODUCTS", 1)


def products_in(function, inputs):
    graphs = fuser.report(function, *(x.clone().requires_grad_() for x in inputs)).graphs
    return sum(each.count for g in graphs for each in g.left_to_aten if each.op == "aten.bmm")


def scores(a, b):
    return (a[:, :, None] * b[:, None]).sum(-1)


def batch_inside(a, b):
    return (a.permute(2, 1, 0)[:, :, None] * b.permute(2, 1, 0)[:, None]).sum(0, keepdim=True)


def with_one_row(a, b):
    return (a[:, :1] * b).sum(-1)


@pytest.mark.parametrize(("function", "count"), [(scores, 3), (batch_inside, 3), (with_one_row, 0)])
def test_the_product_and_its_gradients_go_to_the_library(function, count):
    inputs = torch.randn(2, 17, 20, device=DEVICE), torch.randn(2, 16, 20, device=DEVICE)
    assert_like_eager(function, inputs)
    assert products_in(function, inputs) == count


def test_it_is_never_rounded_to_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        assert products_in(scores, [torch.randn(2, 16, 16, device=DEVICE)] * 2) == 0
    finally:
        torch.set_float32_matmul_precision("highest")
