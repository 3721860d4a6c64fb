"""Spells tokens and the original's predictions as `llama-perplexity --kl-divergence-base` reads them."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

# llama-perplexity leaves out of KL whatever has a log-probability below minus this.
_RANGE = 16.0
_LEVELS = 65535


def header(windows: Tensor, vocabulary: int) -> bytes:
    """`windows` is int64 [count, length]."""
    count, length = windows.shape
    return b"_logits_" + struct.pack("=Iii", length, vocabulary, count) + windows.int().numpy().tobytes()


def predictions(log_probabilities: Tensor) -> bytes:
    """Round FP32 [tokens, vocabulary] to 16 bits. Each row has its step and its floor in front, in FP32."""
    top = log_probabilities.amax(-1, keepdim=True)
    floor, step = top - _RANGE, torch.full_like(top, _RANGE / _LEVELS)
    levels = ((log_probabilities - floor) / step).round().clamp(0, _LEVELS).to(torch.uint16)
    padded = torch.nn.functional.pad(levels.view(torch.int16), (0, levels.shape[1] % 2))
    return torch.cat([step.view(torch.int16), floor.view(torch.int16), padded], -1).numpy().tobytes()
