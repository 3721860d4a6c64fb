"""Attention as a layer's mixer, with its cache of keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qplug_fusion.language.batch import Batch
from qplug_fusion.language.parts import Residual, Unsupported
from qplug_fusion.language.projections import Reading, Writing
from qplug_fusion.language.prompt_attention import attend_prompt
from qplug_kernels.decoder import attention
from qplug_kernels.decoder.terms import Heads, LayerCache, RmsNorm


def heads_of(module: Any, window: int | None = None, norms: tuple[RmsNorm, RmsNorm] | None = None) -> Heads:
    """Read the sizes of one of transformers' attention modules."""
    if not module.is_causal:
        raise Unsupported("its attention is not causal")
    queries, keys = module.config.num_attention_heads, module.config.num_key_value_heads
    return Heads(queries, keys, module.head_dim, module.scaling, window, norms)


@dataclass(frozen=True)
class Attention:
    """`inputs` gives Q, K and V, apart or side by side. `rotary` names its kind of angles, if needed."""

    inputs: Reading
    heads: Heads
    output: Writing
    rotary: str | None = None

    def new_state(self, batch: Batch) -> KeysAndValues:
        widths = (self.heads.width, batch.angles(self.rotary)[0].shape[-1])
        if any(width % attention.WIDTH_STEP or width > attention.MAX_WIDTH for width in widths):
            step, most = attention.WIDTH_STEP, attention.MAX_WIDTH
            raise Unsupported(f"its heads are no multiple of {step} wide, or wider than {most}")
        return KeysAndValues(self.heads, self.rotary, batch)

    def __call__(self, residual: Residual, state: KeysAndValues, is_prompt: bool) -> Residual:
        heads, (x, projections) = self.heads, self.inputs(residual)
        widths = [count * heads.width for count in (heads.queries, heads.keys, heads.keys)]
        query, key, value = projections if len(projections) == 3 else projections[0].split(widths, -1)
        if is_prompt:
            return self.output(attend_prompt(query, key, value, heads, state.cache, state.batch.is_padded), x)
        return self.output(attention.attend(query, key, value, heads, state.cache), x)


class KeysAndValues:
    """The state of one attention layer."""

    def __init__(self, heads: Heads, rotary: str | None, batch: Batch) -> None:
        self.batch, self._rotary = batch, rotary
        self._arrivals = batch.like.new_zeros(batch.size * heads.queries, dtype=torch.int32)
        self._lengthen(*[batch.like.new_zeros(batch.size, heads.keys, 0, heads.width)] * 2)

    def grow(self) -> None:
        self._lengthen(*self.keys_and_values())

    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        return self.cache.keys, self.cache.values

    def _lengthen(self, keys: Tensor, values: Tensor) -> None:
        batch, (cosines, sines) = self.batch, self.batch.angles(self._rotary)
        keys, values = batch.lengthened(keys), batch.lengthened(values)
        self.cache = LayerCache(keys, values, cosines, sines, batch.padding, batch.slot, self._arrivals)
