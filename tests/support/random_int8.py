"""Random INT8 layers, drawn directly in their stored form."""

import dataclasses

import torch

from qplug_kernels.int8.packing import empty_weights, store_rows


def random_weights(
    outputs, features, sparse, *, taps=1, smooth=False, bias=None, rotate=False, device="cuda"
):
    """`bias` is its dtype, or None. The scales keep outputs near 1 for inputs near 1."""
    weights = empty_weights(outputs, taps, features, sparse, device)
    weights = dataclasses.replace(weights, rotated=rotate)
    used = weights.code_features
    width = used + -used % 4 if sparse else used
    codes = torch.randint(-127, 128, (outputs, taps, width), dtype=torch.int8, device=device)
    codes[..., used:] = 0
    kept = None
    if sparse:
        order = torch.rand(outputs, taps, width // 4, 4, device=device).argsort(-1)
        kept = (order < 2).flatten(2)
    scale = (0.5 + torch.rand(outputs, device=device)) / (73 * (taps * features) ** 0.5)
    store_rows(weights, slice(0, outputs), codes, scale, kept)
    return dataclasses.replace(
        weights,
        input_scale=0.5 + torch.rand(features, device=device) if smooth else None,
        bias=None if bias is None else torch.randn(outputs, device=device).to(bias),
    )
