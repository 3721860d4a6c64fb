"""Random 4-bit weights, drawn directly as codes and scales."""

import torch

from qplug_kernels.int4.weight import Int4Weight, group_of


def random_weight(outputs, features, group=128, device="cuda"):
    """The scales have either sign, and keep outputs near 1 for inputs near 1."""
    group = group_of(features, group)
    codes = torch.randint(-8, 8, (outputs, features), dtype=torch.int8, device=device)
    scales = torch.randn(outputs, -(-features // group), device=device) / (5 * features**0.5)
    return Int4Weight.pack(codes, scales.half(), group)
