"""Attention as a layer's mixer, with its cache of keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qplug_fusion.language.batch import Batch, lengthened
from qplug_fusion.language.parts import Residual, Unsupported
from qplug_fusion.language.projections import Reading, Writing
from qplug_fusion.language.prompt_attention import attend_prompt
from qplug_kernels.decoder import attention
from qplug_kernels.decoder.terms import Heads, LayerCache, RmsNorm


def heads_of(
    module: Any, window: int | None = None, norms: tuple[RmsNorm, RmsNorm] | None = None, **extras: Any
) -> Heads:
    """Read the sizes of one of transformers' attention modules. `extras` are further fields of the result."""
    if not (module.is_causal and getattr(module.config, "is_causal", True)):
        raise Unsupported("its attention is not causal")
    queries = module.config.num_attention_heads
    return Heads(
        queries,
        queries // module.num_key_value_groups,
        module.head_dim,
        module.scaling,
        window,
        norms,
        **extras,
    )


@dataclass(frozen=True)
class Attention:
    """`inputs` gives Q, K and V apart or side by side, or only Q and K if K's projection is V's too.

    `rotary` names the layer's kind of angles, if the model has several.
    """

    inputs: Reading
    heads: Heads
    output: Writing
    rotary: str | None = None

    @property
    def window(self) -> int | None:
        return self.heads.window

    def new_state(self, batch: Batch) -> KeysAndValues:
        widths = (self.heads.width, batch.angles(self.rotary)[0].shape[-1])
        if any(width % attention.WIDTH_STEP or width > attention.MAX_WIDTH for width in widths):
            step, most = attention.WIDTH_STEP, attention.MAX_WIDTH
            raise Unsupported(f"its heads are no multiple of {step} wide, or wider than {most}")
        if self.heads.sinks is not None and self.heads.sinks.dtype != batch.like.dtype:
            raise Unsupported("its sinks differ from its embedding in dtype")
        return KeysAndValues(self.heads, self.rotary, batch)

    def __call__(self, residual: Residual, state: KeysAndValues, is_prompt: bool) -> Residual:
        heads, (x, projections) = self.heads, self.inputs(residual)
        if len(projections) == 1:
            widths = [each * heads.width for each in (heads.queries, heads.keys, heads.keys)]
            projections = list(projections[0].split_with_sizes(widths, -1))
        query, key, value = *projections[:2], projections[-1]
        if is_prompt:
            return self.output(attend_prompt(query, key, value, heads, state.cache, state.batch), x)
        return self.output(attention.attend(query, key, value, heads, state.cache), x)


class KeysAndValues:
    """The state of one attention layer. Under a window it is a ring that holds only that."""

    is_recurrent = False

    def __init__(self, heads: Heads, rotary: str | None, batch: Batch) -> None:
        self.batch, self._rotary, self._window = batch, rotary, heads.window
        self._arrivals = batch.like.new_zeros(batch.size * heads.queries, dtype=torch.int32)
        self._lengthen(*[batch.like.new_zeros(batch.size, heads.keys, 0, heads.width)] * 2)

    def grow(self) -> None:
        self._lengthen(self.cache.keys, self.cache.values)

    def copy_to(self, cache: Any, index: int, length: int) -> None:
        count = length if self._window is None else min(length, self._window - 1)
        places = self._places(self.batch.lead + length, count)
        cache.update(self.cache.keys[:, :, places], self.cache.values[:, :, places], index)
        if self._window is not None:
            cache.layers[index].cumulative_length = length

    def copy_from(self, layer: Any, length: int) -> None:
        count = min(layer.keys.shape[2], self.cache.keys.shape[2])
        for own, theirs in ((self.cache.keys, layer.keys), (self.cache.values, layer.values)):
            own[:, :, self._places(length, count)] = theirs[:, :, theirs.shape[2] - count :]

    def _places(self, length: int, count: int) -> Tensor:
        """Where the last `count` of `length` tokens lie."""
        return torch.arange(length - count, length, device=self.batch.like.device) % self.cache.keys.shape[2]

    def _lengthen(self, keys: Tensor, values: Tensor) -> None:
        batch, (cosines, sines) = self.batch, self.batch.angles(self._rotary)
        # A ring reaches its full size before it first wraps around, so growing moves no slot.
        slots = max(min(batch.capacity, self._window or batch.capacity), attention.TILE_KEYS)
        keys, values = lengthened(keys, slots), lengthened(values, slots)
        self.cache = LayerCache(keys, values, cosines, sines, batch.padding, batch.slot, self._arrivals)
