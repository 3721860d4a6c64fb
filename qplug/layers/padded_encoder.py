"""Keeps what `nn.TransformerEncoder` gives at padded positions, once its layers are compressed.

At inference torch packs a padded batch into a nested tensor, and fills the padding with zeros afterwards. It
does so only if the first layer's weights are plain tensors, which a compressed layer's are not.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from qplug.layers.label import compressed_layers
from qplug.layers.mixin import Mixin


class PaddedEncoder(Mixin, nn.TransformerEncoder):
    """Zeroes the padding wherever torch would have. The batch stays whole, which suits compressed layers."""

    pickled_as = "padded_encoder"

    @classmethod
    def _mixed_bases(cls, own: type) -> tuple[type, ...]:
        """A subclass comes first, so that its `super().forward` arrives here."""
        return (cls,) if own is nn.TransformerEncoder else (own, cls)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if src_key_padding_mask is None or not self._would_pack(src, mask, src_key_padding_mask):
            return super().forward(src, mask, src_key_padding_mask, is_causal)
        padding = src_key_padding_mask.bool()
        # Packing also drops whatever the padding holds, NaN included.
        output = src.masked_fill(padding[..., None], 0)
        for layer in self.layers:
            output = layer(output, src_key_padding_mask=padding)
        output = output.masked_fill(padding[..., None], 0)
        return output if self.norm is None else self.norm(output)

    def _would_pack(self, src: Tensor, mask: Tensor | None, padding: Tensor) -> bool:
        """Let torch's own `forward` decide, over a stand-in for the layers that computes nothing."""
        if torch.compiler.is_compiling():
            return False
        probe = _Probe(self.layers[0])
        encoder: Any = SimpleNamespace(**vars(self) | {"layers": [probe], "norm": None})
        # One feature is enough to tell, and spares a copy of the batch.
        nn.TransformerEncoder.forward(encoder, src if src.is_nested else src[..., :1], mask, padding, False)
        return probe.was_packed and not src.is_nested


class _Probe:
    """Looks like an encoder's layer with plain weights, and notes whether it is given a nested tensor."""

    def __init__(self, layer: nn.Module) -> None:
        self.training, self.self_attn = layer.training, layer.self_attn
        self.linear1 = self.linear2 = self.norm1 = layer.norm1
        self.norm2 = layer.norm2
        self.was_packed = False

    def __call__(self, input: Tensor, **_: object) -> Tensor:
        self.was_packed = input.is_nested
        return input


def keep_padding(model: nn.Module) -> None:
    """Act on each encoder within `model` that packs batches and is compressed. This may be called again."""
    for module in model.modules():
        packs = isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False)
        if packs and not isinstance(module, PaddedEncoder) and any(compressed_layers(module)):
            PaddedEncoder.mix_into(module)
