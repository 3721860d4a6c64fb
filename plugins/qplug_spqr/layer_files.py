"""Reads the files of SpQR's per-layer folders, with torch's restricted unpickler and without spqr-quant."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_kernels.spqr.packing import (
    CODE_BITS,
    MAX_CODE,
    MAX_COLUMNS,
    TENSOR_DTYPES,
    TILE,
    DenseCodes,
    PackedWeight,
    pack,
)
from qplug_kernels.spqr.validation import check_packed
from qplug_spqr.quantizer import residual_outliers

_PACKED_CLASS = "spqr_quant.inference.QuantizedLinear"
# Where the quantizer's own files keep A, B, C and D.
_RECORD_KEYS = (
    "quant_layer_scale_qq_scale",
    "quant_layer_zero_qq_scale",
    "quant_layer_scale_qq_zero",
    "quant_layer_zero_qq_zero",
)
_ONLY_FORMAT = "only 3-bit weights, scales and zero points in 16 x 16 tiles can be read"


class _PackedModule:
    """Takes the attributes of a pickled `QuantizedLinear`, and has no behaviour for a file to invoke."""


def load_restricted(path: str | os.PathLike[str]) -> Any:
    """A PyTorch save file that holds only tensors, plain containers and packed SpQR modules."""
    try:
        with torch.serialization.safe_globals([(_PackedModule, _PACKED_CLASS)]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own message advises loading without the restriction.
        name = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it asks to run {name[1]}, which is refused" if name else "it is no PyTorch file of tensors"
        raise qplug.CheckpointError(f"cannot read {path}: {cause}") from error
    except OSError as error:
        raise qplug.CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        raise qplug.CheckpointError(f"cannot read {path}: it is damaged, or no PyTorch file") from error


def read_layer_file(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> PackedWeight:
    """One layer, either packed by spqr-quant or as the SpQR quantizer wrote it. Raises `CheckpointError`."""
    content = load_restricted(path)
    try:
        if isinstance(content, _PackedModule):
            rows, columns, tensors = _from_module(vars(content))
        elif isinstance(content, dict) and "quant_weights" in content:
            rows, columns, tensors = _from_quantizer_output(content)
        else:
            raise ValueError("it is no SpQR layer")
        return check_packed(rows, columns, {name: tensor.to(device) for name, tensor in tensors.items()})
    except KeyError as error:
        raise qplug.CheckpointError(f"cannot read {path}: it lacks {error}") from error
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise qplug.CheckpointError(f"cannot read {path}: {' '.join(str(error).split())}") from error


def _from_module(state: Mapping[str, Any]) -> tuple[int, int, dict[str, Tensor]]:
    if (state["bits"], state["beta1"], state["beta2"]) != (CODE_BITS, TILE, TILE):
        raise ValueError(_ONLY_FORMAT)
    held = {**state, **state["_parameters"]}
    tensors = {name: held[name] for name in TENSOR_DTYPES if held.get(name) is not None}
    return int(state["m"]), int(state["n"]), tensors


def _from_quantizer_output(saved: Mapping[str, Any]) -> tuple[int, int, dict[str, Tensor]]:
    rows, columns = saved["quant_weights"].shape
    if rows % TILE or columns % TILE or columns > MAX_COLUMNS or saved.get("keep_last_columns"):
        raise ValueError(f"{_ONLY_FORMAT}, with up to {MAX_COLUMNS} columns and all of them quantized")

    def by_strip(key: str, length: int) -> Tensor:
        if len(saved[key]) != columns // TILE or any(item.numel() != length for item in saved[key]):
            raise ValueError(_ONLY_FORMAT)
        return torch.stack([item.flatten() for item in saved[key]], dim=1)

    codes = [saved["quant_weights"], by_strip("quant_layer_scale", rows), by_strip("quant_layer_zeros", rows)]
    if any(((each < 0) | (each > MAX_CODE) | (each % 1 != 0)).any() for each in codes):
        raise ValueError(_ONLY_FORMAT)
    records = torch.stack([by_strip(key, rows // TILE) for key in _RECORD_KEYS], dim=-1).half()
    weights, scales, zeros = (each.byte() for each in codes)
    dense = DenseCodes(weights, scales, zeros, records)
    # Here an outlier replaces the dense value, whereas the packed format adds to it.
    outliers = residual_outliers(_dense_matrix(saved["outliers_matrix"], rows, columns), dense)
    permutation = saved.get("perm")
    if permutation is not None and not torch.equal(permutation.long().sort().values, torch.arange(columns)):
        raise ValueError(f"perm is no permutation of {columns} columns")
    return rows, columns, pack((rows, columns), dense, outliers, permutation, "csr").tensors()


def _dense_matrix(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape != (rows, columns):
        raise ValueError(f"outliers_matrix has the shape {list(matrix.shape)}, not {[rows, columns]}")
    if matrix.layout == torch.sparse_coo:
        # Loading doesn't check a sparse tensor's indices, and `to_dense` would follow them.
        matrix = torch.sparse_coo_tensor(
            matrix._indices(), matrix._values(), matrix.shape, check_invariants=True
        )
        return matrix.float().to_dense()
    if matrix.layout != torch.strided:
        raise ValueError(f"outliers_matrix must be a sparse COO tensor, not {matrix.layout}")
    return matrix.float()
