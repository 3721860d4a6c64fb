"""Both codecs agree with the packages that define their files, bit for bit and in both directions."""

from dataclasses import replace

import gguf
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from gguf import GGMLQuantizationType as Kind

import qplug
from qplug import KNOWN_FORMATS, WeightFormat
from qplug_export import fp4
from qplug_export.compressed_tensors import schemes as ct_schemes
from qplug_export.gguf import blocks as gguf_blocks
from qplug_weight_only.formats import held_by_variant
from qplug_weight_only.packed import PackedWeight

NVFP4 = KNOWN_FORMATS["NVFP4"]


def integers(bits, group=32, scales="fp16", zero_point=False):
    return WeightFormat(range(-(2 ** (bits - 1)), 2 ** (bits - 1)), group, scales, zero_point)


def rounded(format, *shape, size=0.05):
    weight = torch.randn(*shape, generator=torch.Generator().manual_seed(0))
    weight = size * weight * torch.logspace(0, -2, shape[-2])[:, None]
    weight[..., 1, :] = 0
    return qplug.round_weight(weight, format)


def assert_same_bits(first, second):
    assert first.dtype == second.dtype
    assert torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (first, second)))


def assert_equal_codes(first, second):
    for name, value in vars(first).items():
        if torch.is_tensor(value):
            assert value.dtype == getattr(second, name).dtype, name
            assert torch.equal(value.float(), getattr(second, name).float()), name
        else:
            assert value == getattr(second, name), name


def by_gguf(blocks, kind):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))


def package_of(scheme):
    scheme = QuantizationScheme(targets=["Linear"], **scheme)
    return BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format)), scheme


def by_compressed_tensors(scheme, tensors):
    compressor, scheme = package_of(scheme)
    return compressor.decompress(tensors, scheme)["weight"]


@pytest.mark.parametrize("shape", [(5, 256), (2, 3, 512)])
@pytest.mark.parametrize("name", KNOWN_FORMATS)
def test_gguf_decodes_our_blocks_to_our_weights(name, shape):
    codes = rounded(KNOWN_FORMATS[name], *shape)
    blocks, kind = gguf_blocks.to_blocks(codes)
    assert kind.name == name
    assert blocks.shape[-1] == gguf_blocks.row_bytes(codes.format, shape[-1])
    unit = fp4.global_scale(codes, divides=False) if name == "NVFP4" else torch.ones(1)
    assert_same_bits(by_gguf(blocks, kind) * unit.view(-1, *[1] * (len(shape) - 1)), codes.dequantize())
    assert_equal_codes(gguf_blocks.from_blocks(blocks, kind, unit), codes)


@pytest.mark.parametrize("kind", gguf_blocks.FORMATS, ids=lambda kind: kind.name)
def test_any_blocks_are_read_stored_and_written_again_as_gguf_decodes_them(kind):
    torch.manual_seed(0)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (1024, size), dtype=torch.uint8)
    blocks = blocks[(blocks[:, :4] != 255).all(1)]
    blocks = blocks[(by_gguf(blocks, kind).abs() < 1e30).all(1)][:512].reshape(-1, 512 // block * size)
    expected = by_gguf(blocks, kind)
    codes = held_by_variant(gguf_blocks.from_blocks(blocks, kind))[1]
    assert_same_bits(codes.dequantize(), expected)
    assert torch.equal(PackedWeight.of(codes).dequantize(), expected)
    assert torch.equal(by_gguf(*gguf_blocks.to_blocks(codes)), expected)


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        (integers(2, 128), Kind.Q4_0),
        (integers(3, None), Kind.Q4_0),
        (integers(3, zero_point=True), Kind.Q4_0),
        (integers(4, 64, zero_point=True), Kind.Q5_0),
        (integers(5, zero_point=True), Kind.Q8_0),
        (integers(6, 256, "bf16"), Kind.Q8_0),
        (WeightFormat(range(8), 64, minimums=True), Kind.Q4_1),
    ],
)
def test_a_wider_type_holds_a_narrower_format(format, kind):
    codes = rounded(format, 5, 256, size=1)
    blocks, chosen = gguf_blocks.to_blocks(codes)
    assert chosen == kind
    assert_same_bits(by_gguf(blocks, kind), codes.dequantize())


@pytest.mark.parametrize(
    ("format", "features"),
    [
        (integers(4, 16), 64),
        (integers(4), 48),
        (integers(4, scales="fp32"), 64),
        (integers(8, zero_point=True), 64),
        (KNOWN_FORMATS["Q4_K"], 576),
        (NVFP4, 96),
    ],
)
def test_gguf_refuses_what_it_would_change(format, features):
    with pytest.raises(qplug.FormatError):
        gguf_blocks.to_blocks(rounded(format, 4, features))


@pytest.mark.parametrize(
    "format",
    [
        *(integers(bits, zero_point=shifted) for bits in (2, 3, 4, 5, 6, 8) for shifted in (False, True)),
        integers(3, None, "fp32", True),
        integers(4, 16, "bf16"),
        NVFP4,
        KNOWN_FORMATS["MXFP4"],
    ],
)
def test_compressed_tensors_decodes_our_tensors_to_our_weights(format):
    codes = rounded(format, 13, 96 if format.group else 100)
    scheme, tensors = ct_schemes.scheme_of(format), ct_schemes.to_tensors(codes)
    decoded = by_compressed_tensors(scheme, tensors)
    # The package gives the scales' dtype, or BF16 for 4-bit floats.
    assert_same_bits(decoded, codes.dequantize().to(decoded.dtype))
    assert_equal_codes(ct_schemes.from_tensors(scheme, tensors), codes)


@pytest.mark.parametrize(
    ("storage", "weights", "shape"),
    [
        ("pack-quantized", {"num_bits": 3, "group_size": 64, "symmetric": False}, (40, 2)),
        ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False}, (1,)),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}, (40, 1)),
        ("float-quantized", {"type": "float", "strategy": "tensor"}, (1,)),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [32, 32]}, (2, 4)),
        ("nvfp4-pack-quantized", ct_schemes.scheme_of(NVFP4)["weights"], (40, 8)),
    ],
)
def test_what_the_package_writes_is_read_as_it_decodes_it(storage, weights, shape):
    torch.manual_seed(0)
    scheme = {"format": storage, "weights": weights}
    given = {"weight": torch.randn(40, 128).bfloat16(), "weight_scale": (torch.rand(shape) + 0.1).bfloat16()}
    if not weights.get("symmetric", True):
        given["weight_zero_point"] = torch.randint(-4, 4, shape, dtype=torch.int8)
    if "nvfp4" in storage:
        given["weight_global_scale"] = torch.tensor([1.2345])
    compressor, parsed = package_of(scheme)
    tensors = compressor.compress(given, parsed)
    codes, expected = (
        ct_schemes.from_tensors(scheme, tensors),
        by_compressed_tensors(scheme, tensors),
    )
    assert torch.equal(codes.dequantize().to(expected.dtype), expected)
    again = ct_schemes.scheme_of(codes.format), ct_schemes.to_tensors(codes)
    assert torch.equal(by_compressed_tensors(*again), expected)

    for name in tensors:
        for damaged in ({}, {name: tensors[name].double()}, {name: torch.cat([tensors[name]] * 2)}):
            if not (name == "weight" and weights["strategy"] == "tensor" and damaged):
                others = {key: each for key, each in tensors.items() if key != name}
                with pytest.raises(qplug.FormatError, match="weight"):
                    ct_schemes.from_tensors(scheme, others | damaged)


@pytest.mark.parametrize(("dtype", "group"), [(torch.int8, None), (torch.float8_e4m3fn, 32)])
def test_codes_that_round_their_inputs_come_back(dtype, group):
    scales = torch.rand(2, 2).repeat_interleave(32, 0)[:40] if group else torch.rand(40, 1)
    codes = qplug.Codes((20 * torch.randn(40, 64)).to(dtype), scales, 8, group, rounds_inputs=True)
    scheme = ct_schemes.scheme_of(codes.format, rounds_inputs=True)
    tensors = ct_schemes.to_tensors(codes)
    assert torch.equal(by_compressed_tensors(scheme, tensors), codes.dequantize())
    assert_equal_codes(ct_schemes.from_tensors(scheme, tensors), codes)


def test_compressed_tensors_has_no_scheme_for_the_types_of_llama_cpp_alone():
    held = {name for name, format in KNOWN_FORMATS.items() if ct_schemes.scheme_of(format)}
    assert held == {"Q4_0", "Q5_0", "Q8_0", "MXFP4", "NVFP4"}


def test_layers_of_usual_sizes_have_one_global_scale():
    units = {float(fp4.global_scale(rounded(NVFP4, 4, 64, size=size), True)) for size in (0.005, 0.1, 5)}
    assert len(units) == 1


def test_other_layers_are_given_one_without_a_change_or_not_at_all():
    layers = [qplug.round_weight(size * torch.randn(4, 64), NVFP4) for size in (0.1, 30)]
    shared = fp4.share_global_scale(layers)
    assert len({float(fp4.global_scale(each, True)) for each in layers}) == 2
    assert len({float(fp4.global_scale(each, True)) for each in shared}) == 1
    for old, new in zip(layers, shared, strict=True):
        tensors = ct_schemes.to_tensors(new)
        decoded = by_compressed_tensors(ct_schemes.scheme_of(NVFP4), tensors)
        assert torch.equal(decoded.float(), old.dequantize())
    tiny = replace(layers[0], scales=layers[0].scales / 2**20, outer_scales=layers[0].outer_scales / 2**20)
    with pytest.raises(qplug.FormatError, match="global scale"):
        fp4.share_global_scale([tiny, layers[1]])
