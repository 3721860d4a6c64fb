"""Greedy and sampled decoding on a `Decoder`, with transformers' own processors and stopping criteria."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qplug.graphs.decoder import Decoder

_KNOWN_ARGUMENTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}


def cache_name() -> str:
    """Of the argument and of the output's field: "past_key_values", or "cache" in newer transformers."""
    from transformers.generation.utils import ALL_CACHE_NAMES

    return str(ALL_CACHE_NAMES[0])


def unsupported_argument(config: Any, arguments: Mapping[str, Any]) -> str | None:
    """Why the loop cannot serve a call, given the model's arguments as `generate` has prepared them."""
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are asked for"
    for name, value in arguments.items():
        # Gemma 3's processor marks image tokens with ones.
        is_text = name == "token_type_ids" and value is not None and not value.any()
        is_empty = value is None or value is False or (isinstance(value, dict) and not value)
        if not (name in (*_KNOWN_ARGUMENTS, cache_name()) or is_empty or is_text):
            return f"{name} is given"
    if has_own_cache(config, arguments):
        return "the call asks for a cache of its own"
    mask = arguments.get("attention_mask")
    if mask is not None and not ((mask[:, 1:] >= mask[:, :-1]).all() & mask[:, -1].all()):
        return "the batch is not padded on the left"
    return None


def has_own_cache(config: Any, arguments: Mapping[str, Any]) -> bool:
    given = getattr(arguments.get(cache_name()), "_is_user_defined", False)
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
    config, max_length = generation_config, stopping_criteria.max_length
    scores: tuple[Tensor, ...] | None = (
        () if config.return_dict_in_generate and config.output_scores else None
    )
    kept: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    finished = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)

    logits = decoder.prefill(tokens, *_padding_and_positions(tokens, arguments), max_length)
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
        if tokens.shape[1] < max_length:
            logits = decoder.step(tokens)
        if copied is not None:
            copied.synchronize()
        if streamer is not None:
            streamer.put(host_chosen)
        if host_finished.all():
            break
    if streamer is not None:
        streamer.end()
    return _output(decoder, model, tokens, scores, kept) if config.return_dict_in_generate else tokens


def _padding_and_positions(tokens: Tensor, arguments: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    padding = tokens.new_zeros(len(tokens)) if mask is None else (mask == 0).sum(1)
    if positions is None:
        positions = (torch.arange(tokens.shape[1], device=tokens.device) - padding[:, None]).clamp(min=0)
    return padding.to(tokens.device), positions.to(tokens.device).expand_as(tokens)


def _output(decoder: Decoder, model: Any, tokens: Tensor, scores: Any, logits: Any) -> Any:
    from transformers import DynamicCache
    from transformers.generation.utils import GenerateDecoderOnlyOutput

    # A copy in transformers' own form, with which a later call can go on.
    cache, length = DynamicCache(config=model.config.get_text_config(decoder=True)), tokens.shape[1] - 1
    for index, (keys, values) in enumerate(decoder.keys_and_values()):
        cache.update(keys[:, :, :length], values[:, :, :length], index)
    fields: dict[str, Any] = {"sequences": tokens, "scores": scores, "logits": logits, cache_name(): cache}
    return GenerateDecoderOnlyOutput(**fields)
