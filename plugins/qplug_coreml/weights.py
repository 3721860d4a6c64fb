"""Finds which constants of a package are the model's weights, and which parameters they came from.

Conversion renames, merges and transposes constants, so they are recognised by their values. A mask or any
other constant that equals no parameter is therefore never taken for a weight.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from qplug_coreml.kmeans import Halves
from qplug_coreml.package import Package, shape_of, type_of

MIN_VALUES = 2048

SMALL = f"fewer than {MIN_VALUES} values"
NOT_HALF = "too large for FP16, or used in FP32"
NOT_A_PARAMETER = "a buffer, or computed from parameters"
SHARED = "used in two layouts"

# The inputs that can hold a weight, and the axis of its output channels.
_CHANNEL_AXES = {
    "linear": {"weight": 0},
    "conv": {"weight": 0},
    "conv_transpose": {"weight": 1},
    "gather": {"x": 0},
    "matmul": {"x": -2, "y": -1},
}


@dataclass(frozen=True)
class Weight:
    """`axis` counts the output channels. `sources` says of each equal parameter whether it is transposed."""

    axis: int
    sources: dict[str, bool]


def find_weights(
    package: Package, parameters: Mapping[str, torch.Tensor]
) -> tuple[dict[str, Weight], dict[str, int]]:
    """The weights by their names in the package, and how many were passed over for each reason."""
    sources = _fingerprint_parameters(parameters)
    found: dict[str, Weight] = {}
    skipped: Counter[str] = Counter()
    for name, axis in _constant_operands(package).items():
        output = package.operations[name].outputs[0]
        if math.prod(shape_of(output)) < MIN_VALUES:
            skipped[SMALL] += 1
        elif type_of(output) != "FLOAT16":
            skipped[NOT_HALF] += 1
        elif equal := sources.get(_fingerprint(package.read(name))):
            found[name] = Weight(axis, equal)
        else:
            skipped[NOT_A_PARAMETER] += 1
    # A parameter can stand for only one palettized constant when torch runs the decoded weights.
    uses = Counter(source for weight in found.values() for source in weight.sources)
    weights = {name: w for name, w in found.items() if all(uses[source] == 1 for source in w.sources)}
    return weights, dict(skipped + Counter({SHARED: len(found) - len(weights)}))


def _constant_operands(package: Package) -> dict[str, int]:
    """The floating-point constants that stand where a weight can, each with its channel axis."""
    axes = {}
    for operation in package.operations.values():
        for operand, axis in _CHANNEL_AXES.get(operation.type, {}).items():
            source = _source(package, operation, operand)
            if source is None or source.type != "const":
                continue
            output = source.outputs[0]
            if type_of(output).startswith("FLOAT") and (rank := len(shape_of(output))) >= 2:
                if flag := _source(package, operation, f"transpose_{operand}"):
                    (is_transposed,) = flag.attributes["val"].immediateValue.tensor.bools.values
                    axis = {-1: -2, -2: -1}[axis] if is_transposed else axis
                axes[output.name] = axis % rank
    return axes


def _source(package: Package, operation: Any, operand: str) -> Any:
    """The operation that makes an operand, or `None` if it is left out or is an input of the model."""
    if operand not in operation.inputs:
        return None
    return package.operations.get(operation.inputs[operand].arguments[0].name)


def _fingerprint_parameters(parameters: Mapping[str, torch.Tensor]) -> dict[str, dict[str, bool]]:
    sources: defaultdict[str, dict[str, bool]] = defaultdict(dict)
    for name, parameter in parameters.items():
        if parameter.ndim < 2:
            continue
        halves = parameter.half()
        sources[_fingerprint(halves.numpy())][name] = False
        if parameter.ndim == 2:
            sources[_fingerprint(halves.T.contiguous().numpy())].setdefault(name, True)
    return sources


def _fingerprint(values: Halves) -> str:
    return f"{values.squeeze().shape} {hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()}"
