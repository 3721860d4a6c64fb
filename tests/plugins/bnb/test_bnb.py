import copy

import bitsandbytes
import pytest
import torch
from torch import nn

import qplug

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def quantized(layer, variant):
    model = nn.Sequential(copy.deepcopy(layer))
    assert qplug.quantize(model, variant).quantized == ["0"]
    return model[0]


def own_module(layer, kind, threshold, device):
    if kind == "int8":
        module = bitsandbytes.nn.Linear8bitLt(128, 96, has_fp16_weights=False, threshold=threshold)
    else:
        module = bitsandbytes.nn.Linear4bit(128, 96, compress_statistics=False, quant_type=kind)
        module.support_avx512bf16_for_cpu = False
    module.load_state_dict(layer.state_dict())
    return module.to(device).eval()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("kind", "threshold"), [("int8", 6.0), ("int8", 0.0), ("nf4", 6.0), ("fp4", 6.0)])
@torch.no_grad()
def test_outputs_equal_those_of_bitsandbytes_own_modules(kind, threshold, dtype, device):
    layer = nn.Linear(128, 96).to(device, dtype)
    if (threshold, dtype, device) == (0, torch.float32, "cuda"):
        # Here `bnb` adds the bias in FP32, and bitsandbytes rounds the sum to FP16.
        layer.bias.zero_()
    input = torch.randn(2, 9, 128).to(device, dtype)
    input[0, 3, 17] = 40
    ours = quantized(layer, f"bnb:kind={kind}:threshold={threshold}")
    assert torch.equal(ours(input), own_module(layer, kind, threshold, device)(input))


def row_errors(output, expected):
    return (output.float() - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", ["kind=int8", "threshold=0", "kind=nf4", "kind=fp4"])
@pytest.mark.parametrize(("rows", "outputs"), [(5, 64), (1, 64), (40, 1)])
@torch.no_grad()
def test_a_layer_with_one_input_feature(options, rows, outputs, device):
    layer = nn.Linear(1, outputs, bias=False).to(device)
    ours = quantized(layer, f"bnb:{options}")
    for peak in (3, 30):
        input = torch.linspace(-peak, 0.9 * peak, rows, device=device)[:, None]
        # A lone weight is its own scale, so every format holds it all but exactly.
        assert row_errors(ours(input), layer(input)).max() < 0.005


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("threshold", [0, 6])
@torch.no_grad()
def test_rows_beyond_the_range_of_fp16(threshold, bias, dtype, device):
    layer = nn.Linear(128, 96, bias).to(device, dtype)
    sizes = torch.tensor([1, 1e3, 3e4, 1e6, 1e15, 1, 1])[:, None]
    input = (torch.randn(7, 128) * sizes).to(device, dtype)
    input[5, 3], input[6, 4] = torch.nan, torch.inf
    output = quantized(layer, f"bnb:threshold={threshold}")(input)
    assert output.dtype == dtype
    assert row_errors(output[:5], layer.float()(input[:5].float())).max() < 0.02
    assert not output[5:].isfinite().any()


@pytest.mark.parametrize(("kind", "size"), [("int8", 96 * 100 + 96 * 4), ("nf4", 96 * 64 + 96 * 2 * 4)])
def test_bytes_held(kind, size):
    layer = quantized(nn.Linear(100, 96, bias=False), f"bnb:kind={kind}")
    assert sum(tensor.nbytes for tensor in layer.state_dict().values()) == size


def test_what_bitsandbytes_cannot_take_is_skipped():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.data[0, 0] = 1e6
    summary = qplug.quantize(model, "bnb:protect=false")
    assert summary.quantized == ["2"]
    assert "no convolutions" in summary.skipped["0"]
    assert "range of FP16" in summary.skipped["1"]


@pytest.mark.parametrize("threshold", ["-1", "inf"])
def test_a_wrong_threshold(threshold):
    with pytest.raises(qplug.UsageError, match="threshold must be"):
        qplug.quantize(nn.Sequential(), f"bnb:threshold={threshold}")
