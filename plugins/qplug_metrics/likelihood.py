"""Measures perplexity on held-out text, and how far the predicted distributions lie from the baseline's."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import qplug
from qplug_metrics import intervals
from qplug_metrics.predictions import AT_ONCE, Agreement
from qplug_metrics.references import baseline_outputs, keep, read_kept

# The original's logits are kept for a runtime's other rows if they take at most this much of the free disk.
_MAX_DISK_SHARE = 1 / 16


def _tokens_of(batch: Any) -> Tensor:
    """Return the [rows, length] token ids of a batch."""
    if isinstance(batch, Mapping):
        batch = batch["input_ids"] if "input_ids" in batch else next(iter(batch.values()))
    tokens: Tensor = batch[0] if isinstance(batch, tuple | list) else batch
    return tokens


def likelihood_metrics(
    subject: nn.Module,
    baseline: nn.Module,
    batches: Sequence[Any],
    context_share: float = 0.0,
    scratch: str | None = None,
) -> list[qplug.Metric]:
    """Compute `perplexity`, `kl` and `top1_agreement`, from every token but each window's first.

    context_share: the share of each window whose predictions are left out as well.
    scratch: a folder that the run's workers share.
    """
    if isinstance(subject, qplug.LanguageSession):
        return _served_metrics(subject, baseline, batches, context_share, scratch)
    agreement = Agreement()
    losses: list[Tensor] = []
    for batch, references in zip(batches, baseline_outputs(subject, baseline, _logits, batches), strict=True):
        if subject is baseline:
            losses += _losses(batch, references, None, agreement, context_share)
        else:
            losses += _losses(batch, _logits(subject, batch), references, agreement, context_share)
    metrics = [qplug.Metric("perplexity", float(torch.cat(losses).double().mean().exp()))]
    if subject is not baseline:
        metrics += agreement.metrics(sum(len(_tokens_of(batch)) for batch in batches), "tokens")
    return metrics


def _served_metrics(
    session: qplug.LanguageSession,
    baseline: nn.Module,
    batches: Sequence[Any],
    context_share: float,
    scratch: str | None,
) -> list[qplug.Metric]:
    """Compute the same from the means that a runtime gives for each window."""
    windows = _plain_windows(batches)
    length = windows.shape[1]
    context = int(context_share * length)

    def original(window: Tensor) -> Tensor:
        # The original runs on a CPU here, which for a large one takes longer than the runtime's whole row.
        name = hashlib.sha256(repr((context, window.tolist())).encode()).hexdigest()
        file = Path(scratch, f"logits-{name}.pt") if scratch else None
        logits: Tensor | None = read_kept(file) if file else None
        if logits is None:
            logits = _logits(baseline, {"input_ids": window[None]})[context:].clone()
            if file and len(windows) * logits.nbytes <= _MAX_DISK_SHARE * shutil.disk_usage(file.parent).free:
                keep(logits, file)
        return logits.float().log_softmax(-1)

    scores = session.score(windows, context, original)
    losses, divergences, agreements = torch.tensor([astuple(each) for each in scores]).double().T
    # Only their number is known, so a window's hits are spread evenly over its tokens.
    hits = (agreements[:, None] * torch.arange(length - context)).round().diff()
    return [
        qplug.Metric("perplexity", float(losses.mean().exp())),
        intervals.mean("kl", divergences, "nats"),
        intervals.share("top1_agreement", hits.flatten(), "tokens", sequences=len(windows)),
    ]


def _plain_windows(batches: Sequence[Any]) -> Tensor:
    """Return int64 [count, length]."""
    tokens = [_tokens_of(batch) for batch in batches]
    is_whole = all(
        len(_scored_positions(each, 0)) == own[:, 1:].numel()
        for each, own in zip(batches, tokens, strict=True)
    )
    has_images = any(isinstance(batch, Mapping) and "pixel_values" in batch for batch in batches)
    if has_images or not is_whole or len({each.shape[1] for each in tokens}) > 1:
        raise qplug.UsageError("a runtime scores text alone, in windows of one length with no padding")
    return torch.cat(tokens)


def _losses(
    batch: Any, logits: Tensor, references: Tensor | None, agreement: Agreement, context_share: float
) -> Iterator[Tensor]:
    """Yield the losses of one batch's tokens in parts, and add any `references` to `agreement`."""
    targets = _tokens_of(batch)[:, 1:].flatten().to(logits.device)
    for positions in _scored_positions(batch, context_share).split(AT_ONCE):
        if references is not None:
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


def _scored_positions(batch: Any, context_share: float) -> Tensor:
    """Find the rows of `_logits` at which neither the token nor the one before it is padding.

    Tokens whose `labels` are negative are left out too, as from transformers' own loss.
    """
    named = batch if isinstance(batch, Mapping) else {}
    mask, labels = named.get("attention_mask"), named.get("labels")
    real = (torch.ones_like(_tokens_of(batch)) if mask is None else mask).bool().cpu()
    scored = real if labels is None else real & (labels.cpu() >= 0)
    is_late = torch.arange(real.shape[1] - 1) >= int(context_share * real.shape[1])
    return (scored[:, 1:] & real[:, :-1] & is_late).flatten().nonzero().flatten()
