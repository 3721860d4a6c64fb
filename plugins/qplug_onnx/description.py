"""Tells the core what `onnx` holds of a model, and at how many bytes."""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import qplug
from qplug_onnx.companion_files import write_companions
from qplug_onnx.graph_files import MAX_INLINE_BYTES
from qplug_onnx.rules import VARIANTS, stored_bits, stored_block

# These bound the bytes of nodes, names and small constants.
_MAX_GRAPH_BYTES = 65536
_MAX_MODULE_BYTES = 1500
_MAX_LAYER_BYTES = 4000
_SERVING = """\
ONNX Runtime runs `onnx/model.onnx` with its default options. Give this folder to optimum's `ORTModel` classes
with `subfolder="onnx"`, or to sentence-transformers with `backend="onnx"`."""


def describe(model: nn.Module, companions: Mapping[str, Any]) -> qplug.ExportFormat:
    return qplug.ExportFormat(
        variants=VARIANTS,
        layer_bytes=layer_bytes,
        float_bytes=functools.partial(float_bytes, model, companions),
        serving=_SERVING,
        also_holds=("convolution", "rotation", "sparsity"),
        copied_on_disk=["codes"],
        max_held_bytes=MAX_INLINE_BYTES,
    )


def layer_bytes(weight: qplug.Codes | Tensor) -> int:
    """Give the most bytes that a weight adds to the export."""
    if isinstance(weight, Tensor):
        return 4 * weight.numel()
    outputs, features = weight.values.shape
    others = _MAX_LAYER_BYTES + (0 if weight.input_scale is None else weight.input_scale.nbytes)
    if weight.rounds_inputs:
        return outputs * (features + 4) + others
    bits, block = stored_bits(weight), stored_block(weight)
    blocks = -(-features // block)
    zero_points = -(-blocks * bits // 8) * weight.format.zero_point
    scale_bytes = 2 if weight.format.scales in ("fp16", "bf16") else 4
    return outputs * (blocks * (block * bits // 8 + scale_bytes) + zero_points) + others


def float_bytes(model: nn.Module, companions: Mapping[str, Any]) -> int:
    """Give the most bytes of the export with no layer compressed."""
    with tempfile.TemporaryDirectory() as folder:
        write_companions(model, companions, Path(folder))
        others = sum(path.stat().st_size for path in Path(folder).rglob("*"))
    tensors = itertools.chain(model.parameters(), model.buffers())
    graph = _MAX_GRAPH_BYTES + _MAX_MODULE_BYTES * len(list(model.named_modules(remove_duplicate=False)))
    return sum(each.numel() * max(each.element_size(), 4) for each in tensors) + graph + others
