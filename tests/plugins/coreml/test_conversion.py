import dataclasses
from pathlib import Path

import coremltools as ct
import pytest
import torch
from coreml_framework import export, figures, interpret, reload
from coreml_models import Applied, mixer_workload
from torch import nn
from torch.nn import functional

import qplug
from qplug_coreml.call import FlatArguments
from qplug_coreml.package import read_spec

TOKENS = {"input_ids": torch.arange(16).view(2, 8), "attention_mask": torch.ones(2, 8).long().tril(5)}


def conditional_unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(32,),
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=64,
    )
    return model, (torch.randn(2, 4, 4, 4), torch.tensor(500), torch.randn(2, 7, 64)), {}


def plain_unet():
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
    )
    return model, (torch.randn(1, 3, 4, 4), torch.tensor([10])), {}


def resized_vision_transformer():
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=64, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    return Dinov2Model(config), (torch.randn(1, 3, 28, 28),), {}


def text_encoder():
    from transformers import DistilBertConfig, DistilBertModel

    config = DistilBertConfig(
        vocab_size=50, dim=64, n_layers=1, n_heads=2, hidden_dim=64, initializer_range=0.1
    )
    return DistilBertModel(config), (), TOKENS


def tied_language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=64, n_layer=1, n_head=2, use_cache=False, initializer_range=0.1)
    return GPT2LMHeadModel(config), (), TOKENS


def run_package(row, workload):
    inputs = {name: tensor.numpy() for name, tensor in FlatArguments(workload).inputs.items()}
    return [torch.tensor(output) for output in interpret(row.path, inputs).values()]


def psnr(output, reference):
    return next(m.value for m in qplug.output_metrics(output, reference) if m.name == "psnr_db")


@pytest.mark.parametrize(
    "build", [conditional_unet, plain_unet, resized_vision_transformer, text_encoder, tied_language_model]
)
@pytest.mark.extended
def test_packages_compute_the_model_and_the_simulation_predicts_their_loss(build, tmp_path):
    model, args, kwargs = build()
    workload = qplug.Workload(model.eval(), args, kwargs)
    plain, palettized = export(workload, tmp_path), export(workload, tmp_path, nbits=4)
    reference = run_package(plain, workload)
    with torch.no_grad():
        assert psnr(reference, model(*args, **kwargs)) > 60
    assert palettized.skipped.keys() <= {"fewer than 2048 values"}
    assert figures(palettized)["psnr_db"] == pytest.approx(
        psnr(run_package(palettized, workload), reference), abs=0.1
    )


def test_a_run_converts_once(tmp_path, monkeypatch):
    export(mixer_workload(), tmp_path, nbits=8)
    monkeypatch.delattr(ct, "convert")
    assert export(mixer_workload(), tmp_path, nbits=3, group_size=8).quantized == 5


def test_a_conversion_that_was_cut_short_is_done_again(tmp_path):
    (tmp_path / "scratch" / "fp16.mlpackage" / "Data").mkdir(parents=True)
    assert export(mixer_workload(), tmp_path, nbits=4).quantized == 5


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x.lgamma().cummax(0).values, "no operation for aten.cummax.default, aten.lgamma"),
        (lambda _, x: functional.grid_sample(x, x, "bicubic", align_corners=True), "cannot run grid_sampler"),
        (lambda _, x: x if x.sum() > 0 else -x, "cannot be converted.*data-dependent"),
        (lambda _, x: None, "returns no tensor"),
    ],
)
def test_a_refusal_is_one_line_that_names_the_cause_and_is_remembered(
    function, message, tmp_path, monkeypatch
):
    workload = qplug.Workload(Applied(function), (torch.randn(1, 2, 2, 2),))
    with pytest.raises(qplug.QplugError, match=message) as refusal:
        export(workload, tmp_path)
    assert "\n" not in str(refusal.value)
    monkeypatch.delattr(torch.export, "export")
    with pytest.raises(qplug.QplugError, match=message):
        export(workload, tmp_path, nbits=4)


def test_nested_arguments_and_outputs_get_names_and_numbers_are_fixed(tmp_path):
    @dataclasses.dataclass
    class Output:
        scaled: torch.Tensor
        again: list

    def function(_, x, *, extra, scale):
        scaled = torch.where(extra["keep"], x * scale, extra["other"]) + extra["step"]
        return Output(scaled, [scaled, "text", extra["step"], torch.ones(3)])

    x = torch.arange(6.0).view(2, 3).T
    extra = {"keep": x > 2, "other": x, "step": torch.tensor(3)}
    workload = qplug.Workload(Applied(function), (x,), {"extra": extra, "scale": 2.0})
    row = export(workload, tmp_path)
    function_read = reload(row.path)
    assert list(function_read.inputs) == ["input_0", "extra_keep", "extra_other", "extra_step"]
    outputs = ["output_scaled", "output_again_2", "output_again_3"]
    assert [var.name for var in function_read.outputs] == outputs
    assert [output.name for output in read_spec(Path(row.path)).description.output] == outputs
    scaled, step, ones = run_package(row, workload)
    assert torch.equal(scaled, workload.model(x, **workload.kwargs).scaled)
    assert (step.tolist(), ones.tolist()) == ([3], [1, 1, 1])
    fixed, simulated = row.warnings
    assert "argument scale" in fixed
    assert "blind to FP16 rounding, overflow" in simulated


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_users_model_is_left_as_it_was(dtype, tmp_path):
    def function(self, x):
        self.calls += 1
        return self.layers(x) * self.calls

    layers = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16))
    layers[1].running_var.uniform_(1, 2)
    model = Applied(function, layers=layers, calls=nn.Buffer(torch.zeros(1))).to(dtype)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    row = export(qplug.Workload(model, (torch.randn(1, 16, 4, 4, dtype=dtype),)), tmp_path, nbits=2)
    assert row.quantized == 1
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
