import pytest
import torch
from transformers import AutoModelForCausalLM

import qplug
from qplug_models.language_shapes import SHAPES, random_language_model
from qplug_models.transformer_hooks import LANGUAGE_MODELS, qplug_build_model

CPU = torch.device("cpu")
NARROW = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_attention_heads": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_key_value_heads": 1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # A layer then has the gain that it has at its real width.
    "initializer_range": 0.08,
}
ROUTERS = {
    "qwen3-30b-a3b": {"mlp.gate"},
    "qwen3.5-35b-a3b": {"mlp.gate", "mlp.shared_expert_gate"},
    "gpt-oss-20b": {"mlp.router"},
    "gemma4-26b-a4b": {"router.proj"},
}


def narrow(name, layers):
    config = SHAPES[name](layers)
    settings = config.to_dict()
    settings |= {key: value for key, value in NARROW.items() if key in settings}
    if settings.pop("per_layer_config", None):
        settings["num_global_key_value_heads"] = 1
    return type(config)(**settings)


def build(ref, seed=0):
    settings = qplug.Settings(seq_len=8, calibration_samples=3)
    return qplug_build_model(ref, CPU, torch.float32, seed, settings)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-8b", 8_030_261_248),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("qwen3.5-35b-a3b", 34_660_610_688),
        ("qwen3.5-27b", 26_895_998_464),
        ("gpt-oss-20b", 20_914_757_184),
        ("gemma4-31b", 30_697_345_280),
        ("gemma4-26b-a4b", 25_233_141_760),
    ],
)
def test_each_has_the_size_of_the_real_text_model(name, parameters):
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(SHAPES[name]()).num_parameters() == parameters


def test_every_shape_can_be_named():
    assert tuple(SHAPES) == LANGUAGE_MODELS


@pytest.mark.parametrize("name", SHAPES)
def test_each_is_seeded_and_takes_a_number_of_layers(name, monkeypatch):
    monkeypatch.setitem(SHAPES, name, {2: narrow(name, 2)}.get)
    first, again, other = (build(f"{name}:layers=2", seed) for seed in (0, 0, 1))
    assert first.random_weights and len(first.model.model.layers) == 2
    for mine, same in zip(first.model.parameters(), again.model.parameters(), strict=True):
        assert torch.equal(mine, same) and torch.equal(mine, mine.bfloat16().float())
    assert not torch.equal(first.model.lm_head.weight, other.model.lm_head.weight)
    batches = first.calibration().batches
    assert [batch["input_ids"].shape for batch in batches] == [(1, 8)] * 3
    assert first.model(**batches[0]).logits.isfinite().all()


@pytest.mark.extended
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3.5-35b-a3b", "gpt-oss-20b", "gemma4-26b-a4b"])
@torch.no_grad()
def test_the_last_router_spreads_one_text_over_the_experts(name):
    model = random_language_model(narrow(name, 24), CPU, torch.float32, seed=0)
    experts = [module for path, module in model.named_modules() if path.endswith(".experts")][-1]
    picks = []
    experts.register_forward_pre_hook(lambda _, args: picks.append(args[1]))
    model(torch.randint(2048, (1, 128)))
    last = picks[0][-32:]
    if_uniform = experts.num_experts * (1 - (1 - last.shape[1] / experts.num_experts) ** len(last))
    assert len(last.unique()) > 0.85 * if_uniform


@torch.no_grad()
def test_rounding_does_not_decide_what_gemma_4_attends_to():
    tokens = torch.randint(2048, (1, 32))
    exact, rounded = (
        random_language_model(narrow("gemma4-31b", 12), CPU, dtype, seed=0)(tokens).logits.float()
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert torch.cosine_similarity(exact, rounded, dim=-1).min() > 0.99


@pytest.mark.parametrize("option", ["", "layers=0", "layers=two", "width=2"])
def test_other_options_are_refused(option):
    with pytest.raises(qplug.UsageError, match="llama-8b:layers=2"):
        build(f"llama-8b:{option}")


@pytest.mark.extended
@pytest.mark.parametrize("name", list(SHAPES)[1:])
def test_routers_and_the_head_stay_float_and_all_other_layers_are_compressed(name):
    config = narrow(name, 2)
    if hasattr(config, "num_experts") and config.num_experts:
        config.num_experts = 8
    model = random_language_model(config, CPU, torch.float32, seed=0)
    batch = {"input_ids": torch.randint(2048, (1, 32)), "use_cache": False}
    summary = qplug.quantize(model, "int4", [batch])
    left = {
        path.split(".", 3)[-1]
        for path, module in model.named_modules()
        if any(each.ndim > 1 for each in module.parameters(recurse=False))
    }
    assert left - {"embed_tokens", "lm_head", "linear_attn.conv1d"} == ROUTERS.get(name, set())
    assert "lm_head" in left and not [each for each in summary.warnings if "calibration" in each]
    assert model(**batch).logits.isfinite().all()
