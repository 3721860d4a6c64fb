import math

import pytest
import torch
from sample_reports import row

from qplug import Metric, Result
from qplug.measure.judge import damage, deciding_quality, doubt, is_past_limit, judge
from qplug_metrics import intervals


def of_tokens(agreement):
    return Result("v", "ok", metrics={"top1_agreement": Metric("top1_agreement", agreement, "tokens")})


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (row("v", speedup=(0.9, 0.88, 0.92)), "slower than the baseline in eager time"),
        (row("v", speedup=1.2, device_speedup=0.8), "slower than the baseline in device time"),
        (row("v", speedup=(0.9, 0.7, 1.1)), "raise --repeats"),
        (row("baseline", latency_ms=(10, 8, 12)), "raise --repeats"),
        (row("v", rel_error=0.3), "badly damaged: rel. error is above 0.2"),
        (row("v", rel_error=0.1, image_psnr_db=13.0), "badly damaged: image PSNR dB is below 20"),
        (row("v", rel_error=0.1, kl=1.19), "badly damaged: KL"),
        (row("v", rel_error=0.055, kl=0.1, top1_agreement=0.8), "damaged: top-1 agreement is below 90%"),
        (of_tokens(0.55), "damaged: top-1 agreement is below 60%"),
        (row("v", rel_error=0.1, cosine=0.95), "badly damaged: cosine is below 0.98"),
        (row("v", kl=0.1, accuracy_change=(-0.08, -0.1, -0.06)), "accuracy change is below -5 points"),
        (row("v", **{"accuracy_change:piqa": (-0.08, -0.1, -0.06)}), "accuracy change on piqa is below"),
        (row("v", psnr_db=12.0), "badly damaged: PSNR"),
        (row("v", rel_error=0.0, nonfinite=1), "NaN or infinite"),
        (row("v", rel_error=math.nan), "NaN or infinite"),
        (row("v", "sm90, reference", latency_ms=1.0), "reference path was timed"),
    ],
)
def test_each_warning_comes_alone(result, expected):
    (warning,) = judge(result).warnings
    assert expected in warning


@pytest.mark.parametrize(
    "result",
    [
        row("v", "sm90", latency_ms=(10, 7, 13), speedup=(1.1, 1.08, 1.12), rel_error=0.01, nonfinite=0),
        row("v", speedup=(0.98, 0.95, 1.01)),
        row("v", rel_error=0.4, kl=0.02),
        row("v", rel_error=0.4, cosine=0.99),
        of_tokens(0.8),
        row("v", accuracy_change=(-0.1, -0.3, 0.1)),
        row("v", "reference", rel_error=0.01),
        Result("v", "failed", "no", implementation="reference"),
    ],
)
def test_no_warning_without_cause(result):
    assert judge(result).warnings == ()


def test_random_weights_concern_only_quality_figures():
    once = judge(row("v", rel_error=0.01), random_weights=True)
    assert ["random weights" in warning for warning in once.warnings] == [True]
    assert judge(once, random_weights=True) == once
    assert judge(row("baseline", rel_error=0.0), random_weights=True).warnings == ()
    assert judge(row("v", latency_ms=1.0), random_weights=True).warnings == ()


def agreeing(hits, count):
    return Result(
        "v", "ok", metrics={"top1_agreement": intervals.share("top1_agreement", torch.arange(count) < hits)}
    )


@pytest.mark.parametrize(
    ("hits", "count", "is_damaged", "needed"),
    [
        (7, 8, False, 560),
        (490, 560, True, None),
        (8, 8, False, 35),
        (35, 35, False, None),
        (4, 8, True, None),
    ],
)
def test_damage_needs_evidence_and_the_number_advised_gives_it(hits, count, is_damaged, needed):
    result = agreeing(hits, count)
    assert bool(damage(result)) == is_damaged and is_past_limit(result) == (hits < count)
    assert doubt(result) == (
        needed and f"too few samples to tell by top-1 agreement; about {needed} would do"
    )


def test_other_reasons_for_doubt():
    assert doubt(agreeing(9, 10)) == "top-1 agreement is too near its limit of 90% to tell"
    assert doubt(row("v", rel_error=0.0, top1_agreement=(1, 0.68, 1))) is None
    for metric, needed in [
        (Metric("wer_change", 0.01, low=-0.07, high=0.09, count=20), 80),
        (Metric("wer_change", 0, low=0, high=0, count=4), 30),
    ]:
        assert f"about {needed} would do" in doubt(Result("v", "ok", metrics={metric.name: metric}))


@pytest.mark.parametrize(
    ("figures", "name", "cause"),
    [
        ({"kl": 0.01, "top1_agreement": 0.96, "chrf_to_baseline": 50}, "chrf_to_baseline", "is below 70"),
        ({"wer_to_baseline": 0.4, "wer_change": (-0.03, -0.15, 0.08)}, "wer_change", None),
        ({"wer_to_baseline": 0.4, "wer_change": (0.14, -0.2, 0.5)}, "wer_to_baseline", "is above 15%"),
        ({"wer_to_baseline": 0.1, "wer_change": (0.14, 0.1, 0.2)}, "wer_change", "is above +5 points"),
        ({"cosine": 0.96, "neighbour_overlap": 0.9}, "neighbour_overlap", None),
        ({"cosine": 0.99, "spearman_change": -0.1}, "spearman_change", "is below -0.05"),
        ({"perplexity": 30, "kl": 0.9, "accuracy_change": (0, -0.01, 0.01)}, "kl", "is above 0.5"),
        ({"rel_error": 0.5, "box_map_to_baseline": 0.9}, "box_map_to_baseline", None),
    ],
)
def test_one_metric_decides(figures, name, cause):
    result = row("v", **figures)
    assert [metric.name for metric in deciding_quality(result)] == [name]
    assert damage(result).endswith(cause) if cause else damage(result) is None
