import functools

import pytest
import torch
from command_line import Project
from diffusers.loaders import single_file_utils
from diffusion_models import stable_diffusion, tiny
from pretrained_folders import build, output_of, saved
from safetensors.torch import save_file

import qplug

SIZE = {"height": 32, "width": 64, "seq_len": 8, "batch": 2}
# From diffusers' names to those of Wan's own release.
WAN_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1.to_q": "self_attn.q",
    "attn2.to_k": "cross_attn.k",
    "0.scale_shift_table": "0.modulation",
    "scale_shift_table": "head.modulation",
    "norm2": "norm3",
}
LDM_UNET_NAMES = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "conv_in": "input_blocks.0.0",
    "down_blocks.0.resnets.0": "input_blocks.1.0",
    "down_blocks.0.attentions.0": "input_blocks.1.1",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
    **{f"up_blocks.0.resnets.{index}": f"output_blocks.{index}.0" for index in (0, 1)},
    **{f"up_blocks.0.attentions.{index}": f"output_blocks.{index}.1" for index in (0, 1)},
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
LDM_VAE_NAMES = {
    "_blocks.0.resnets": ".0.block",
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    **{f"to_{name}": name for name in "qkv"},
    "to_out.0": "proj_out",
    "conv_norm_out": "norm_out",
}


def renamed(model, names, prefix=""):
    return {
        prefix + functools.reduce(lambda name, pair: name.replace(*pair), names.items(), name): tensor
        for name, tensor in model.state_dict().items()
    }


def released_wan(folder, dtype):
    """Writes a file with the release's names, as ComfyUI keeps it, and its configuration apart."""
    model = tiny("WanTransformer3DModel").to(dtype)
    model.save_config(folder / "config")
    save_file(renamed(model, WAN_NAMES), folder / "wan.safetensors")
    return model


@pytest.mark.parametrize(
    ("stored", "loaded"), [(torch.half, torch.half), (torch.float8_e4m3fn, torch.bfloat16)]
)
def test_a_single_file_with_a_named_configuration(tmp_path, stored, loaded):
    model = released_wan(tmp_path, stored)
    workload = build(f"{tmp_path}/wan.safetensors:config={tmp_path}/config", own_dtype=True, **SIZE)
    # Newer diffusers keeps Wan's norms in FP32.
    actual, expected = workload.model.state_dict(), model.to(loaded).state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)
    assert {each.dtype for name, each in actual.items() if ".ffn." in name or ".to_" in name} == {loaded}
    assert output_of(workload).shape == (2, 16, 5, 4, 8)


def test_diffusers_names_the_configuration_of_a_single_file(tmp_path, monkeypatch):
    model = released_wan(tmp_path, torch.float32)
    repository = {"pretrained_model_name_or_path": str(tmp_path / "repository")}
    monkeypatch.setitem(single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS, "wan-i2v-14B", repository)
    with pytest.raises(qplug.UsageError, match=r"needs a configuration, .*:config=REF"):
        build(tmp_path / "wan.safetensors")
    model.save_config(tmp_path / "repository" / "transformer")
    index = '{"_class_name": "WanPipeline", "transformer": ["diffusers", "WanTransformer3DModel"]}'
    (tmp_path / "repository" / "model_index.json").write_text(index)
    done = Project(tmp_path).call("quantize --model wan.safetensors --backend fp8 --out out")
    assert done.returncode == 0, done.stderr
    assert torch.equal(qplug.load(tmp_path / "out").scale_shift_table, model.scale_shift_table)


def test_a_file_beside_its_configuration(tmp_path):
    model = tiny("FluxTransformer2DModel")
    workload = build(saved(tmp_path, model) / "diffusion_pytorch_model.safetensors", **SIZE)
    assert torch.equal(workload.model.proj_out.weight, model.proj_out.weight)


def test_a_file_with_a_text_encoder_is_a_pipeline(tmp_path):
    pipeline = stable_diffusion()
    for file in saved(tmp_path / "config", pipeline).rglob("*.safetensors"):
        file.unlink()
    weights = renamed(pipeline.unet, LDM_UNET_NAMES, "model.diffusion_model.")
    weights |= renamed(pipeline.vae, LDM_VAE_NAMES, "first_stage_model.")
    ref = f"{tmp_path}/whole.safetensors:config={tmp_path}/config"

    save_file(weights | {"cond_stage_model.other": torch.ones(1)}, tmp_path / "whole.safetensors")
    alone = build(ref)
    assert alone.companions == {} and "only the unet" in alone.warnings[0]

    weights |= renamed(pipeline.text_encoder, {"text_model.": ""}, "cond_stage_model.transformer.text_model.")
    save_file(weights, tmp_path / "again.safetensors")
    workload = build(ref.replace("whole", "again"))
    assert workload.model is workload.companions["pipeline"].unet
    for name in ("unet", "vae", "text_encoder"):
        ours, theirs = (
            getattr(each, name).state_dict() for each in (workload.companions["pipeline"], pipeline)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_files_that_are_no_model_get_one_line(tmp_path):
    save_file({"lora_up.weight": torch.ones(2)}, tmp_path / "lora.safetensors")
    save_file({"img_in.scale_weight": torch.ones(1)}, tmp_path / "scaled.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(b"\x01")
    tiny("FluxTransformer2DModel").save_config(tmp_path / "flux")
    tiny("WanTransformer3DModel").save_config(tmp_path / "wan")
    for ref, message in [
        ("absent.safetensors", "there is no file"),
        ("lora.safetensors", "does not recognize"),
        ("lora.safetensors:size=2", "takes only its configuration"),
        (f"lora.safetensors:config={tmp_path}/flux", "lacks tensors"),
        (f"lora.safetensors:config={tmp_path}/wan", "lacks tensors"),
        ("scaled.safetensors", "scaled weights, which qplug reads only for Flux"),
        ("cut.safetensors", "cannot load"),
    ]:
        with pytest.raises(qplug.UsageError, match=message) as caught:
            build(f"{tmp_path}/{ref}")
        assert "\n" not in str(caught.value)
