"""Scores generated texts by sacreBLEU's chrF, and transcripts by JiWER's word error rate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

import qplug
from qplug_metrics import intervals
from qplug_metrics.findings import Finding, most_changed

# Takes texts and their references, and gives the score of any of those rows together.
_Scorer = Callable[[Sequence[str], Sequence[str]], intervals.Statistic]


def score_texts(examples: qplug.Examples, ours: Sequence[str], theirs: Sequence[str] | None) -> list[Finding]:
    return _score("chrf", _chrf, (0, 100), examples, ours, theirs)


def score_transcripts(
    examples: qplug.Examples, ours: Sequence[str], theirs: Sequence[str] | None
) -> list[Finding]:
    return _score("wer", _wer, (0, math.inf), examples, ours, theirs)


def _score(
    name: str,
    scorer: _Scorer,
    bounds: tuple[float, float],
    examples: qplug.Examples,
    ours: Sequence[str],
    theirs: Sequence[str] | None,
) -> list[Finding]:
    found: list[Finding] = []
    if known := [row for row, target in enumerate(examples.targets) if target is not None]:

        def against_targets(texts: Sequence[str]) -> intervals.Statistic:
            return scorer([texts[row] for row in known], [examples.targets[row] for row in known])

        baseline = None if theirs is None else against_targets(theirs)
        found += intervals.with_change(name, len(known), against_targets(ours), baseline, bounds)
    if theirs is None:
        return found
    matches = [after == before for after, before in zip(ours, theirs, strict=True)]
    found.append(intervals.share("output_match", torch.tensor(matches)))
    if not any(theirs):
        return [*found, qplug.Skip("the baseline wrote nothing, so there is no text to compare with")]
    to_baseline, itself = scorer(ours, theirs), scorer(theirs, theirs)
    found.append(intervals.jackknife(f"{name}_to_baseline", len(ours), to_baseline, bounds))
    changes = [abs(to_baseline(row) - itself(row)) for row in np.arange(len(ours))[:, None]]

    def describe(row: int) -> tuple[str, str, str, str | None]:
        return examples.inputs[row], theirs[row], ours[row], examples.targets[row] if known else None

    return [*found, *most_changed(changes, describe)]


def _chrf(texts: Sequence[str], references: Sequence[str]) -> intervals.Statistic:
    from sacrebleu.metrics import CHRF

    # The library's own tests of significance resample rows through these two methods.
    metric = CHRF()
    counts = np.array(metric._extract_corpus_statistics(texts, [references]))
    return lambda kept: float(metric._compute_score_from_stats(counts[kept].sum(0).tolist()).score)


def _wer(texts: Sequence[str], references: Sequence[str]) -> intervals.Statistic:
    import jiwer

    # Some models write capitals alone and others write punctuation, and neither is a matter of hearing.
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    rows = [
        jiwer.process_words(*(" ".join(plain(each).split()) for each in pair))
        for pair in zip(references, texts, strict=True)
    ]
    errors = np.array([row.substitutions + row.deletions + row.insertions for row in rows])
    words = np.array([row.substitutions + row.deletions + row.hits for row in rows])
    return lambda kept: float(errors[kept].sum() / max(words[kept].sum(), 1))
