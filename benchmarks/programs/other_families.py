"""Training steps of models that are no plain transformer or ResNet, with random weights."""

import torch.nn.functional as F
from torch import nn

from programs.common import program, randn32
from programs.whole_models import language_model, training_step, vision_model


class DiffusionBlock(nn.Module):
    """A transformer block whose norms and residuals are modulated by a vector for each image."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(up, nn.GELU("tanh"), down)

    def attention(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x, condition):
        halves = self.modulation(condition)[:, None].chunk(2, -1)
        for branch, half in zip((self.attention, self.mlp), halves):
            shift, scale, gate = half.chunk(3, -1)
            x = x + gate * branch(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        return x


class DiffusionTransformer(nn.Module):
    def __init__(self, layers, width, heads, patch):
        super().__init__()
        self.embed, self.predict = nn.Linear(patch, width), nn.Linear(width, patch)
        self.blocks = nn.ModuleList(DiffusionBlock(width, heads) for _ in range(layers))

    def forward(self, patches, condition):
        x = self.embed(patches)
        for block in self.blocks:
            x = block(x, condition)
        return self.predict(F.layer_norm(x, x.shape[-1:]))


@program(full=(32, 256, 6), tiny=(2, 4, 1))
def dit(compiler, batch, tokens, layers):
    """Shaped like DiT-L/2."""
    model = DiffusionTransformer(layers, width=1024, heads=16, patch=16)
    patches, noise = randn32(2, batch, tokens, 16)
    condition = randn32(batch, 1024)
    return training_step(
        compiler, model, lambda run: F.mse_loss(run(patches, condition), noise), autocast=True
    )


@program(full=(2, 1024, 3), tiny=(1, 4, 1))
def mamba2(compiler, batch, length, layers):
    """A state-space model, in transformers' plain torch."""
    return language_model(
        compiler,
        "Mamba2ForCausalLM",
        (batch, length),
        hidden_size=768,
        num_heads=24,
        n_groups=1,
        state_size=64,
        chunk_size=64,
        num_hidden_layers=layers,
        vocab_size=32000,
        use_cache=False,
    )


@program(full=(64,))
def convnext(compiler, batch):
    return vision_model(compiler, "convnext_tiny", batch)
