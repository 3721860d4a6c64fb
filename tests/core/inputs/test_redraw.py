import pytest
import torch
from torch import nn

import qplug
from qplug.compress.calibration.source import calibration_for
from qplug.inputs.redraw import inputs_are_noise


class Model(nn.Module):
    def forward(self, pixels, ids, *, structure):
        return pixels


def test_data_is_redrawn_and_structure_is_kept():
    pixels, ids = (torch.randn(64, 64) * 3 + 10).half(), torch.randint(5, 50, (2, 30))
    structure = [torch.arange(30)[None], torch.tensor([30, 7, 12]), torch.tensor(500.0), ids > 9, "text"]
    workload = qplug.Workload(Model(), (pixels, ids), {"structure": structure})
    calibration = calibration_for(workload, qplug.Settings(calibration_samples=2))
    first, second = calibration.batches
    assert calibration.random
    assert first["structure"] is structure
    assert first["pixels"].dtype == torch.float16
    assert abs(first["pixels"].mean() - 10) < 0.3 and abs(first["pixels"].std() - 3) < 0.3
    assert ids.min() <= first["ids"].min() and first["ids"].max() <= ids.max()
    for name, original in [("pixels", pixels), ("ids", ids)]:
        assert not torch.equal(first[name], original) and not torch.equal(first[name], second[name])


INPUTS = {
    "normal": (True, lambda: torch.randn(16, 64) * 3 + 10),
    "uniform": (True, lambda: torch.rand(1, 3, 32, 32).half()),
    "uniform tokens": (True, lambda: torch.randint(30_000, (2, 64))),
    "text": (False, lambda: (30_000 ** torch.rand(2, 64)).long()),
    "a few tokens": (False, lambda: torch.randint(30_000, (1, 9))),
    "picture": (False, lambda: nn.functional.interpolate(torch.rand(1, 3, 8, 8), 32, mode="bilinear")),
    "columns with offsets": (False, lambda: torch.randn(64, 16) + 2 * torch.randn(16)),
    "one row in unlike units": (False, lambda: torch.randn(1, 128) * torch.logspace(-1, 2, 128)),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_noise_is_told_from_data(kind):
    is_noise, make = INPUTS[kind]
    assert all(inputs_are_noise(qplug.Workload(nn.Identity(), (make(),))) == is_noise for _ in range(20))


@pytest.mark.parametrize("variant", ["int4:method=gptq", "dense:smooth=true", "int4:recover=2"])
def test_made_up_inputs_calibrate_only_made_up_weights(variant):
    model, data = nn.Sequential(nn.Linear(128, 64)), [torch.randn(32, 128) for _ in range(4)]
    calibration, variant = qplug.Calibration(data, "noise", random=True), f"{variant}:protect=false"
    with pytest.warns(UserWarning, match="no layer was quantized: .* needs calibration data"):
        qplug.quantize(model, variant, calibration)
    assert qplug.quantize(model, variant, calibration, random_weights=True).calibration_source == "noise"
