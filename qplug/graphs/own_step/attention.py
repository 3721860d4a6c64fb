"""Attention for one query over a fixed cache, as matrix products that read each key once.

torch's kernels for masked attention work on tiles of many queries, and want a copy of the keys for each head.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from qplug.layers.linear_and_conv import QuantizedLinear


class Expansion:
    """Stands in `expand_kv` of latent attention, which would expand the whole cache at every step.

    It hands the latents on as they are, and `attend` applies the weights to the query and the result instead.
    """

    def __init__(self, attention: Any, dtype: torch.dtype) -> None:
        layer = attention.kv_b_proj
        weight = layer.dequantize().to(dtype) if isinstance(layer, QuantizedLinear) else layer.weight
        widths = attention.qk_nope_head_dim, attention.v_head_dim
        # These are [heads, width, rank].
        self.keys, self.values = weight.view(-1, sum(widths), weight.shape[1]).split(widths, 1)

    @staticmethod
    def suits(attention: Any, cache: Any) -> bool:
        """Return whether the module caches latents, and expands them by a plain layer."""
        layer = getattr(attention, "kv_b_proj", None)
        is_plain = type(layer) is nn.Linear or isinstance(layer, QuantizedLinear)
        if not (hasattr(attention, "expand_kv") and is_plain and getattr(layer, "bias", None) is None):
            return False
        keys = cache.layers[attention.layer_idx].keys
        return bool(keys.shape[1] == 1 and keys.shape[-1] == attention.kv_lora_rank)

    def __call__(self, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        """Take the latents and the keys' rotary part, both [batch, 1, slots, width], and mark the second."""
        keys = rotated.view_as(rotated)
        vars(keys)["expansion"] = self
        return keys, latents


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Give what `scaled_dot_product_attention` does, or `None` unless the query is [batch, heads, 1, width].

    The keys and the values are [batch, groups, slots, width], and each group serves a run of heads.
    """
    if query.ndim != 4 or query.shape[2] != 1 or dropout_p or is_causal:
        return None
    (batch, heads, _, width), groups = query.shape, key.shape[1]
    expansion: Expansion | None = vars(key).get("expansion")
    if expansion is None:
        scores = _scores(query.reshape(batch, groups, -1, width), key)
    else:
        plain, rotated = query[:, :, 0].split([expansion.keys.shape[1], key.shape[-1]], -1)
        absorbed = torch.bmm(plain.transpose(0, 1), expansion.keys).transpose(0, 1)
        scores = _scores(absorbed[:, None], value) + _scores(rotated[:, None], key)
    scores = scores.view(batch, heads, 1, -1) * (width**-0.5 if scale is None else scale)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -torch.inf) if is_bool else scores + attn_mask
    weights = scores.softmax(-1).to(value.dtype).view(batch * groups, heads // groups, -1)
    output = torch.bmm(weights, value.flatten(0, 1))
    if expansion is not None:
        output = torch.bmm(output.transpose(0, 1), expansion.values.mT).transpose(0, 1)
    return output.reshape(batch, heads, 1, -1)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Give FP32 [batch * groups, heads of a group, slots], since 16 bits are too few for an exponent."""
    queries, keys = queries.flatten(0, 1), keys.flatten(0, 1).mT
    if queries.is_cuda and queries.dtype.itemsize == 2:
        return torch.bmm(queries, keys, out_dtype=torch.float32)
    return torch.bmm(queries.float(), keys.float())
