"""Checks on the values at the edges: zeros, the ends of FP16's range, NaN and inf."""

from __future__ import annotations

import torch

from qplug.errors import UsageError
from qplug.testing.harness import Harness, convolution, linear, require


def zero_input(harness: Harness) -> None:
    for case in harness.cases():
        input = case.random(4)
        input[2] = 0
        case.expect(input, "a batch with an all-zero sample")
        case.expect_values(input[2], case.model(input)[2], "an all-zero sample must give the bias")


def zero_weight(harness: Harness) -> None:
    for case in harness.cases(linear(gain=0), convolution(gain=0)):
        require(not case.matrix.any(), "an all-zero weight must give the bias")
        case.expect(case.random(4), "an all-zero weight must give the bias")
    layers = (linear(), convolution())
    for layer in layers:
        layer.weight[3] = 0
        layer.weight[:, 5] = 0
    for case in harness.cases(*layers):
        case.expect(case.random(4), "a weight with an all-zero row and column")


def large_activations(harness: Harness) -> None:
    for case in harness.cases(
        linear(bias=False, gain=0.05).half(), convolution(bias=False, gain=0.05).half()
    ):
        for count in (1, 20):
            input = case.random(count).float().mul(30_000).clamp(-60_000, 60_000).half()
            case.expect(input, "FP16 activations near 60,000")


def small_activations(harness: Harness) -> None:
    for case in harness.cases(linear(bias=False, gain=500).half(), convolution(bias=False, gain=500).half()):
        for count in (1, 20):
            case.expect(case.random(count).float().mul(1e-6).half(), "FP16 activations near 1e-6")


def scales_survive_half(harness: Harness) -> None:
    # FP16 still holds these weights to half a percent, but not a scale that is a hundredth of them.
    for case in harness.cases(linear(bias=False, gain=6e-5), convolution(bias=False, gain=6e-5)):
        input = case.random(8).mul(1000).half()
        case.expect(input, "tiny weights after .half(); keep scales in FP32", case.model.half())


def nonfinite_input(harness: Harness) -> None:
    for dtype in (torch.float32, torch.float16):
        for case in harness.cases(linear().to(dtype), convolution().to(dtype)):
            # A pruned layer need not read every feature, but it must read this one.
            feature = int(case.matrix.norm(dim=1).argmax())
            for value in (torch.nan, torch.inf, -torch.inf):
                input = case.random(5)
                input.view(5, -1)[2, feature] = value
                output = case.model(input)
                require(not output[2].isfinite().all(), f"{value} in a {dtype} sample left no trace")
                others = [0, 1, 3, 4]
                case.expect_values(input[others], output[others], f"the samples beside one with {value}")


def nonfinite_weight(harness: Harness) -> None:
    for case in harness.cases():
        layer = case.original[0]
        layer.get_parameter("weight")[1, 2] = torch.nan
        try:
            harness.quantize(torch.nn.ModuleDict({"poisoned": layer}), [])
        except UsageError as error:
            require("poisoned" in str(error), f"the refusal does not name the layer: {error}")
        else:
            require(False, "a weight with NaN was not refused")


CHECKS = (
    zero_input,
    zero_weight,
    large_activations,
    small_activations,
    scales_survive_half,
    nonfinite_input,
    nonfinite_weight,
)
