"""A row's figures for a language model that writes: through `qplug.graphed` on a GPU, and else eagerly."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from qplug.graphs.handle import graphed
from qplug.measure.clocks import Effort, Samples, time_whole
from qplug.measure.generation import time_generation
from qplug.measure.memory import call_peak_bytes
from qplug.measure.metrics import DECODE
from qplug.measure.outputs import tensors_in
from qplug.measure.statistics import median_metric
from qplug.records import Metric, Workload
from qplug.run.row import Row

# The steps that are timed, after the token that the prompt gives.
_STEPS = 32
# A CPU's step is long enough to time, and every round pays for the prompt again.
_EAGER_STEPS = 8


def can_decode(workload: Workload) -> bool:
    """A model of the user's own need not have the key-value cache of transformers."""
    return workload.task == "causal-lm" and all(
        hasattr(workload.model, name) for name in ("generate", "config")
    )


def time_eager_decoding(workload: Workload, models: Sequence[nn.Module], effort: Effort) -> Samples:
    """Each model's milliseconds for a step of transformers' own loop."""
    prompt, _ = _prompt_of(workload, _EAGER_STEPS)

    def step_ms(model: nn.Module) -> float:
        return time_generation(model, prompt, 1 + _EAGER_STEPS)[1] / _EAGER_STEPS

    return time_whole([functools.partial(step_ms, model) for model in models], prompt.device, effort)


def _prompt_of(workload: Workload, steps: int) -> tuple[Tensor, bool]:
    """The timed call's tokens [batch, length], and whether they were cut to leave room for the steps."""
    tokens: Tensor = next(tensors_in((workload.kwargs.get("input_ids"), workload.args)))
    # An image's placeholders come before the text.
    tokens = tokens[:, -int(workload.details.get("seq_len", 0)) :]
    config: Any = workload.model.config
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    prompt = tokens[:, : positions - steps - 1] if positions > steps + 1 else tokens
    return prompt, prompt.shape != tokens.shape


class DecodingMeter:
    """`time` may be called for the subject and the baseline together or apart. `add_to` comes last."""

    def __init__(self, workload: Workload, subject: nn.Module, effort: Effort) -> None:
        self._prompt, is_cut = _prompt_of(workload, _STEPS)
        self._subject, self._effort = subject, effort
        self._first_token_ms: list[float] = []
        self._added_bytes = 0
        self._notes = []
        if is_cut:
            length = self._prompt.shape[1]
            self._notes.append(f"decoded after {length} tokens, to stay within the model's positions")

    def time(self, models: Sequence[nn.Module]) -> Samples:
        """Each model's milliseconds for a step."""
        handles: list[Any] = [graphed(model) for model in models]
        clocks = [
            functools.partial(self._generate, handle, model is self._subject)
            for handle, model in zip(handles, models, strict=True)
        ]
        try:
            with warnings.catch_warnings():
                # The row says it instead.
                warnings.filterwarnings("ignore", "qplug.graphed used")
                # The first call makes the cache and the graph.
                added = [call_peak_bytes(clock, self._prompt.device) for clock in clocks]
                samples = time_whole(clocks, self._prompt.device, self._effort)
        finally:
            for handle in handles:
                handle.generate.release()
        for model, handle, size in zip(models, handles, added, strict=True):
            if model is self._subject:
                self._added_bytes = size or 0
            if reason := handle.generate.reason:
                who = "it" if model is self._subject else "its baseline"
                self._notes.append(f"{who} decoded by {handle.generate.implementation}: {reason}")
        return [[total / _STEPS for total in taken] for taken in samples]

    def add_to(self, row: Row, samples: Samples) -> None:
        row.add_times(DECODE, *samples)
        rates = [1e3 * len(self._prompt) / step_ms for step_ms in samples[0]]
        row.add(median_metric("graphed_tokens_per_s", rates, "tokens/s"))
        row.add(median_metric("first_token_ms", self._first_token_ms[-len(rates) :], "ms"))
        row.notes += self._notes
        if peak := row.metrics.get("peak_memory_bytes"):
            with_cache = row.metrics["weight_bytes"].value + self._added_bytes
            row.add(Metric(peak.name, max(peak.value, with_cache), "B"))

    def _generate(self, handle: Any, is_subject: bool) -> float:
        first_ms, rest_ms = time_generation(handle, self._prompt, 1 + _STEPS)
        if is_subject:
            self._first_token_ms.append(first_ms)
        return rest_ms
