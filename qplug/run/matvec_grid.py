"""The layers of `qplug bench matvec`."""

from __future__ import annotations

import torch

from qplug.backends import ResolvedVariant, resolve_variant
from qplug.results import Case
from qplug.run.bench_layers import BenchLayer, linear_from

# A backend that makes no layers of its own compresses the decoded weights of this one's.
_SOURCE = "spqr"


def make_layer(
    layer: Case, variant: ResolvedVariant, device: torch.device, dtype: torch.dtype, seed: int
) -> BenchLayer:
    """A random layer for `k`, `n` and `outliers`, or the one that is stored at `path`."""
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
