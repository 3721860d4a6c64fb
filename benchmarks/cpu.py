"""Speed-ups over FP32 on a CPU, with each variant's error, and its bytes in memory over those on disk.

    python benchmarks/cpu.py
    ONEDNN_MAX_CPU_ISA=AVX2 python benchmarks/cpu.py unet-small --threads 2

The models take turns, and a speed-up is the median of the rounds' ratios. A language model is timed on one
step of decoding. One thread is timed by the process's own clock, which other work disturbs little.
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path

import torch

import qplug
from qplug.measure.generation import generate_exactly
from qplug.measure.memory import held_bytes
from qplug.measure.outputs import tensors_in
from qplug.run.workloads import build_workload, model_plugins

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = ["microsoft/resnet-50", "google/ddpm-cifar10-32", "unet-small", LANGUAGE_MODEL]
PROMPT_TOKENS, NEW_TOKENS = 32, 10


class Arrivals(list):
    """A streamer for `generate` that notes when each token comes."""

    def __init__(self, clock):
        self.clock = clock

    def put(self, tokens):
        self.append(self.clock())

    def end(self):
        pass


def seconds(model, workload, clock):
    if "input_ids" in workload.kwargs and model.can_generate():
        generate_exactly(model, workload.kwargs["input_ids"], NEW_TOKENS, streamer=(times := Arrivals(clock)))
        return (times[-1] - times[1]) / (NEW_TOKENS - 1)
    start = clock()
    model(*workload.args, **workload.kwargs)
    return clock() - start


def error(model, workload):
    output, expected = (
        next(iter(tensors_in(each(*workload.args, **workload.kwargs)))) for each in (model, workload.model)
    )
    return float((output - expected).norm() / expected.norm())


def compressed(workload, variant):
    """Calibrated on the timed input, which gives the layers their usual passes. `int4` has none to gain."""
    model = copy.deepcopy(workload.model)
    batch = dict(workload.kwargs) if not workload.args else workload.args
    qplug.quantize(model, variant, None if variant.startswith("int4") else [batch])
    return model


def disk_bytes(model):
    with tempfile.TemporaryDirectory() as folder:
        qplug.save(model, Path(folder, "model"))
        return sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))


def measure(name, options):
    settings = qplug.Settings(seq_len=PROMPT_TOKENS if name == LANGUAGE_MODEL else None)
    workload = build_workload(name, torch.device("cpu"), torch.float32, settings, model_plugins())
    clock = time.process_time if options.threads == 1 else time.perf_counter
    variants = options.variants or ["dense", *(["int4:embeddings=true"] if name == LANGUAGE_MODEL else [])]
    for variant in variants:
        model = compressed(workload, variant)
        errors = f"error {error(model, workload):.4f}"
        if variant.startswith(("dense", "sparse")):
            errors += (
                f" (reference {error(compressed(workload, variant + ':kernel=reference'), workload):.4f})"
            )
        seconds(model, workload, clock)
        rounds = [
            [seconds(each, workload, clock) for each in (workload.model, model)]
            for _ in range(options.rounds)
        ]
        speedup = statistics.median(before / after for before, after in rounds)
        before, after = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        ran = {each.qplug_implementation for each in model.modules() if hasattr(each, "qplug_implementation")}
        print(
            f"{name}, {variant}: {speedup:.2f}x, {before:.1f} to {after:.1f} ms, {errors}, "
            f"{held_bytes(model) / disk_bytes(model):.3f} of its size on disk, {' + '.join(sorted(ran))}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--variants", nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with torch.no_grad():
        for name in options.models:
            measure(name, options)


if __name__ == "__main__":
    main()
