import torch
from torch import nn

import qplug
from qplug.compress.calibration.source import calibration_for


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
