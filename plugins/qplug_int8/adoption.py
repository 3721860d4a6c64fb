"""Makes a layer of another tool's INT8 codes."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import nn

import qplug
from qplug_int8.layers import build_layer, unsupported
from qplug_int8.options import DenseOptions
from qplug_int8.prerotated import PrerotatedLinear
from qplug_kernels.int8.packing import check_contents, empty_weights, store_rows
from qplug_kernels.int8.rotation import rotate
from qplug_kernels.int8.weights import K_ALIGNMENT


def adopt(layer: nn.Linear, codes: qplug.Codes) -> tuple[str, nn.Module] | None:
    """Take int8 values [N, K] and scales [N, 1], and give the variant and its layer. Raises `ValueError`."""
    if reason := unsupported(layer):
        raise ValueError(reason)
    device, rotation = codes.values.device, codes.input_rotation
    if rotation is not None and not torch.allclose(rotation.abs(), rotation.abs().amax()):
        return None
    native = codes.rotated_as(rotate(torch.eye(K_ALIGNMENT, device=device)))
    weights = empty_weights(layer.out_features, 1, layer.in_features, False, device)
    store_rows(weights, slice(None), (native or codes).values[:, None], codes.scales.float().flatten(), None)
    check_contents(weights)
    built = build_layer(layer, replace(weights, rotated=native is not None), DenseOptions())
    if rotation is not None and native is None:
        built = PrerotatedLinear(built, rotation.sign().to(torch.int8))
    return f"dense:smooth=false:rotate={str(rotation is not None).lower()}", built
