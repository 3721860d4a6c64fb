"""Runs a language model's prompt and its steps from the same fused parts, and replays them from graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import qplug
from qplug_fusion.language.batch import Angles, Batch
from qplug_fusion.language.parts import LanguageModel, Residual, State
from qplug_fusion.language.prompt_graphs import PromptGraphs, replayed_length


class LanguageDecoder:
    """A `qplug.Decoder`. It keeps the states and the graphs of the last batch size."""

    _batch: Batch
    _states: list[State]
    _replay: Callable[[], Tensor] | None
    _prompts: PromptGraphs | None

    def __init__(self, model: LanguageModel, capture: qplug.Capture) -> None:
        self._model, self._angles, self._capture = model, Angles(model), capture
        # A part refuses sizes that it cannot take when it makes its state.
        self._allocate(1, 0)
        self.is_recurrent = any(state.is_recurrent for state in self._states)

    def prefill(self, tokens: Tensor, padding: Tensor, positions: Tensor, max_length: int) -> Tensor:
        length = replayed_length(tokens)
        lead = 0 if length is None else length - tokens.shape[1]
        positions = functional.pad(positions, (lead, 0))
        self._begin(padding + lead, positions, max_length + lead, lead)
        self._batch.set_positions(0, positions)
        self._batch.set_runs(positions.shape[1], is_padded=length is not None or bool(padding.any()))
        if length is None or self._prompts is None:
            return _logits(self._model, self._states, tokens, is_prompt=True)
        return self._prompts(torch.cat([tokens[:, :1].expand(-1, lead), tokens], 1))

    @property
    def resume(self) -> Callable[..., None]:
        if self._model.restarts_long and self._angles.limit is not None:
            raise AttributeError("a cache that is filled anew needs the prompt's tokens")
        return self._resume

    def _resume(
        self, cache: Any, tokens: Tensor, padding: Tensor, positions: Tensor, max_length: int
    ) -> None:
        self._begin(padding, positions, max_length)
        for state, layer in zip(self._states, cache.layers, strict=True):
            state.copy_from(layer, tokens.shape[1])

    def fill_cache(self, cache: Any, length: int) -> None:
        for index, state in enumerate(self._states):
            state.copy_to(cache, index, length)

    def step(self, tokens: Tensor) -> Tensor:
        batch = self._batch
        slot = batch.lead + tokens.shape[1] - 1
        # How far this token's position lies past the prompt's last.
        ahead = slot + 1 - self._prompt_positions.shape[1]
        if self._model.restarts_long and self._last_position + ahead == self._angles.limit:
            positions = torch.cat([self._prompt_positions, self._positions(1, ahead)], 1)[:, batch.lead :]
            return self.prefill(tokens, batch.padding - batch.lead, positions, self._max_length - batch.lead)
        batch.slot.fill_(slot)
        if slot == batch.capacity:
            self._replay = self._prompts = None
            batch.grow(qplug.next_capacity(slot, self._max_length))
            # One layer at a time, so that the cache is never held twice.
            for state in self._states:
                state.grow()
            self._record()
        if slot == self._angled_slots:
            count = self._angles.steps_alike(self._last_position + ahead, batch.capacity - slot)
            batch.set_positions(slot, self._positions(ahead, count))
            self._angled_slots += count
        batch.tokens.copy_(tokens[:, -1:])
        assert self._replay is not None
        return self._replay()

    def _begin(self, padding: Tensor, positions: Tensor, max_length: int, lead: int = 0) -> None:
        size, length = positions.shape
        capacity = qplug.first_capacity(length, max_length)
        if self._replay is None or self._batch.size != size or self._batch.capacity < capacity:
            self._allocate(size, capacity)
            self._record()
        self._batch.padding.copy_(padding)
        self._batch.lead = lead
        self._prompt_positions, self._max_length, self._angled_slots = positions, max_length, length
        self._last_position = int(positions[:, -1].max())

    def _positions(self, ahead: int, count: int) -> Tensor:
        last = self._prompt_positions[:, -1:]
        return last + torch.arange(ahead, ahead + count, device=last.device)

    def _allocate(self, size: int, capacity: int) -> None:
        # The old ones are freed first.
        self._replay, self._prompts, self._states = None, None, []
        self._batch = Batch(self._model.like, self._angles, size, capacity)
        self._states = [layer.mixer.new_state(self._batch) for layer in self._model.layers]

    def _record(self) -> None:
        # It does not refer to the decoder, which can then free its cache without waiting for a collection.
        logits = functools.partial(_logits, self._model, self._states)
        # Recording runs the step, which a recurrent state must not see.
        with self._batch.as_padding():
            self._replay = self._capture(functools.partial(logits, self._batch.tokens, is_prompt=False))
        self._prompts = PromptGraphs(functools.partial(logits, is_prompt=True), self._capture)


def _logits(model: LanguageModel, states: list[State], tokens: Tensor, is_prompt: bool) -> Tensor:
    embedded = model.embedding(tokens)
    residual = Residual(embedded if model.embedding_scale == 1 else embedded * model.embedding_scale)
    for layer, state in zip(model.layers, states, strict=True):
        residual = layer.mixer(residual, state, is_prompt)
        # Once every state is filled, only the last token is of use.
        residual = layer.feed_forward(residual.last_token() if layer is model.layers[-1] else residual)
    logits, cap = model.head(residual)[1][0][:, 0], model.logit_cap
    logits = logits if model.logit_divisor == 1 else logits / model.logit_divisor
    return logits if cap is None else torch.tanh(logits / cap) * cap
