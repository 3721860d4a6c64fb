"""Decodes packed SpQR weights in plain torch, on any device, with the format's roundings."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.runtime import fallback_name
from qplug_kernels.spqr.packing import TILE, DenseCodes, PackedWeight


def decode_grids(scale_codes: Tensor, zero_codes: Tensor, records: Tensor) -> tuple[Tensor, Tensor]:
    """FP16 scales and zero points, from their codes [..., M] and their tiles' records [..., M / 16, 4]."""
    a, b, c, d = records.movedim(-1, 0)[..., None].expand(-1, *records.shape[:-1], TILE).flatten(-2)
    return _decode_codes(scale_codes, a, c), _decode_codes(zero_codes, b, d)


def decode_dense(dense: DenseCodes) -> Tensor:
    """FP16 [rows, columns] in stored order, without outliers. It is column-major."""
    grids = decode_grids(dense.scales.T, dense.zeros.T, dense.records.transpose(0, 1))
    scales, zeros = (each.contiguous()[:, None] for each in grids)
    strips = dense.weights.T.reshape(len(scales), TILE, -1)
    return _decode_codes(strips, scales, zeros).contiguous().flatten(0, 1).T


def _decode_codes(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    # Rounding the FP32 difference gives the same half, and a CPU subtracts halves many times slower.
    return codes.to(torch.float32, copy=True).sub_(zeros.float()).half().mul_(scales)


def decode_stored(packed: PackedWeight) -> Tensor:
    """FP16 [rows, columns] in stored order. It is column-major."""
    weight = decode_dense(packed.unpack_dense())
    outliers = packed.unpack_outliers()
    by_column, places = weight.T.view(-1), outliers.columns * packed.rows + outliers.rows
    by_column.index_copy_(0, places, (by_column.index_select(0, places).float() + outliers.values).half())
    return weight


def decode(packed: PackedWeight) -> Tensor:
    """FP16 [out_features, in_features] in the layer's own column order."""
    columns = decode_stored(packed).T.index_select(0, packed.permutation().argsort()[: packed.in_features])
    return columns.T[: packed.out_features].contiguous()


class ReferenceRunner:
    """Decodes the weight for each call, so that only the packed tensors stay in memory."""

    decodes_on_every_call = True

    def __init__(self, packed: PackedWeight, bias: Tensor | None) -> None:
        self.packed = packed
        self.bias = bias
        self.implementation = fallback_name(packed.device)

    def __call__(self, input: Tensor) -> Tensor:
        packed, bias = self.packed, None if self.bias is None else self.bias.float()
        padded = functional.pad(input.float(), (0, packed.columns - packed.in_features))
        weight = decode_stored(packed)[: packed.out_features].float()
        return functional.linear(padded.index_select(-1, packed.permutation()), weight, bias).to(input.dtype)
