import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import qplug
from qplug_models import llama
from qplug_models.transformer_hooks import qplug_build_model


def build(ref, seed=0):
    settings = qplug.Settings(seq_len=8, calibration_samples=3)
    return qplug_build_model(ref, torch.device("cpu"), torch.float32, seed, settings)


def test_it_has_the_size_of_llama_3_8b():
    with torch.device("meta"):
        assert (
            AutoModelForCausalLM.from_config(LlamaConfig(**llama.LLAMA_8B)).num_parameters() == 8_030_261_248
        )


def test_it_is_seeded_and_takes_a_number_of_layers(monkeypatch):
    monkeypatch.setattr(llama, "LLAMA_8B", llama.LLAMA_8B | {"hidden_size": 64, "intermediate_size": 32})
    first, again, other = (build("llama-8b:layers=2", seed) for seed in (0, 0, 1))
    assert first.random_weights and len(first.model.model.layers) == 2
    assert torch.equal(first.model.lm_head.weight, again.model.lm_head.weight)
    assert not torch.equal(first.model.lm_head.weight, other.model.lm_head.weight)
    assert [batch["input_ids"].shape for batch in first.calibration().batches] == [(1, 8)] * 3


@pytest.mark.parametrize("option", ["", "layers=0", "layers=two", "width=2"])
def test_other_options_are_refused(option):
    with pytest.raises(qplug.UsageError, match="llama-8b:layers=2"):
        build(f"llama-8b:{option}")
