"""Tokens a second through `qplug.graphed(model).generate`, by the wall clock from the first token on.

    python benchmarks/decoding.py baseline int4 spqr dense --batch 1 32
    python benchmarks/decoding.py baseline int4 --shape qwen3-30b-a3b --batch 1 32 --prompt 512 128 --paired
    python benchmarks/decoding.py baseline int4 --shape qwen-1.5b --compiled

The weights are random and in BF16, and are compressed without calibration.
"""

import argparse
import contextlib
import copy
import gc
import itertools
import statistics

import torch
import transformers

import qplug
from qplug.measure.generation import generate_exactly, time_generation
from qplug.measure.memory import stored_bytes
from qplug_models import language_shapes

SHAPES = language_shapes.SHAPES | {
    "qwen-1.5b": lambda layers: transformers.Qwen2Config(
        vocab_size=151936,
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=layers or 28,
        num_attention_heads=12,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        eos_token_id=151643,
    ),
    "glm4-moe-lite": lambda layers: transformers.Glm4MoeLiteConfig(num_hidden_layers=layers or 47),
}
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}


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


@torch.no_grad()
def experts_touched(fast, model, tokens, count):
    """The mean number of distinct experts that a block's step uses, since few would flatter a batch."""
    blocks, counts = [each for name, each in model.named_modules() if name.endswith(".experts")], []

    def note(module, arguments):
        picks = arguments[1].view(len(tokens), -1, arguments[1].shape[-1])
        counts.extend(len(picks[:, step].unique()) for step in range(-count, 0, 16))

    if not blocks:
        return ""
    sequences = generate_exactly(fast, tokens, count)
    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(note))
        model(sequences, logits_to_keep=1, use_cache=False)
    return f", {statistics.mean(counts):.0f} of {blocks[0].num_experts} experts a step"


def measure(model, label, options):
    fast, line = qplug.graphed(model), "first call {:.1f} s, first token {:.1f} ms, {:.0f} tokens/s"
    for batch, length in (zip if options.paired else itertools.product)(options.batch, options.prompt):
        tokens = torch.randint(model.config.vocab_size, (batch, length), device="cuda")
        fast.generate.release()
        torch.cuda.reset_peak_memory_stats()
        figures = line.format(*speeds(fast, tokens, options.new))
        figures += f", peak {torch.cuda.max_memory_allocated() / stored_bytes(model):.3f} of the checkpoint"
        if options.sampled:
            figures += f", sampled {speeds(fast, tokens, options.new, **SAMPLED)[2]:.0f} tokens/s"
        if batch > 1:
            figures += experts_touched(fast, model, tokens, options.new)
        else:
            figures += f", KL {divergences(fast, model, tokens, options.new).mean():.2g}"
        print(
            f"{label}, batch {batch}, prompt {length}: {figures}, {fast.generate.implementation}", flush=True
        )
        if options.compiled:
            print(
                "  compiled:", line.format(*speeds(model, tokens, options.new, cache_implementation="static"))
            )
    fast.generate.release()


def compress_by_copying(model, variant):
    """Random layers of one size decode equally fast, so one is compressed and the others copy it."""
    blocks, compressed = model.model.layers, {}
    for name, layer in [each for each in blocks.named_modules() if type(each[1]) is torch.nn.Linear]:
        if (kind := (layer.weight.shape, layer.bias is None)) not in compressed:
            qplug.quantize(holder := torch.nn.Sequential(layer), f"{variant}:protect=false")
            compressed[kind] = holder[0]
        blocks.set_submodule(name, copy.deepcopy(compressed[kind]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=["llama-8b"])
    parser.add_argument("--layers", type=int, help="fewer than the shape's own")
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--prompt", type=int, nargs="+", default=[512])
    parser.add_argument("--paired", action="store_true", help="give each batch only the prompt in its place")
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--copied", action="store_true", help="compress one layer of each size for all")
    parser.add_argument("--sampled", action="store_true", help=f"also time {SAMPLED}")
    parser.add_argument("--compiled", action="store_true", help="also time generate() with a static cache")
    options = parser.parse_args()
    for shape, variant in itertools.product(options.shape, options.variants):
        # Each is built anew, since a card does not hold the larger ones twice.
        config = SHAPES[shape](options.layers)
        model = language_shapes.random_language_model(config, torch.device("cuda"), torch.bfloat16, seed=0)
        if variant != "baseline" and options.copied:
            compress_by_copying(model, variant)
        elif variant != "baseline":
            qplug.quantize(model, variant, random_weights=True)
        measure(model, f"{shape} {variant}", options)
        del model
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
