"""Models of transformers, diffusers, peft and torch still work after `quantize`."""

import copy
import pickle

import pytest
import tiny_models
import torch
from accelerate import cpu_offload
from tiny_models import relative_error
from torch import nn

import qplug

pytestmark = pytest.mark.filterwarnings("ignore:no layer was quantized")


@pytest.mark.parametrize("variant", ["dense", "bnb"])
@torch.no_grad()
def test_gpt2(variant):
    model, tokens = tiny_models.gpt2(), torch.randint(50, (2, 9))
    reference = model(tokens).logits
    summary = qplug.quantize(model, f"{variant}:protect=false")
    assert (len(summary.quantized), summary.skipped) == (8, {"lm_head": "tied weights"})
    assert model.lm_head.weight is model.transformer.wte.weight
    assert 0 < relative_error(model(tokens).logits, reference) < 0.03


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@torch.no_grad()
def test_lora_on_gpt2_from_a_saved_adapter(tmp_path, when, dora):
    import peft

    model, tokens = tiny_models.gpt2(), torch.randint(50, (2, 9))
    plain = model(tokens).logits
    config = peft.LoraConfig(target_modules=["c_attn", "c_proj"], init_lora_weights=False, use_dora=dora)
    trained = peft.get_peft_model(copy.deepcopy(model), config).eval()
    trained.save_pretrained(tmp_path)
    expected = trained(tokens).logits
    assert relative_error(expected, plain) > 0.3

    if when == "before":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    summary = qplug.quantize(model, "bnb:exclude=*c_fc")
    if when == "after":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert len(summary.quantized) == (0 if dora and when == "before" else 6)
    assert relative_error(model(tokens).logits, expected) < 0.03
    if summary.quantized:
        with pytest.raises(qplug.UsageError, match="before quantizing"):
            model.merge_and_unload()


@pytest.mark.parametrize("variant", ["dense", "bnb"])
def test_a_diffusers_pipeline_samples_also_with_offloading(variant):
    pipeline = tiny_models.ddim_pipeline()
    reference = tiny_models.sample(pipeline)
    with pytest.raises(qplug.UsageError, match=r"pass pipeline\.unet"):
        qplug.quantize(pipeline, variant)
    assert qplug.quantize(pipeline.unet, variant).quantized
    images = tiny_models.sample(pipeline)
    assert 0 < relative_error(images, reference) < 0.05
    cpu_offload(pipeline.unet, "cpu", offload_buffers=True)
    assert torch.equal(tiny_models.sample(pipeline), images)


@torch.no_grad()
def test_a_transformer_encoder_with_padding_runs_the_compressed_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    input, padding = torch.randn(2, 5, 32), torch.tensor([[0, 0, 0, 1, 1], [0] * 5]).bool()
    reference = model(input, src_key_padding_mask=padding)
    assert len(qplug.quantize(model, "dense:include=layers.1.*").quantized) == 2
    assert (
        0 < relative_error(model(input, src_key_padding_mask=padding)[~padding], reference[~padding]) < 0.02
    )


class ScaledEncoder(nn.TransformerEncoder):
    def forward(self, src, **masks):
        return super().forward(2 * src, **masks)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", [nn.TransformerEncoder, ScaledEncoder])
@pytest.mark.parametrize("call", ["packed", "float mask", "holes", "causal", "gradients", "unpadded"])
def test_a_padded_transformer_encoder_gives_what_it_gave(tmp_path, kind, call):
    def build():
        norm = nn.LayerNorm(64)
        nn.init.ones_(norm.bias)
        return kind(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 2, norm).eval()

    model, input = build(), torch.randn(2, 5, 64)
    padding = torch.tensor([[0, 1, 0, 1, 0] if call == "holes" else [0, 0, 0, 1, 1], [0] * 5]).bool()
    if call == "float mask":
        padding = torch.zeros(2, 5).masked_fill(padding, -torch.inf)
    masks = {"src_key_padding_mask": None if call == "unpadded" else padding}
    if call == "causal":
        masks["mask"] = torch.ones(5, 5).triu(1).bool()
    with torch.set_grad_enabled(call == "gradients"):
        reference = model(input, **masks)
        qplug.quantize(model, "dense")
        qplug.save(model, tmp_path)
        for each in (model, qplug.load(tmp_path, build()), pickle.loads(pickle.dumps(model))):
            assert 0 < relative_error(each(input, **masks), reference) < 0.01
