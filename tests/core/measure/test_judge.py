import math

import pytest
from sample_reports import row

from qplug import Metric, Result
from qplug.measure.judge import judge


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
