"""Writes SpQR's per-layer files as the reference implementation does."""

import sys
import types
from unittest import mock

import torch
from torch import nn

from qplug_kernels.spqr.reference import decode_stored

QuantizedLinear = type("QuantizedLinear", (nn.Module,), {"__module__": "spqr_quant.inference"})


def write_packed_file(path, packed, **attributes):
    """A pickled module of spqr-quant's class. The package is importable only while it is written."""
    module = QuantizedLinear()
    vars(module).update(
        {"m": packed.rows, "n": packed.columns, "bits": 3, "beta1": 16, "beta2": 16} | attributes
    )
    module.in_perm = None
    for name, tensor in packed.tensors().items():
        setattr(module, name, nn.Parameter(tensor, requires_grad=False))
    package = types.SimpleNamespace(QuantizedLinear=QuantizedLinear)
    path.parent.mkdir(parents=True, exist_ok=True)
    with mock.patch.dict(sys.modules, {"spqr_quant": package, "spqr_quant.inference": package}):
        torch.save(module, path)


def legacy_content(packed):
    """The quantizer's own dictionary, in which an outlier is the whole weight."""
    dense, outliers = packed.unpack_dense(), packed.unpack_outliers()
    whole = torch.zeros(packed.rows, packed.columns, dtype=torch.float16)
    whole[outliers.rows, outliers.columns] = decode_stored(packed)[outliers.rows, outliers.columns]
    a, b, c, d = ([strip[:, None].clone() for strip in field.T] for field in dense.records.unbind(-1))
    return {
        "quant_weights": dense.weights.to(torch.int8),
        "quant_layer_scale": [strip.reshape(-1, 16).to(torch.int8) for strip in dense.scales.T],
        "quant_layer_zeros": [strip.reshape(-1, 16).to(torch.int8) for strip in dense.zeros.T],
        "quant_layer_scale_qq_scale": a,
        "quant_layer_zero_qq_scale": b,
        "quant_layer_scale_qq_zero": c,
        "quant_layer_zero_qq_zero": d,
        "outliers_matrix": whole.to_sparse(),
        "perm": packed.permutation().int(),
        "weight_shape": whole.shape,
        "groupsize": 16,
        "keep_last_columns": 0,
        "save_float_dtype": torch.float16,
    }
