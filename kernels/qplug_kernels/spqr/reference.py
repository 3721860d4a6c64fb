"""Decodes packed SpQR weights in plain torch, on any device, with the format's roundings."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from qplug_kernels.spqr.packing import TILE, DenseCodes, PackedWeight


def decode_grids(scale_codes: Tensor, zero_codes: Tensor, records: Tensor) -> tuple[Tensor, Tensor]:
    """FP16 scales and zero points, from their codes [M, ...] and the tiles' records [M / 16, ..., 4]."""
    a, b, c, d = records.repeat_interleave(TILE, dim=0).unbind(-1)
    return a * (scale_codes.half() - c), b * (zero_codes.half() - d)


def decode_dense(dense: DenseCodes) -> Tensor:
    """FP16 [rows, columns] in stored order, without outliers."""
    scales, zeros = decode_grids(dense.scales, dense.zeros, dense.records)
    groups = dense.weights.unflatten(1, (-1, TILE)).half()
    return groups.sub_(zeros[..., None]).mul_(scales[..., None]).flatten(1)


def decode_stored(packed: PackedWeight) -> Tensor:
    """FP16 [rows, columns] in stored order."""
    weight = decode_dense(packed.unpack_dense())
    outliers = packed.unpack_outliers()
    weight[outliers.rows, outliers.columns] += outliers.values
    return weight


def decode(packed: PackedWeight) -> Tensor:
    """FP16 [out_features, in_features] in the layer's own column order."""
    stored = decode_stored(packed)[: packed.out_features]
    return stored.index_select(1, packed.permutation().argsort()[: packed.in_features])


class ReferenceRunner:
    """Decodes the weight for each call, so that only the packed tensors stay in memory."""

    implementation = "reference"

    def __init__(self, packed: PackedWeight, bias: Tensor | None) -> None:
        self.packed = packed
        self.bias = bias

    def __call__(self, input: Tensor) -> Tensor:
        packed, bias = self.packed, None if self.bias is None else self.bias.float()
        padded = functional.pad(input.float(), (0, packed.columns - packed.in_features))
        weight = decode_stored(packed)[: packed.out_features].float()
        return functional.linear(padded[..., packed.permutation()], weight, bias).to(input.dtype)
