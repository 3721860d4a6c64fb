"""Checks inside tiny transformers models and PEFT adapters. Nothing is downloaded."""

from __future__ import annotations

import copy
import importlib.util
from typing import Any

import torch
from torch import nn

from qplug.testing.harness import FEATURES, Declined, Harness, convolution, linear, require

_VOCABULARY = 64


def gpt2(harness: Harness) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": _VOCABULARY, "n_embd": 128, "n_inner": 256, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.06))
    tokens = torch.randint(1, _VOCABULARY, (8, 40)).to(harness.device)
    summary, twin = harness.quantize_with_twin(model, [tokens])
    require(len(summary.quantized) == 4, f"of GPT-2's four Conv1D layers it took {summary.quantized}")
    harness.expect_close(model(tokens).logits, twin(tokens).logits, "GPT-2")
    prompt = tokens[:1, :4]
    text = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, min_new_tokens=3, pad_token_id=0
    )
    require(text.shape == (1, 7), "generate() did not add three tokens")


def t5(harness: Harness) -> None:
    """Its feed-forward casts activations to the dtype of a layer's weight."""
    from transformers import T5Config, T5EncoderModel

    model = T5EncoderModel(T5Config(vocab_size=_VOCABULARY, d_model=128, d_ff=256, num_layers=1, num_heads=2))
    tokens = torch.randint(_VOCABULARY, (8, 40)).to(harness.device)
    _, twin = harness.quantize_with_twin(model, [tokens])
    harness.expect_close(model(tokens).last_hidden_state, twin(tokens).last_hidden_state, "T5")


def lora(harness: Harness) -> None:
    _need_peft()
    input = torch.randn(300, FEATURES).to(harness.device)
    # PEFT finds the device from the first parameter, and a compressed layer may have none.
    model = nn.Sequential(linear(), nn.PReLU(init=1.0))
    float_model = copy.deepcopy(model)
    _, twin = harness.quantize_with_twin(model, [input])
    plain = twin(input)
    expected = _with_adapter(twin)(input)
    require((expected - plain).norm() > plain.norm(), "the adapter is too weak to show anything")
    harness.expect_close(_with_adapter(model)(input), expected, "an adapter added after quantizing")

    model = _with_adapter(float_model)
    summary, twin = harness.quantize_with_twin(model, [input])
    require(len(summary.quantized) == 1, f"the adapter itself was compressed: {summary.quantized}")
    harness.expect_close(model(input), twin(input), "an adapter added before quantizing")


def lora_on_any_layer(harness: Harness) -> None:
    """PEFT builds a convolution's adapter from the class of the layer."""
    _need_peft()
    for case in harness.cases(linear(bias=False), convolution(), convolution(kernel_size=1, padding=0)):
        input = case.random(6)
        plain, plain_float = case.model(input), case.original(input)
        added = _with_adapter(case.model.append(nn.PReLU(init=1.0).to(harness.device)))(input) - plain
        expected = _with_adapter(case.original)(input) - plain_float
        harness.expect_close(added, expected, "what an adapter adds")


def _need_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise Declined("peft is not installed")


def _with_adapter(model: nn.Module) -> Any:
    import peft

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=4, target_modules=["0"]))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.copy_(0.25 * torch.randn(parameter.shape, generator=generator))
    return adapted.eval()


CHECKS = (gpt2, t5, lora, lora_on_any_layer)
