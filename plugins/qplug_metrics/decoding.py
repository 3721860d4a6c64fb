"""How fast a language model writes, one token at a time with a key-value cache."""

from __future__ import annotations

import itertools
import statistics
import time
from typing import Any

from torch import Tensor

import qplug

_PROMPT_TOKENS = 32
_WARM_UP_STEPS = 3
_MIN_STEPS = 5
_MAX_STEPS = 64
_SECONDS = 2.0


class _Stopwatch:
    """A streamer for `generate`, which hands it each token on the CPU, so after the device is done."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def steps(self) -> list[float]:
        """Seconds for each step after the warm-up. The first two entries are the prompt and its prefill."""
        times = self.times[1 + _WARM_UP_STEPS :]
        return [after - before for before, after in itertools.pairwise(times)]

    def has_enough(self, *_: Any, **__: Any) -> bool:
        steps = self.steps()
        return len(steps) >= _MIN_STEPS and sum(steps) >= _SECONDS


def decoding_speed(model: Any, tokens: Tensor) -> qplug.Metric:
    """The median over greedy steps after a short prompt, counting the tokens of all rows of the batch."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    room = positions if positions > 0 else _PROMPT_TOKENS + 2 * _MAX_STEPS
    prompt = tokens[:, : min(_PROMPT_TOKENS, room // 4)].to(qplug.model_device(model))
    new_tokens = min(1 + _WARM_UP_STEPS + _MAX_STEPS, room - prompt.shape[1])
    stopwatch = _Stopwatch()
    model.generate(
        input_ids=prompt,
        attention_mask=prompt.new_ones(prompt.shape),
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        disable_compile=True,
        pad_token_id=0,
        streamer=stopwatch,
        stopping_criteria=[stopwatch.has_enough],
    )
    rates = tuple(len(prompt) / seconds for seconds in stopwatch.steps())
    return qplug.Metric("decode_tokens_per_s", statistics.median(rates), "tokens/s", samples=rates)
