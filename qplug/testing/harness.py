"""What the checks share: compressed layers, and the measure of whether their outputs are right."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.quantize import quantize
from qplug.compress.summary import Summary
from qplug.compress.walk import is_conv1d
from qplug.inputs.batches import forked_rng
from qplug.variants.resolve import ResolvedVariant

FEATURES = 256
CHANNELS = 32
_IMAGE = (5, 4)
_CALIBRATION_SAMPLES = 512
# Large enough that the bias does not drown a weight in BF16, and below LLM.int8()'s outlier threshold.
_PROBE = 4.0


class Declined(Exception):
    """A check does not apply: the backend skipped its layers, or a library is not installed."""


def require(condition: object, fault: str) -> None:
    """Unlike `assert`, this also holds under `python -O`."""
    if not condition:
        raise AssertionError(fault)


@torch.no_grad()
def measure_map(layer: Callable[[Tensor], Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """A layer as an affine map of flattened samples shaped `like`: FP32 [inputs, outputs] and [outputs].

    A sample with a single nonzero value survives any rounding of activations, so this is exact.
    """
    units = (_PROBE * torch.eye(like.numel(), device=like.device)).to(like.dtype).view(-1, *like.shape)
    offset = layer(torch.zeros_like(units[:1])).float().flatten()
    return (layer(units).float().flatten(1) - offset) / _PROBE, offset


@dataclass
class Case:
    """A model of one compressed layer, beside the float original and the map that it really applies."""

    model: nn.Sequential
    original: nn.Sequential
    sample: Tensor
    matrix: Tensor
    bias: Tensor
    tolerance: float

    @property
    def layer(self) -> nn.Module:
        return self.model[0]

    def random(self, *leading: int) -> Tensor:
        return torch.randn(*leading, *self.sample.shape).to(self.sample)

    def expect(self, input: Tensor, what: str, model: nn.Module | None = None) -> None:
        """Run the model, or a copy of it, and check the output's shape, dtype, device and values."""
        before = input.clone()
        output = (model or self.model)(input)
        what = f"{what} ({self.original[0]})"
        require(torch.equal(input, before), f"{what}: the input was changed")
        require(output.dtype == input.dtype, f"{what}: the output is {output.dtype}, not {input.dtype}")
        require(output.device == input.device, f"{what}: the output is on {output.device}")
        shape = self.original(input.to(self.sample)).shape
        require(output.shape == shape, f"{what}: the output has the shape {output.shape}, not {shape}")
        self.expect_values(input, output, what)

    def expect_values(self, input: Tensor, output: Tensor, what: str) -> None:
        inputs, outputs = self.matrix.shape
        product = input.to(self.matrix).reshape(-1, inputs) @ self.matrix
        error = (output.to(self.matrix).reshape(-1, outputs) - product - self.bias).norm()
        # Libraries may pass through FP16 whatever the dtype is.
        rounding = 2 * max(torch.finfo(output.dtype).eps, torch.finfo(torch.float16).eps)
        allowed = self.tolerance * product.norm() + rounding * (product + self.bias).norm()
        require(error <= allowed, f"{what}: the output is off by {error:.3g}, and {allowed:.3g} is allowed")


class Harness:
    """Compresses layers with one variant on one device."""

    def __init__(self, variant: ResolvedVariant, device: torch.device, tolerance: float) -> None:
        # A lone convolution is its model's first and last, and so would be protected.
        self.variant = replace(variant, core=replace(variant.core, protect=False))
        self.device, self.tolerance = device, tolerance

    def run(self, check: Check) -> None:
        with forked_rng(self.device), torch.no_grad():
            torch.default_generator.manual_seed(0)
            check(self)

    def quantize(self, model: nn.Module, batches: Sequence[Any], calibrated: bool = False) -> Summary:
        """Calibrates if told to, or if the backend takes no layer otherwise. Declines if it takes none."""
        for calibration in (batches,) if calibrated else (None, batches):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "no layer was quantized")
                summary = quantize(model, self.variant, calibration)
            if summary.quantized:
                return summary
        raise Declined(", ".join(summary.counts().skipped))

    def case(self, layer: nn.Linear | nn.Conv2d, calibrated: bool = False) -> Case:
        is_conv = isinstance(layer, nn.Conv2d)
        shape = (layer.weight.shape[1] * getattr(layer, "groups", 1), *(_IMAGE if is_conv else ()))
        original = nn.Sequential(layer).to(self.device).eval()
        sample = layer.weight.new_zeros(shape)
        model = copy.deepcopy(original)
        self.quantize(model, [torch.randn(_CALIBRATION_SAMPLES, *shape).to(sample)], calibrated)
        bias = original(sample[None]).float().flatten()
        return Case(model, original, sample, measure_map(model, sample)[0], bias, self.tolerance)

    def cases(self, *layers: nn.Linear | nn.Conv2d, calibrated: bool = False) -> Iterator[Case]:
        """A case for each layer that the backend takes: by default a linear layer and a convolution."""
        reasons = []
        layers = layers or (linear(), convolution())
        for layer in layers:
            try:
                case = self.case(layer, calibrated)
            except Declined as reason:
                reasons.append(str(reason))
            else:
                yield case
        if len(reasons) == len(layers):
            raise Declined(reasons[0])

    def quantize_with_twin(self, model: nn.Module, batches: Sequence[Any]) -> tuple[Summary, nn.Module]:
        """Compress a model, and return a float copy that has the weights which its layers really apply."""
        twin = copy.deepcopy(model.to(self.device).eval())
        summary = self.quantize(model, batches)
        for name in summary.quantized:
            layer = twin.get_submodule(name)
            weight = layer.get_parameter("weight")
            stored = weight if is_conv1d(layer) else weight.T
            stored.copy_(measure_map(model.get_submodule(name), stored[:, 0])[0])
        return summary, twin

    def expect_close(self, output: Tensor, reference: Tensor, what: str) -> None:
        """For whole models, in which the errors of several layers add up."""
        error = (output - reference).norm() / reference.norm()
        allowed = 2 * self.tolerance
        require(error <= allowed, f"{what}: the relative error is {error:.3g}, and {allowed:.3g} is allowed")


Check = Callable[[Harness], None]


def linear(inputs: int = FEATURES, outputs: int = 384, *, bias: bool = True, gain: float = 1.0) -> nn.Linear:
    """A layer whose outputs are about `gain` times as large as its inputs."""
    layer = nn.Linear(inputs, outputs, bias)
    _randomize(layer, gain)
    return layer


def convolution(*, bias: bool = True, gain: float = 1.0, **geometry: Any) -> nn.Conv2d:
    geometry = {"kernel_size": 3, "padding": 1} | geometry
    layer = nn.Conv2d(CHANNELS, 48, bias=bias, **geometry)
    _randomize(layer, gain)
    return layer


def _randomize(layer: nn.Linear | nn.Conv2d, gain: float) -> None:
    nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.weight[0].numel()))
    if layer.bias is not None:
        nn.init.normal_(layer.bias, std=0.5)
