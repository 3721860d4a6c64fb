"""Runs a language model's prompt eagerly and its steps as one graph, both from the same fused parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import qplug
from qplug_fusion.language.cache import Angles, Cache
from qplug_fusion.language.families import DecoderLayer, LanguageModel
from qplug_fusion.language.projections import Reading, Residual, Writing
from qplug_fusion.language.prompt import attend_prompt
from qplug_kernels.decoder import attention, rows
from qplug_kernels.decoder.terms import LayerCache
from qplug_kernels.runtime import nvidia_capability
from qplug_kernels.runtime.params import is_vector_of
from qplug_kernels.weight_only.product import KERNEL_DTYPES

# A generous `max_new_tokens` is seldom reached, so a new cache has room for no more than this many of them.
_FIRST_ROOM = 1024
_CAPACITY_STEP = 256


def build_decoder(model: LanguageModel, capture: qplug.Capture) -> LanguageDecoder | qplug.Skip:
    angles = Angles(model)
    reason = _wrong_place(model) or _wrong_sizes(model, angles)
    return qplug.Skip(reason) if reason else LanguageDecoder(model, angles, capture)


def _wrong_place(model: LanguageModel) -> str | None:
    like = model.like
    if nvidia_capability(like.device) < (8, 0):
        return "the model is not on an NVIDIA GPU of compute capability 8.0 or more"
    if like.dtype not in KERNEL_DTYPES:
        return f"the model is in {like.dtype}; load it in bfloat16 or float16"
    branches = [branch for layer in model.layers for branch in (layer.attention, layer.feed_forward)]
    norms = [model.norm, *(norm for branch in branches for norm in (branch.norm, branch.after) if norm)]
    norms += [norm for layer in model.layers for norm in layer.heads.norms or ()]
    if not all(is_vector_of(norm.weight, like.dtype, like.device) for norm in norms):
        return "its norms differ from its embedding in dtype or device, or 8 does not divide their width"
    return None


def _wrong_sizes(model: LanguageModel, angles: Angles) -> str | None:
    layer, start = model.layers[0], model.like.new_zeros((1, 1), dtype=torch.int64)
    widths = [layer.heads.width, *(angles.at(start, kind)[0].shape[-1] for kind in angles.kinds)]
    if any(width % attention.WIDTH_STEP or width > attention.MAX_WIDTH for width in widths):
        return (
            f"its heads are no multiple of {attention.WIDTH_STEP} wide, or wider than {attention.MAX_WIDTH}"
        )
    if any(layer.feed_forward.output.in_features % rows.VECTOR for layer in model.layers):
        return f"{rows.VECTOR} does not divide the width of its feed-forward layers"
    return None


class _FusedLayer:
    def __init__(self, layer: DecoderLayer, like: Tensor, is_last: bool) -> None:
        self._is_last = is_last
        first, second = layer.attention, layer.feed_forward
        self._heads = heads = layer.heads
        self._widths = [count * heads.width for count in (heads.queries, heads.keys, heads.keys)]
        self._project, self._join = (
            Reading(first.inputs, first.norm, None, like),
            Writing(first.output, first.after, like),
        )
        self._widen = Reading(second.inputs, second.norm, layer.gate, like)
        self._narrow = Writing(second.output, second.after, like)

    def __call__(self, residual: Residual, cache: LayerCache, attend: Callable[..., Tensor]) -> Residual:
        x, projections = self._project(residual)
        query, key, value = projections if len(projections) == 3 else projections[0].split(self._widths, -1)
        mixed = attend(query, key, value, self._heads, cache)
        if self._is_last:
            # Once the cache is filled, only the last token is of use.
            mixed, x = mixed[:, -1:].contiguous(), x[:, -1:].contiguous()
        x, (gated,) = self._widen(self._join(mixed, x))
        return self._narrow(gated, x)


class LanguageDecoder:
    """A `qplug.Decoder`. It keeps the cache and the graph of the last batch size."""

    def __init__(self, model: LanguageModel, angles: Angles, capture: qplug.Capture) -> None:
        self._model, self._angles, self._capture = model, angles, capture
        like = model.like
        self._layers = [_FusedLayer(layer, like, layer is model.layers[-1]) for layer in model.layers]
        self._head = Reading([model.head], model.norm, None, like)
        self._captured: tuple[Cache, Callable[[], Tensor]] | None = None

    def prefill(self, tokens: Tensor, padding: Tensor, positions: Tensor, max_length: int) -> Tensor:
        batch, length = tokens.shape
        cache = self._reserve(batch, min(max_length, length + _FIRST_ROOM))
        cache.padding.copy_(padding)
        cache.set_positions(0, positions)
        self._prompt_positions, self._max_length, self._angled_slots = positions, max_length, length
        self._last_position, padded = int(positions[:, -1].max()), bool(padding.any())
        return self._logits(tokens, cache, functools.partial(attend_prompt, padded=padded))

    def step(self, tokens: Tensor) -> Tensor:
        assert self._captured is not None
        (cache, replay), slot = self._captured, tokens.shape[1] - 1
        # How far this token's position lies past the prompt's last.
        ahead = slot + 1 - self._prompt_positions.shape[1]
        if self._model.restarts_long and self._last_position + ahead == self._angles.limit:
            positions = torch.cat([self._prompt_positions, self._positions(1, ahead)], 1)
            return self.prefill(tokens, cache.padding, positions, self._max_length)
        if slot == cache.capacity:
            self._captured = None
            cache.grow(_rounded(min(2 * slot, self._max_length)))
            cache.slot.fill_(slot)
            replay = self._record(cache)
        if slot == self._angled_slots:
            count = self._angles.steps_alike(self._last_position + ahead, cache.capacity - slot)
            cache.set_positions(slot, self._positions(ahead, count))
            self._angled_slots += count
        cache.slot.fill_(slot)
        cache.tokens.copy_(tokens[:, -1:])
        return replay()

    def keys_and_values(self) -> Iterator[tuple[Tensor, Tensor]]:
        assert self._captured is not None
        return ((layer.keys, layer.values) for layer in self._captured[0].layers)

    def _positions(self, ahead: int, count: int) -> Tensor:
        last = self._prompt_positions[:, -1:]
        return last + torch.arange(ahead, ahead + count, device=last.device)

    def _reserve(self, batch: int, capacity: int) -> Cache:
        if self._captured and self._captured[0].batch == batch and self._captured[0].capacity >= capacity:
            return self._captured[0]
        self._captured = None
        cache = Cache(self._model, self._angles, batch, _rounded(capacity))
        self._record(cache)
        return cache

    def _record(self, cache: Cache) -> Callable[[], Tensor]:
        """Recording runs a step, which writes to the cache's present slot."""
        replay = self._capture(lambda: self._logits(cache.tokens, cache, attention.attend))
        self._captured = (cache, replay)
        return replay

    def _logits(self, tokens: Tensor, cache: Cache, attend: Callable[..., Tensor]) -> Tensor:
        residual = Residual(self._model.embedding(tokens))
        for layer, layer_cache in zip(self._layers, cache.layers, strict=True):
            residual = layer(residual, layer_cache, attend)
        _, (logits,) = self._head(residual)
        cap = self._model.logit_cap
        return logits[:, 0] if cap is None else torch.tanh(logits[:, 0] / cap) * cap


def _rounded(capacity: int) -> int:
    return capacity + -capacity % _CAPACITY_STEP
