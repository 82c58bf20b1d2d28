"""Small configurations of whole models, beside eager."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from model_zoo import MODELS
from support import DEVICE
from support.backend import (
    aten_calls,
    compiled,
    fresh_dynamo,  # noqa: F401
)

# All that may run in ATen during a step. No pointwise op and no reduction is among it.
LIBRARY = {"mm", "bmm", "addmm", "convolution"}
NO_ARITHMETIC = {"empty", "empty_strided", "detach", "as_strided", "view", "ones_like", "alias"}
NO_ARITHMETIC |= {"new_empty", "_has_compatible_shallow_copy_type"}  # from the version checks


def unexpected(calls):
    names = {name.removesuffix("_backward") for name in calls} - LIBRARY - NO_ARITHMETIC
    return {name for name in names if not name.startswith("_scaled_dot_product")}


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_eager_and_come_from_our_kernels(name):
    task = MODELS[name](DEVICE, is_toy=True, dropout=0.0)
    reference, model = copy.deepcopy(task.model), compiled(task.model)
    task.loss(model, task.batch()).backward()  # compiles
    task.model.zero_grad()

    batch = task.batch()
    with aten_calls() as calls:
        actual = model(**batch)
        actual["loss"].backward()
    expected = reference(**batch)
    expected["loss"].backward()

    for key in ("loss", "logits"):
        torch.testing.assert_close(actual[key], expected[key], rtol=1e-4, atol=1e-5)
    gradients = ({n: p.grad for n, p in m.named_parameters()} for m in (task.model, reference))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    assert calls["mm"] and not unexpected(calls)


def test_training_in_bfloat16_with_dropout_lowers_the_loss():
    task = MODELS["gpt2"](DEVICE, is_toy=True)
    model, batch, losses = compiled(task.model.bfloat16()), task.batch(), []
    optimizer = torch.optim.AdamW(task.model.parameters(), lr=1e-2)
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(task.loss(model, batch))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_distilgpt2_generates_eagers_tokens():
    try:
        hf_hub_download("distilbert/distilgpt2", "config.json", etag_timeout=5)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    example = Path(__file__).parents[2] / "examples/distilgpt2.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert re.search(r"eager's tokens. fuser compiled [1-9]", result.stdout), result.stderr
