"""Calls a language model's `generate`: for a sample of its writing, or to time its tokens."""

from __future__ import annotations

from itertools import pairwise
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

_GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True, "pad_token_id": 0}


class TokenClock:
    """Times each token when it is given to `generate` as the streamer.

    A streamer is handed the prompt and then each token, on the CPU and so after the device is done.
    """

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        pass

    def steps_ms(self) -> list[float]:
        """Return the milliseconds of each step so far. The first token is the prompt's work, and no step."""
        return [1e3 * (after - before) for before, after in pairwise(self.times[1:])]


def generate_exactly(model: Any, prompt: Tensor, count: int, **arguments: Any) -> Any:
    """Generate `count` tokens after each row of a prompt [batch, length]. They are greedy by default.

    A prompt of floats is the input of the model's encoder, such as the features of a sound.
    """
    settings = _GREEDY | arguments
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    if prompt.is_floating_point():
        from transformers import GenerationMixin

        # Whisper's own `generate` wraps this loop in others, which detect the language and may start over.
        return GenerationMixin.generate(model, prompt, **lengths, **settings)
    return model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **lengths, **settings)


def write_sample(model: Any, tokenizer: Any, prompt: str, max_tokens: int) -> str:
    """Return a chat model's greedy answer to the prompt, or another model's continuation of it."""
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    tokens = inputs["input_ids"].to(model.device)
    written = model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=max_tokens,
        disable_compile=True,
        **_GREEDY,
    )
    start = 0 if model.config.is_encoder_decoder else tokens.shape[1]
    return str(tokenizer.decode(written[0, start:], skip_special_tokens=True))


def time_answer(model: Any, prompt: Tensor, count: int) -> float:
    """Return the milliseconds in which an encoder-decoder writes `count` tokens, with its own beams."""
    beams, start = model.generation_config.num_beams or 1, perf_counter()
    # Reading the tokens waits for the device.
    generate_exactly(
        model, prompt, count, num_beams=beams, disable_compile=True, return_dict_in_generate=False
    ).cpu()
    return 1e3 * (perf_counter() - start)


def time_generation(model: Any, prompt: Tensor, count: int, **arguments: Any) -> tuple[float, float]:
    """Return the milliseconds until the first of `count` tokens, and from there until the last."""
    arrivals, start = TokenClock(), perf_counter()
    generate_exactly(model, prompt, count, streamer=arrivals, **arguments)
    _, first, *_, last = arrivals.times
    return 1e3 * (first - start), 1e3 * (last - first)
