"""Whole models with random weights. The vision models need the package timm."""

import torch
import torch.nn.functional as F

from programs.common import (
    DEVICE,
    Case,
    program,
    randint,
    randn32,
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


def language_model(compiler, name, shape, autocast=False, is_padded=False, **config):
    """With padding, the sequences fill from half of their rows to all of them."""
    import transformers  # it takes seconds to import, and few programs need it

    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**config))
    ids = randint(model.config.vocab_size, *shape)
    inputs = {"input_ids": ids, "labels": ids}
    if is_padded:
        batch, length = shape
        lengths = torch.linspace(length / 2, length, batch, device=DEVICE)
        inputs["attention_mask"] = (torch.arange(length, device=DEVICE) < lengths[:, None]).long()
    model = model if autocast else model.bfloat16()
    return training_step(compiler, model, lambda run: run(**inputs).loss, autocast)


def vision_model(compiler, name, batch):
    import timm

    model = timm.create_model(name).to(memory_format=torch.channels_last)
    images = randn32(batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    labels = randint(1000, batch)
    return training_step(
        compiler, model, lambda run: F.cross_entropy(run(images), labels), autocast=True
    )


@program(full=(4, 1024, 6), tiny=(1, 4, 1))
def qwen3(compiler, batch, length, layers, **options):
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
        **options,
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
def bert(compiler, batch, length, layers, **options):
    return language_model(
        compiler,
        "BertForMaskedLM",
        (batch, length),
        autocast=True,
        num_hidden_layers=layers,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        **options,
    )


@program(full=(64,))
def vit(compiler, batch):
    return vision_model(compiler, "vit_small_patch16_224", batch)


@program(full=(64,))
def resnet50(compiler, batch):
    return vision_model(compiler, "resnet50", batch)


@program(full=(4, 1024, 6))
def qwen3_padded(compiler, *sizes):
    return qwen3(compiler, *sizes, is_padded=True)


@program(full=(16, 512, 6))
def bert_padded(compiler, *sizes):
    return bert(compiler, *sizes, is_padded=True)
