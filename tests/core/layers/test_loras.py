"""diffusers' own LoRA loaders, on models that are already compressed."""

import copy
import io
import pickle
from collections import OrderedDict

import diffusers
import peft
import pytest
import torch

import qplug


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 4}
    return diffusers.FluxTransformer2DModel(
        **sizes, joint_attention_dim=32, pooled_projection_dim=16, axes_dims_rope=(4, 6, 6)
    ).eval()


def random_lora(model, targets):
    donor = copy.deepcopy(model)
    donor.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    return {name: 3 * tensor for name, tensor in peft.get_peft_model_state_dict(donor).items()}


def assert_same_effect(models, run, load):
    """`models` are a float one and a compressed one."""
    before = [run(model) for model in models]
    for model in models:
        load(model)
    wanted, found = (run(model) - earlier for model, earlier in zip(models, before, strict=True))
    assert (found - wanted).norm() < 0.25 * wanted.norm()


@pytest.mark.parametrize(("variant", "reloaded"), [("dense", False), ("fp8", False), ("dense", True)])
def test_two_flux_loras_load_one_after_the_other(tmp_path, variant, reloaded):
    original = flux()
    compressed = copy.deepcopy(original)
    qplug.quantize(compressed, variant)
    if reloaded:
        qplug.save(compressed, tmp_path / "model")
        compressed = qplug.load(tmp_path / "model")
    inputs = (torch.randn(1, 6, 64), torch.randn(1, 3, 32), torch.randn(1, 16), torch.ones(1))
    positions = {"img_ids": torch.randn(6, 3), "txt_ids": torch.zeros(3, 3)}

    def load(model, lora):
        pipeline = diffusers.FluxPipeline(None, None, None, None, None, None, transformer=model)
        pipeline.load_lora_weights({f"transformer.{name}": tensor for name, tensor in lora.items()})

    for lora in [random_lora(original, ["to_v", "proj_mlp"]) for _ in range(2)]:
        assert_same_effect(
            (original, compressed),
            lambda model: model(*inputs, **positions).sample,
            lambda model, lora=lora: load(model, lora),
        )


def test_the_state_dict_lists_and_saves_only_what_is_stored():
    model, name, file = flux(), "transformer_blocks.0.attn.to_q.weight", io.BytesIO()
    qplug.quantize(model, "dense")
    model = pickle.loads(pickle.dumps(model))
    state = model.state_dict()
    assert state[name].shape == (64, 64)
    assert name not in state
    for absent in ("nowhere.weight", "transformer_blocks.weight", "transformer_blocks.0.attn.to_q.other"):
        with pytest.raises(KeyError):
            state[absent]
    torch.save(state, file)
    file.seek(0)
    for plain in (torch.load(file, weights_only=True), copy.deepcopy(state), state.copy()):
        assert type(plain) is OrderedDict
        torch.testing.assert_close(plain, state, rtol=0, atol=0)
        model.load_state_dict(plain)


def test_a_lora_loads_on_convolutions():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "mid_block_type": None}
    original = diffusers.UNet2DConditionModel(block_out_channels=(32,), layers_per_block=1, **blocks).eval()
    compressed, lora = copy.deepcopy(original), random_lora(original, ["conv1", "conv_shortcut"])
    assert "up_blocks.0.resnets.0.conv1" in qplug.quantize(compressed, "dense").quantized
    sample = torch.randn(1, 4, 6, 6)
    assert_same_effect(
        (original, compressed),
        lambda model: model(sample, 10, None).sample,
        lambda model: model.load_lora_adapter(dict(lora), prefix=None),
    )
