"""Stands in for Core ML where there is none: torch runs the model with the weights of a saved package."""

from __future__ import annotations

from collections.abc import Mapping

import torch

import qplug
from qplug_coreml.call import FlatCall
from qplug_coreml.native import Outputs
from qplug_coreml.package import Package
from qplug_coreml.weights import Weight


def simulate(workload: qplug.Workload, package: Package, weights: Mapping[str, Weight]) -> Outputs:
    """The arithmetic is FP32, so this shows what the weights cost, and not what Core ML's FP16 does."""
    call = FlatCall(workload)
    for name, weight in weights.items():
        decoded = torch.tensor(package.read(name)).float()
        for source, is_transposed in weight.sources.items():
            parameter = call.get_parameter(source)
            # Rebinding, unlike copying, leaves the storage that is shared with the user's model alone.
            parameter.data = (decoded.squeeze().T if is_transposed else decoded).reshape(parameter.shape)
    with torch.no_grad():
        return {name: output.numpy() for name, output in call(*call.inputs.values()).items()}
