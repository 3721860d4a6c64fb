"""How often a model predicts what the baseline does, and how far its probabilities lie from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import qplug
from qplug_metrics import intervals
from qplug_metrics.references import baseline_outputs

# Log-probabilities are taken for this many predictions at a time: a vocabulary can have 250,000 entries.
AT_ONCE = 128
# The logits of a batch of long answers would take gigabytes.
_MAX_READ = 32


class Agreement:
    """Gathers `kl` and `top1_agreement`. KL is KL(baseline || subject), in nats."""

    def __init__(self) -> None:
        self._divergences: list[Tensor] = []
        self._matches: list[Tensor] = []

    def add(self, logits: Tensor, references: Tensor) -> None:
        """Both are [predictions, classes]."""
        ours, theirs = (each.to(logits.device).float().log_softmax(-1) for each in (logits, references))
        self._divergences.append(qplug.kl_divergence(ours, theirs).cpu())
        self._matches.append(logits.argmax(-1).cpu() == references.argmax(-1).cpu())

    def metrics(self, sequences: int | None, unit: str) -> list[qplug.Metric]:
        """`unit` is "tokens" where the classes are the words of a text to come, and else "classes"."""
        return [
            intervals.mean("kl", torch.cat(self._divergences), "nats", sequences=sequences),
            intervals.share("top1_agreement", torch.cat(self._matches), unit, sequences=sequences),
        ]


def real_positions(batch: Any, values: Tensor) -> Tensor:
    """Bool, like `values` [rows, ..., features] without its last dimension: false for padding."""
    named = batch if isinstance(batch, Mapping) else {}
    mask = named.get("decoder_attention_mask" if "decoder_input_ids" in named else "attention_mask")
    if isinstance(mask, Tensor) and mask.shape == values.shape[:-1]:
        return mask.to(values.device).bool()
    return values.new_ones(values.shape[:-1], dtype=torch.bool)


def agreement_metrics(
    batches: Sequence[Any], scores: Sequence[Tensor], references: Sequence[Tensor], unit: str
) -> list[qplug.Metric]:
    """`scores` and `references` hold the `class_scores` of each batch."""
    agreement = Agreement()
    for batch, ours, theirs in zip(batches, scores, references, strict=True):
        for places in real_positions(batch, ours).flatten().nonzero().flatten().split(AT_ONCE):
            agreement.add(ours.flatten(0, -2)[places], theirs.flatten(0, -2)[places.to(theirs.device)])
    return agreement.metrics(sum(map(len, scores)) if scores[0].ndim == 3 else None, unit)


def agreement_on_texts(
    subject: nn.Module, baseline: nn.Module, workload: qplug.Workload, texts: Sequence[str]
) -> list[qplug.Metric]:
    """Compare an encoder-decoder's next tokens while its decoder reads `texts`, one for each row."""
    agreement, rest, calls = Agreement(), iter(texts), []
    tokenizer = workload.companions["tokenizer"]
    for batch in workload.evaluation:
        rows = [tokenizer(text_target=next(rest))["input_ids"][:_MAX_READ] for _ in batch["input_ids"]]
        start = batch["decoder_input_ids"][0, :1].tolist()
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(start + row[:-1]) for row in rows], batch_first=True)
        is_real = torch.arange(tokens.shape[1]) < torch.tensor([max(len(row), 1) for row in rows])[:, None]
        calls.append(({**batch, "decoder_input_ids": tokens}, is_real))
    for call, references in zip(calls, baseline_outputs(subject, baseline, _real_logits, calls), strict=True):
        for parts in zip(_real_logits(subject, call).split(AT_ONCE), references.split(AT_ONCE), strict=True):
            agreement.add(*parts)
    return agreement.metrics(len(texts), "tokens")


def _real_logits(model: nn.Module, call: tuple[Any, Tensor]) -> Tensor:
    batch, is_real = call
    logits: Tensor = qplug.run_batch(model, batch)["logits"]
    return logits[is_real]


def right_answers(scores: Sequence[Tensor], labels: Sequence[Tensor]) -> Tensor:
    """Bool [predictions that have a label]."""
    shapes = [[list(each.shape[:-1]) for each in scores], [list(each.shape) for each in labels]]
    if shapes[0] != shapes[1]:
        raise qplug.UsageError(
            "`labels` must hold a tensor for each batch of `evaluation`, with a class for each row"
        )
    predicted = torch.cat([each.argmax(-1).flatten().cpu() for each in scores])
    right = torch.cat([each.flatten().cpu() for each in labels])
    return (predicted == right)[right >= 0]
