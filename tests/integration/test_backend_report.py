"""`fuser.report`."""

import copy

import pytest
import torch
from support import DEVICE, randn
from support.backend import compiled, fresh_dynamo  # noqa: F401
from torch import nn
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaModel, Qwen3MoeConfig, Qwen3MoeForCausalLM

import fuser


def test_the_report():
    model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout()).to(DEVICE)
    x, state = randn(32, 8), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    report = fuser.report(model, x)
    forward, backward = report.graphs
    assert (forward.kind, backward.kind) == ("forward", "backward")
    assert any("aten.gelu" in region.ops and region.kernels for region in forward.regions)
    assert any(call.op == "aten.addmm" and call.reason for call in forward.left_to_aten)
    assert "aten.mm" in str(backward) and report.bytes_saved > 0
    assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_reports_count_bytes_and_never_run_out_of_recompiles():
    for length in range(100, 110):
        (graph,) = fuser.report(lambda x: x.sin().cos(), randn(length)).graphs
        assert (graph.kind, graph.bytes_saved) == ("inference", 2 * 4 * length)
    rows = torch.tensor([1, 5], device=DEVICE)
    (graph,) = fuser.report(lambda table: table[rows], randn(1000, 8)).graphs
    assert [(each.unfused_bytes, each.fused_bytes) for each in graph.regions] == [(144, 144)]
    with pytest.raises(TypeError, match="expected a module or a function"):
        fuser.report(randn(2))


def test_a_region_leads_to_its_kernels():
    (graph,) = fuser.report(lambda x: (x @ x).softmax(1), randn(64, 64)).graphs
    ((kernel,),) = (region.steps for region in graph.regions)
    assert "__global__" in kernel.source and "sched.loops" in kernel.schedule
    assert graph.explanation.kernels == [kernel]
    assert "aten.mm" in str(graph.explanation) and "aten.mm" in graph.explanation.html()


def test_a_copy_of_a_whole_tensor_is_counted():
    rows = torch.tensor([1], device=DEVICE)
    update = lambda x: x.masked_scatter(x > 0, x).scatter_reduce(0, rows, x[:1], "prod")  # noqa: E731
    (graph,) = fuser.report(update, randn(1000)).graphs
    assert graph.copied_bytes == 2 * 4000 and graph.bytes_saved < 0  # the second needs no clone


@pytest.mark.parametrize("has_break", [False, True])
def test_a_report_changes_no_tensor(has_break):
    weight, mean = nn.Parameter(randn(4)), randn(4)
    x, calls = randn(3, 4), []

    def step(x):
        with torch.no_grad():
            weight.mul_(2)
        x[1:].add_(weight.detach())
        if has_break:
            torch._dynamo.graph_break()
        calls.append(1)
        return nn.functional.batch_norm(x.mul_(3), mean, mean.exp(), training=True)

    before = [(each.detach().clone(), each._version) for each in (x, weight, mean)]
    assert len(fuser.report(step, x).graphs) == 1 + has_break
    assert_close([(each.detach(), each._version) for each in (x, weight, mean)], before)
    assert len(calls) == has_break


def test_a_report_keeps_what_was_compiled():
    def function(x):
        return x.sin() + 1

    run = compiled(function)
    run(x := randn(8))
    fuser.report(run, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(run(x), function(x))


@pytest.mark.parametrize("key_heads", [8, 2])
def test_a_learned_bias_is_previewed_on_meta_tensors(key_heads):
    with torch.device("meta"):
        shapes = (8, 8, 512, 64), (8, key_heads, 512, 64), (8, 512, 512)
        inputs = [torch.ones(shape).bfloat16().requires_grad_() for shape in shapes]

    def attend(q, k, bias):
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, bias, enable_gqa=True)

    forward, backward = fuser.report(attend, *inputs).graphs
    assert forward.regions and backward.regions
    assert not [call for call in forward.left_to_aten if "attention" in call.op]


def test_a_graph_that_only_makes_meta_tensors_is_previewed():
    (graph,) = fuser.report(lambda: torch.arange(4096, device="meta") + 1).graphs
    assert len(graph.explanation.kernels) == 1
    assert not graph.left_to_aten


def test_a_large_model_is_previewed_on_meta_tensors():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = LlamaModel(LlamaConfig(num_hidden_layers=2, **sizes)).bfloat16()
        tokens = torch.zeros(4, 2048, dtype=torch.long)
    forward, backward = fuser.report(model, tokens).graphs
    attention = "aten._scaled_dot_product_cudnn_attention"
    assert [call.count for call in forward.left_to_aten if call.op == attention] == [2]
    assert min(forward.bytes_saved, backward.bytes_saved) > 10**9
    assert all(region.kernels for region in (*forward.regions, *backward.regions))


def test_a_mixture_of_experts_leaves_only_products_and_attention_to_libraries():
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "moe_intermediate_size": 512}
    config = Qwen3MoeConfig(num_hidden_layers=1, num_experts=32, use_cache=False, **sizes)
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(config).bfloat16()
        tokens = torch.zeros(4, 1024, dtype=torch.long)
    forward, backward = fuser.report(lambda: model(tokens, labels=tokens).loss).graphs
    left = {call.op for call in (*forward.left_to_aten, *backward.left_to_aten)}
    assert {op for op in left if "attention" not in op} == {"aten.mm", "aten.empty_like"}
