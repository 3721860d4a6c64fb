"""Tells the core which variants ComfyUI holds of a model, and at how many bytes."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

import qplug
from qplug_export.advice import Rules
from qplug_export.comfyui.container import MAX_ENTRY_BYTES, MAX_METADATA_BYTES
from qplug_export.comfyui.file import MAX_ROLES
from qplug_export.comfyui.layout import denoisers_of, stored_layers
from qplug_export.comfyui.schemes import FP4_ALIGNMENT, tiled_shape
from qplug_export.refusal import SAVE_INSTEAD
from qplug_export.skeleton import linear_layers
from qplug_kernels.int8.weights import K_ALIGNMENT

_SERVING = """\
Put each `.safetensors` file into `ComfyUI/models/diffusion_models`, and choose it in the node "Load Diffusion
Model" with the default `weight_dtype`. The text encoders and the VAE are the source's."""
# A layer's marker and global scale take fewer.
_MAX_MARKER_BYTES = 128


def _options(model: Any, backend: str, options: Any, core: Mapping[str, str]) -> dict[str, str]:
    needed = {"embeddings": "false"} if core.get("embeddings") == "true" else {}
    if backend != "dense":
        return needed
    # ComfyUI chooses its attention by a flag of its own, and reads none from a file.
    needed |= {"attention": "float"} if getattr(options, "attention", None) == "int8" else {}
    layers = linear_layers(model)
    # The layers outside the blocks are mostly protected, and one of those should not cost all the rotation.
    compressed = [layer for layer in layers.values() if hasattr(layer, "export_codes")]
    in_blocks = [layer for name, layer in layers.items() if re.search(r"(blocks|layers)\.\d+\.", name)]
    has_odd_width = any(layer.in_features % K_ALIGNMENT for layer in compressed or in_blocks)
    return needed | {"smooth": "false"} | ({"rotate": "false"} if has_odd_width else {})


def _unfit(skeleton: Any, backend: str) -> list[str]:
    layers = linear_layers(skeleton).items() if backend == "nvfp4" else ()
    return [name for name, layer in layers if any(size % FP4_ALIGNMENT for size in layer.weight.shape)]


# ComfyUI's FP8 has one scale for a whole layer, and diffusers refuses the negative scales of `int8-weights`.
RULES = Rules("comfyui", ("dense", "nvfp4"), _options, _unfit, unheld=("fp8-weights", "int8-weights"))


def describe(model: Any, companions: Mapping[str, Any]) -> qplug.ExportFormat:
    files = len(denoisers_of(model))
    if added := list(companions.get("unused_tensors", ())):
        raise qplug.UsageError(
            f'comfyui has no place for {added[0]!r}; pass companions={{"unused_tensors": {{}}}} to leave it '
            f"out, or {SAVE_INSTEAD}"
        )

    def float_bytes() -> int:
        state = model.state_dict().values()
        return sum(each.nbytes + MAX_ROLES * MAX_ENTRY_BYTES for each in state) + files * MAX_METADATA_BYTES

    return qplug.ExportFormat(
        variants=RULES.backends,
        layer_bytes=_layer_bytes,
        float_bytes=float_bytes,
        fused=[parts for _, parts in stored_layers(model) if len(parts) > 1],
        serving=_SERVING,
        also_holds=["rotation"],
    )


def _layer_bytes(weight: qplug.Codes | Tensor) -> int:
    if isinstance(weight, Tensor):
        return weight.nbytes
    (rows, features), groups = weight.values.shape, weight.scales.shape[1]
    scales = math.prod(tiled_shape(rows, groups)) if weight.group else 4 * rows
    return rows * features * weight.bits // 8 + scales + _MAX_MARKER_BYTES
