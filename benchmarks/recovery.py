"""What a recovery takes in time and memory, and what it gives.

    python benchmarks/recovery.py HuggingFaceTB/SmolLM2-135M-Instruct int4:recover=350 \\
        --data wikitext-eval.txt --calibration wikitext-calibration.txt
    python benchmarks/recovery.py google/ddpm-cifar10-32 sparse:recover=700
    python benchmarks/recovery.py llama-8b:layers=2 int4:recover=50 --dtype bfloat16 --by-block

A language model is measured under the reference protocol, and a pipeline on 32 images of 20 steps.
"""

import argparse
import copy
import functools
import time

import torch

import qplug
from qplug.compress.calibration.source import calibration_for
from qplug.measure.clocks import synchronize
from qplug.run.compressing import recovery_for
from qplug.run.workloads import build_workload, choose_device, model_plugins
from qplug_metrics.diffusion import diffusion_metrics
from qplug_metrics.likelihood import likelihood_metrics

IMAGES = 32


class Stages:
    """Prints progress now and then, and after each stage its time and the most memory that it took."""

    def __init__(self, device):
        self.device, self.stage, self.peak = device, "preparing", None
        self.start = self.began = self.printed = time.perf_counter()

    def __call__(self, doing, done=0, total=0):
        if (stage := doing.partition(",")[0]) != self.stage:
            self.end_stage()
            self.stage = stage
        if time.perf_counter() - self.printed > 10:
            self.printed = time.perf_counter()
            print(f"    {doing} {done}/{total}", flush=True)

    def end_stage(self):
        synchronize(self.device)
        peak = None
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
            self.peak = max(peak, self.peak or 0)
        print(f"{self.stage}: {time.perf_counter() - self.began:.1f} s{gigabytes(peak)}", flush=True)
        self.began = self.printed = time.perf_counter()

    def report(self):
        self.end_stage()
        print(f"in all: {time.perf_counter() - self.start:.1f} s{gigabytes(self.peak)}")


def gigabytes(peak):
    return "" if peak is None else f", peak {peak / 1e9:.1f} GB"


def quality(model, baseline, workload, settings):
    if pipeline := workload.companions.get("pipeline"):
        return diffusion_metrics(pipeline, model, baseline, "", qplug.Settings(samples=settings.samples))
    return likelihood_metrics(model, baseline, workload.evaluation)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("variant")
    parser.add_argument("--data")
    parser.add_argument("--calibration")
    parser.add_argument("--calibration-samples", type=int)
    parser.add_argument("--samples", type=int, help="windows (8) or images (32) to measure on")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--device")
    parser.add_argument("--by-block", action="store_true")
    options = parser.parse_args()
    device = choose_device(options.device)
    settings = qplug.Settings(
        data=options.data,
        samples=options.samples or (None if options.data else IMAGES),
        calibration=options.calibration,
        calibration_samples=options.calibration_samples,
    )
    workload = build_workload(options.model, device, getattr(torch, options.dtype), settings, model_plugins())
    model = workload.model
    # Off the device, so that the peaks are the recovery's own. Random weights have no quality to measure.
    baseline = None if workload.random_weights else copy.deepcopy(model).cpu()

    stages = Stages(device)
    summary = qplug.quantize(
        model,
        options.variant,
        functools.partial(calibration_for, workload, settings),
        random_weights=workload.random_weights,
        progress=functools.partial(stages, "compressing"),
        recovery=qplug.Recovery(
            recovery_for(workload, settings).pipeline, settings, options.by_block, stages
        ),
    )
    stages.report()
    print(summary, flush=True)
    if baseline is not None and (options.data or "pipeline" in workload.companions):
        with torch.no_grad():
            metrics = quality(model, baseline.to(device), workload, settings)
        figures = ", ".join(f"{metric.name} {metric.value:.4g}" for metric in metrics)
        print(f"{options.variant} on {summary.implementation}: {figures}")


if __name__ == "__main__":
    main()
