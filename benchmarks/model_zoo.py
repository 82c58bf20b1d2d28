"""The models that are timed at full size, and tested at toy size. Their weights are random."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import transformers
from torch import nn

# Left unset, a model's first call sets it, and so Dynamo compiles the second call again.
_CLASSIFICATION = "single_label_classification"


@dataclass
class Task:
    model: nn.Module
    batch: Callable[[], dict[str, torch.Tensor]]
    """Draws the keyword arguments of one call."""

    def loss(self, model, batch):
        """`model` is this task's, compiled or not."""
        return model(**batch)["loss"]


def gpt2(device, is_toy=False, dropout=0.1):
    toy = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 16, "vocab_size": 101}
    config = transformers.GPT2Config(
        **(toy if is_toy else {}),
        problem_type=_CLASSIFICATION,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
        attn_pdrop=dropout,
        embd_pdrop=dropout,
        resid_pdrop=dropout,
    )
    model = _built(transformers.GPT2ForSequenceClassification, config, device, is_toy)
    shape = (2, 16) if is_toy else (4, 1024)
    return Task(model, lambda: _labelled_tokens(config, shape, device))


def llama(device, is_toy=False, dropout=0.0):
    config = transformers.LlamaConfig(
        num_hidden_layers=2 if is_toy else 4,
        hidden_size=32 if is_toy else 2048,
        intermediate_size=64 if is_toy else 8192,
        num_attention_heads=4 if is_toy else 32,
        num_key_value_heads=2 if is_toy else 8,
        vocab_size=101 if is_toy else 128_256,
        attention_dropout=dropout,
    )

    def batch():
        tokens = torch.randint(config.vocab_size, (2, 16) if is_toy else (4, 2048), device=device)
        return {"input_ids": tokens, "labels": tokens.clone()}

    return Task(_built(transformers.LlamaForCausalLM, config, device, is_toy), batch)


def bert(device, is_toy=False, dropout=0.1):
    toy = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 101}
    config = transformers.BertConfig(
        **(toy | {"num_attention_heads": 2} if is_toy else {}),
        problem_type=_CLASSIFICATION,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    rows, length = (2, 16) if is_toy else (16, 512)

    def batch():
        lengths = torch.randint(length // 2, length + 1, (rows, 1), device=device)
        mask = (torch.arange(length, device=device) < lengths).long()
        return _labelled_tokens(config, (rows, length), device) | {"attention_mask": mask}

    return Task(_built(transformers.BertForSequenceClassification, config, device, is_toy), batch)


def resnet(device, is_toy=False, dropout=0.0):
    """ResNet-18 as torchvision builds it, with group norm and 10 classes."""
    widths, depth, groups = ((8, 16), 1, 4) if is_toy else ((64, 128, 256, 512), 2, 32)
    with torch.device(device):
        model = ResNet(widths, depth, groups, classes=10)
    rows, side = (2, 16) if is_toy else (64, 32)
    return Task(
        model,
        lambda: {
            "images": torch.randn(rows, 3, side, side, device=device),
            "labels": torch.randint(10, (rows,), device=device),
        },
    )


MODELS = {"gpt2": gpt2, "llama": llama, "resnet": resnet, "bert": bert}


def _built(kind, config, device, is_toy):
    with torch.device(device):
        return kind._from_config(config, dtype=torch.float32 if is_toy else torch.bfloat16).train()


def _labelled_tokens(config, shape, device):
    return {
        "input_ids": torch.randint(1, config.vocab_size, shape, device=device),
        "labels": torch.randint(config.num_labels, shape[:1], device=device),
    }


def _conv_norm(inputs, outputs, size, stride, groups):
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return nn.Sequential(conv, nn.GroupNorm(groups, outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs, groups):
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first = _conv_norm(inputs, outputs, 3, stride, groups)
        self.second = _conv_norm(outputs, outputs, 3, 1, groups)
        self.skip = nn.Identity() if stride == 1 else _conv_norm(inputs, outputs, 1, stride, groups)

    def forward(self, x):
        y = self.second(self.first(x).relu_())
        y += self.skip(x)
        return y.relu_()


class ResNet(nn.Module):
    def __init__(self, widths, depth, groups, classes):
        super().__init__()
        sizes = [widths[0], *(width for width in widths for _ in range(depth))]
        self.layers = nn.Sequential(
            _conv_norm(3, widths[0], 7, 2, groups),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, stride=2, padding=1),
            *(Block(inputs, outputs, groups) for inputs, outputs in pairwise(sizes)),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(widths[-1], classes),
        )

    def forward(self, images, labels):
        logits = self.layers(images)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}
