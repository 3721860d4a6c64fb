"""Checkpoints that a released qplug wrote. They must load for good, so never write them again.

Each is of `skeleton()`. `outputs.json` holds what each gave for `INPUT` when it was saved. To add one:

    python tests/core/checkpoint/test_released_checkpoints.py NAME VARIANT
"""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import qplug
from qplug.checkpoint.manifest import FORMAT_VERSION
from qplug.layers.label import compressed_layers

ROOT = Path(__file__).parents[2] / "checkpoints"
OUTPUTS = {
    f"{path.parent.name}/{name}": output
    for path in sorted(ROOT.glob("*/outputs.json"))
    for name, output in json.loads(path.read_text()).items()
}
INPUT = torch.arange(2 * 8 * 4 * 4).mul(0.7).sin().view(2, 8, 4, 4)
LIBRARY_CALLS = {"transformers": (torch.arange(4)[None],), "diffusers": (INPUT[:1, :3], 5)}


def skeleton():
    return nn.Sequential(nn.Conv2d(8, 12, 3), nn.Flatten(), nn.LayerNorm(48), nn.Linear(48, 32))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", OUTPUTS)
@torch.no_grad()
def test_it_loads_and_gives_the_output_it_gave(name, device):
    model = qplug.load(ROOT / name, skeleton().to("meta"), device=device)
    assert {label.backend for *_, label in compressed_layers(model)} == {Path(name).name.partition("-")[0]}
    expected = torch.tensor(OUTPUTS[name])
    # Another processor may round an activation the other way. A misread weight is off by far more.
    assert (model(INPUT.to(device)).cpu() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("loader", ["qplug", "library"])
@pytest.mark.parametrize("library", LIBRARY_CALLS)
@torch.no_grad()
def test_the_models_of_libraries_load_either_way(library, loader):
    folder = ROOT / "version-2" / library
    auto = importlib.import_module(library).AutoModel
    model = (qplug.load if loader == "qplug" else auto.from_pretrained)(str(folder))
    assert any(compressed_layers(model))
    expected = torch.tensor(json.loads(folder.with_suffix(".json").read_text()))
    assert (model(*LIBRARY_CALLS[library])[0] - expected).norm() < 0.02 * expected.norm()


@torch.no_grad()
def add_checkpoint(name, variant):
    folder = ROOT / f"version-{FORMAT_VERSION}"
    assert not (folder / name).exists()
    torch.manual_seed(0)
    model = skeleton().eval()
    calibration = torch.randn(256, 8, 4, 4) * torch.linspace(0.3, 2, 8).view(8, 1, 1)
    qplug.quantize(model, f"{variant}:protect=false", calibration)
    qplug.save(model, folder / name)
    outputs = {Path(key).name: value for key, value in OUTPUTS.items() if key.startswith(f"{folder.name}/")}
    outputs[name] = model(INPUT).double().round(decimals=4).tolist()
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in outputs.items())
    (folder / "outputs.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    add_checkpoint(*sys.argv[1:])
