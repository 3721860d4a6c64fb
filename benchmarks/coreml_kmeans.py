"""Compare qplug's k-means with coremltools' on the weights of one converted model.

    python benchmarks/coreml_kmeans.py --model google/ddpm-cifar10-32 --nbits 8

Both sides start from the same FP16 package, and are timed until their palettized package is on disk.
"""

import argparse
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import coremltools as ct
import numpy as np
import torch
from coremltools.optimize.coreml import OpPalettizerConfig, OptimizationConfig, palettize_weights
from tabulate import tabulate

import qplug
from qplug.run.workloads import build_workload, model_plugins
from qplug_coreml.conversion import convert_once
from qplug_coreml.package import Package
from qplug_coreml.palettize import palettize

TARGET_SPEEDUP = 3
TARGET_ERROR_RATIO = 1.02


@contextmanager
def timed(seconds):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    seconds += [time.perf_counter() - wall, time.process_time() - cpu]


def squared_errors(source, palettized, names, suffix=""):
    differences = (palettized.read(name + suffix).astype(np.float64) - source.read(name) for name in names)
    return np.array([np.square(difference).sum() for difference in differences])


def compare(workload, nbits, folder):
    conversion = convert_once(workload, folder)
    source, names = conversion.package, list(conversion.weights)
    our_folder, their_folder = folder / "qplug.mlpackage", folder / "coremltools.mlpackage"
    our_seconds, their_seconds = [], []
    with timed(our_seconds):
        palettize(source, conversion.weights, our_folder, nbits, group_size=None)

    kmeans = OpPalettizerConfig(mode="kmeans", nbits=nbits, weight_threshold=0)
    config = OptimizationConfig(op_name_configs=dict.fromkeys(names, kmeans))
    with timed(their_seconds):
        model = ct.models.MLModel(str(source.folder), skip_model_load=True)
        palettize_weights(model, config).save(str(their_folder))

    ours = squared_errors(source, Package(our_folder), names)
    theirs = squared_errors(source, Package(their_folder), names, suffix="_palettized")
    rows = [["coremltools", *their_seconds, theirs.sum()], ["qplug", *our_seconds, ours.sum()]]
    wall_speedup, cpu_speedup = np.divide(their_seconds, our_seconds)
    error_ratio = ours.sum() / theirs.sum()
    print(f"{len(names)} tensors, {sum(source.read(name).size for name in names):,} weights, {nbits} bits")
    print(tabulate(rows, ["", "wall, s", "CPU, s", "squared error"], floatfmt=".5g"))
    print(f"speed-up {wall_speedup:.1f}x wall, {cpu_speedup:.1f}x CPU (target: at least {TARGET_SPEEDUP}x)")
    print(f"error ratio {error_ratio:.4f} (target: at most {TARGET_ERROR_RATIO})")
    print(f"error ratio of the worst tensor {np.max(ours[theirs > 0] / theirs[theirs > 0]):.4f}")
    return wall_speedup >= TARGET_SPEEDUP and error_ratio <= TARGET_ERROR_RATIO


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="a hub name or a folder")
    parser.add_argument("--nbits", type=int, default=8, choices=[1, 2, 3, 4, 6, 8])
    args = parser.parse_args()
    plugins = model_plugins(["hub"])
    workload = build_workload(args.model, torch.device("cpu"), torch.float32, qplug.Settings(), plugins)
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(0 if compare(workload, args.nbits, Path(folder)) else 1)


if __name__ == "__main__":
    main()
