"""Whole models with random weights. The vision models need the package timm."""

import functools

import torch
import torch.nn.functional as F

from programs.common import (
    DEVICE,
    Case,
    program,
    randint,
    randn,
    randn32,
    rms_norm,
    rope,
    swiglu_block,
    swiglu_weights,
    weight,
)


def training_step(compiler, model, loss_of, autocast):
    compiled = compiler(model.to(DEVICE))
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]

    def step():
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = loss_of(compiled)
        loss.backward()
        return [loss, matrices[-1].grad, matrices[len(matrices) // 2].grad]

    return Case(step)


def language_model(compiler, name, shape, autocast=False, **config):
    import transformers  # it takes seconds to import, and few programs need it

    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**config))
    ids = randint(model.config.vocab_size, *shape)
    model = model if autocast else model.bfloat16()
    return training_step(compiler, model, lambda run: run(input_ids=ids, labels=ids).loss, autocast)


def vision_model(compiler, name, batch):
    import timm

    model = timm.create_model(name).to(memory_format=torch.channels_last)
    images = randn32(batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    labels = randint(1000, batch)
    return training_step(
        compiler, model, lambda run: F.cross_entropy(run(images), labels), autocast=True
    )


@program(full=(4, 1024, 6), tiny=(1, 4, 1))
def qwen3(compiler, batch, length, layers):
    return language_model(
        compiler,
        "Qwen3ForCausalLM",
        (batch, length),
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        vocab_size=32000,
        use_cache=False,
    )


@program(full=(4, 1024, 3), tiny=(1, 4, 1))
def qwen3_moe(compiler, batch, length, layers):
    return language_model(
        compiler,
        "Qwen3MoeForCausalLM",
        (batch, length),
        hidden_size=1024,
        moe_intermediate_size=512,
        num_experts=32,
        num_experts_per_tok=4,
        num_hidden_layers=layers,
        num_attention_heads=16,
        vocab_size=32000,
        use_cache=False,
    )


@program(full=(16, 512, 6), tiny=(1, 4, 1))
def bert(compiler, batch, length, layers):
    return language_model(
        compiler,
        "BertForMaskedLM",
        (batch, length),
        autocast=True,
        num_hidden_layers=layers,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )


@program(full=(64,))
def vit(compiler, batch):
    return vision_model(compiler, "vit_small_patch16_224", batch)


@program(full=(64,))
def resnet50(compiler, batch):
    return vision_model(compiler, "resnet50", batch)


@program(full=(16, 2048, 8192, 128256, 2048), tiny=(1, 64, 64, 64, 8))
def decode_1b(compiler, layers, width, hidden, vocabulary, length):
    """One token of a model shaped like Llama 3.2 1B, with a static cache, as a CUDA graph."""
    heads, kv_heads = 32, 8
    head, qkv_heads = width // heads, [heads, kv_heads, kv_heads]

    def draw_block():
        attention = randn(width), weight(sum(qkv_heads) * head, width), weight(width, width)
        mlp = swiglu_weights(width, hidden)
        caches = randn(1, kv_heads, length, head), randn(1, kv_heads, length, head)
        return attention, mlp, caches

    blocks = [draw_block() for _ in range(layers)]
    table, final_gain = weight(vocabulary, width), randn(width)
    cos, sin = randn(length, head), randn(length, head)

    @compiler
    def next_logits(ids, position):
        x = F.embedding(ids, table)
        mask = torch.arange(length, device=DEVICE)[None] <= position
        for (gain, w_qkv, w_out), mlp, (keys, values) in blocks:
            qkv = F.linear(rms_norm(x, gain), w_qkv).view(1, 1, -1, head).transpose(1, 2)
            q, k, v = qkv.split(qkv_heads, 1)
            keys[:, :, position] = rope(k, cos[position], sin[position])
            values[:, :, position] = v
            q = rope(q, cos[position], sin[position])
            attended = F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
            x = x + F.linear(attended.transpose(1, 2).reshape(1, 1, width), w_out)
            x = swiglu_block(x, *mlp)
        return F.linear(rms_norm(x, final_gain), table)

    inputs = randint(vocabulary, 1, 1), torch.tensor([length - 2], device=DEVICE)
    block_bytes = sum(tensor.nbytes for block in blocks for part in block for tensor in part)
    return Case(_replayed(lambda: [next_logits(*inputs)]), floor_bytes=table.nbytes + block_bytes)


def _replayed(step):
    """On a GPU, the first call captures `step` in a CUDA graph, and each call replays it."""
    if DEVICE == "cpu":
        return step

    @functools.cache
    def captured():
        for _ in range(2):
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, step()

    def replay():
        graph, results = captured()
        graph.replay()
        return results

    return replay
