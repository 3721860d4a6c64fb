"""A model in which one layer causes nearly all of INT8's error, for `--model fragile_model.py:build`."""

import torch
from torch import nn

WIDTH = 64
FRAGILE = "blocks.1.down"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu_())


class Fragile(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        with torch.no_grad():
            # A huge weight on a dead input takes up the range of each row's scale, and adds nothing.
            self.blocks[1].up.bias[0] = -100
            self.blocks[1].down.weight[:, 0] = 8

    def forward(self, x):
        return self.blocks(x)


def build():
    return Fragile().eval(), (torch.randn(16, 8, WIDTH),)
