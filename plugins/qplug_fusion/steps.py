"""A layer together with the norm before it and the addition after it.

Each step runs fused if its layers' runners offer that, and otherwise calls the modules one by one, so a block
that mixes backends gains where it can. Callers have checked that the modules are the stock ones, that nothing
hooks them, and that the input is a 16-bit CUDA tensor that needs no gradient.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from qplug_kernels.int8.cuda import Norm, group_norm
from qplug_kernels.steps import Steps


def project(
    layer: nn.Module,
    x: Tensor,
    norm: nn.LayerNorm | None = None,
    geglu: bool = False,
    addend: Tensor | None = None,
) -> Tensor:
    """`layer(norm(x))` for [..., K]; then `values * gelu(gates)` of its halves; then plus `addend`."""
    fused = Steps(norm, gate="gelu" if geglu else None).ask(layer, x)
    if fused and x.shape[-1] == layer.in_features and (addend is None or _is_like_output(addend, x, layer)):
        return fused(_rows(x), None if addend is None else _rows(addend))
    output: Tensor = layer(x if norm is None else norm(x))
    if geglu:
        values, gates = output.chunk(2, dim=-1)
        output = values * functional.gelu(gates)
    return output if addend is None else output + addend


def project_all(layers: Sequence[nn.Module], x: Tensor, norm: nn.LayerNorm | None = None) -> Sequence[Tensor]:
    """`layer(norm(x))` for each of several layers, as one quantize pass and one GEMM."""
    fused = Steps(norm, others=layers[1:]).ask(layers[0], x)
    if fused and x.shape[-1] == layers[0].in_features:
        return list(fused(_rows(x)))
    x = x if norm is None else norm(x)
    return [layer(x) for layer in layers]


def convolve(
    layer: nn.Module,
    x: Tensor,
    norm: nn.GroupNorm | None = None,
    silu: bool = False,
    addend: Tensor | None = None,
) -> Tensor:
    """`layer(silu(norm(x))) + addend` for [B, C, H, W], where `addend` is like the output or is [B, N]."""
    x = channels_last(x)
    if fused := Steps(norm, "silu" if silu else None).ask(layer, x):
        if addend is not None:
            addend = _rows(addend) if addend.ndim == 2 else channels_last(addend)
        return fused(x, addend)
    output: Tensor = layer(x if norm is None else normalize(norm, x, silu))
    if addend is None:
        return output
    return output + (addend[:, :, None, None] if addend.ndim == 2 else addend)


def normalize(norm: nn.GroupNorm, x: Tensor, silu: bool = False) -> Tensor:
    """`silu(norm(x))` for [B, C, H, W], channels-last. torch's own would transpose it there and back."""
    if x.shape[1] == norm.num_channels and (described := Norm.of(norm, x.dtype, x.device, silu)):
        return group_norm(channels_last(x), described)
    normalized: Tensor = norm(x)
    return functional.silu(normalized) if silu else normalized


def channels_last(x: Tensor) -> Tensor:
    if x.is_contiguous(memory_format=torch.channels_last) and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.channels_last)


def _rows(x: Tensor) -> Tensor:
    return (
        x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    )


def _is_like_output(addend: Tensor, x: Tensor, layer: nn.Module) -> bool:
    same_kind = addend.dtype == x.dtype and addend.device == x.device
    return same_kind and addend.shape == (*x.shape[:-1], layer.out_features)
