from dataclasses import replace

import pytest
from sample_reports import row

from qplug import Metric
from qplug.measure.metrics import show
from qplug.run.tradeoff_charts import tradeoff_charts


def described(*rows):
    return [svg.get("aria-label") for svg in tradeoff_charts(rows)[-1].iter("svg")]


def test_charts_show_the_deciding_metric_against_each_clock():
    def variant(name, speedup, change):
        return row(name, decode_speedup=speedup, weight_bytes=50, rel_error=0.1, wer_change=change)

    assert described(
        row("baseline", weight_bytes=100), variant("a", 0.6, 0.02), variant("b", 1.5, -0.01)
    ) == [
        "WER change against relative decode time. On the front: b",
        "WER change against weights, MB. On the front: b",
    ]


def test_runtimes_are_charted_by_their_times_and_not_by_their_speed_ups():
    there = row("baseline", latency_ms=4.0, cosine=1.0), row("v", latency_ms=3.6, speedup=1.1, cosine=0.99)
    here = row("baseline", latency_ms=10.0), row("v", latency_ms=5.0, speedup=2.0, cosine=0.99)
    assert described(*here, *(replace(each, runtime="other") for each in there)) == [
        "cosine against latency ms. On the front: v in other, baseline in other"
    ]


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ((1.28, 0.9, 2), "1.28x (tie)"),
        ((1.9, 1.3, 2.6), "1.90x (1.30 to 2.60)"),
        ((1.5, 1.48, 1.53), "1.50x ±0.03"),
    ],
)
def test_a_speed_up_says_how_well_it_is_known(figures, text):
    value, low, high = figures
    assert show(Metric("speedup", value, "x", low, high)) == text
