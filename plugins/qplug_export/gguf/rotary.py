"""transformers' parameters of a rotary embedding as llama.cpp's keys, and back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# llama.cpp has its own values for YaRN's other parameters.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
_LLAMA3_CONTEXT = 8192


def is_held(rope: Mapping[str, Any]) -> bool:
    if rope["rope_type"] != "yarn":
        return rope["rope_type"] in ("default", "linear")
    is_usual = all(rope.get(name, value) == value for name, value in _YARN.items())
    return is_usual and bool(rope["factor"]) and not rope.get("mscale_all_dim")


def rotary_metadata(rope: Mapping[str, Any]) -> dict[str, Any]:
    kind = rope["rope_type"]
    metadata: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        metadata["rope.scaling.original_context_length"] = int(rope["original_max_position_embeddings"])
    return metadata


def rotary_parameters(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `rotary_metadata`. A key that is absent has the value that llama.cpp gives it."""
    rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", 10000.0)}
    kind, factor = metadata.get("rope.scaling.type", "linear"), metadata.get("rope.scaling.factor")
    if factor and kind != "none":
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        trained = metadata.get("rope.scaling.original_context_length", metadata["context_length"])
        rope["original_max_position_embeddings"] = trained
    return rope


def frequencies(base: float, head_size: int) -> Tensor:
    """Give the unscaled frequencies, as FP32 [head_size / 2]."""
    return torch.pow(base, -torch.arange(0, head_size, 2) / head_size)


def llama3_scaling(base: float, divisors: Tensor) -> dict[str, Any]:
    """Find the parameters with which Llama 3 divides the frequencies by these, FP32 [head size / 2].

    A frequency's unscaled share rises in a line with its turns in a context, from 0 at `low` to 1 at `high`.
    """
    factor = divisors.max().item()
    if factor < 1 + 1e-5:
        return {}
    turns = frequencies(base, 2 * len(divisors)).double() * _LLAMA3_CONTEXT / math.tau
    shares = (factor / divisors.double() - 1) / (factor - 1)
    # With fewer than two points on the slope, the line goes through a flat neighbour.
    end = int((shares > 1e-4).sum())
    sloped = ((shares > 1e-4) & (shares < 1 - 1e-4)).nonzero().flatten().tolist()
    first, last = (sloped[0], sloped[-1]) if len(sloped) > 1 else (end - 1, end)
    if len(sloped) == 1 and first:
        # Only the steeper of the two lines leaves both neighbours flat.
        pairs = [(first - 1, first), (first, last)]
        first, last = min(pairs, key=lambda pair: float(turns[[*pair]].diff() / shares[[*pair]].diff()))
    width = ((turns[first] - turns[last]) / (shares[first] - shares[last])).item()
    low = (turns[last] - width * shares[last]).item()
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": low + width,
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
    }
