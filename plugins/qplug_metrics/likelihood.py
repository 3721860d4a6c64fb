"""Perplexity on held-out text, and how far the predicted distributions lie from the baseline's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import qplug

# Log-probabilities are taken for this many positions at a time: a vocabulary can have 250,000 entries.
_POSITIONS = 128
# With fewer windows than this, the standard error comes from this many stretches of the text.
_LEAST_STRETCHES = 8


def tokens_of(batch: Any) -> Tensor:
    """The [rows, length] token ids of a batch."""
    if isinstance(batch, Mapping):
        batch = batch["input_ids"] if "input_ids" in batch else next(iter(batch.values()))
    tokens: Tensor = batch[0] if isinstance(batch, tuple | list) else batch
    return tokens


def likelihood_metrics(subject: nn.Module, baseline: nn.Module, batches: Sequence[Any]) -> list[qplug.Metric]:
    """Both come from every token but each window's first. KL is KL(baseline || subject), in nats."""
    losses: list[Tensor] = []
    divergences: list[Tensor] = []
    for batch in batches:
        logits = _logits(subject, batch)
        references = logits if subject is baseline else _logits(baseline, batch)
        targets = tokens_of(batch)[:, 1:].flatten().to(logits.device)
        for positions in _scored_positions(batch).split(_POSITIONS):
            ours = logits[positions].float().log_softmax(-1)
            losses.append(-ours.gather(-1, targets[positions, None]).flatten().cpu())
            if subject is not baseline:
                theirs = references[positions].to(ours.device).float().log_softmax(-1)
                # A token that the baseline rules out adds nothing, where the formula would give NaN.
                terms = torch.where(theirs.isneginf(), 0, theirs.exp() * (theirs - ours))
                divergences.append(terms.sum(-1).cpu())
    metrics = [qplug.Metric("perplexity", float(torch.cat(losses).double().mean().exp()))]
    if divergences:
        windows = sum(len(tokens_of(batch)) for batch in batches)
        metrics.append(_mean_divergence(torch.cat(divergences).double(), windows))
    return metrics


def _logits(model: nn.Module, batch: Any) -> Tensor:
    """[rows * (length - 1), vocabulary]: the predictions that have a token to be checked against."""
    output = qplug.run_batch(model, batch)
    if isinstance(output, Mapping):
        output = output["logits"]
    logits: Tensor = output if isinstance(output, Tensor) else output[0]
    return logits[:, :-1].flatten(0, 1)


def _scored_positions(batch: Any) -> Tensor:
    """Indices into the rows of `_logits` at which neither the token nor the one before it is padding.

    Tokens whose `labels` are negative are left out too, as from transformers' own loss.
    """
    named = batch if isinstance(batch, Mapping) else {}
    mask, labels = named.get("attention_mask"), named.get("labels")
    real = (torch.ones_like(tokens_of(batch)) if mask is None else mask).bool().cpu()
    scored = real if labels is None else real & (labels.cpu() >= 0)
    return (scored[:, 1:] & real[:, :-1]).flatten().nonzero().flatten()


def _mean_divergence(divergences: Tensor, windows: int) -> qplug.Metric:
    """Neighbouring tokens are alike, so the standard error comes from the windows' means."""
    stretches = divergences.tensor_split(min(max(windows, _LEAST_STRETCHES), len(divergences)))
    means = torch.stack([stretch.mean() for stretch in stretches])
    stderr = float(means.std()) / math.sqrt(len(means)) if len(means) > 1 else None
    # Rounding can leave the divergence of nearly equal models just under zero.
    return qplug.Metric("kl", float(divergences.mean().clamp(min=0)), "nats", stderr=stderr)
