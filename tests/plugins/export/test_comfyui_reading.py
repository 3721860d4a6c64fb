import copy
import json
import pickle
import warnings

import diffusers
import pytest
import torch
from comfyui_files import (
    FIRST_AND_LAST_FRAME,
    compressed,
    decoded_file,
    denoiser,
    export,
    marker,
    output,
    rotated,
    weights_of,
)
from command_line import Project
from pretrained_folders import build, output_of
from safetensors.torch import load_file, save_file

import qplug
from qplug.checkpoint.exporting import write_model
from qplug.layers.label import compressed_layers
from qplug.registry import FORMATS, load_plugin

PREFIX, QKV = "model.diffusion_model.", "double_blocks.0.img_attn.qkv"
SIZE = {"height": 32, "width": 32, "seq_len": 8}
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def float_tensors(model, folder):
    """The model in ComfyUI's names, which test_comfyui.py checks."""
    with warnings.catch_warnings(action="ignore"):
        return load_file(write_model(model, folder / "float", load_plugin(FORMATS, "comfyui"), {}))


def int8(size=None, **fields):
    def store(weight):
        weight = rotated(weight, size) if size else weight
        scale = weight.abs().amax(1, keepdim=True) / 127
        rotation = {"convrot": True, "convrot_groupsize": size} if size else {}
        scheme = marker(format="int8_tensorwise", **rotation, **fields)
        return {
            "weight": (weight / scale).round().to(torch.int8),
            "weight_scale": scale,
            "comfy_quant": scheme,
        }

    return store


def fp8(dtype=E4M3, **fields):
    def store(weight):
        scale = weight.abs().amax() / torch.finfo(dtype).max
        scheme = marker(format=str(dtype).removeprefix("torch."), **fields)
        return {"weight": (weight / scale).to(dtype), "weight_scale": scale, "comfy_quant": scheme}

    return store


def theirs(tensors, store):
    """Compress the blocks' layers as another tool would, with Q, K and V as one."""
    result = dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2 and ("blocks." in name or "layers." in name):
            result |= {
                name.removesuffix("weight") + role: each for role, each in store(weight.float()).items()
            }
    return result


def written(folder, tensors, prefix="", metadata=None, name="theirs"):
    save_file({prefix + key: each for key, each in tensors.items()}, folder / f"{name}.safetensors", metadata)
    return folder / f"{name}.safetensors"


def loaded(file, **options):
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        model = qplug.load(file, **options)
    return model, " ".join(str(each.message) for each in caught)


def backends(model):
    return {label.backend for _, _, label in compressed_layers(model)}


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """It is 256 wide, so that ComfyUI's usual rotation fits."""
    model = denoiser("flux-schnell", num_layers=1, num_single_layers=1, num_attention_heads=2)
    return float_tensors(model, tmp_path_factory.mktemp("flux"))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("flux-dev", {"in_channels": 384, "out_channels": 64}),
        ("flux2-klein", {}),
        ("qwen-image-edit", {}),
        ("z-image", {"siglip_feat_dim": 32}),
        ("wan-image", FIRST_AND_LAST_FRAME),
        ("wan-vace", {}),
    ],
)
def test_the_tensors_tell_the_configuration(name, changes, tmp_path):
    model = denoiser(name, **changes)
    read, said = loaded(written(tmp_path, theirs(float_tensors(model, tmp_path), int8(64)), PREFIX))
    assert type(read) is type(model) or read.own_class is type(model)
    assert backends(read) == {"dense"} and not said
    assert (output(read) - output(model)).norm() < 0.03 * output(model).norm()


@pytest.mark.parametrize(
    ("store", "held_by", "warning"),
    [
        (int8(), {"dense"}, ""),
        (int8(64), {"dense"}, ""),
        (int8(16), {"dense"}, "rotate blocks of 16"),
        (int8(256), {"dense"}, "their codes are kept, but they take one more product"),
        (int8(full_precision_matrix_mult=True), {"int8-weights"}, ""),
        (int8(256, full_precision_matrix_mult=True), set(), "decoded to floats"),
        (fp8(), {"fp8"}, "where ComfyUI uses a fixed one"),
        (fp8(full_precision_matrix_mult=True), {"fp8-weights"}, ""),
        (fp8(E5M2), set(), "decoded to floats"),
    ],
)
def test_each_scheme_keeps_its_weights(flux, store, held_by, warning, tmp_path):
    file = written(tmp_path, theirs(flux, store))
    read, said = loaded(file)
    assert backends(read) == held_by and warning in said and bool(said) == bool(warning)
    plain = diffusers.FluxTransformer2DModel.from_config(read.config)
    plain.load_state_dict(weights_of(read))
    torch.testing.assert_close(float_tensors(plain, tmp_path), decoded_file(file), rtol=0, atol=1e-6)
    if held_by:
        with warnings.catch_warnings(action="ignore"):
            again = load_file(export(read, tmp_path / "again"))
        assert torch.equal(again[f"{QKV}.weight"].float(), load_file(file)[f"{QKV}.weight"].float())


def test_nvfp4_with_a_global_scale_that_is_no_power_of_two(tmp_path):
    tensors = load_file(export(compressed(denoiser("flux2-klein"), "nvfp4"), tmp_path / "ours"))
    for layer in [name.removesuffix(".comfy_quant") for name in tensors if name.endswith("comfy_quant")]:
        tensors[f"{layer}.weight_scale_2"] = tensors[f"{layer}.weight_scale_2"] * 1.37
        tensors |= {f"{layer}.comfy_quant": marker(format="nvfp4"), f"{layer}.input_scale": torch.tensor(0.1)}
    read, said = loaded(file := written(tmp_path, tensors))
    assert backends(read) == {"nvfp4"} and "run with 16-bit inputs here" in said
    plain = diffusers.Flux2Transformer2DModel.from_config(read.config)
    plain.load_state_dict(weights_of(read))
    torch.testing.assert_close(float_tensors(plain, tmp_path), decoded_file(file), rtol=0, atol=1e-6)


@pytest.mark.parametrize("size", [64, 256])
def test_a_rotation_that_the_kernels_lack_runs_saves_and_pickles(flux, size, tmp_path):
    """The code -128 has no opposite, so even ComfyUI's rotation of size 64 cannot then become qplug's."""
    tensors = theirs(flux, int8(size))
    tensors[f"{QKV}.weight"][0] = -128
    read, _ = loaded(written(tmp_path, tensors))
    # These inputs round to themselves only if they are rotated rightly.
    layer, turned = read.transformer_blocks[0].attn.to_q, torch.randint(-127, 128, (3, 256)) / 64
    turned[:, 0] = 127 / 64
    weight = (tensors[f"{QKV}.weight"] * tensors[f"{QKV}.weight_scale"])[:256]
    torch.testing.assert_close(layer(rotated(turned, size)), turned @ weight.T + layer.bias)
    assert layer.qplug_implementation.endswith("inputs rotated in torch")
    qplug.save(read, tmp_path / "saved")
    twins = qplug.load(tmp_path / "saved"), type(read).from_pretrained(tmp_path / "saved")
    for twin in (*twins, copy.deepcopy(read), pickle.loads(pickle.dumps(read))):
        assert torch.equal(output(twin), output(read))
    assert output(read.bfloat16(), torch.bfloat16).isfinite().all()


@pytest.mark.parametrize("prefix", ["", PREFIX])
@pytest.mark.parametrize("style", ["old", "old weight-only", "metadata", "prefixed metadata", "bytes"])
def test_the_styles_of_fp8_give_one_model(flux, style, prefix, tmp_path):
    tensors = theirs(flux, fp8(full_precision_matrix_mult=style == "old weight-only"))
    wanted, _ = loaded(written(tmp_path, tensors, name="usual"))
    layers = [name.removesuffix(".comfy_quant") for name in tensors if name.endswith("comfy_quant")]
    metadata = None
    for layer in layers:
        if style == "bytes":
            tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"].view(torch.uint8)
            continue
        del tensors[f"{layer}.comfy_quant"]
        tensors[f"{layer}.scale_input" if "old" in style else f"{layer}.input_scale"] = torch.tensor(0.5)
        if "old" in style:
            tensors[f"{layer}.scale_weight"] = tensors.pop(f"{layer}.weight_scale")[None]
            tensors["scaled_fp8"] = torch.zeros(0 if style == "old" else 2, dtype=E4M3)
    if "metadata" in style:
        listed = {prefix * ("prefixed" in style) + layer: {"format": "float8_e4m3fn"} for layer in layers}
        metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": listed})}
    read, _ = loaded(written(tmp_path, tensors, prefix, metadata))
    assert backends(read) == backends(wanted)
    torch.testing.assert_close(read.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_a_whole_checkpoint_as_comfyui_saves_it(flux, tmp_path):
    """It has other models, norms named "weight", options under "params", and 8-bit floats with no scale."""
    tensors = theirs({name.replace(".scale", ".weight"): each for name, each in flux.items()}, int8(64))
    tensors[f"{QKV}.comfy_quant"] = marker(
        format="int8_tensorwise", params={"convrot": True, "convrot_groupsize": 64}
    )
    tensors["img_in.weight"] = tensors["img_in.weight"].to(E4M3)
    whole = {PREFIX + name: each for name, each in tensors.items()} | {"vae.conv.weight": torch.ones(2)}
    read, said = loaded(written(tmp_path, whole))
    wanted = rotated(tensors[f"{QKV}.weight"] * tensors[f"{QKV}.weight_scale"], 64)
    assert "only the denoiser was read" in said and read.dtype == torch.bfloat16
    assert torch.equal(read.x_embedder.weight, tensors["img_in.weight"].bfloat16())
    found = read.transformer_blocks[0].attn.to_q.dequantize()
    torch.testing.assert_close(found, wanted[:256], rtol=0, atol=1e-6)


def test_wan_keeps_in_fp32_what_diffusers_does(tmp_path):
    model = denoiser("wan")
    model.save_pretrained(tmp_path / "wan")
    wanted = type(model).from_pretrained(tmp_path / "wan", dtype=torch.bfloat16)
    read = qplug.load(export(compressed(wanted, "dense"), tmp_path / "wan.safetensors"))
    torch.testing.assert_close(read.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    assert torch.equal(output(read, torch.bfloat16), output(wanted, torch.bfloat16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"comfy_quant": marker(format="convrot_w4a4")}, f"scheme 'convrot_w4a4', which '{QKV}' has"),
        ({"comfy_quant": marker(convrot=True)}, f"comfy_quant of '{QKV}' must be JSON"),
        ({"comfy_quant": torch.tensor([255, 1], dtype=torch.uint8)}, f"comfy_quant of '{QKV}' must be JSON"),
        (
            {"comfy_quant": marker(format="int8_tensorwise", convrot=True, convrot_groupsize=32)},
            "power of four",
        ),
        (
            {"comfy_quant": marker(format="int8_tensorwise", convrot=True, convrot_groupsize=4**20)},
            "not divide",
        ),
        ({"comfy_quant": marker(format="nvfp4")}, f"{QKV}.*must be torch.uint8"),
        ({"comfy_quant": None}, f"lacks '{QKV}.comfy_quant'"),
        ({"weight_scale": None}, f'{QKV}.*weight_scale" is missing'),
        ({"weight_scale": None, "comfy_quant": None}, "is torch.int8, but the checkpoint has no scales"),
        ({"weight_scale": torch.ones(5, 1)}, rf"{QKV}.*must be floats \[768, 1\]"),
        ({"weight_scale": torch.tensor(torch.nan)}, f"{QKV}.*NaN"),
        ({"weight_scale": torch.tensor(-1.0)}, "to_[qkv].weight.*not negative"),
        ({"weight": None}, f"lacks '{QKV}.weight'"),
        ({"weight": torch.ones(768, 256)}, f"{QKV}.*must be torch.int8"),
        (
            {"weight": torch.ones(832, 256).char(), "weight_scale": torch.ones(1)},
            r"to_v.weight.*\[320, 256\]",
        ),
        ({"weight": torch.full((768, 256), torch.nan).to(E4M3), "comfy_quant": None}, f"{QKV}.*NaN"),
        ({"bias": None}, "lacks .*to_[qkv].bias"),
        ({"pre_quant_scale": torch.ones(256)}, f"pre_quant_scale of '{QKV}'"),
        ({"lora_up": torch.ones(256)}, "no place for .*lora_up"),
    ],
)
def test_a_damaged_file_gets_one_line(flux, changes, message, tmp_path):
    tensors = theirs(flux, int8()) | {f"{QKV}.{role}": each for role, each in changes.items()}
    file = written(tmp_path, {name: each for name, each in tensors.items() if each is not None})
    with pytest.raises(qplug.CheckpointError, match=message):
        qplug.load(file)
    with pytest.raises(qplug.UsageError, match=message):
        build(file)


def test_files_that_are_cut_plain_or_absent(flux, tmp_path):
    file = written(tmp_path, theirs(flux, int8()), metadata={"_quantization_metadata": "{"})
    (tmp_path / "cut.safetensors").write_bytes(file.read_bytes()[:-9])
    for path, message in [
        (file, "'_quantization_metadata' must be JSON"),
        (tmp_path / "cut.safetensors", "which is damaged"),
        (written(tmp_path, flux, name="plain"), "no plugin reads"),
        (tmp_path / "absent.safetensors", "there is no file"),
    ]:
        with pytest.raises(qplug.CheckpointError, match=message):
            qplug.load(path)


def test_a_named_configuration_replaces_the_measured_one(tmp_path):
    model = denoiser("wan", attention_head_dim=64, num_attention_heads=2)
    model.save_config(tmp_path / "config")
    file = written(tmp_path, theirs(float_tensors(model, tmp_path), int8()))
    narrow = written(
        tmp_path,
        theirs(float_tensors(denoiser("wan", attention_head_dim=64), tmp_path / "a"), int8()),
        name="narrow",
    )
    with pytest.raises(qplug.UsageError, match=r"the configuration needs .*narrow.safetensors:config=REF$"):
        build(narrow)
    workload = build(f"{file}:config={tmp_path}/config", **SIZE)
    assert workload.model.config.num_attention_heads == 2 and backends(workload.model) == {"dense"}
    assert output_of(workload).isfinite().all() and "checkpoint_bytes" not in workload.details
    read = qplug.load(file, config=type(model).load_config(tmp_path / "config"))
    assert torch.equal(output(read), output(workload.model))
    qplug.save(read, tmp_path / "saved")
    with pytest.raises(qplug.CheckpointError, match="takes no config="):
        qplug.load(tmp_path / "saved", config={})


def test_the_commands_start_from_such_a_file(flux, tmp_path):
    tensors = theirs(flux, fp8())
    tensors |= {f"img_in.{role}": each for role, each in fp8()(tensors["img_in.weight"]).items()}
    file, project = written(tmp_path, tensors), Project(tmp_path)
    for backend in ("int8", "float"):
        done = project.call(
            f"quantize --model {file.name} --backend {backend} --export comfyui --out {backend}"
        )
        assert done.returncode == 0, done.stderr
    floats = load_file(tmp_path / "float" / "theirs-float.safetensors")
    torch.testing.assert_close(floats, decoded_file(file), rtol=0, atol=1e-6)
    mixed = tmp_path / "int8" / "theirs-fp8-int8.safetensors"
    assert backends(qplug.load(mixed)) == {"dense", "fp8-weights"}
    torch.testing.assert_close(decoded_file(mixed), floats, rtol=0, atol=2e-3)


@pytest.mark.extended
def test_a_run_compares_variants_with_the_file(flux, tmp_path):
    file, project = written(tmp_path, theirs(flux, int8(256))), Project(tmp_path)
    flags = "--backends dense --height 32 --width 32 --seq-len 8 --repeats 1 --out out"
    done = project.call(f"run --model {file.name} {flags}")
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert [each["status"] for each in report["results"]] == ["ok", "ok"]
    assert "rotate blocks of 256" in json.dumps(report)
