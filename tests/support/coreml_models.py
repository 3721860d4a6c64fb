"""Small models for the Core ML tests."""

import torch
from torch import nn

import qplug


class Mixer(nn.Module):
    """One weight of each layout, beside constants that look like weights and are none."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 64)
        self.conv = nn.Conv2d(64, 32, (1, 3), padding=(0, 1))
        self.linear = nn.Linear(32, 96)
        self.transposed = nn.Parameter(torch.randn(96, 48) / 10)
        self.stacked = nn.Parameter(torch.randn(48, 64) / 10)
        self.small = nn.Linear(64, 8)
        self.offset = nn.Parameter(torch.randn(64, 64) / 10)
        self.register_buffer("mask", torch.rand(64, 64).tril())
        self.register_buffer("projection", torch.randn(64, 64) / 10)

    def forward(self, tokens):
        x = self.conv(self.embedding(tokens).permute(0, 2, 1).unsqueeze(2)).squeeze(2).permute(0, 2, 1)
        x = torch.tanh(torch.relu(self.linear(x)) @ self.transposed)
        x = (x.unsqueeze(0) @ self.stacked).squeeze(0)
        return self.small((x * self.mask + self.offset) @ self.projection)


def mixer_workload():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return qplug.Workload(Mixer().eval(), (torch.randint(0, 50, (1, 64)),))


class Applied(nn.Module):
    """`function(self, *args, **kwargs)` as a model, with `parts` as its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
