import functools

import pytest
import torch
from command_line import Project
from diffusion_models import tiny
from pretrained_folders import build, output_of, saved

import qplug
from qplug_models import diffusion_shapes, vit

SIZE = {"height": 32, "width": 64, "seq_len": 8, "batch": 2}


@pytest.mark.parametrize(
    ("kind", "changes", "shape"),
    [
        ("FluxTransformer2DModel", {}, (2, 8, 16)),
        ("FluxTransformer2DModel", {"guidance_embeds": True}, (2, 8, 16)),
        ("FluxControlNetModel", {"num_mode": 3}, (2, 8, 32)),
        ("FluxControlNetModel", {"conditioning_embedding_channels": 4, "patch_size": 2}, (2, 8, 32)),
        ("SD3Transformer2DModel", {}, (2, 4, 4, 8)),
        ("SD3ControlNetModel", {"extra_conditioning_channels": 1}, (2, 8, 32)),
        ("SD3ControlNetModel", {"use_pos_embed": False, "joint_attention_dim": None}, (2, 8, 32)),
        ("WanTransformer3DModel", {}, (2, 16, 5, 4, 8)),
        ("WanTransformer3DModel", {"in_channels": 48, "out_channels": 48}, (2, 48, 5, 2, 4)),
        (
            "WanTransformer3DModel",
            {"in_channels": 36, "image_dim": 8, "added_kv_proj_dim": 32},
            (2, 16, 5, 4, 8),
        ),
        ("ControlNetModel", {"conditioning_embedding_out_channels": (4, 4, 4, 4)}, (2, 8, 4, 8)),
    ],
)
def test_a_folder_without_its_pipeline(tmp_path, kind, changes, shape):
    workload = build(saved(tmp_path, tiny(kind, **changes)), dtype=torch.bfloat16, **SIZE)
    summary = qplug.quantize(workload.model, "dense", workload.calibration)
    assert summary.quantized and not any("never reached" in each for each in summary.warnings)
    output = output_of(workload)
    assert (output if isinstance(output, torch.Tensor) else output[0]).shape == shape
    assert (workload.details["height"], workload.details["width"]) == (32, 64)


def test_sizes_that_a_model_cannot_take(tmp_path):
    saved(tmp_path / "wan", tiny("WanTransformer3DModel"))
    for flags, message in [
        ({"height": 40}, "multiple of 16"),
        ({"frames": 8}, "1 more than a multiple of 4"),
    ]:
        with pytest.raises(qplug.UsageError, match=message):
            build(tmp_path / "wan", **flags)
    assert build(tmp_path / "wan", frames=9, **SIZE).kwargs["hidden_states"].shape[2] == 3
    assert {"components", "frames"} <= build("unet-small", frames=9, components="vae").unused_flags.keys()


def test_the_random_flux(monkeypatch):
    monkeypatch.setattr(
        diffusion_shapes, "FluxTransformer2DModel", functools.partial(tiny, "FluxTransformer2DModel")
    )
    workload = build("flux:layers=3", own_dtype=True)
    assert (workload.details["image_tokens"], workload.details["seq_len"]) == (4096, 512)
    assert (len(workload.model.transformer_blocks), len(workload.model.single_transformer_blocks)) == (1, 2)
    assert workload.random_weights and workload.model.dtype == torch.bfloat16
    first, again, other = (output_of(build("flux:layers=3", seed=seed, **SIZE)) for seed in (0, 0, 1))
    assert first.shape == (2, 8, 16) and torch.equal(first, again) and not torch.equal(first, other)


def test_the_random_wan_has_81_frames(monkeypatch):
    monkeypatch.setattr(
        diffusion_shapes, "WanTransformer3DModel", functools.partial(tiny, "WanTransformer3DModel")
    )
    workload = build("wan-14b:layers=3", **SIZE)
    assert len(workload.model.blocks) == 3 and workload.random_weights
    assert workload.details["frames"] == 81 and output_of(workload).shape[2] == 21
    assert build("wan-14b:layers=1", frames=5, **SIZE).details["frames"] == 5


def test_a_model_in_a_folder_called_flux_is_not_taken_for_the_random_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(diffusion_shapes, "flux_workload")
    saved(tmp_path / "flux", tiny("FluxTransformer2DModel"))
    assert not build("flux", **SIZE).random_weights


def test_the_random_vit(monkeypatch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    monkeypatch.setattr(vit, "_LARGE_SIZES", sizes)
    workload = build("vit-large:layers=1", own_dtype=True)
    output = output_of(workload)
    assert (output.shape, output.dtype, workload.random_weights) == ((64, 197, 8), torch.bfloat16, True)


def test_quantize_needs_no_inputs_for_a_model_that_qplug_has_none_for(tmp_path):
    project = Project(tmp_path)
    saved(tmp_path / "float", tiny("PixArtTransformer2DModel"))
    done = project.call("quantize --model float --backend dense --out out")
    assert done.returncode == 0 and "there is no calibration data" in done.stdout
    assert isinstance(qplug.load(tmp_path / "out").transformer_blocks[0].attn1.to_q, qplug.QuantizedLinear)
    done = project.call("run --model float --backends dense")
    assert done.returncode == 2 and "cannot make inputs" in done.stderr
    project.write("bare.py", "from torch import nn\ndef build(): return nn.Sequential(nn.Linear(64, 64))")
    assert project.call("quantize --model bare.py:build --backend dense --out own").returncode == 0
