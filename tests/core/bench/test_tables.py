import json
import re
from dataclasses import replace

from sample_reports import bsr_report, linear_report, matvec_report

from qplug import Result
from qplug.report import render


def has_line(text, *cells):
    return re.search(r"^ *" + " +".join(map(re.escape, cells)) + "( |$)", text, re.MULTILINE)


def with_changes(report, variant, where, **changes):
    results = [
        replace(result, **changes) if result.variant == variant and where(result.case) else result
        for result in report.results
    ]
    return replace(report, results=tuple(results))


def test_linear_cells_and_geomeans():
    text = render(linear_report())
    case, figures = ("1280", "5120", "4096"), ("20.0", "4.00x", "10.0", "8.00x", "900", "50%", "0.0100")
    assert has_line(text, *case, "dense", "sm90", *figures)
    assert has_line(text, "dense", "sm90", "1.00x", "0.25x", "2.00x", "0.50x")
    assert "dense (2 of 4 cases): slower than the baseline in device time" in text


def test_a_geomean_says_when_cases_are_missing():
    report = with_changes(
        linear_report(), "dense", lambda case: case["m"] == 32, status="skipped", reason="no room", metrics={}
    )
    text = render(report)
    assert has_line(text, "dense", "sm90", "only 2", "4.00x", "4.00x", "only 2", "8.00x")
    assert "dense (2 of 4 cases): skipped: no room" in text


def test_a_variant_that_failed_as_a_whole_is_told_of():
    report = linear_report()
    text = render(replace(report, results=(*report.results, Result("bnb", "failed", "timed out"))))
    assert "bnb: failed: timed out" in text


def test_bsr_sets_dense_torch_and_ours_side_by_side():
    cells = ("4096", "64", "256", "64", "80%", "750", "4000 (0.19x)", "500 (1.50x)", "8.00x", "0.000300")
    assert has_line(render(bsr_report()), *cells)


def test_break_even_is_where_losses_end():
    assert has_line(render(bsr_report()), "4096", "64", "never", "80%", "never", "99%")


def test_running_dense_is_not_breaking_even():
    report = with_changes(
        bsr_report(), "bsr:kernel=sparse", lambda case: case["sparsity"] == 0.8, implementation="dense"
    )
    assert has_line(render(report), "4096", "64", "never", "99%", "never", "99%")
    assert "80%" not in render(report, wins_only=True)


def test_wins_only_filters_cases_and_not_summaries():
    whole, filtered = render(bsr_report()), render(bsr_report(), wins_only=True)
    assert "70%" in whole
    assert "70%" not in filtered
    assert whole.split("Speed-ups over")[1] == filtered.split("Speed-ups over")[1]
    results = json.loads(render(bsr_report(), "json", wins_only=True))["results"]
    assert {result["case"]["sparsity"] for result in results} == {0.5, 0.8, 0.99}


def test_matvec_rows_means_and_geomeans():
    text = render(matvec_report())
    assert has_line(
        text, "0", "mlp.gate_proj", "11008", "4096", "1.04%", "36.0", "18.0 (2.00x)", "14.4 (2.50x)"
    )
    assert has_line(text, "spqr:layout=csr", "cuda", "26.0", "1.00x", "1.00x", "13.0", "2.00x")
