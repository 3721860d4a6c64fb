"""What the `compressed-tensors` package packs loads with the weights that it decodes itself."""

import copy
import json

import pytest
import torch
from language_models import language_model
from packed_checkpoints import change_config, change_tensors, float_weights, logits, save_tensors, variants_in

import qplug

pytest.importorskip("compressed_tensors")
DOWN = "model.layers.0.mlp.down_proj"
GROUPS = {"strategy": "group", "group_size": 32}
# Each has a preset or the arguments of its weights, and the backend that holds it.
SCHEMES = {
    "W4A16": ("W4A16", "int4"),
    "W4A16_ASYM": ("W4A16_ASYM", "int4"),
    "W8A16": ("W8A16", "int8-weights"),
    "W8A8": ("W8A8", "dense"),
    "FP8_DYNAMIC": ("FP8_DYNAMIC", "fp8"),
    "FP8_BLOCK": ("FP8_BLOCK", "fp8"),
    "NVFP4A16": ("NVFP4A16", "nvfp4"),
    "MXFP4A16": ("MXFP4A16", "mxfp4"),
    "3 bits": ({"num_bits": 3, "symmetric": False, **GROUPS}, "int3"),
    "6 bits by tensor": ({"num_bits": 6, "strategy": "tensor"}, "int6"),
    "FP8 weights": ({"num_bits": 8, "type": "float", "strategy": "channel"}, "fp8-weights"),
}


def write_theirs(folder, scheme, dtype=torch.float32):
    """Have the package round and pack a model. Gives the state that it decodes from that."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as theirs
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = language_model("Llama", hidden_size=128, intermediate_size=256, num_hidden_layers=1).to(dtype)
    if isinstance(scheme, str):
        scheme = theirs.preset_name_to_scheme(scheme, ["Linear"])
    else:
        scheme = theirs.QuantizationScheme(targets=["Linear"], weights=theirs.QuantizationArgs(**scheme))
    theirs.apply_quantization_config(
        model, theirs.QuantizationConfig(config_groups={"g": scheme}, ignore=["lm_head"])
    )
    numbers = scheme.weights
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        weight, (rows, groups) = layer.weight.data, (*layer.weight_scale.shape, 1)[:2]
        cells = weight.view(rows, len(weight) // rows, groups, -1)
        outer = generate_gparam(weight.min(), weight.max()) if hasattr(layer, "weight_global_scale") else None
        found = calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), numbers, global_scale=outer)
        for role, value in zip(("scale", "zero_point", "global_scale"), (*found, outer), strict=True):
            if hasattr(layer, f"weight_{role}"):
                parameter = getattr(layer, f"weight_{role}")
                parameter.data.copy_(value.view(parameter.shape))
        layer.quantization_status = theirs.QuantizationStatus.FROZEN
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    compressor.update_config(folder)
    save_tensors(folder, model.state_dict())
    compressor.decompress_model(model)
    return {name: each for name, each in model.state_dict().items() if name.endswith(".weight")}


def assert_decodes_alike(model, expected):
    """The package rounds its products to the dtype that it gives."""
    found = {name: each.to(expected[name].dtype) for name, each in float_weights(model).items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.extended), torch.bfloat16])
@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_is_what_the_package_decodes(tmp_path, name, dtype):
    scheme, backend = SCHEMES[name]
    expected = write_theirs(tmp_path / "theirs", scheme, dtype)
    model = qplug.load(tmp_path / "theirs")
    assert variants_in(model) == {backend}
    assert_decodes_alike(model, expected)
    qplug.save(model, tmp_path / "ours")
    assert torch.equal(logits(qplug.load(tmp_path / "ours")), logits(model))


def test_int8_weights_reach_minus_128_and_run_as_the_reference_does(tmp_path):
    from qplug_kernels.int8.reference import TorchLinear

    write_theirs(tmp_path, "W8A8")
    layer, input = qplug.load(tmp_path).get_submodule(DOWN), torch.randn(5, 256)
    assert layer.values.min() == -128
    torch.testing.assert_close(layer(input), TorchLinear(layer.int8_weights())(input), rtol=0, atol=1e-4)


@pytest.mark.parametrize("scheme", ["NVFP4", "W4A8"])
def test_inputs_that_no_layer_rounds_so_are_named(tmp_path, scheme):
    expected = write_theirs(tmp_path, scheme)
    with pytest.warns(UserWarning, match="also rounds inputs to (float4|int8)") as caught:
        assert_decodes_alike(qplug.load(tmp_path), expected)
    assert len(caught) == 1


def test_groups_in_the_order_of_activations(tmp_path):
    write_theirs(tmp_path, {"num_bits": 4, "symmetric": False, **GROUPS})
    codes = qplug.load(tmp_path).get_submodule(DOWN).export_codes()
    groups = torch.randperm(256) // 32
    levels = codes.values + codes.for_each_feature(codes.zero_points)
    change_tensors(tmp_path, lambda tensors: tensors.update({f"{DOWN}.weight_g_idx": groups.int()}))
    expected = (levels - codes.zero_points[:, groups]) * codes.scales[:, groups].float()
    assert torch.equal(qplug.load(tmp_path).get_submodule(DOWN).dequantize(), expected)


def test_a_name_goes_before_a_pattern_and_that_before_a_class(tmp_path):
    expected = write_theirs(tmp_path, "W4A16")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    right = next(iter(settings["config_groups"].values()))
    wrong = copy.deepcopy(right)
    wrong["weights"]["num_bits"] = 8
    groups = {
        "a": wrong | {"targets": ["Linear"]},
        "b": wrong | {"targets": ["re:.*down_proj"]},
        "c": right | {"targets": [DOWN, r"re:.*\.(.|up|gate)_proj"]},
    }
    change_config(tmp_path, quantization_config=settings | {"config_groups": groups})
    assert_decodes_alike(qplug.load(tmp_path), expected)


@pytest.mark.parametrize(
    ("scheme", "change", "message"),
    [
        ("FP8", {}, "static input_scale of group_0, which rounds inputs to float8 by tensor"),
        ("W4A16", {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "kv_cache_scheme"),
        ("W4A16", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ("W4A16", {"config_groups": {"g": {"weights": {"type": "lut"}}}}, "down_proj.weight.*'lut'"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, scheme, change, message):
    write_theirs(tmp_path, scheme)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    change_config(tmp_path, quantization_config=settings | change)
    with pytest.raises(qplug.CheckpointError, match=message):
        qplug.load(tmp_path)
