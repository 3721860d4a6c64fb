"""Spells a transformer's float steps in the ways that ONNX Runtime runs most quickly on a CPU."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset21 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

_LOWEST = torch.finfo(torch.float32).min


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Translate torch's attention with a finite mask, which spares two passes that clear the scores of NaN.

    A query that may see no key, as one in padding, then gets the values' mean in place of zeros.
    """
    if is_causal or enable_gqa or len(query.shape) != 4 or not isinstance(query.shape[-1], int):
        return aten_scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
    scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    scores = op.Mul(scores, query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == ir.DataType.BOOL
        scores = op.Add(
            scores, op.Where(attn_mask, 0.0, _LOWEST) if is_boolean else op.Max(attn_mask, _LOWEST)
        )
    return op.MatMul(op.Softmax(scores, axis=-1), value)


def keep_norms_apart(graph: ir.Graph) -> None:
    """Turn each Add before a norm into a Sum. ONNX Runtime would fuse the two into a far slower operator."""
    for node in graph:
        source = node.inputs[0].producer() if node.op_type == "LayerNormalization" else None
        if source is not None and source.op_type == "Add":
            source.op_type = "Sum"
