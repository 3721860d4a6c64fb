"""Greedy and sampled decoding on a `Decoder`, with transformers' own processors and stopping criteria."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qplug.graphs.decoder import Decoder
from qplug.graphs.prompt import CACHE_ARGUMENTS, empty_cache, read_prompt, unsupported_prompt, with_unnamed


def cache_name() -> str:
    """Of the argument and of the output's field: "past_key_values", or "cache" in newer transformers."""
    from transformers.generation.utils import ALL_CACHE_NAMES

    return str(ALL_CACHE_NAMES[0])


def unsupported_argument(
    config: Any, arguments: Mapping[str, Any], model: Any = None, decoder: Decoder | None = None
) -> str | None:
    """Say why the loop cannot serve a call, given the model's arguments as `generate` has prepared them.

    Without the model and its decoder, the answer is that for a decoder which takes only plain text.
    """
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are asked for"
    if has_own_cache(config, arguments):
        return "the call asks for a cache of its own"
    if model is not None and not config.use_cache:
        # The model then reads the whole sequence at each step, which dynamic rotary scaling turns anew.
        return "use_cache is False"
    if config.is_assistant:
        return "the model drafts tokens for another"
    return unsupported_prompt(decoder, model, config, arguments)


def has_own_cache(config: Any, arguments: Mapping[str, Any]) -> bool:
    given = any(getattr(arguments.get(name), "_is_user_defined", False) for name in CACHE_ARGUMENTS)
    return given or config.cache_implementation not in (None, "dynamic", "static", "hybrid", "sliding_window")


def decode(
    decoder: Decoder,
    model: Any,
    tokens: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    """What `generate` returns. Each step is queued before the host looks at the token of the one before."""
    from transformers.generation.utils import GenerateDecoderOnlyOutput

    config, max_length = generation_config, stopping_criteria.max_length
    scores: tuple[Tensor, ...] | None = (
        () if config.return_dict_in_generate and config.output_scores else None
    )
    kept: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    finished = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)

    # A recurrent state cannot take back a step, so it must not run ahead if the caller gets to see it.
    runs_ahead = not (config.return_dict_in_generate and getattr(decoder, "is_recurrent", False))

    logits, unnamed = read_prompt(decoder, model, tokens, config, arguments, max_length)
    while True:
        logits = logits.to(torch.float32, copy=True)
        processed = logits_processor(tokens, logits)
        scores = None if scores is None else (*scores, processed)
        kept = None if kept is None else (*kept, logits)
        chosen = (
            torch.multinomial(processed.softmax(-1), 1)[:, 0] if config.do_sample else processed.argmax(-1)
        )
        chosen = torch.where(finished, config._pad_token_tensor, chosen) if pads else chosen
        tokens = torch.cat([tokens, chosen[:, None]], -1)
        finished = finished | stopping_criteria(tokens, scores)

        host_chosen, host_finished = (each.to("cpu", non_blocking=True) for each in (chosen, finished))
        copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
        if runs_ahead and tokens.shape[1] < max_length:
            logits = decoder.step(with_unnamed(tokens, unnamed))
        if copied is not None:
            copied.synchronize()
        if streamer is not None:
            streamer.put(host_chosen)
        if host_finished.all():
            break
        if not runs_ahead:
            logits = decoder.step(with_unnamed(tokens, unnamed))
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return tokens
    cache = _copied_cache(decoder, model, unnamed + tokens.shape[1] - 1)
    fields: dict[str, Any] = {"sequences": tokens, "scores": scores, "logits": kept, cache_name(): cache}
    return GenerateDecoderOnlyOutput(**fields)


def _copied_cache(decoder: Decoder, model: Any, length: int) -> Any:
    """Copy the state of the first tokens into transformers' own form, with which a later call can go on."""
    cache = empty_cache(model)
    if hasattr(decoder, "fill_cache"):
        decoder.fill_cache(cache, length)
    else:
        for index, (keys, values) in enumerate(decoder.keys_and_values()):
            cache.update(keys[:, :, :length], values[:, :, :length], index)
    return cache
