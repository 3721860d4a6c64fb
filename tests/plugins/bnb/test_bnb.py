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
    input = torch.randn(2, 9, 128).to(device, dtype)
    input[0, 3, 17] = 40
    ours = quantized(layer, f"bnb:kind={kind}:threshold={threshold}")
    assert torch.equal(ours(input), own_module(layer, kind, threshold, device)(input))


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
