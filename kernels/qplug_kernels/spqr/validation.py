"""Checks packed tensors that come from a file, since the kernels follow their indices blindly."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from qplug_kernels.spqr.packing import MAX_COLUMNS, TENSOR_DTYPES, TILE, PackedWeight


def check_packed(out_features: int, in_features: int, tensors: Mapping[str, Tensor]) -> PackedWeight:
    """The weight of that shape that `tensors` hold. Raises `ValueError`, naming the first fault."""
    _require(
        0 < in_features <= MAX_COLUMNS, f"SpQR holds 1 to {MAX_COLUMNS} input features, not {in_features}"
    )
    _require(out_features > 0, "the layer has no output features")
    if odd := (tensors.keys() ^ TENSOR_DTYPES.keys()) - {"in_perm"}:
        raise ValueError(f"the tensor {min(odd)} is {'unexpected' if min(odd) in tensors else 'missing'}")
    for name, tensor in tensors.items():
        dtype = TENSOR_DTYPES[name]
        _require(isinstance(tensor, Tensor) and tensor.layout == torch.strided, f"{name} is no plain tensor")
        _require(
            tensor.numel() == 0 or (tensor.dtype == dtype and tensor.ndim == 1),
            f"{name} must be a vector of {dtype}, not {tensor.dtype} of shape {list(tensor.shape)}",
        )
    plain = {name: tensor.detach().flatten().contiguous() for name, tensor in tensors.items()}
    packed = PackedWeight.from_tensors(out_features, in_features, plain)
    _check_dense(packed)
    _check_outliers(packed)
    _check_permutation(packed)
    return packed


def _check_dense(packed: PackedWeight) -> None:
    words, shape = packed.rows * packed.columns // TILE, [packed.out_features, packed.in_features]
    found = len(packed.dense_weights)
    _require(found == words, f"dense_weights has {found} words, but a weight of shape {shape} has {words}")
    records = packed.unpack_records()
    _require(records.isfinite().all(), "dense_weights holds a scale or a zero point that is NaN or inf")
    _require(
        torch.equal(records, packed.unpack_records(copy=1)),
        "dense_weights is damaged: the two copies of a tile's record differ",
    )


def _check_outliers(packed: PackedWeight) -> None:
    offsets, csr, ptcsr = packed.row_offsets, packed.rows + 1, packed.rows // TILE + 1
    _require(
        len(offsets) in (csr, ptcsr),
        f"row_offsets has {len(offsets)} entries, not {csr} (CSR) or {ptcsr} (PTCSR)",
    )
    _require(
        offsets[0] == 0 and (offsets[1:] >= offsets[:-1]).all() and offsets[-1] == len(packed.col_vals),
        "row_offsets must start at 0, never fall, and end at the length of col_vals",
    )
    _require(
        packed.layout == "csr" or not (offsets % TILE).any(), "PTCSR's row_offsets must be multiples of 16"
    )
    outliers = packed.unpack_outliers()
    _require(
        (outliers.columns < packed.columns).all(), f"col_vals names a column beyond {packed.columns - 1}"
    )
    positions = outliers.rows * packed.columns + outliers.columns
    _require((positions.diff() > 0).all(), "the columns in col_vals must rise within each row")
    _require(outliers.values.isfinite().all(), "col_vals holds a value that is NaN or inf")


def _check_permutation(packed: PackedWeight) -> None:
    _require(
        torch.equal(packed.permutation().sort().values, torch.arange(packed.columns, device=packed.device)),
        f"in_perm is no permutation of {packed.columns} columns",
    )


def _require(condition: bool | Tensor, message: str) -> None:
    if not condition:
        raise ValueError(message)
