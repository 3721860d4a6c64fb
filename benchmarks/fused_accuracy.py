"""How far a fused and an unfused `dense` model lie from the FP16 one, on real weights and data.

python benchmarks/fused_accuracy.py facebook/dinov2-small PHOTOS OTHER_PHOTOS      # on a GPU
python benchmarks/fused_accuracy.py distilbert/distilbert-base-uncased TEXT OTHER_TEXT
"""

import copy
import sys

import torch

import qplug
from qplug.run.workloads import build_workload, model_plugins


@torch.no_grad()
def main(ref, data, calibration):
    settings = qplug.Settings(data=data, calibration=calibration)
    workload = build_workload(ref, torch.device("cuda", 0), torch.float16, settings, model_plugins())

    def outputs(model):
        return torch.cat(
            [qplug.run_batch(model, batch)[0].flatten().float() for batch in workload.evaluation]
        )

    expected = outputs(workload.model)
    for variant in ("dense", "dense:fuse=false"):
        model = copy.deepcopy(workload.model)
        summary = qplug.quantize(model, variant, workload.calibration)
        error = (outputs(model) - expected).norm() / expected.norm()
        print(f"{ref}, {variant} on {summary.implementation}: relative error {error:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
