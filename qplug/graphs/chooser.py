"""Chooses each next token in one replayed graph, which stands in for transformers' usual processors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qplug.graphs.decoder import Sampler
from qplug.graphs.sampling import CHUNK, largest, penalized, sampling_weights
from qplug.measure.capture import capture_step
from qplug.registry import FUSIONS, load_plugin, plugin_names


@dataclass(frozen=True)
class Settings:
    """What a chooser's graph computes. `None` leaves a step out."""

    is_sampled: bool
    penalty: float | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


class Processors:
    """A call's logits processors, split into the last ones, which a chooser replaces, and those before.

    eager: the processors that must run first, as they are.
    settings: the rest, but for the least lengths.
    min_lengths: for each set of end tokens, the length below which they cannot be chosen.
    penalized: [batch, length], the tokens of the prompt that count for the penalty. Some may be repeated.
    """

    def __init__(
        self,
        processors: Sequence[Any],
        prompt: Tensor,
        is_sampled: bool,
        wants_scores: bool,
        sorts_stably: bool,
    ) -> None:
        """A chooser never forms the processed scores, so it replaces nothing if they are wanted.

        Top-p parts tied tokens as a stable sort does, so it is replaced only on a device whose sort is one.
        """
        import transformers

        self.eager = transformers.LogitsProcessorList(processors)

        def take(kind: type) -> Any:
            is_next = not wants_scores and self.eager and type(self.eager[-1]) is kind
            return self.eager.pop() if is_next and _is_usual(self.eager[-1], prompt) else None

        # This is the reverse of the order in which `generate` lists them.
        found = {}
        if is_sampled:
            found["min_p"] = take(transformers.MinPLogitsWarper)
            found["top_p"] = take(transformers.TopPLogitsWarper) if sorts_stably else None
            found["top_k"] = take(transformers.TopKLogitsWarper)
            found["temperature"] = take(transformers.TemperatureLogitsWarper)
        self.min_lengths: dict[tuple[int, ...], int] = {}
        if each := take(transformers.MinNewTokensLengthLogitsProcessor):
            self._forbid(each.eos_token_id, each.prompt_length_to_skip + each.min_new_tokens)
        if each := take(transformers.MinLengthLogitsProcessor):
            self._forbid(each.eos_token_id, each.min_length)
        found["penalty"] = take(transformers.RepetitionPenaltyLogitsProcessor)
        self.penalized = _without_leading(prompt, getattr(found["penalty"], "prompt_ignore_length", None))
        values = {name: getattr(each, name) for name, each in found.items() if each is not None}
        self.settings = Settings(is_sampled, **values)

    def _forbid(self, ends: Tensor, length: int) -> None:
        key = tuple(ends.flatten().tolist())
        self.min_lengths[key] = max(length, self.min_lengths.get(key, 0))


def _is_usual(processor: Any, prompt: Tensor) -> bool:
    """Tell whether it is as `generate` makes it. Top-k has counted `min_tokens_to_keep` into its k.

    Newer transformers has the penalty ignore each row's padding. A chooser always counts the last token.
    """
    ignored = getattr(processor, "prompt_ignore_length", None)
    return (
        getattr(processor, "filter_value", -math.inf) == -math.inf
        and (hasattr(processor, "top_k") or getattr(processor, "min_tokens_to_keep", 1) == 1)
        and (ignored is None or int(torch.as_tensor(ignored).max()) < prompt.shape[1])
    )


def _without_leading(tokens: Tensor, counts: Tensor | int | None) -> Tensor:
    """Put each row's last token in the place of its first `counts`, which is [batch] or one for all."""
    if counts is None:
        return tokens
    firsts = torch.as_tensor(counts, device=tokens.device).view(-1, 1)
    return tokens.where(torch.arange(tokens.shape[1], device=tokens.device) >= firsts, tokens[:, -1:])


class Chooser:
    """The graph and its buffers, for one kind of settings and one shape of logits.

    The graph only reads its inputs and draws no random numbers, so recording it disturbs nothing.

    best: float32 [batch, 1], the last choice's score. A sampled one is positive unless the scores were void.
    """

    def __init__(self, settings: Settings, logits: Tensor) -> None:
        self.key = (settings, logits.shape, logits.device)
        self._settings, (size, vocabulary) = settings, logits.shape
        shape = (size, vocabulary + -vocabulary % CHUNK)
        self._padded = logits.new_full(shape, -math.inf, dtype=torch.float32)
        self._scores = self._padded[:, :vocabulary].zero_()
        self._seen = None if settings.penalty is None else logits.new_zeros(shape, dtype=torch.bool)
        self._noise = self._padded.new_ones(size, vocabulary) if settings.is_sampled else None
        self._min_lengths: list[tuple[Tensor, int]] = []
        self.best = self._padded.new_zeros(size, 1)
        self._sampler = _offered_sampler(settings, logits) if settings.is_sampled else None
        self._replay = capture_step(self._choose) if logits.is_cuda else None

    def start(self, tokens: Tensor, min_lengths: dict[tuple[int, ...], int]) -> None:
        """Begin a call. `tokens` [batch, length] are those of its prompt that count for the penalty."""
        if self._seen is not None:
            self._seen.zero_().scatter_(1, tokens.long(), True)
        self._min_lengths = []
        for ends, length in min_lengths.items():
            known = torch.tensor([end for end in ends if 0 <= end < self._scores.shape[1]], dtype=torch.int64)
            self._min_lengths.append((known.to(tokens.device, non_blocking=True), length))

    def __call__(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Choose the tokens [batch, 1] that follow `tokens`. The next call may overwrite them."""
        self._scores.copy_(logits)
        for ends, length in self._min_lengths:
            if tokens.shape[1] < length:
                self._scores.index_fill_(1, ends, -math.inf)
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, -1:].long(), True)
        if self._noise is not None:
            # `torch.multinomial` draws just these numbers, so a seed gives the tokens that it gives there.
            self._noise.exponential_()
        return self._choose() if self._replay is None else self._replay()

    def _choose(self) -> Tensor:
        settings, scores = self._settings, self._padded
        if self._seen is not None and settings.penalty is not None:
            scores = penalized(scores, self._seen, settings.penalty)
        if settings.temperature is not None:
            scores = scores / settings.temperature
        if self._noise is not None:
            if self._sampler is not None:
                return self._sampler(scores[:, : self._noise.shape[1]], self._noise, self.best)
            scores = sampling_weights(scores, settings.top_k, settings.top_p, settings.min_p)
            scores[:, : self._noise.shape[1]].div_(self._noise)
        return largest(scores, self.best)


def _offered_sampler(settings: Settings, logits: Tensor) -> Sampler | None:
    filters = {"top_k": settings.top_k, "top_p": settings.top_p, "min_p": settings.min_p}
    hooks = (load_plugin(FUSIONS, name).hook for name in plugin_names(FUSIONS))
    return next(filter(None, (each.qplug_build_sampler(logits=logits, **filters) for each in hooks)), None)


def chooser_for(decoder: Any, settings: Settings, logits: Tensor) -> Chooser:
    """Give the last chooser if it fits, or a new one. It is kept on the decoder, to be freed with it."""
    chooser: Chooser | None = getattr(decoder, "_qplug_chooser", None)
    if chooser is None or chooser.key != (settings, logits.shape, logits.device):
        chooser = Chooser(settings, logits)
        # A frozen decoder, or one with slots, pays for a capture in every call.
        with contextlib.suppress(AttributeError):
            decoder._qplug_chooser = chooser
    return chooser
