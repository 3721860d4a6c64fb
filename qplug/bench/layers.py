"""Makes the layers that benchmarks time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qplug.results import Case
from qplug.variants.resolve import ResolvedVariant, resolve_variant


@dataclass(frozen=True)
class BenchLayer:
    """Holds one layer of a grid.

    baseline: the float layer.
    subject: the variant's layer, if the maker has it. Otherwise the variant compresses a copy of `baseline`.
    exact: whether the variant holds the very weights of `baseline`. More than rounding error fails the row.
    case: what only the layer itself could tell, added to the case of each of its rows.
    """

    baseline: nn.Linear
    subject: nn.Module | None = None
    exact: bool = False
    case: Case = field(default_factory=dict)


# A backend that makes no layers of its own compresses the decoded weights of this one's.
_SOURCE = "spqr"

# Takes a cell's `layer`, the variant with the cell's options, the device, the dtype and the seed.
Maker = Callable[[Case, ResolvedVariant, torch.device, torch.dtype, int], BenchLayer]


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Make an `nn.Linear` that holds `weight` [N, K] and `bias` [N] themselves."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer.eval()


def random_linear(k: int, n: int, device: torch.device, dtype: torch.dtype, seed: int) -> nn.Linear:
    """Make a layer from K to N features, with normal weights that keep the scale of its input."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).mul_(k**-0.5).to(dtype)

    return linear_from(draw(n, k), draw(n))


def make_linear(
    layer: Case, variant: ResolvedVariant, device: torch.device, dtype: torch.dtype, seed: int
) -> BenchLayer:
    return BenchLayer(random_linear(int(layer["k"]), int(layer["n"]), device, dtype, seed))


def make_block_sparse(
    layer: Case, variant: ResolvedVariant, device: torch.device, dtype: torch.dtype, seed: int
) -> BenchLayer:
    """Make a square layer in which the share `sparsity` of the blocks, chosen at random, is zero."""
    size, block = int(layer["size"]), int(layer["block"])
    side = math.ceil(size / block)
    ranks = torch.randperm(side * side, generator=torch.Generator().manual_seed(seed)).view(side, side)
    pruned = (ranks < round(float(layer["sparsity"]) * side * side)).to(device)
    owners = torch.arange(size, device=device) // block
    baseline = random_linear(size, size, device, dtype, seed)
    baseline.weight.masked_fill_(pruned[owners][:, owners], 0)
    return BenchLayer(baseline, exact=variant.variant.backend == "bsr")


def make_matvec(
    layer: Case, variant: ResolvedVariant, device: torch.device, dtype: torch.dtype, seed: int
) -> BenchLayer:
    """Make a random layer for `k`, `n` and `outliers`, or read the one that is stored at `path`."""
    for maker in (variant, resolve_variant(_SOURCE)):
        hook = maker.plugin.hook.qplug_make_bench_layer
        made = hook(case=layer, options=maker.options, device=device, dtype=dtype, seed=seed)
        if made is not None:
            break
    baseline = linear_from(made.dequantize().to(dtype))
    case: dict[str, int | float] = {}
    if "path" in layer:
        case = {
            "k": made.in_features,
            "n": made.out_features,
            "outliers": getattr(made, "outlier_share", 0.0),
        }
    is_own = maker is variant
    return BenchLayer(baseline, subject=made if is_own else None, exact=is_own, case=case)
