"""Fills a large model with seeded random weights, on its device and without ever holding it in FP32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights


def with_random_weights(
    build: Callable[[], Any], device: torch.device, dtype: torch.dtype, seed: int, deviation: float = 0.02
) -> Any:
    """The weights are drawn in BF16, one at a time, and then cast. Those of norms are ones."""
    with init_empty_weights(include_buffers=False):
        model = build()
    generator, state = torch.Generator(device).manual_seed(seed), {}
    for name, parameter in model.named_parameters():
        values = torch.ones(parameter.shape, dtype=torch.bfloat16, device=device)
        if not (parameter.ndim == 1 and name.endswith("weight")):
            values.normal_(std=deviation, generator=generator)
        state[name] = values.to(dtype)
    model.load_state_dict(state, assign=True, strict=False)
    return model.to(device).eval()
