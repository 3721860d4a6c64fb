"""Times `dense` on UNets of several shapes: eagerly, on the device and through `qplug.graphed`.

python benchmarks/unet_shapes.py      # on a GPU
"""

import copy
import functools
import statistics

import torch

import qplug
from qplug.measure.clocks import Effort, time_device, time_eager
from qplug_models.unet_hooks import qplug_build_model

DEVICE = torch.device("cuda", 0)
EFFORT = Effort(repeats=7, seconds=0)
WORKLOADS = [("unet", 6), ("unet", 1), ("unet:size=96", 6), ("unet-xl", 2)]


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


@torch.no_grad()
def measure(ref, batch):
    settings = qplug.Settings(batch=batch, calibration_samples=1)
    workload = qplug_build_model(ref=ref, device=DEVICE, dtype=torch.float16, seed=0, settings=settings)
    model = copy.deepcopy(workload.model)
    qplug.quantize(model, "dense", workload.calibration, random_weights=True)
    calls = [
        functools.partial(each, **workload.kwargs) for each in (workload.model, model, qplug.graphed(model))
    ]
    expected, fused, replayed = (call()[0] for call in calls)
    # A global hook keeps every block unfused.
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        unfused = calls[1]()[0]
    float_eager, eager, graphed = map(statistics.median, time_eager(calls, DEVICE, EFFORT))
    rotations = [[call] for call in calls[:2]]
    float_device, device = map(statistics.median, time_device(rotations, DEVICE, EFFORT, float_eager))
    print(
        f"{ref}, batch {batch}: eager {float_eager:.1f} -> {eager:.1f} ms, "
        f"device {float_device:.2f} -> {device:.2f} ms ({float_device / device:.2f}x), "
        f"graphed {graphed:.2f} ms; "
        f"error {error(fused, expected):.4f} fused and {error(unfused, expected):.4f} unfused, "
        f"{error(fused, unfused):.4f} between them, {error(replayed, fused):.4f} graphed against eager",
        flush=True,
    )


if __name__ == "__main__":
    for ref, batch in WORKLOADS:
        measure(ref, batch)
