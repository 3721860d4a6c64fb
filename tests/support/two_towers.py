"""A model with a tower that only some data reaches, for `--model two_towers.py:build`."""

import json
import os

import torch
from torch import nn

import qplug

# The variable that holds, as JSON, further keywords for the "timed", "evaluation" and "calibration" batches.
DATA = "TWO_TOWERS_DATA"


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = (nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)) for _ in range(2))
        # On an input that is always zero, this makes the layer too fragile for a tight limit.
        self.text[0].weight.data[:, 0] = 20

    def forward(self, x, images=0, extra=None):
        return torch.cat([self.text(x), self.image(x[:images])])


def batch(spread=1, **keywords):
    return {"x": spread * torch.randn(32, 64).index_fill(1, torch.tensor(0), 0), **keywords}


def build():
    changes = json.loads(os.environ[DATA])
    timed, evaluation, calibration = (
        batch(**changes.get(role, {})) for role in ("timed", "evaluation", "calibration")
    )
    data = qplug.Calibration([calibration], "noise")
    return qplug.Workload(Towers(), kwargs=timed, evaluation=[evaluation], calibration=lambda: data)
