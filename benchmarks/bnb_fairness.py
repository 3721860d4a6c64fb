"""Times the `bnb` backend beside bitsandbytes' own modules, to show that it is fair to them.

python benchmarks/bnb_fairness.py
"""

import copy
import statistics
import time

import bitsandbytes as bnb
import torch
from torch import nn

import qplug

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE, CALLS = (torch.float16, 30) if DEVICE == "cuda" else (torch.float32, 1)
INPUTS, OUTPUTS = 1280, 5120


def own_module(layer, kind):
    if kind == "int8":
        module = bnb.nn.Linear8bitLt(INPUTS, OUTPUTS, has_fp16_weights=False, threshold=6.0)
    else:
        module = bnb.nn.Linear4bit(
            INPUTS, OUTPUTS, compute_dtype=DTYPE, compress_statistics=False, quant_type=kind
        )
    module.load_state_dict(layer.state_dict())
    return module.to(DEVICE).eval()


def microseconds(module, input):
    start = time.perf_counter()
    for _ in range(CALLS):
        module(input)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS * 1e6


@torch.no_grad()
def main():
    layer = nn.Linear(INPUTS, OUTPUTS).to(DEVICE, DTYPE)
    for kind in ("int8", "nf4"):
        model = nn.Sequential(copy.deepcopy(layer))
        qplug.quantize(model, f"bnb:kind={kind}")
        modules = (model[0], own_module(layer, kind))
        for rows in (1, 512, 4096) if DEVICE == "cuda" else (1, 128):
            input = torch.randn(rows, INPUTS).to(DEVICE, DTYPE)
            rounds = [[microseconds(module, input) for module in modules] for _ in range(8)]
            ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
            difference = (modules[0](input) - modules[1](input)).abs().max()
            print(
                f"{kind} M={rows}: qplug {ours:.0f} µs, bitsandbytes {theirs:.0f} µs, "
                f"outputs differ by at most {difference:.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
