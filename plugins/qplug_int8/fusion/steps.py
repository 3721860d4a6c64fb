"""A layer together with the norm before it and the addition after it.

Each step runs as fused kernels if its layers are INT8 ones on a CUDA kernel, and otherwise calls the modules
one by one, so a block that mixes backends gains where it can. Callers have checked that the modules are the
stock ones, that nothing hooks them, and that the input is a 16-bit CUDA tensor that needs no gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from qplug_int8.layers import Int8Layer
from qplug_kernels.int8.cuda import ConvRunner, LinearRunner, Norm, group_norm

AnyNorm = nn.LayerNorm | nn.GroupNorm
Fused = TypeVar("Fused", LinearRunner, ConvRunner)


def project(
    layer: nn.Module,
    x: Tensor,
    norm: nn.LayerNorm | None = None,
    geglu: bool = False,
    addend: Tensor | None = None,
) -> Tensor:
    """`layer(norm(x))` for [..., K]; then `values * gelu(gates)` of its halves; then plus `addend`."""
    fused = _fused_runner([layer], x, norm, geglu, _fuse_linears)
    if fused and x.shape[-1] == layer.in_features and (addend is None or _is_like_output(addend, x, layer)):
        return fused(_rows(x), None if addend is None else _rows(addend))
    output: Tensor = layer(x if norm is None else norm(x))
    if geglu:
        values, gates = output.chunk(2, dim=-1)
        output = values * functional.gelu(gates)
    return output if addend is None else output + addend


def project_all(layers: Sequence[nn.Module], x: Tensor, norm: nn.LayerNorm | None = None) -> Sequence[Tensor]:
    """`layer(norm(x))` for each of several layers, as one quantize pass and one GEMM."""
    fused = _fused_runner(layers, x, norm, False, _fuse_linears)
    if fused and x.shape[-1] == layers[0].in_features:
        return fused(_rows(x)).unbind()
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
    fused = _fused_runner([layer], x, norm, silu, _fuse_conv)
    if fused and (addend is None or fused.can_add(x, addend)):
        if addend is not None:
            addend = _rows(addend) if addend.ndim == 2 else channels_last(addend)
        return fused(x, addend)
    output: Tensor = layer(x if norm is None else normalize(norm, x, silu))
    if addend is None:
        return output
    return output + (addend[:, :, None, None] if addend.ndim == 2 else addend)


def normalize(norm: nn.GroupNorm, x: Tensor, silu: bool = False) -> Tensor:
    """`silu(norm(x))` for [B, C, H, W], channels-last. torch's own would transpose it there and back."""
    if described := _describe(norm, x, silu):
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


def _describe(norm: AnyNorm, x: Tensor, silu: bool) -> Norm | None:
    """`None` if the kernels cannot apply this norm to `x`."""
    weight, bias = norm.weight, norm.bias
    if weight is None or bias is None:
        return None
    groups = norm.num_groups if isinstance(norm, nn.GroupNorm) else None
    described = Norm(weight.detach(), bias.detach(), norm.eps, groups, silu)
    return described if described.suits(x) else None


def _fused_runner(
    layers: Sequence[nn.Module],
    x: Tensor,
    norm: AnyNorm | None,
    activation: bool,
    fuse: Callable[[list[Any], Norm | None, bool], Fused | None],
) -> Fused | None:
    """The fused runner, or `None` if there can be none.

    It is kept on the first layer's own runner, so it goes when that layer's tensors move or change.
    """
    if not all(isinstance(layer, Int8Layer) for layer in layers):
        return None
    runners: list[Any] = [layer.runner for layer in layers]
    first = runners[0]
    if not isinstance(first, LinearRunner | ConvRunner):
        return None
    key = (runners[1:], x.dtype, x.device, activation, None if norm is None else _identity(norm))
    if first.fusion is None or first.fusion[0] != key:
        described = None if norm is None else _describe(norm, x, activation)
        possible = first.device == x.device and (norm is None or described is not None)
        first.fusion = (key, fuse(runners, described, activation) if possible else None)
    fused: Fused | None = first.fusion[1]
    return fused


def _identity(norm: AnyNorm) -> tuple[object, ...]:
    # The fused runner holds these tensors' storage, so an equal address does mean the same values.
    return (
        norm.eps,
        *(None if tensor is None else tensor.data_ptr() for tensor in norm._parameters.values()),
    )


def _fuse_linears(runners: list[Any], norm: Norm | None, geglu: bool) -> LinearRunner | None:
    if not all(isinstance(runner, LinearRunner) for runner in runners):
        return None
    layers = [runner.layers[0] for runner in runners]
    if not LinearRunner.can_fuse(layers, norm, geglu):
        return None
    return LinearRunner(layers, runners[0].implementation, norm, geglu)


def _fuse_conv(runners: list[Any], norm: Norm | None, silu: bool) -> ConvRunner | None:
    (runner,) = runners
    if not ConvRunner.can_fuse(runner.weights, norm):
        return None
    return ConvRunner(runner.weights, runner.geometry, runner.implementation, norm)
