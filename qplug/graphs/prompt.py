"""The prompt of a call to `generate`: whether a `Decoder` can take it, and how its first logits are made."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_TEXT_ARGUMENTS = ("attention_mask", "position_ids", "use_cache", "tokenizer")
_SWITCHES = ("synced_gpus", "output_attentions", "output_hidden_states", "output_router_logits")
# transformers lists the pixels and sounds that only the prompt needs. These describe or replace them.
_PROMPT_INPUTS = (
    "inputs_embeds",
    "per_layer_inputs",
    "token_type_ids",
    "mm_token_type_ids",
    "image_grid_thw",
    "video_grid_thw",
    "second_per_grid_ts",
    "image_position_ids",
    "video_position_ids",
    "feature_attention_mask",
)


@functools.cache
def cache_names() -> tuple[str, ...]:
    """The names under which a model may take its cache. The first is the one that `generate` returns it by.

    That is "past_key_values", or "cache" in newer transformers. Mamba and RWKV have names of their own.
    """
    from transformers.generation.utils import ALL_CACHE_NAMES

    return ALL_CACHE_NAMES[0], "past_key_values", "cache_params", "state"


def unsupported_prompt(decoder: Any, model: Any, config: Any, arguments: Mapping[str, Any]) -> str | None:
    """Say why the decoder cannot start from this prompt, or give `None` if it can."""
    from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

    for name in _other_inputs(model, arguments):
        is_for_prompt = name in (*_PROMPT_INPUTS, *MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL)
        if not is_for_prompt or (name == "token_type_ids" and _embeds_token_types(model)):
            return f"{name} is given"
    mask, axes = arguments.get("attention_mask"), _rotary_axes(arguments)
    if mask is not None and not ((mask[:, 1:] >= mask[:, :-1]).all() & mask[:, -1].all()):
        return "the batch is not padded on the left"
    if axes is not None and not _are_alike(axes[..., -1]):
        return "the prompt's last token has a different position on each rotary axis"
    return None if hasattr(decoder, "resume") else _beyond_prefill(model, config, arguments)


def read_prompt(
    decoder: Any,
    model: Any,
    tokens: Tensor,
    config: Any,
    arguments: Mapping[str, Any],
    max_length: int,
    confirm: Callable[[], None],
) -> tuple[Tensor, int]:
    """Start the decoder, and give the logits [batch, vocabulary] of the first new token.

    The second result counts the leading slots that were given only as `inputs_embeds`. `generate` leaves
    them out of its sequences, and the decoder gets zeros for their tokens. `confirm` may end the call with
    an error. It runs while the GPU works on a decoder's `prefill`, or else before the model reads the prompt.
    """
    embeddings = arguments.get("inputs_embeds")
    unnamed = 0 if embeddings is None else embeddings.shape[1] - tokens.shape[1]
    slots = with_unnamed(tokens, unnamed)
    mask, axes = arguments.get("attention_mask"), _rotary_axes(arguments)
    padding = slots.new_zeros(len(slots)) if mask is None else (mask == 0).sum(1).to(slots.device)
    if axes is None:
        positions = (torch.arange(slots.shape[1], device=slots.device) - padding[:, None]).clamp(min=0)
    else:
        positions = axes[0].to(slots.device).expand_as(slots)
    if _beyond_prefill(model, config, arguments) is None:
        logits = decoder.prefill(slots, padding, positions, max_length)
        confirm()
        return logits, unnamed

    confirm()
    # The call's own cache may be a static one.
    cache = prompt_cache(model)
    given = {name: cache if name in cache_names() else value for name, value in arguments.items()}
    given = {name: value for name, value in given.items() if name not in ("tokenizer", "synced_gpus")}
    if config.prefill_chunk_size is not None and axes is not None and _are_alike(axes):
        # transformers cuts the positions into chunks along their second dimension.
        given["position_ids"] = positions
    output = model._prefill(tokens, config, given)
    decoder.resume(filled_cache(cache, output), slots, padding, positions, max_length + unnamed)
    return output.logits[:, -1], unnamed


def with_unnamed(tokens: Tensor, unnamed: int) -> Tensor:
    """Give the tokens [batch, length] as the decoder counts them, with one for each of its slots."""
    return functional.pad(tokens, (unnamed, 0)) if unnamed else tokens


def empty_cache(model: Any) -> Any:
    """Make the `DynamicCache` that `generate` would, with a layer of the right kind for each block."""
    from transformers import DynamicCache

    return DynamicCache(config=model.config.get_text_config(decoder=True))


def prompt_cache(model: Any) -> Any:
    """Give the cache that `generate` passes with a prompt. It is `None` if the model makes its own."""
    return empty_cache(model) if model._supports_default_dynamic_cache() else None


def filled_cache(given: Any, output: Any) -> Any:
    """Give the cache that holds the prompt, after a call that was given what `prompt_cache` gave."""
    return next(output[name] for name in cache_names() if name in output) if given is None else given


def _beyond_prefill(model: Any, config: Any, arguments: Mapping[str, Any]) -> str | None:
    """Say why the model itself must read the prompt, since a decoder's `prefill` takes only plain text."""
    if names := _other_inputs(model, arguments):
        return f"{names[0]} is given"
    if config.prefill_chunk_size is not None:
        return "prefill_chunk_size is given"
    axes = _rotary_axes(arguments)
    return None if axes is None or _are_alike(axes) else "position_ids differ between the rotary axes"


def _other_inputs(model: Any, arguments: Mapping[str, Any]) -> list[str]:
    return [name for name, value in arguments.items() if not _is_plain_text(model, name, value)]


def _is_plain_text(model: Any, name: str, value: Any) -> bool:
    if value is None or name in (*_TEXT_ARGUMENTS, *cache_names()) or (isinstance(value, dict) and not value):
        return True
    if name == "logits_to_keep":
        # A tensor picks other tokens than the last.
        return isinstance(value, int)
    if name == "token_type_ids":
        # PaliGemma's zeros mark the tokens that see each other in both directions.
        return not (value.any() or _embeds_token_types(model) or model.config.model_type == "paligemma")
    if name == "mm_token_type_ids":
        return not value.any()
    return name in _SWITCHES and not value


def _embeds_token_types(model: Any) -> bool:
    """GPT-2 and its kin add a type's embedding at every step. A vision model's types only mark its images."""
    return (
        model.config.get_text_config(decoder=True) is model.config
        and "token_type_ids" in inspect.signature(type(model).forward).parameters
    )


def _rotary_axes(arguments: Mapping[str, Any]) -> Tensor | None:
    """Give the positions as [axes, batch or 1, length]. The first of Qwen's four only serves its masks."""
    positions: Tensor | None = arguments.get("position_ids")
    if positions is None:
        return None
    return positions[None] if positions.ndim == 2 else positions[-3:]


def _are_alike(axes: Tensor) -> bool:
    return len(axes) == 1 or bool((axes == axes[0]).all())
