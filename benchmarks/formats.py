"""Device microseconds for a Llama block's four products in each weight-only format, summed.

    python benchmarks/formats.py int3 int4 nvfp4 --rows 1 16 --humming

The weights are random, the inputs are BF16, and copies of the layers take turns so that none is found in L2.
"""

import argparse
import functools

import torch
from experts import CUDA, microseconds

import qplug

SHAPES = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
COPIES = 4
FP4 = {"dtype": "float4e2m1"}
# Humming's name for each format that it has.
PEERS = {
    "nvfp4": FP4 | {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4": FP4 | {"group_size": 32, "scale_dtype": "float8e8m0"},
}
for bits in (2, 3, 4, 5, 6, 8):
    name, config = f"int{bits}" + "-weights" * (bits == 8), {"dtype": f"int{bits}", "group_size": 128}
    PEERS |= {name: config, f"{name}:zero_point=true": config | {"has_zero_point": True}}


def own_block(variant):
    layers = torch.nn.ModuleList(torch.nn.Linear(*shape, bias=False, **CUDA) for shape in SHAPES)
    qplug.quantize(layers, f"{variant}:protect=false")
    return layers


def humming_block(variant):
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    def product(features, outputs):
        layer = HummingLayer(outputs, features, PEERS[variant], torch_dtype=torch.bfloat16).cuda()
        layer.load_from_unquantized(torch.randn(outputs, features, **CUDA) / features**0.5)
        layer.transform()
        # This is the tile that Humming chooses. Left alone, it would also compile those of other sizes.
        tuning = functools.cache(lambda rows: get_heuristics_config(layer.humming_config, shape_m=rows))
        return lambda x: layer(x, tuning_config=tuning(len(x)))

    return [product(*shape) for shape in SHAPES]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--humming", action="store_true", help="also time the package humming-kernels")
    options = parser.parse_args()
    for variant in options.variants:
        makers = {"qplug": own_block} | (
            {"Humming": humming_block} if options.humming and variant in PEERS else {}
        )
        blocks = {name: [make(variant) for _ in range(COPIES)] for name, make in makers.items()}
        for rows in options.rows:
            inputs = [torch.randn(rows, features, **CUDA) for features, _ in SHAPES]
            contenders = {
                name: [
                    functools.partial(*call) for block in copies for call in zip(block, inputs, strict=True)
                ]
                for name, copies in blocks.items()
            }
            times = (f"{name} {len(SHAPES) * time:.1f}" for name, time in microseconds(contenders).items())
            print(f"{variant}, {rows} rows: {', '.join(times)}", flush=True)


if __name__ == "__main__":
    main()
