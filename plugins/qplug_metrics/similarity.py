"""Scores embeddings by what they are used for: ranking pairs, finding passages and finding neighbours."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from scipy import stats
from torch import Tensor

import qplug
from qplug_metrics import intervals
from qplug_metrics.findings import Finding, clipped, most_changed

_TOP = 10
# With fewer other texts than this, even random neighbours would mostly be the baseline's.
_MIN_OTHERS = 2 * _TOP
_COMPARED_AT_ONCE = 1024
_HALF_WIDTH = 60


def score_embeddings(
    examples: qplug.Examples, ours: Sequence[Tensor], theirs: Sequence[Tensor] | None
) -> list[Finding]:
    after, before = torch.stack([*ours]), None if theirs is None else torch.stack([*theirs])
    found: list[Finding] = []
    if examples.pairs:
        found = _score_pairs(examples, after, before)
    elif examples.relevant:
        found = _score_retrieval(examples, after, before)
    if before is None:
        return found
    cosines = torch.cosine_similarity(after.double(), before.double())
    found.append(intervals.mean("cosine", cosines, bounds=(-1, 1)))
    if len(after) > _MIN_OTHERS:
        overlap, *changed = _score_neighbours(examples, after, before)
        found += [overlap] if examples.pairs or examples.relevant else [overlap, *changed]
    return found


def spearman(targets: np.ndarray, ours: np.ndarray, theirs: np.ndarray | None) -> list[Finding]:
    """Give the rank correlation of scores [rows] with the right ones, and its change."""
    if len(set(targets)) == 1:
        return [
            qplug.Skip("Spearman's correlation was not measured, since all of the data's scores are equal")
        ]

    def correlation(scores: np.ndarray, kept: np.ndarray) -> float:
        # Equal scores, as a ruined model gives, rank nothing.
        if not (np.ptp(scores[kept]) and np.ptp(targets[kept])):
            return 0.0
        return float(stats.spearmanr(scores[kept], targets[kept]).statistic)

    baseline = None if theirs is None else functools.partial(correlation, theirs)
    return [
        *intervals.with_change(
            "spearman", len(targets), functools.partial(correlation, ours), baseline, (-1, 1)
        )
    ]


def _score_pairs(examples: qplug.Examples, ours: Tensor, theirs: Tensor | None) -> list[Finding]:
    ones, others, targets = map(list, zip(*examples.pairs, strict=True))

    def similarities(vectors: Tensor) -> np.ndarray:
        return (vectors[ones] * vectors[others]).sum(1).numpy()

    after, before = similarities(ours), None if theirs is None else similarities(theirs)
    found = spearman(np.array(targets), after, before)
    if before is None:
        return found

    def describe(pair: int) -> tuple[str, str, str, str]:
        texts = (clipped(examples.inputs[side[pair]], width=_HALF_WIDTH) for side in (ones, others))
        return " | ".join(texts), f"{before[pair]:.3f}", f"{after[pair]:.3f}", f"{targets[pair]:g}"

    return [*found, *most_changed(abs(after - before).tolist(), describe)]


def _score_retrieval(examples: qplug.Examples, ours: Tensor, theirs: Tensor | None) -> list[Finding]:
    from sklearn.metrics import ndcg_score

    queries = list(examples.relevant)
    corpus = [row for row in range(len(ours)) if row not in examples.relevant]
    if len(corpus) == 1:
        return [qplug.Skip("nDCG was not measured, since the data has only one passage")]
    is_relevant = np.array([np.isin(corpus, [*examples.relevant[query]]) for query in queries])

    def ranked(vectors: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores [queries, corpus], and each query's nDCG."""
        scores = (vectors[queries] @ vectors[corpus].T).numpy()
        gains = [ndcg_score([truth], [row], k=_TOP) for truth, row in zip(is_relevant, scores, strict=True)]
        return scores, np.array(gains)

    scores, after = ranked(ours)
    found: list[Finding] = [intervals.mean("ndcg_at_10", torch.tensor(after), bounds=(0, 1))]
    if theirs is None:
        return found
    references, before = ranked(theirs)

    def describe(query: int) -> tuple[str, str, str, str]:
        best = corpus[is_relevant[query].argmax()]
        one, other = (
            f"found at rank {(each[query] >= each[query, is_relevant[query]].max()).sum()}"
            for each in (references, scores)
        )
        return examples.inputs[queries[query]], one, other, examples.inputs[best]

    change = intervals.mean("ndcg_at_10_change", torch.tensor(after - before), bounds=(-1, 1))
    return [*found, change, *most_changed(abs(after - before).tolist(), describe)]


def _score_neighbours(examples: qplug.Examples, ours: Tensor, theirs: Tensor) -> list[Finding]:
    """Give `neighbour_overlap`, and then the texts that lost most of their neighbours."""
    after, before = _nearest(ours), _nearest(theirs)
    shared = (after[:, :, None] == before[:, None, :]).any(2)

    def describe(row: int) -> tuple[str, str, str, None]:
        lost = next((each for each in before[row].tolist() if each not in after[row]), row)
        gained = next(iter(after[row][~shared[row]].tolist()), row)
        return (
            examples.inputs[row],
            f"near: {examples.inputs[lost]}",
            f"near: {examples.inputs[gained]}",
            None,
        )

    overlaps = shared.double().mean(1)
    overlap = intervals.mean("neighbour_overlap", overlaps, bounds=(0, 1))
    return [overlap, *most_changed((1 - overlaps).tolist(), describe)]


def _nearest(vectors: Tensor) -> Tensor:
    """Return the indices [rows, 10] of the other rows that are most like each, the nearest first."""
    parts = []
    for rows in torch.arange(len(vectors)).split(_COMPARED_AT_ONCE):
        scores = vectors[rows] @ vectors.T
        scores[torch.arange(len(rows)), rows] = -torch.inf
        parts.append(scores.topk(_TOP).indices)
    return torch.cat(parts)
