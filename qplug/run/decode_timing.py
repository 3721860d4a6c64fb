"""Times how fast a language model writes, and adds the figures to its row."""

from __future__ import annotations

import functools
import statistics
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from qplug.graphs.handle import graphed
from qplug.inputs.answers import SHORT_ANSWER, generate_tokens, most_new_tokens
from qplug.measure.clocks import Effort, Samples, time_whole
from qplug.measure.generation import TokenClock, generate_exactly, time_answer, time_generation
from qplug.measure.memory import call_peak_bytes
from qplug.measure.metrics import DECODE
from qplug.measure.outputs import tensors_in
from qplug.measure.statistics import median_metric
from qplug.records import Metric, Workload
from qplug.run.row import Row

# The steps that are timed, after the token that the prompt gives.
_GRAPHED_STEPS = 32
# A CPU's step is long enough to time, and every round pays for the prompt again.
_EAGER_STEPS = 8
# An encoder-decoder writes as many tokens as the baseline's own answer has, or without data this many.
_ANSWER_TOKENS = 16

# `decode_tokens_per_s` comes from one call after a short prompt, which a slow model ends early.
RATE_PROMPT_TOKENS = 32
_RATE_WARM_UP_STEPS = 3
_RATE_MIN_STEPS = 5
_RATE_MAX_STEPS = 64
_RATE_MS = 2000.0

# Under these, a decoder may write about a text, a sound or an image.
_ENCODING_TASKS = ("encoder-decoder", "speech", "vision")


def can_decode(workload: Workload) -> bool:
    """A model of the user's own need not have the key-value cache of transformers."""
    model = workload.model
    if not all(hasattr(model, name) for name in ("generate", "config")):
        return False
    has_encoder = workload.task in _ENCODING_TASKS and getattr(model.config, "is_encoder_decoder", False)
    return workload.task == "causal-lm" or bool(has_encoder)


def eager_rate(workload: Workload, subject: nn.Module) -> Metric:
    """Measure the tokens that transformers' own loop writes in a second, over all rows of the batch."""
    count = 1 + _RATE_WARM_UP_STEPS + _RATE_MAX_STEPS
    room = positions_of(workload) or 2 * count
    prompt, clock = timed_prompt(workload), TokenClock()
    if not prompt.is_floating_point():
        prompt = prompt[:, : min(RATE_PROMPT_TOKENS, room // 4)]

    def has_enough(*_: Any, **__: Any) -> bool:
        steps = clock.steps_ms()[_RATE_WARM_UP_STEPS:]
        return len(steps) >= _RATE_MIN_STEPS and sum(steps) >= _RATE_MS

    count = min(count, room - (prompt.shape[1] if workload.task == "causal-lm" else 1))
    generate_exactly(
        subject, prompt, count, streamer=clock, stopping_criteria=[has_enough], disable_compile=True
    )
    rates = tuple(1e3 * len(prompt) / step_ms for step_ms in clock.steps_ms()[_RATE_WARM_UP_STEPS:])
    # Steps of one call share its luck, so an interval from their spread would be too narrow.
    return Metric("decode_tokens_per_s", statistics.median(rates), "tokens/s", samples=rates)


class DecodingMeter:
    """Times a subject's steps in turn with the baseline's, through `qplug.graphed` if `graphs` is true.

    An encoder-decoder's steps share the time of its encoder, so that their speed-up is that of `generate`.

    `time` may be called for the two models together or apart. `add_to` comes last.
    """

    def __init__(self, workload: Workload, subject: nn.Module, effort: Effort, *, graphs: bool) -> None:
        # An encoder-decoder has only transformers' own loop.
        graphs = graphs and workload.task == "causal-lm"
        self._subject, self._effort, self._graphs = subject, effort, graphs
        self._steps = _GRAPHED_STEPS if graphs else _EAGER_STEPS
        self._has_encoder = workload.task != "causal-lm"
        self._first_token_ms: list[float] = []
        self._added_bytes = 0
        self._notes: list[str] = []
        self._prompt = timed_prompt(workload)
        room = positions_of(workload) - self._steps - 1
        if self._has_encoder:
            self._steps = _answer_length(workload)
        elif 0 < room < self._prompt.shape[1]:
            self._prompt = self._prompt[:, :room]
            self._notes.append(f"decoded after {room} tokens, to stay within the model's positions")

    def time(self, models: Sequence[nn.Module]) -> Samples:
        """Return samples of each model's milliseconds for a step."""
        loops: list[Any] = [graphed(model) if self._graphs else model for model in models]
        clocks = [
            functools.partial(self._step_ms, loop, model is self._subject)
            for loop, model in zip(loops, models, strict=True)
        ]
        if not self._graphs:
            return time_whole(clocks, self._prompt.device, self._effort)
        try:
            with warnings.catch_warnings():
                # The row says it instead.
                warnings.filterwarnings("ignore", "qplug.graphed used")
                # The first call makes the cache and the graph.
                added = [call_peak_bytes(clock, self._prompt.device) for clock in clocks]
                samples = time_whole(clocks, self._prompt.device, self._effort)
        finally:
            for loop in loops:
                loop.generate.release()
        for model, loop, size in zip(models, loops, added, strict=True):
            if model is self._subject:
                self._added_bytes = size or 0
            if reason := loop.generate.reason:
                who = "it" if model is self._subject else "its baseline"
                self._notes.append(f"{who} decoded by {loop.generate.implementation}: {reason}")
        return samples

    def add_to(self, row: Row, samples: Samples) -> None:
        row.add_times(DECODE, *samples)
        if not self._graphs:
            return
        rates = [1e3 * len(self._prompt) / step_ms for step_ms in samples[0]]
        row.add(median_metric("graphed_tokens_per_s", rates, "tokens/s"))
        row.add(median_metric("first_token_ms", self._first_token_ms[-len(rates) :], "ms"))
        row.notes += self._notes
        if peak := row.metrics.get("peak_memory_bytes"):
            with_cache = row.metrics["weight_bytes"].value + self._added_bytes
            row.add(Metric(peak.name, max(peak.value, with_cache), "B"))

    def _step_ms(self, loop: Any, is_subject: bool) -> float:
        if self._has_encoder:
            return time_answer(loop, self._prompt, self._steps) / self._steps
        first_ms, rest_ms = time_generation(loop, self._prompt, 1 + self._steps)
        if is_subject:
            self._first_token_ms.append(first_ms)
        return rest_ms / self._steps


def _answer_length(workload: Workload) -> int:
    if workload.examples is None:
        return most_new_tokens(workload.model, _ANSWER_TOKENS)
    tokens = generate_tokens(workload.model, workload.kwargs, SHORT_ANSWER, return_dict_in_generate=True)
    return most_new_tokens(workload.model, min(tokens.sequences.shape[1] - 1, SHORT_ANSWER))


def timed_prompt(workload: Workload) -> Tensor:
    """Return the timed call's tokens [batch, length], without the placeholders of an image before them.

    For a model that reads no tokens, return the features of its sound or its images.
    """
    named = workload.kwargs.get(getattr(workload.model, "main_input_name", "input_ids"))
    prompt: Tensor = next(tensors_in((named, workload.args, workload.kwargs)))
    return prompt if prompt.is_floating_point() else prompt[:, -int(workload.details.get("seq_len", 0)) :]


def positions_of(workload: Workload) -> int:
    """Return how many tokens the model has positions for, or 0 if it states no limit."""
    config: Any = getattr(workload.model, "config", None)
    return max(0, getattr(config and config.get_text_config(), "max_position_embeddings", None) or 0)
