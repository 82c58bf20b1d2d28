"""One step of generating text, with random weights and a static cache."""

import functools

import torch
import torch.nn.functional as F

from programs.common import (
    DEVICE,
    Case,
    inference,
    program,
    randint,
    randn,
    rms_norm,
    rope,
    swiglu_block,
    swiglu_weights,
    weight,
)

HEADS, KV_HEADS = 32, 8


@program(full=(4, 28672, 8192, 128), tiny=(2, 16, 16, 8))
def int4_weights(compiler, m, n, k, group):
    def layer(x, packed, scales):
        levels = torch.stack([packed & 15, packed >> 4], -1).view(n, -1, group)
        return F.linear(x, ((levels.to(x.dtype) - 8) * scales[..., None]).flatten(1))

    packed = randint(256, n, k // 2).to(torch.uint8)
    return inference(compiler, layer, randn(m, k), packed, randn(n, k // group, scale=1e-2))


@program(full=(8, HEADS, KV_HEADS, 8192, 128), tiny=(1, 4, 2, 8, 8))
def decode_attention(compiler, batch, heads, kv_heads, length, width, filled=1.0):
    def attend(q, k, v, position):
        mask = torch.arange(length, device=q.device)[None] <= position
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    q = randn(batch, heads, 1, width)
    k, v = (randn(batch, kv_heads, length, width) for _ in range(2))
    position = torch.tensor([int(length * filled) - 2], device=DEVICE)
    return inference(compiler, attend, q, k, v, position, floor_bytes=int(2 * k.nbytes * filled))


@program(full=(8, HEADS, KV_HEADS, 8192, 128), tiny=(1, 4, 2, 40, 8))
def decode_attention_tenth(compiler, *sizes):
    return decode_attention(compiler, *sizes, filled=0.1)


@program(full=(1, 16, 2048, 8192, 128256, 2048), tiny=(1, 1, 64, 64, 64, 8))
def decode_1b(compiler, batch, layers, width, hidden, vocabulary, length):
    """One token of a model shaped like Llama 3.2 1B, as a CUDA graph."""
    head, qkv_heads = width // HEADS, [HEADS, KV_HEADS, KV_HEADS]

    def draw_block():
        attention = randn(width), weight(sum(qkv_heads) * head, width), weight(width, width)
        mlp = swiglu_weights(width, hidden)
        caches = randn(batch, KV_HEADS, length, head), randn(batch, KV_HEADS, length, head)
        return attention, mlp, caches

    blocks = [draw_block() for _ in range(layers)]
    table, final_gain = weight(vocabulary, width), randn(width)
    cos, sin = randn(length, head), randn(length, head)

    @compiler
    def next_logits(ids, position):
        x = F.embedding(ids, table)
        mask = torch.arange(length, device=DEVICE)[None] <= position
        for (gain, w_qkv, w_out), mlp, (keys, values) in blocks:
            qkv = F.linear(rms_norm(x, gain), w_qkv).view(batch, 1, -1, head).transpose(1, 2)
            q, k, v = qkv.split(qkv_heads, 1)
            keys[:, :, position] = rope(k, cos[position], sin[position])
            values[:, :, position] = v
            q = rope(q, cos[position], sin[position])
            attended = F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
            x = x + F.linear(attended.transpose(1, 2).reshape(batch, 1, width), w_out)
            x = swiglu_block(x, *mlp)
        return F.linear(rms_norm(x, final_gain), table)

    inputs = randint(vocabulary, batch, 1), torch.tensor([length - 2], device=DEVICE)
    block_bytes = sum(tensor.nbytes for block in blocks for part in block for tensor in part)
    return Case(_replayed(lambda: [next_logits(*inputs)]), floor_bytes=table.nbytes + block_bytes)


@program(full=(1, 8, 4096, 14336, 128256, 2048))
def decode_8b(compiler, *sizes):
    """Shaped like Llama 3 8B, with 8 of its 32 layers."""
    return decode_1b(compiler, *sizes)


@program(full=(16, 8, 4096, 14336, 128256, 2048), tiny=(2, 1, 64, 64, 64, 8))
def decode_8b_16(compiler, *sizes):
    return decode_1b(compiler, *sizes)


def transformers_step(compiler, family, length, **config):
    """The step that `generate` compiles, after a prompt that fills half of the cache. It is not
    captured here, so race it with the peers that have CUDA graphs."""
    import transformers  # it takes seconds to import, and few programs need it

    config = getattr(transformers, f"{family}Config")(tie_word_embeddings=True, **config)
    with torch.device(DEVICE):
        model = getattr(transformers, f"{family}ForCausalLM")(config).bfloat16().eval()
    cache = transformers.StaticCache(config, max_cache_len=length)
    prompt = randint(config.vocab_size, 1, length // 2)
    token, compiled = prompt[:, :1].clone(), compiler(model.__call__)
    with torch.no_grad():
        model(prompt, past_key_values=cache, logits_to_keep=1)

    @torch.no_grad()
    def step():
        return [compiled(token, past_key_values=cache).logits.clone()]

    cache_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    return Case(step, floor_bytes=sum(p.nbytes for p in model.parameters()) + cache_bytes // 2)


@program(full=(16, 2048))
def decode_llama(compiler, layers, length):
    """transformers' own model, with the sizes of Llama 3.2 1B."""
    return transformers_step(
        compiler,
        "Llama",
        length,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        vocab_size=128256,
    )


@program(full=(14, 2048))
def decode_qwen3(compiler, layers, length):
    """transformers' own model, with the sizes of Qwen3 1.7B and half of its layers."""
    return transformers_step(
        compiler,
        "Qwen3",
        length,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=KV_HEADS,
        vocab_size=151936,
    )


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
