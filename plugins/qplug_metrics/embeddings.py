"""How closely an encoder's embeddings point the way of the baseline's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import qplug
from qplug_metrics import intervals
from qplug_metrics.predictions import real_positions

_FINISHED = ("sentence_embedding", "image_embeds", "text_embeds")


def cosine_metrics(
    batches: Sequence[Any], outputs: Sequence[Any], references: Sequence[Any], task: str
) -> list[qplug.Metric]:
    """Empty if the model is no encoder."""
    cosines = [
        torch.cosine_similarity(ours.cpu().double(), theirs.cpu().double())
        for batch, *pair in zip(batches, outputs, references, strict=True)
        for ours, theirs in zip(*(_embeddings(batch, output, task) for output in pair), strict=True)
    ]
    return [intervals.mean("cosine", torch.cat(cosines), bounds=(-1, 1))] if cosines else []


def _embeddings(batch: Any, output: Any, task: str) -> list[Tensor]:
    """Each is [rows, features]. A dual encoder, such as CLIP, has two."""
    named = output if isinstance(output, Mapping) else {}
    if finished := [named[name] for name in _FINISHED if name in named]:
        return [_pooled(batch, each) for each in finished]
    # A text model's pooler is often untrained, and its users take the mean of the tokens.
    if task == "vision" and "pooler_output" in named:
        return [named["pooler_output"].flatten(1)]
    if "last_hidden_state" in named:
        return [_pooled(batch, named["last_hidden_state"])]
    # A head, such as one that finds an answer's span, gives scores and no embedding.
    has_head = any("logits" in str(name) for name in named)
    parts = [*named.values()] or (output if isinstance(output, tuple | list) else [output])
    states = [part for part in parts if isinstance(part, Tensor) and part.ndim > 1]
    return [_pooled(batch, states[0])] if states and task == "encoder" and not has_head else []


def _pooled(batch: Any, states: Tensor) -> Tensor:
    """Summed over the positions that are no padding. A cosine is the same as of their mean."""
    if states.ndim != 3:
        return states.flatten(1)
    return states.float().where(real_positions(batch, states)[..., None], 0).sum(1)
