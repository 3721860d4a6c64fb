"""The FP8 layers of DeepSeek's and Qwen's checkpoints, with a scale for each block, and those of AutoFP8."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_export.compressed_tensors.schemes import from_tensors
from qplug_export.reading.folder import Readers, TensorFolder, unhonoured

# Despite its name, `weight_scale_inv` multiplies as the others do.
_SCALES = ("weight_scale_inv", "weight_scale")
_OF_STACK = "_scale_inv"
_NUMBERS = {"type": "float", "num_bits": 8}


def tensors(folder: TensorFolder, settings: Mapping[str, Any]) -> Readers:
    if (inputs := settings.get("activation_scheme", "dynamic")) != "dynamic":
        raise unhonoured(f"FP8's activation_scheme {inputs!r}, whose input_scale is fixed")
    if cache := settings.get("kv_cache_scheme"):
        raise unhonoured(f"FP8's kv_cache_scheme {cache!r}")
    block = settings.get("weight_block_size")

    def unpack(layer: str, stored: Mapping[str, Tensor]) -> qplug.Codes:
        return _codes(stored.get("weight"), next(stored[role] for role in _SCALES if role in stored), block)

    readers = folder.with_layers(unpack, _SCALES, ("weight",))
    # transformers saves a block's experts as stacks [E, N, K].
    for scales in [name for name in readers if name.endswith(_OF_STACK)]:
        if (stack := scales.removesuffix(_OF_STACK)) in readers:
            del readers[stack], readers[scales]
            readers |= folder.by_expert(stack, functools.partial(_codes, block=block), stack, scales)
    return readers


def _codes(values: Tensor | None, scales: Tensor, block: Any) -> qplug.Codes:
    if scales.itemsize == 1:
        scales = scales.view(torch.float8_e8m0fnu).float()
    if block:
        sharing = {"strategy": "block", "block_structure": block}
    else:
        sharing = {"strategy": "tensor" if scales.numel() == 1 else "channel"}
        scales = scales.view(-1, 1)
    scheme = {"weights": _NUMBERS | sharing, "input_activations": _NUMBERS | {"dynamic": True}}
    return from_tensors(scheme, {"weight_scale": scales} | ({} if values is None else {"weight": values}))
