"""`from_pretrained(..., quantization_config=QplugConfig(variant))`."""

import copy
import gc

import pytest
import tiny_models
import torch
from fake_backends import PlainInt8, install_backend
from pretrained_folders import tiny_transformer
from torch import nn

import qplug
from qplug.hf import QplugConfig

MODELS = {
    **{kind: lambda kind=kind: tiny_transformer(kind) for kind in ("llama", "gpt2", "bert", "t5", "vit")},
    "unet": lambda: tiny_models.ddim_pipeline().unet,
}


@pytest.mark.parametrize("variant", ["int4", "dense:protect=false"])
@pytest.mark.parametrize("kind", MODELS)
def test_it_equals_loading_and_then_quantizing(tmp_path, kind, variant):
    model = MODELS[kind]()
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "float", max_shard_size="10KB")
    loaded = type(model).from_pretrained(tmp_path / "float", quantization_config=QplugConfig(variant))
    expected = qplug.quantize(model, variant)
    summary = loaded.hf_quantizer.summary
    assert (set(summary.quantized), summary.skipped) == (set(expected.quantized), expected.skipped)
    assert summary.coverage == expected.coverage
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    copy.deepcopy(loaded).save_pretrained(tmp_path / "saved")
    again = type(model).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "unet"])
def test_one_float_layer_is_held_at_a_time(tmp_path, monkeypatch, kind):
    def float_layers():
        return sum(type(each) is nn.Linear and not each.weight.is_meta for each in gc.get_objects())

    def quantize_layer(layer):
        held.append(float_layers())
        return PlainInt8(layer)

    held = []
    install_backend(monkeypatch, "plain", quantize_layer=quantize_layer)
    model = MODELS[kind]()
    model.save_pretrained(tmp_path)
    gc.collect()
    gc.freeze()
    try:
        config = QplugConfig("plain:layers=linear:protect=false")
        type(model).from_pretrained(tmp_path, quantization_config=config)
    finally:
        gc.unfreeze()
    # The layer in the model, and the backend's view of it.
    assert set(held) == {2}


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("int4:method=gptq", "needs calibration data"),
        ("itn4", "did you mean 'int4'"),
        (None, "needs a variant"),
    ],
)
def test_a_wrong_variant(tmp_path, variant, message):
    model = tiny_models.llama()
    model.save_pretrained(tmp_path)
    with pytest.raises(qplug.UsageError, match=message):
        type(model).from_pretrained(tmp_path, quantization_config=QplugConfig(variant))


def test_a_folder_with_an_adapter(tmp_path):
    peft, model = pytest.importorskip("peft"), tiny_models.llama()
    model.save_pretrained(tmp_path / "base")
    load, tokens = type(model).from_pretrained, torch.arange(8)[None]
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(load(tmp_path / "base"), lora).save_pretrained(tmp_path / "adapter")
    expected = load(tmp_path / "base", quantization_config=QplugConfig("fp8"))
    expected.load_adapter(str(tmp_path / "adapter"))
    loaded = load(tmp_path / "adapter", quantization_config=QplugConfig("fp8"))
    assert isinstance(loaded.model.layers[0].self_attn.q_proj.base_layer, qplug.QuantizedLinear)
    assert torch.equal(loaded(tokens).logits, expected(tokens).logits)


@pytest.mark.gpu
def test_the_gpu_never_holds_the_float_model(tmp_path):
    from language_models import language_model

    model = language_model("llama", dtype=torch.half, hidden_size=512, num_hidden_layers=24)
    model.save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loaded = type(model).from_pretrained(
        tmp_path, quantization_config=QplugConfig("fp8"), device_map="cuda", use_kernels=False
    )
    assert torch.cuda.max_memory_allocated() - before < 0.75 * model.get_memory_footprint()
    assert loaded(torch.arange(8, device="cuda")[None]).logits.isfinite().all()
