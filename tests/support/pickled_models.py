"""Tiny models for the pickles in tests/checkpoints/pickles, which name the classes here, so those must stay.

To add a release's pickles, run this file with that release's Python and give it a new folder.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import qplug


class Halved(nn.Module):
    """A stranger's layer, which is a plain module."""

    def __init__(self, layer):
        super().__init__()
        self.register_buffer("halves", layer.weight.detach().half())

    def forward(self, x):
        return x @ self.halves.to(x.dtype).T


@qplug.hookimpl
def qplug_describe_backend():
    return qplug.Backend()


@qplug.hookimpl
def qplug_quantize_layer(layer):
    return Halved(layer)


def install_halved(folder):
    """Make this module the backend "halved" for as long as the folder is on `sys.path`."""
    (info := Path(folder, "halved-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: halved\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[qplug.backends]\nhalved = pickled_models\n")


class Stacks(nn.Module):
    """Two experts, stacked as transformers stacks them."""

    def __init__(self):
        super().__init__()
        self.num_experts, self.has_gate, self.has_bias, self.is_transposed = 2, True, False, False
        self.gate_up_proj = nn.Parameter(torch.randn(2, 64, 32) / 6)
        self.down_proj = nn.Parameter(torch.randn(2, 32, 32) / 6)

    def _apply_gate(self, widened):
        return nn.functional.glu(widened)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Stacks()

    def forward(self, x):
        return self.experts(x, torch.arange(len(x))[:, None] % 2, torch.ones(len(x), 1))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(32, 128), nn.Linear(128, 32, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.table(tokens))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def double(module, args, output):
    return 2 * output


def linear(variant, width=128):
    model = nn.Sequential(nn.Linear(width, 32))
    model[0].register_forward_hook(double)
    return model, torch.randn(2, width), variant


def convolution(variant):
    return nn.Sequential(nn.Conv2d(32, 32, 1, stride=2)), torch.randn(1, 32, 3, 3), variant


class Resnet(nn.Module):
    def __init__(self):
        from diffusers.models.resnet import ResnetBlock2D

        super().__init__()
        self.block = ResnetBlock2D(in_channels=16, temb_channels=None, groups=4)

    def forward(self, x):
        return self.block(x, None)


CASES = {
    "bnb-int8": lambda: linear("bnb:kind=int8"),
    "bnb-nf4": lambda: linear("bnb:kind=nf4"),
    "bsr": lambda: linear("bsr", 64),
    "dense": lambda: linear("dense"),
    "dense-conv": lambda: convolution("dense"),
    "float": lambda: linear("float:dtype=float16", 32),
    "float-conv": lambda: convolution("float:dtype=float16"),
    "float-plain": lambda: linear("float", 32),
    "fp8": lambda: linear("fp8"),
    "int4": lambda: linear("int4:method=nearest"),
    "sparse": lambda: linear("sparse"),
    "spqr": lambda: linear("spqr"),
    "stranger": lambda: linear("halved", 32),
    "experts": lambda: (Routed(), torch.randn(3, 32), "dense"),
    "table": lambda: (Tied(), torch.tensor([[3, 1]]), "dense:embeddings=true"),
    "traced": lambda: (nn.Sequential(Block()), torch.randn(2, 32), "dense"),
    "unet": lambda: (Resnet(), torch.randn(1, 16, 2, 2), "dense"),
    "graphed": lambda: linear("dense"),
}


def build(name):
    """Give the compressed model of this case, an input, and its output."""
    torch.manual_seed(0)
    model, x, variant = CASES[name]()
    summary = qplug.quantize(model.eval(), f"{variant}:protect=false", [(x,)], random_weights=True)
    if not summary.quantized:
        raise qplug.UsageError("it compresses nothing")
    with torch.no_grad():
        output = model(x)
    return qplug.graphed(model) if name == "graphed" else model, x, output


def write(folder):
    folder.mkdir(parents=True)
    for name in CASES:
        try:
            torch.save(build(name), folder / f"{name}.pt")
        except qplug.QplugError as error:
            warnings.warn(f"this release cannot make {name}: {error}", stacklevel=1)


if __name__ == "__main__":
    import pickled_models

    with tempfile.TemporaryDirectory() as site:
        install_halved(site)
        sys.path.append(site)
        pickled_models.write(Path(sys.argv[1]))
