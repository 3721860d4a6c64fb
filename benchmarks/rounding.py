"""The bits, the KL and the calibration time of some variants of a language model.

    python benchmarks/rounding.py HuggingFaceTB/SmolLM2-135M-Instruct int4 int4:method=gptq int3 \\
        --data wikitext-eval.txt --calibration wikitext-calibration.txt

The defaults are those of the reference protocol. The model may be a local folder. To compress a part of its
depth, give a variant such as `int4:include=*.layers.[0-5].*`.
"""

import argparse
import copy
import math
import time

import torch

import qplug
from qplug.layers.base import decoded_weights
from qplug.layers.label import compressed_layers
from qplug.measure.clocks import synchronize
from qplug.measure.memory import bits_per_weight
from qplug.run.workloads import build_workload, choose_device, model_plugins


@torch.no_grad()
def predictions(model, batches):
    """Yield each window's log-probabilities [tokens, vocabulary] for every token but its first."""
    # A GPU would otherwise spend most of the time compiling kernels.
    with decoded_weights(model, "on every call"):
        for batch in batches:
            yield qplug.run_batch(model, batch).logits[:, :-1].flatten(0, 1).float().log_softmax(-1)


def divergences(model, batches, references):
    """The KL of each window, as a tensor."""
    pairs = zip(predictions(model, batches), references, strict=True)
    return torch.stack([(theirs.exp() * (theirs - ours)).sum(-1).mean() for ours, theirs in pairs])


def bits(model):
    layers = list(compressed_layers(model))
    weights = sum(math.prod(label.shape) for _, _, label in layers)
    return bits_per_weight((layer for _, layer, _ in layers), weights) if weights else math.nan


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--data", required=True)
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--calibration-samples", type=int, default=32)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--device")
    options = parser.parse_args()
    device = choose_device(options.device)
    flags = ("data", "calibration", "samples", "calibration_samples", "seq_len")
    settings = qplug.Settings(**{flag: getattr(options, flag) for flag in flags})
    workload = build_workload(options.model, device, getattr(torch, options.dtype), settings, model_plugins())
    calibration = workload.calibration()
    references = list(predictions(workload.model, workload.evaluation))

    print(f"{options.model} on {device}, calibrated on {calibration.source}")
    print(f"{'variant':40} {'bits':>5} {'KL':>7} {'stderr':>7} {'seconds':>8} {'CPU seconds':>12}")
    for variant in options.variants:
        model = copy.deepcopy(workload.model)
        synchronize(device)
        start, cpu_start = time.perf_counter(), time.process_time()
        qplug.quantize(model, variant, calibration, finalize=False)
        synchronize(device)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        kl = divergences(model, workload.evaluation, references)
        print(
            f"{variant:40} {bits(model):5.2f} {kl.mean():7.4f} {kl.std() / len(kl) ** 0.5:7.4f} "
            f"{seconds:8.1f} {cpu_seconds:12.1f}",
            flush=True,
        )
        del model


if __name__ == "__main__":
    main()
