"""How calibration's time and memory grow with the experts in a block, and what separate experts cost a call.

Each size runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import multiprocessing
import resource
import time

import torch
import transformers

import qplug


def call_ms(model, tokens):
    times = []
    for _ in range(5):
        start = time.process_time()
        model(tokens)
        times.append(time.process_time() - start)
    return 1e3 * min(times)


@torch.no_grad()
def measure(experts, variant):
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 1024}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, num_experts=experts, **sizes)
    model, tokens = transformers.Qwen3MoeForCausalLM(config).eval(), torch.randint(1024, (8, 256))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    before = call_ms(model, tokens[:1, :1])
    # Naming it imports it, which is no part of the work.
    quantize, peak = qplug.quantize, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.process_time()
    quantize(model, variant, tokens.split(1))
    seconds = time.process_time() - start
    added = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak)
    after = call_ms(model, tokens[:1, :1])
    print(f"{experts} experts, {weights / 1e6:.0f} MB: {seconds:.1f} CPU seconds, {added / 1e6:.0f} MB more")
    print(f"  one token: {before:.1f} ms stacked, {after:.1f} ms compressed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variant", default="int4")
    parser.add_argument("--experts", type=int, nargs="+", default=[16, 128])
    arguments = parser.parse_args()
    for count in arguments.experts:
        process = multiprocessing.get_context("spawn").Process(
            target=measure, args=(count, arguments.variant)
        )
        process.start()
        process.join()
