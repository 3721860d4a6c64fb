"""Greedy and sampled decoding on a `Decoder`, under transformers' processors and stopping criteria."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qplug.graphs.chooser import Processors, chooser_for
from qplug.graphs.decoder import Decoder
from qplug.graphs.prompt import cache_names, empty_cache, read_prompt, unsupported_prompt, with_unnamed

# transformers raises a RuntimeError here too, from `torch.multinomial`.
_NO_DISTRIBUTION = (
    "no token can be sampled, since the scores contain inf or nan, or every token is ruled out; check the "
    "logits processors, or use bfloat16 if the model overflows in float16"
)


def unsupported_argument(
    config: Any, arguments: Mapping[str, Any], model: Any, decoder: Decoder
) -> str | None:
    """Say why the loop cannot serve a call, given the model's arguments as `generate` has prepared them."""
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are asked for"
    if _has_own_cache(config, arguments, model):
        return "the call asks for a cache of its own"
    if not config.use_cache:
        # The model then reads the whole sequence at each step, which dynamic rotary scaling turns anew.
        return "use_cache is False"
    if config.is_assistant:
        return "the model drafts tokens for another"
    return unsupported_prompt(decoder, model, config, arguments)


def _has_own_cache(config: Any, arguments: Mapping[str, Any], model: Any) -> bool:
    caches = [arguments[name] for name in cache_names() if arguments.get(name) is not None]
    may_be_made = model._supports_default_dynamic_cache()
    given = any(getattr(cache, "_is_user_defined", not may_be_made) for cache in caches)
    return given or config.cache_implementation not in (None, "dynamic", "static", "hybrid", "sliding_window")


def decode(
    decoder: Decoder,
    model: Any,
    tokens: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    confirm: Callable[[], None] = lambda: None,
    **arguments: Any,
) -> Any:
    """Give what `generate` returns. `confirm` is called before the first token is chosen.

    Each step is queued before the host looks at the token of the one before. The host has seen that token
    when it queues the next choice, so it keeps track of the finished rows at no cost to the GPU.
    """
    from transformers.generation.utils import GenerateDecoderOnlyOutput

    config, max_length = generation_config, stopping_criteria.max_length
    scores: tuple[Tensor, ...] | None = (
        () if config.return_dict_in_generate and config.output_scores else None
    )
    kept: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
    processors = Processors(
        logits_processor,
        tokens,
        bool(config.do_sample),
        wants_scores=scores is not None,
        sorts_stably=tokens.is_cuda,
    )
    host_criteria, device_criteria = _split_criteria(stopping_criteria)
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    finished, padded_rows = torch.zeros(len(tokens), dtype=torch.bool, device="cpu"), None

    logits, unnamed = read_prompt(decoder, model, tokens, config, arguments, max_length, confirm)
    # A recurrent state cannot take back a step, so it must not run ahead if the caller gets to see it.
    runs_ahead = not (config.return_dict_in_generate and getattr(decoder, "is_recurrent", False))
    chooser = chooser_for(decoder, processors.settings, logits)
    chooser.start(processors.penalized, processors.min_lengths)
    while True:
        if processors.eager or scores is not None or kept is not None:
            logits = logits.to(torch.float32, copy=True)
            kept = None if kept is None else (*kept, logits)
            logits = processors.eager(tokens, logits)
            scores = None if scores is None else (*scores, logits)
        chosen = chooser(logits, tokens)
        if padded_rows is not None:
            chosen = torch.where(padded_rows, config._pad_token_tensor, chosen)
        tokens = torch.cat([tokens, chosen], -1)

        host_chosen = _to_host(chosen)
        best = _to_host(chooser.best) if config.do_sample else None
        stops = _to_host(device_criteria(tokens, scores)) if device_criteria else False
        copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
        if runs_ahead and tokens.shape[1] < max_length:
            logits = decoder.step(with_unnamed(tokens, unnamed))
        if copied is not None:
            copied.synchronize()

        if best is not None and not (best > 0).all():
            raise RuntimeError(_NO_DISTRIBUTION)
        if streamer is not None:
            streamer.put(host_chosen[:, 0])
        before, finished = finished, finished | stops | host_criteria(host_chosen.expand_as(tokens), None)
        if finished.all():
            break
        if pads and not torch.equal(before, finished):
            padded_rows = finished[:, None].to(tokens.device, non_blocking=True)
        if not runs_ahead:
            logits = decoder.step(with_unnamed(tokens, unnamed))
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return tokens
    cache = _copied_cache(decoder, model, unnamed + tokens.shape[1] - 1)
    fields: dict[str, Any] = {"sequences": tokens, "scores": scores, "logits": kept, cache_names()[0]: cache}
    return GenerateDecoderOnlyOutput(**fields)


def _split_criteria(criteria: Any) -> tuple[Any, Any]:
    """Give the criteria that read only the length and the last token, which the host has, and the others."""
    from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StoppingCriteriaList

    on_host, on_device = StoppingCriteriaList(), StoppingCriteriaList()
    for each in criteria:
        if type(each) is EosTokenCriteria:
            on_host.append(EosTokenCriteria(each.eos_token_id.cpu()))
        else:
            (on_host if type(each) in (MaxLengthCriteria, MaxTimeCriteria) else on_device).append(each)
    return on_host, on_device


def _to_host(values: Tensor) -> Tensor:
    return values.to("cpu", non_blocking=True)


def _copied_cache(decoder: Decoder, model: Any, length: int) -> Any:
    """Copy the state of the first tokens into transformers' own form, with which a later call can go on."""
    if hasattr(decoder, "copy_cache"):
        # Replayed steps make the cache themselves, since it may be of the model's own class.
        return decoder.copy_cache(length)
    cache = empty_cache(model)
    if hasattr(decoder, "fill_cache"):
        decoder.fill_cache(cache, length)
    else:
        for index, (keys, values) in enumerate(decoder.keys_and_values()):
            cache.update(keys[:, :, :length], values[:, :, :length], index)
    return cache
