"""How much each replacement, on its own, disturbs the model's output.

Swapping layers in one by one would cost a forward pass for each. Instead one pass gives each layer's
output `y` the form `y + gate * (replacement(x) - y)` with the gate at zero. The gradient of a random
projection of the model's output with respect to a gate is that projection of the layer's error, to first
order, after the rest of the model has amplified or damped it. Its mean square over the projections is the
squared error. One backward pass thus serves all layers, and unlike the difference of two FP16 outputs it
is not drowned in rounding. A layer that no gradient reaches is swapped in after all.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.walk import Site, find_layers
from qplug.errors import UsageError
from qplug.inputs.batches import forked_rng, map_tensors, model_device, run_batch
from qplug.layers.hub_kernels import without_hub_kernels
from qplug.measure.outputs import tensors_in
from qplug.tune.goal import LimitMetric

MAX_BATCHES = 8
# Each row of each batch gives one draw for each projection. With 32, an effect is known to about 25%, and
# layers differ by orders of magnitude.
DRAWS = 32


def estimate_effects(
    model: nn.Module,
    replacements: Mapping[str, nn.Module],
    batches: Sequence[Any],
    metric: LimitMetric,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, float]:
    """Each replacement's effect on the scale of `Limit.additive`: infinite if it makes NaN or overflows."""
    scale, sites = Scale(metric), find_layers(model)
    batches = judged_batches(batches)
    generator = torch.Generator(model_device(model)).manual_seed(0)
    sums: dict[str, float] = defaultdict(float)
    for done, batch in enumerate(batches):
        progress(done, len(batches))
        projections = math.ceil(DRAWS / (len(batches) * _rows(batch)))
        found = _by_gradients(model, sites, replacements, batch, metric, projections, generator)
        with torch.no_grad():
            reference = judged_outputs(model, batch, metric)
            for name, replacement in replacements.items():
                if name not in found:
                    found[name] = by_swapping(sites[name], replacement, batch, reference, metric)
                sums[name] += found[name]
        scale.add(reference)
    return {name: math.inf if math.isnan(total) else total / scale.divisor for name, total in sums.items()}


class Scale:
    """What brings a sum of squared errors over some batches to the scale of `Limit.additive`."""

    def __init__(self, metric: LimitMetric) -> None:
        self.metric = metric
        self._extent, self._peak = 0.0, 1.0

    def add(self, outputs: Sequence[Tensor]) -> None:
        self._extent += sum(_extent(output, self.metric) for output in outputs)
        if self.metric == "psnr_db":
            self._peak = max(self._peak, *(float(_finite(output).abs().max()) for output in outputs))

    @property
    def divisor(self) -> float:
        if not self._extent:
            raise UsageError("the model's output is all zeros, so it has no relative error; use --min-psnr")
        return self._extent * self._peak**2


def judged_batches(batches: Sequence[Any], count: int = MAX_BATCHES) -> list[Any]:
    """Those that effects are estimated on: `count` of them, or all if there are no more.

    They are spread evenly, with both ends: a diffusion model's batches are its timesteps, which differ most.
    """
    if len(batches) <= count:
        return list(batches)
    return [batches[round(index * (len(batches) - 1) / (count - 1))] for index in range(count)]


def _rows(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim > 1), 1)


def judged_outputs(model: nn.Module, batch: Any, metric: LimitMetric) -> list[Tensor]:
    """The tensors that the metric looks at. A model that draws random numbers gets the same each time."""
    with forked_rng(model_device(model)):
        output = run_batch(model, batch)
    floats = [tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.numel()]
    if metric == "kl":
        return [next(tensor for tensor in floats if tensor.ndim in (2, 3))]
    if not floats:
        raise UsageError("the model's output holds no floating-point tensor to judge by; return its scores")
    return floats


def _finite(output: Tensor) -> Tensor:
    """In FP32, with masked values as zeros."""
    return output.detach().float().nan_to_num(0, 0, 0)


def _extent(output: Tensor, metric: LimitMetric) -> float:
    """What a sum of squared errors is divided by: the output's energy, its values, or its tokens."""
    if metric == "rel_error":
        return float(_finite(output).square().sum())
    return output.numel() if metric == "psnr_db" else output[..., 0].numel()


def projection(output: Tensor, metric: LimitMetric, generator: torch.Generator) -> Tensor:
    """A random `v` like `output`, for which the mean of `(v . change) ** 2` is the metric's sum of errors."""
    noise = torch.randn(output.shape, generator=generator, device=generator.device).to(output.device)
    if metric != "kl":
        return noise.to(output.dtype)
    # To second order KL is half the variance of the logits' change under the predicted distribution.
    probabilities = output.detach().float().softmax(-1)
    noise *= (probabilities / 2).sqrt()
    return (noise - probabilities * noise.sum(-1, keepdim=True)).to(output.dtype)


def _by_gradients(
    model: nn.Module,
    sites: Mapping[str, Site],
    replacements: Mapping[str, nn.Module],
    batch: Any,
    metric: LimitMetric,
    projections: int,
    generator: torch.Generator,
) -> dict[str, float]:
    """The sums of errors of the layers that a finite gradient reaches."""
    gates = {name: _Gate(replacement, _rows(batch)) for name, replacement in replacements.items()}
    with contextlib.ExitStack() as stack, torch.enable_grad(), without_hub_kernels(model):
        for name, gate in gates.items():
            stack.enter_context(
                sites[name].module.register_forward_hook(gate, prepend=True, with_kwargs=True)
            )
        try:
            outputs = [output for output in judged_outputs(model, batch, metric) if output.requires_grad]
            used = {name: gate.values for name, gate in gates.items() if gate.values is not None}
            draws = [
                torch.autograd.grad(
                    outputs,
                    list(used.values()),
                    [projection(output, metric, generator) for output in outputs],
                    retain_graph=True,
                    allow_unused=True,
                )
                for _ in range(projections if outputs and used else 0)
            ]
        except RuntimeError:
            # The model has no backward pass, or no room for one. Swapping meets any other fault again.
            return {}
    sums = {
        name: float(torch.stack(gradients).square().sum()) / projections
        for name, gradients in zip(used, zip(*draws, strict=True), strict=False)
        if gradients[0] is not None
    }
    broken = {name: math.inf for name, gate in gates.items() if gate.broken}
    return {name: total for name, total in sums.items() if math.isfinite(total)} | broken


class _Gate:
    """A forward hook that adds zero times a replacement's error. `values` are the zeros, one for each row."""

    def __init__(self, replacement: nn.Module, rows: int) -> None:
        self._replacement = replacement
        self._rows = rows
        self.values: Tensor | None = None
        self.broken = False

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        with torch.no_grad():
            # `forward` leaves out the layer's own hooks, which have either run already or are yet to run.
            args, kwargs = map_tensors(Tensor.detach, (args, kwargs))
            error: Tensor = self._replacement.forward(*args, **kwargs) - output
        # Zero times NaN would spoil the pass for every other layer.
        if not error.isfinite().all():
            self.broken = True
            return output
        if self.values is None:
            self.values = torch.zeros(self._rows, device=output.device, requires_grad=True)
        has_rows = output.ndim > 1 and len(output) == self._rows
        gate = self.values[: self._rows if has_rows else 1].view(-1, *[1] * (output.ndim - 1))
        return output + (gate * error).to(output.dtype)


def by_swapping(
    site: Site, replacement: nn.Module, batch: Any, reference: Sequence[Tensor], metric: LimitMetric
) -> float:
    original = site.module
    site.put(replacement)
    try:
        outputs = judged_outputs(site.model, batch, metric)
    finally:
        site.put(original)
    total = 0.0
    for output, expected in zip(outputs, reference, strict=True):
        change = torch.where(output == expected, 0, output.float() - expected.float())
        if metric == "kl":
            probabilities = expected.float().softmax(-1)
            change = (change - (probabilities * change).sum(-1, keepdim=True)) * (probabilities / 2).sqrt()
        total += float(change.square().sum())
    return total
