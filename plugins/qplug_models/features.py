"""Turns what a processor made of images or sound into a model's call."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

import qplug

_DECODER_LENGTH = 32


def model_call(model: Any, features: Mapping[str, Any], settings: qplug.Settings) -> dict[str, Any]:
    """The features that the model takes, placed like the model, and seeded tokens for a text decoder."""
    accepted = inspect.signature(model.forward).parameters
    call: dict[str, Any] = {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in features.items()
        if name in accepted and isinstance(value, torch.Tensor)
    }
    if "decoder_input_ids" in accepted:
        shape = len(call[model.main_input_name]), settings.seq_len or _DECODER_LENGTH
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        tokens = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(settings.seed))
        call["decoder_input_ids"] = tokens.to(model.device)
    if "use_cache" in accepted:
        call["use_cache"] = False
    return call
