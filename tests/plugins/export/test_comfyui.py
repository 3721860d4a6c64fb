import json
import warnings

import diffusers
import diffusion_models
import pytest
import torch
from comfyui_files import (
    FIRST_AND_LAST_FRAME,
    MODELS,
    compressed,
    decoded_file,
    denoiser,
    export,
    output,
    read_by_diffusers,
    weights_of,
)
from command_line import Project
from pretrained_folders import saved, tiny_transformer
from safetensors import safe_open
from safetensors.torch import load_file

import qplug

ALL = "dense:protect=false"
needs_reader = pytest.mark.skipif(
    not getattr(diffusers.utils, "is_comfy_kitchen_available", bool)(),
    reason="needs diffusers 0.44 and comfy-kitchen, as make test-latest has them",
)


def markers(path):
    tensors = load_file(path).items()
    return {name[:-12]: json.loads(bytes(each)) for name, each in tensors if name.endswith(".comfy_quant")}


def error_of(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def call(folder, line):
    done = Project(folder).call(line)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(
    ("name", "variant"),
    [*((name, ALL) for name in MODELS), ("flux-dev", "nvfp4:protect=false"), ("wan", "dense:rotate=false")],
)
def test_diffusers_converters_and_qplug_find_the_weights(name, variant, tmp_path, monkeypatch):
    model = compressed(denoiser(name), variant)
    file = export(model, tmp_path / "model.safetensors")
    assert len(markers(file)) >= 12
    tensors = decoded_file(file)
    assert (tensors.pop("__index_timestep_zero__", None) is not None) == (name == "qwen-image-edit")
    numbers = sum(map(torch.numel, tensors.values()))
    theirs = read_by_diffusers(tensors, model, tmp_path, monkeypatch).state_dict()
    torch.testing.assert_close(theirs, weights_of(model), rtol=0, atol=1e-6)
    assert numbers == sum(map(torch.numel, theirs.values()))

    read = qplug.load(file)
    torch.testing.assert_close(read.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(output(read), output(model))


@needs_reader
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *((name, "dense") for name in MODELS),
        ("flux-dev", ALL),
        ("flux2-klein", "nvfp4"),
        ("z-image", "nvfp4"),
    ],
)
def test_diffusers_reader_gives_qplugs_outputs(name, variant, tmp_path, monkeypatch):
    model = denoiser(name)
    original, ours = output(model), output(compressed(model, variant))
    file = str(export(model, tmp_path / "model.safetensors"))
    settings = diffusers.ComfyQuantizationConfig(torch.float16)
    half = read_by_diffusers(file, model, tmp_path, monkeypatch, quantization_config=settings)
    assert sum(type(module).__name__ == "ComfyLinear" for module in half.modules()) >= 12
    assert error_of(output(half, torch.float16), ours) < 0.02
    # In 16 bits many inputs round to the next code. The reader runs in FP32 too, if it is not asked first.
    settings.compute_dtype = torch.float32
    wide = read_by_diffusers(file, model, tmp_path, monkeypatch, quantization_config=settings)
    assert error_of(output(wide), ours) < error_of(ours, original) / 4


@needs_reader
@pytest.mark.slow
def test_diffusers_reader_takes_flux_at_its_true_width(tmp_path):
    model = denoiser("flux-dev", num_layers=1, num_single_layers=1, num_attention_heads=24)
    ours = output(compressed(model, "dense"))
    model.save_config(tmp_path)
    read = diffusers.FluxTransformer2DModel.from_single_file(
        str(export(model, tmp_path / "model.safetensors")),
        config=str(tmp_path),
        quantization_config=diffusers.ComfyQuantizationConfig(torch.float16),
    )
    assert error_of(output(read, torch.float16), ours) < 0.01


def test_the_tensors_are_as_comfyui_declares_them(tmp_path):
    model = denoiser("flux-dev").bfloat16()
    model.single_transformer_blocks[0].attn.to_k.weight[3] = 0
    file = export(compressed(model, "dense"), tmp_path / "out")
    tensors, layer = load_file(file), "single_blocks.0.linear1"
    assert file.name == "FluxTransformer2DModel-int8.safetensors"
    assert markers(file)[layer] == {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}
    codes, scales = tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"]
    assert (codes.dtype, codes.shape) == (torch.int8, (7 * 128, 128))
    assert (scales.dtype, scales.shape) == (torch.float32, (7 * 128, 1))
    assert (scales > 0).all() and not codes[128 + 3].any()
    assert tensors["double_blocks.1.txt_attn.norm.key_norm.scale"].dtype == torch.bfloat16
    size = int.from_bytes(file.read_bytes()[:8], "little")
    header = json.loads(file.read_bytes()[8 : 8 + size])
    assert all(
        (size + header[name]["data_offsets"][0]) % each.itemsize == 0 for name, each in tensors.items()
    )
    assert "config" not in header["__metadata__"] and "ComfyUI" in header["__metadata__"]["qplug.model_card"]


def test_wan_from_a_first_and_a_last_frame(tmp_path):
    """diffusers' converter does not know these positions."""
    model = compressed(denoiser("wan-image", **FIRST_AND_LAST_FRAME), "dense")
    file = export(model, tmp_path / "model.safetensors")
    assert torch.equal(load_file(file)["img_emb.emb_pos"], model.condition_embedder.image_embedder.pos_embed)
    assert torch.equal(output(qplug.load(file)), output(model))


def test_a_configuration_that_comfyui_would_mistake_gets_a_warning(tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        qplug.export(compressed(denoiser("flux-dev"), "dense"), tmp_path / "usual", "comfyui")
    model = compressed(denoiser("flux-dev", axes_dims_rope=(32, 48, 48)), "dense")
    with pytest.warns(UserWarning, match=r"assumes axes_dims_rope=\[16, 56, 56\]$"):
        file = qplug.export(model, tmp_path / "odd", "comfyui")
    assert torch.equal(output(qplug.load(file)), output(model))


@pytest.mark.parametrize(
    ("variants", "reason"),
    [
        (
            ["dense:exclude=*.to_k"],
            r"joins '\S+to_q' and '\S+to_k' into '\S+img_attn.qkv', but the latter is float",
        ),
        (
            ["dense:include=*.proj_mlp:rotate=false", "dense"],
            r"proj_mlp' into '\S+linear1', but the latter is stored",
        ),
        (["int4"], "4-bit codes in groups of 128.*quantize as dense:smooth=false or nvfp4"),
        (["fp8"], "each row has its own scale"),
        (["sparse"], "2:4 sparse"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_and_leaves_nothing(variants, reason, tmp_path):
    model = denoiser("flux-schnell")
    for variant in variants:
        compressed(model, variant)
    with pytest.raises(qplug.FormatError, match=reason):
        export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_smoothed_and_padded_layers_are_refused_with_a_variant_that_works(tmp_path):
    model = denoiser("wan")
    call = {"hidden_states": torch.randn(1, 16, 1, 16, 16), "timestep": torch.tensor([9])}
    qplug.quantize(model, "dense", calibration=[call | {"encoder_hidden_states": torch.randn(1, 4, 64)}])
    with pytest.raises(qplug.FormatError, match=r"is smoothed.* as dense:smooth=false$"):
        export(model, tmp_path / "out")
    with pytest.raises(qplug.FormatError, match=r"do not divide 96 inputs.* as (dense\S+)$") as refusal:
        export(compressed(denoiser("wan", ffn_dim=96), "dense"), tmp_path / "out")
    assert export(
        compressed(denoiser("wan", ffn_dim=96), str(refusal.value).split()[-1]), tmp_path / "out"
    ).is_file()


def test_no_tensor_is_lost(tmp_path):
    fused, added, cut = (denoiser("flux-schnell") for _ in range(3))
    fused.fuse_qkv_projections()
    added.transformer_blocks[0].offset = torch.ones(3)
    del cut.single_transformer_blocks[1]
    for model, reason in [
        (fused, "no place for '.*to_qkv"),
        (added, "no place for 'transformer_blocks.0.offset'"),
        (cut, "asks for 'single_transformer_blocks.1"),
        (
            tiny_transformer("llama"),
            "of Flux, FLUX.2, Qwen-Image, Z-Image and Wan, and LlamaForCausalLM is none",
        ),
    ]:
        with pytest.raises(qplug.UsageError, match=reason):
            export(compressed(model, "dense"), tmp_path / "out")


def test_the_command_fits_the_variant_and_names_the_pipeline(tmp_path):
    pipeline = diffusion_models.flux()
    (saved(tmp_path / "tiny-flux", pipeline) / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    status, said = call(tmp_path, "quantize --model tiny-flux --backend int8 --export comfyui --out out")
    assert status == 0, said
    assert "comfyui needs dense:smooth=false:rotate=false in place of" in said
    assert "it assumes attention_head_dim=128" in said
    assert "apache-2.0" in (tmp_path / "out" / "README.md").read_text()
    file = tmp_path / "out" / "tiny-flux-int8.safetensors"
    assert str(tmp_path) not in str(safe_open(file, "pt").metadata())
    wanted = compressed(pipeline.transformer, "dense:rotate=false").state_dict()
    torch.testing.assert_close(qplug.load(file).state_dict(), wanted, rtol=0, atol=0)


def test_the_command_says_that_the_file_has_no_8_bit_attention(tmp_path):
    saved(tmp_path / "flux", denoiser("flux-schnell"))
    line = "quantize --model flux --backend dense:attention=int8 --export comfyui --out out"
    status, said = call(tmp_path, line)
    assert status == 0, said
    assert "comfyui needs dense:attention=float:smooth=false in place of" in said


def test_the_command_writes_the_float_model(tmp_path, monkeypatch):
    model = denoiser("flux2-klein").bfloat16()
    saved(tmp_path / "klein", model)
    status, said = call(
        tmp_path, "quantize --model klein --backend float --export comfyui --out k.safetensors"
    )
    assert status == 0, said
    file = tmp_path / "k.safetensors"
    for read in (
        read_by_diffusers(str(file), model, tmp_path, monkeypatch, dtype=model.dtype),
        qplug.load(file),
    ):
        torch.testing.assert_close(read.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("variant", "advice"),
    [
        ("int8:exclude=*.to_k", "quantize as dense:exclude=*.to_k+"),
        ("fp8", "no scheme for fp8; quantize as dense:smooth=false or nvfp4"),
        ("fp8-weights", "no scheme for fp8-weights"),
        ("int3", "quantize as dense:smooth=false or nvfp4"),
    ],
)
def test_the_command_refuses_before_the_work(variant, advice, tmp_path, monkeypatch):
    saved(tmp_path / "flux", denoiser("flux-schnell"))
    project, line = Project(tmp_path), "quantize --model flux --export comfyui --out out --backend "
    with monkeypatch.context() as patch:
        patch.setattr("qplug.run.quantizing.compress", None)
        done = project.call(line + variant)
    said = " ".join(done.stderr.split())
    assert done.returncode == 2 and advice in said and not (tmp_path / "out").exists()
    assert project.call(line + said.split("quantize as ")[1].split()[0]).returncode == 0


def test_wan_with_two_transformers_gets_two_files(tmp_path):
    parts = diffusion_models.wan().components | {
        "transformer_2": diffusion_models.tiny("WanTransformer3DModel")
    }
    pipeline = diffusers.WanPipeline(**parts, boundary_ratio=0.5)
    saved(tmp_path / "wan", pipeline)
    project, line = Project(tmp_path), "quantize --model wan --backend int8 --export comfyui"
    one = project.call(f"{line} --out one")
    assert "left out the pipeline's transformer_2" in " ".join((one.stdout + one.stderr).split())
    assert [each.name for each in (tmp_path / "one").glob("*.safetensors")] == [
        "wan-high-noise-int8.safetensors"
    ]
    both = project.call(f"{line} --out both --components transformer,transformer_2")
    assert both.returncode == 0, both.stderr
    for stage, model in [("high", pipeline.transformer), ("low", pipeline.transformer_2)]:
        read = qplug.load(tmp_path / "both" / f"wan-{stage}-noise-int8.safetensors").state_dict()
        torch.testing.assert_close(read, compressed(model, "dense:rotate=false").state_dict(), rtol=0, atol=0)
    text = project.call(f"{line} --out text --components transformer,text_encoder")
    assert "leave text_encoder out of --components" in " ".join(text.stderr.split())


@pytest.mark.extended
def test_tune_keeps_joined_layers_alike_and_within_the_size(tmp_path):
    saved(tmp_path / "flux", denoiser("flux-schnell"))
    flags = "--export comfyui --max-size 2.2MB --height 32 --width 32 --seq-len 8 --out out"
    status, said = call(tmp_path, f"tune --model flux {flags}")
    assert status == 0, said
    (file,) = (tmp_path / "out").glob("*.safetensors")
    assert 2.0e6 < file.stat().st_size <= 2.2e6
    assert {each["format"] for each in markers(file).values()} == {"int8_tensorwise", "nvfp4"}
    assert error_of(output(qplug.load(file)), output(denoiser("flux-schnell"))) < 0.1
