"""Measures perplexity on held-out text, and how far the predicted distributions lie from the baseline's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import qplug
from qplug_metrics.placement import baseline_in_place
from qplug_metrics.predictions import AT_ONCE, Agreement


def _tokens_of(batch: Any) -> Tensor:
    """Return the [rows, length] token ids of a batch."""
    if isinstance(batch, Mapping):
        batch = batch["input_ids"] if "input_ids" in batch else next(iter(batch.values()))
    tokens: Tensor = batch[0] if isinstance(batch, tuple | list) else batch
    return tokens


def likelihood_metrics(subject: nn.Module, baseline: nn.Module, batches: Sequence[Any]) -> list[qplug.Metric]:
    """Compute `perplexity`, `kl` and `top1_agreement`, from every token but each window's first."""
    agreement = Agreement()
    losses = [part for batch in batches for part in _losses(subject, baseline, batch, agreement)]
    metrics = [qplug.Metric("perplexity", float(torch.cat(losses).double().mean().exp()))]
    if subject is not baseline:
        metrics += agreement.metrics(sum(len(_tokens_of(batch)) for batch in batches), "tokens")
    return metrics


def _losses(subject: nn.Module, baseline: nn.Module, batch: Any, agreement: Agreement) -> Iterator[Tensor]:
    """Yield the losses of one batch's tokens in parts, and add their predictions to `agreement`."""
    # Models that take turns do so for each batch, since the logits of all batches may not fit anywhere.
    with baseline_in_place(subject, baseline):
        references = _logits(baseline, batch)
    logits = references if subject is baseline else _logits(subject, batch)
    targets = _tokens_of(batch)[:, 1:].flatten().to(logits.device)
    for positions in _scored_positions(batch).split(AT_ONCE):
        if subject is not baseline:
            agreement.add(logits[positions], references[positions])
        ours = logits[positions].float().log_softmax(-1)
        yield -ours.gather(-1, targets[positions, None]).flatten().cpu()


def _logits(model: nn.Module, batch: Any) -> Tensor:
    """Return the predictions that have a token to be checked against: [rows * (length - 1), vocabulary]."""
    output = qplug.run_batch(model, batch)
    if isinstance(output, Mapping):
        output = output["logits"]
    logits: Tensor = output if isinstance(output, Tensor) else output[0]
    return logits[:, :-1].flatten(0, 1)


def _scored_positions(batch: Any) -> Tensor:
    """Find the rows of `_logits` at which neither the token nor the one before it is padding.

    Tokens whose `labels` are negative are left out too, as from transformers' own loss.
    """
    named = batch if isinstance(batch, Mapping) else {}
    mask, labels = named.get("attention_mask"), named.get("labels")
    real = (torch.ones_like(_tokens_of(batch)) if mask is None else mask).bool().cpu()
    scored = real if labels is None else real & (labels.cpu() >= 0)
    return (scored[:, 1:] & real[:, :-1]).flatten().nonzero().flatten()
