"""Tokens a second through `qplug.graphed(model).generate`, by the wall clock from the first token on.

    python benchmarks/decoding.py baseline int4 spqr dense --batch 1 32
    python benchmarks/decoding.py baseline int4 --shape qwen-1.5b --compiled

The weights are random and in BF16, and are compressed without calibration, which takes no time to speak of.
"""

import argparse
import copy
import itertools
import statistics

import torch
from transformers import LlamaConfig, Qwen2Config

import qplug
from qplug.measure.generation import generate_exactly, time_generation
from qplug_models.llama import LLAMA_8B, random_language_model

SHAPES = {
    "llama-8b": LlamaConfig(**LLAMA_8B),
    "qwen-1.5b": Qwen2Config(
        vocab_size=151936,
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        eos_token_id=151643,
    ),
}


def speeds(model, tokens, count, **arguments):
    """The first call's seconds; then the medians of the first token's milliseconds and of tokens a second."""
    first_call, *runs = (time_generation(model, tokens, count, **arguments) for _ in range(4))
    first_ms, rest_ms = map(statistics.median, zip(*runs, strict=True))
    return sum(first_call) / 1e3, first_ms, 1e3 * len(tokens) * (count - 1) / rest_ms


@torch.no_grad()
def divergences(fast, model, tokens, count, **arguments):
    """The KL from the eager model's prediction to the loop's, at each token that the loop wrote."""
    output = generate_exactly(
        fast, tokens[:1], count, return_dict_in_generate=True, output_logits=True, **arguments
    )
    eager = model(output.sequences[:, :-1], logits_to_keep=count).logits[0].float().log_softmax(-1)
    return (eager.exp() * (eager - torch.cat(output.logits).log_softmax(-1))).sum(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--prompt", type=int, nargs="+", default=[512])
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--compiled", action="store_true", help="also time generate() with a static cache")
    options = parser.parse_args()
    baseline = random_language_model(SHAPES[options.shape], torch.device("cuda"), torch.bfloat16, seed=0)
    for variant in options.variants:
        model = baseline
        if variant != "baseline":
            qplug.quantize(model := copy.deepcopy(baseline), variant, random_weights=True)
        fast = qplug.graphed(model)
        for batch, length in itertools.product(options.batch, options.prompt):
            tokens = torch.randint(model.config.vocab_size, (batch, length), device="cuda")
            line = "first call {:.1f} s, first token {:.1f} ms, {:.0f} tokens/s"
            print(
                f"{variant}, batch {batch}, prompt {length}:",
                line.format(*speeds(fast, tokens, options.new)),
                end="",
            )
            divergence = divergences(fast, model, tokens, options.new).mean()
            print(f", KL {divergence:.2g}, {fast.generate.implementation}")
            if options.compiled:
                print(
                    "  compiled:",
                    line.format(*speeds(model, tokens, options.new, cache_implementation="static")),
                )


if __name__ == "__main__":
    main()
