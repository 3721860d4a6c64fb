"""Checkpoints that a released qplug wrote. They must load for good, so never write them again.

Each is of `skeleton()`. `outputs.json` holds what each gave for `INPUT` when it was saved. To add one:

    python tests/core/checkpoint/test_released_checkpoints.py NAME VARIANT
"""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import qplug
from qplug.layers.label import compressed_layers

FOLDER = Path(__file__).parents[2] / "checkpoints" / "version-1"
OUTPUTS = json.loads((FOLDER / "outputs.json").read_text())
INPUT = torch.arange(2 * 8 * 4 * 4).mul(0.7).sin().view(2, 8, 4, 4)


def skeleton():
    return nn.Sequential(nn.Conv2d(8, 12, 3), nn.Flatten(), nn.LayerNorm(48), nn.Linear(48, 32))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", OUTPUTS)
@torch.no_grad()
def test_it_loads_and_gives_the_output_it_gave(name, device):
    model = qplug.load(FOLDER / name, skeleton().to("meta"), device=device)
    assert {label.backend for *_, label in compressed_layers(model)} == {name.partition("-")[0]}
    expected = torch.tensor(OUTPUTS[name])
    # Another processor may round an activation the other way. A misread weight is off by far more.
    assert (model(INPUT.to(device)).cpu() - expected).norm() < 0.02 * expected.norm()


@torch.no_grad()
def add_checkpoint(name, variant):
    assert name not in OUTPUTS
    torch.manual_seed(0)
    model = skeleton().eval()
    calibration = torch.randn(256, 8, 4, 4) * torch.linspace(0.3, 2, 8).view(8, 1, 1)
    qplug.quantize(model, f"{variant}:protect=false", calibration)
    qplug.save(model, FOLDER / name)
    OUTPUTS[name] = model(INPUT).double().round(decimals=4).tolist()
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in OUTPUTS.items())
    (FOLDER / "outputs.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    add_checkpoint(*sys.argv[1:])
