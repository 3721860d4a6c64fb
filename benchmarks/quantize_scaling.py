"""The peak memory and the time of `qplug.quantize`, on stacks of Llama-shaped layers in BF16. Linux only.

python benchmarks/quantize_scaling.py [VARIANT]
"""

import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

import qplug

WIDTH, HIDDEN = 2048, 5632
SHAPES = [(WIDTH, WIDTH)] * 4 + [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


@torch.no_grad()
def build(blocks):
    with torch.device("meta"):
        layers = [nn.Linear(*shape, bias=False, dtype=torch.bfloat16) for shape in SHAPES * blocks]
    model = nn.Sequential(*layers).to_empty(device="cpu")
    # Drawing a billion numbers would take longer than quantizing them.
    values = torch.randn(WIDTH * HIDDEN, dtype=torch.bfloat16)
    for weight in model.parameters():
        weight.view(-1).copy_(values[: weight.numel()])
    return model


def measure(variant, blocks):
    qplug.quantize(nn.Sequential(nn.Linear(64, 64)), variant)  # Imports the backend.
    model = build(blocks)
    held = sum(weight.nbytes for weight in model.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident("VmRSS"), time.process_time()
    qplug.quantize(model, variant)
    seconds, extra = time.process_time() - start, resident("VmHWM") - before
    print(
        f"{held / 2e6:5.0f}M parameters, {held / 1e6:5.0f} MB: "
        f"peak +{extra / 1e6:.0f} MB ({extra / held:.1%}), "
        f"{(resident('VmRSS') - before) / 1e6:+.0f} MB afterwards, {seconds:.1f} CPU seconds"
    )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        for blocks in ("5", "10", "20"):
            subprocess.run([sys.executable, __file__, *(sys.argv[1:] or ["dense"]), blocks], check=True)
