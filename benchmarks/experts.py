"""Device microseconds for one block's two grouped products, with uniform routing that is known beforehand.

    python benchmarks/experts.py --tokens 1 8 32 4096 --humming

"products" has the gate between the two, and "whole" also sorts the picks and adds up their outputs. A few
tokens take a path that does all of that in its two launches. Humming's figure is its two products alone,
under the same routing. The weights are random 4-bit codes in groups of 128, and the inputs are BF16.
"""

import argparse
import functools
import math
import statistics

import torch
from torch.nn import functional

from qplug.measure.capture import capture
from qplug_kernels.experts.runner import GroupedExperts
from qplug_kernels.experts.terms import GivenPicks, Matrix, Storage
from qplug_kernels.weight_only.scaling import Scaling
from qplug_kernels.weight_only.unpacking import Unpacking

# The experts, the picks of a token, the features and the inner width.
SHAPES = [(128, 8, 2048, 768), (256, 8, 2048, 512)]
# Each call of a round has other weights or other picks than those before it, so that none finds them in L2.
BLOCKS, ROUTINGS = 2, 8
CUDA = {"device": "cuda", "dtype": torch.bfloat16}


def random_matrices(count, channels, features):
    group = math.gcd(128, features)
    storage = Storage(
        "PackedBand", channels, features, unpacking=Unpacking(range(-8, 8), Scaling("fp16", group))
    )
    codes = torch.randint(256, (count, channels // 16, features // 64, 512), dtype=torch.uint8, device="cuda")
    scales = torch.randn(count, channels // 16, features // group, 16, device="cuda") / (5 * features**0.5)
    return [Matrix(storage, None, *each) for each in zip(codes, scales.half(), strict=True)]


def swiglu(widened):
    gates, values = widened.chunk(2, -1)
    return functional.silu(gates) * values


def random_block(count, features, inner):
    widening = [[each] for each in random_matrices(count, 2 * inner, features)]
    return GroupedExperts(widening, random_matrices(count, features, inner), swiglu, torch.bfloat16)


def random_picks(tokens, count, picks):
    weights, experts = torch.rand(tokens, count, device="cuda").topk(picks)
    return GivenPicks(experts, weights)


def humming_layer(count, channels, features):
    from humming.layer import HummingLayer

    config = {"dtype": "int4", "group_size": 128}
    layer = HummingLayer(channels, features, config, num_experts=count, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(torch.randn(count, channels, features, **CUDA) / features**0.5)
    layer.transform()
    return layer


def humming_call(layer, x, experts):
    """With the tile that Humming chooses for this many picks, and its routing tables for that tile."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, shape_m=experts.numel(), gemm_type="indexed")
    *_, order, owners, padded = generate_moe_tensors(
        experts.int(), layer.num_experts, "indexed", tuning["block_shape"][0]
    )
    tables = {"sorted_ids": order, "expert_ids": owners, "num_tokens_padded": padded}
    configs = {"compute_config": {"gemm_type": "indexed"}, "tuning_config": tuning}
    return functools.partial(layer, x, top_k=experts.numel() // len(x), **tables, **configs)


def microseconds(contenders, rounds=15):
    """The median for each list of calls, over one of them. The contenders take turns."""
    graphs = {name: capture(calls, 1) for name, calls in contenders.items()}
    samples = [{name: graph.time_ms(1) for name, graph in graphs.items()} for _ in range(rounds)]
    return {name: 1e3 * statistics.median(each[name] for each in samples) for name in graphs}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 4096])
    parser.add_argument("--humming", action="store_true", help="also time the package humming-kernels")
    options = parser.parse_args()
    torch.manual_seed(0)
    for count, picks, features, inner in SHAPES:
        blocks = [random_block(count, features, inner) for _ in range(BLOCKS)]
        sizes = ((2 * inner, features), (features, inner))
        peers = [[humming_layer(count, *size) for size in sizes] for _ in range(BLOCKS * options.humming)]
        for tokens in options.tokens:
            x, widened = torch.randn(tokens, features, **CUDA), torch.randn(tokens * picks, inner, **CUDA)
            routings = [random_picks(tokens, count, picks) for _ in range(ROUTINGS)]
            calls = [(block, routing) for routing in routings for block in blocks]
            contenders = {"whole": [functools.partial(block, x, routing) for block, routing in calls]}
            if tokens > 1:
                contenders["products"] = [
                    functools.partial(block.multiply, x, experts, block.sort(experts))
                    for block, (experts, _) in calls
                ]
            if peers:
                pairs = [
                    (humming_call(first, x, experts), humming_call(second, widened, experts))
                    for experts, _ in routings
                    for first, second in peers
                ]
                contenders["Humming"] = [lambda pair=pair: [call() for call in pair] for pair in pairs]
            touched = statistics.mean(len(routing.experts.unique()) for routing in routings)
            times = ", ".join(f"{name} {time:.1f}" for name, time in microseconds(contenders).items())
            print(
                f"{picks} of {count}, {features} x {inner}, {tokens} tokens on {touched:.0f} experts: {times}"
            )


if __name__ == "__main__":
    main()
