"""The layers that benchmarks time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qplug.backends import ResolvedVariant
from qplug.records import Metric
from qplug.results import Case


@dataclass(frozen=True)
class BenchLayer:
    """One layer of a grid.

    baseline: the float layer.
    subject: the variant's layer, if the maker has it. Otherwise the variant compresses a copy of `baseline`.
    exact: whether the variant holds the very weights of `baseline`. More than rounding error fails the row.
    case: what only the layer itself could tell, added to the case of each of its rows.
    metrics: added to each of the variant's rows.
    """

    baseline: nn.Linear
    subject: nn.Module | None = None
    exact: bool = False
    case: Case = field(default_factory=dict)
    metrics: tuple[Metric, ...] = ()


# Takes a cell's `layer`, the variant with the cell's options, the device, the dtype and the seed.
Maker = Callable[[Case, ResolvedVariant, torch.device, torch.dtype, int], BenchLayer]


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """An `nn.Linear` that holds `weight` [N, K] and `bias` [N] themselves."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer.eval()


def random_linear(
    k: int, n: int, device: torch.device, dtype: torch.dtype, seed: int, *, bias: bool = True
) -> nn.Linear:
    """A layer from K to N features, with normal weights that keep the scale of its input."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).mul_(k**-0.5).to(dtype)

    return linear_from(draw(n, k), draw(n) if bias else None)


def make_linear(
    layer: Case, variant: ResolvedVariant, device: torch.device, dtype: torch.dtype, seed: int
) -> BenchLayer:
    return BenchLayer(random_linear(int(layer["k"]), int(layer["n"]), device, dtype, seed))
