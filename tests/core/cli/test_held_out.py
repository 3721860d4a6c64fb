"""The KL in the row that `qplug quantize` prints for a language model."""

import pytest
import torch
import transformers
from command_line import values
from pretrained_folders import character_tokenizer
from quantize_command import (
    quantize,
    said,
    text_model,
)

import qplug
from qplug.inputs.text import PASSAGE


def test_the_kl_is_that_of_the_saved_model_on_the_built_in_text(project):
    text_model("llama")(project.folder / "source")
    row = quantize(project, "--backend int3:method=nearest")
    tokens = torch.tensor(character_tokenizer()(PASSAGE, add_special_tokens=False).input_ids[:192]).view(
        3, 64
    )
    models = (
        transformers.AutoModelForCausalLM.from_pretrained(project.folder / "source"),
        qplug.load(project.folder / "out"),
    )
    with torch.no_grad():
        original, ours = (torch.distributions.Categorical(logits=model(tokens).logits) for model in models)
    expected = float(torch.distributions.kl_divergence(original, ours).mean())
    assert expected > 0.01
    assert values(row)["kl"] == pytest.approx(expected, rel=1e-3)
    assert said(row, "3 x 64 held-out tokens (built-in text)")
