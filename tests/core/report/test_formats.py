import csv
import io
import re

import pytest
import sample_reports
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from sample_reports import MARKUP, coreml_report, markup_report, report_of, row, run_report
from wcwidth import wcswidth

from qplug import Metric, Result, UsageError
from qplug.measure.metrics import STYLES, number, size
from qplug.report import render, write_reports
from qplug.report.document import printable
from qplug.report.markdown import escape

NAMES = st.text(max_size=30) | st.text("ab:=_ 表\n\x1b", max_size=200)
METRICS = NAMES | st.sampled_from(list(STYLES))
VALUES = st.floats() | st.integers(-(10**18), 10**18)
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def assert_fits(report):
    for line in render(report).split("\n"):
        assert line.isprintable()
        assert wcswidth(line) <= 120 or line.lstrip().startswith("qplug quantize")


@pytest.mark.parametrize("make", sample_reports.ALL)
def test_tables_fit_a_terminal(make):
    assert_fits(make())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    rows=st.lists(st.tuples(NAMES, NAMES, st.dictionaries(METRICS, VALUES, max_size=12), NAMES), max_size=3),
    kind=st.sampled_from(["run", "linear", "bsr", "matvec"]),
)
def test_tables_fit_whatever_plugins_call_things(tmp_path_factory, rows, kind):
    results = [
        Result(
            variant,
            "ok",
            implementation=implementation,
            metrics={name: Metric(name, value, name) for name, value in {**figures, "latency_ms": 1}.items()},
            warnings=(text,),
            case={"tensor": text, "k": 8},
        )
        for variant, implementation, figures, text in rows
    ]
    report = report_of(*results, kind=kind)
    assert_fits(report)
    write_reports(report, tmp_path_factory.getbasetemp() / "any")


def test_a_split_table_loses_no_column():
    figures = {f"third_party_metric_{index}": 1000 + index for index in range(30)}
    text = render(report_of(row("dense", **figures)))
    assert all(name in text and str(value) in text for name, value in figures.items())
    assert text.count("variant") == text.count("dense") > 1


def test_a_row_shows_wins_and_losses_alike():
    text = render(run_report(), wide=True)
    assert re.search(r"dense +sm90 +38\.1 +1\.05x ±0\.01 +12\.5 +1\.60x ±0\.02", text)
    assert re.search(r"bnb +bitsandbytes +182 +0\.22x ±0\.00 +- +-", text)
    assert re.search(r"dense +250/282 +900 MB +1\.80 GB +0\.0120 +52\.0 +0", text)
    assert "other: failed: the worker died of SIGSEGV" in text
    assert "dense: protected (26); fewer than 640 input features (6)" in text
    assert text.count("random weights") == 1


def test_the_terminal_gets_one_table_and_ends_with_the_answer():
    text = str(run_report())
    assert len(re.findall("^-----", text, re.MULTILINE)) == 1
    assert re.search(r"dense +sm90 +1\.05x ±0\.01 +12\.5 +1\.60x ±0\.02 +900 MB +0\.0120\n", text)
    assert "peak" not in text and "other: failed" in text
    assert text.split("\n\n")[-1].startswith("The answer\n  For speed and for size, ship dense: 1.60x")


def test_long_names_and_many_figures_leave_it_one_table():
    text = render(sample_reports.language_report())
    assert len(re.findall("^-----", text, re.MULTILINE)) == 1
    assert all(header in text for header in ("speed-up", "weights", "KL", "change"))


def test_exports_show_ratio_simulation_and_absences():
    text = render(coreml_report())
    assert re.search(r"coreml:nbits=4 +mlpackage +35\.8 MB +0\.250 +26\.8\*", text)
    assert "simulated (*)" in text
    assert "latency ms, load s (Core ML predicts only on macOS)" in text
    on_a_mac = row("coreml", disk_ratio=0.5, load_s=2.5, latency_ms=185.0, latency_min_ms=183.0)
    assert re.search(r"coreml +185 +183 +0\.500 +2\.50", render(report_of(on_a_mac)))


@pytest.mark.parametrize(
    ("form", "value", "text"),
    [
        (number, 9.999, "10.0"),
        (number, 12345.6, "12346"),
        (number, -0.01234, "-0.0123"),
        (number, 3e-9, "3.00e-09"),
        (size, 999, "999 B"),
        (size, 999_999, "1.00 MB"),
    ],
)
def test_figures(form, value, text):
    assert form(value) == text


def inline_texts(markdown):
    inlines = [token for token in MARKDOWN.parse(markdown) if token.type == "inline"]
    assert {child.type for token in inlines for child in token.children} <= {"text"}
    return ["".join(child.content for child in token.children) for token in inlines]


def test_markdown_keeps_text_as_text():
    markdown = render(markup_report(), "markdown")
    texts = inline_texts(markdown)
    assert texts.count(MARKUP) >= 6
    assert any(text.startswith("1. item: skipped") for text in texts)
    assert "https://" not in markdown


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("a1 _*`[]()<>!|&;#~\\-+.:/", min_size=1).filter(str.strip))
def test_any_text_survives_a_markdown_cell(text):
    assert inline_texts(f"| {escape(text)} |\n|---|\n") == [printable(text)]


def test_csv_has_unrounded_figures_and_empty_gaps():
    rows = {line["variant"]: line for line in csv.DictReader(io.StringIO(render(run_report(), "csv")))}
    assert float(rows["dense"]["latency_ms"]) == 40 / 1.05
    assert (rows["dense"]["layers_quantized"], rows["dense"]["layers_skipped"]) == ("250", "32")
    assert rows["bnb"]["device_ms"] == ""
    assert rows["other"]["reason"] == "the worker died of SIGSEGV"


def test_csv_holds_no_formula():
    report = report_of(row("=1+1", "\t-2", status=-3.0, **{"+cmd": 1.0}), Result("a", "failed", "@SUM(A1)"))
    good, failed = csv.DictReader(io.StringIO(render(report, "csv")))
    assert (good["variant"], good["implementation"], good["'+cmd"]) == ("'=1+1", "'-2", "1.0")
    assert (good["status"], good["metric_status"], failed["reason"]) == ("ok", "-3.0", "'@SUM(A1)")


def test_an_unknown_format_is_refused():
    with pytest.raises(UsageError, match="did you mean 'markdown'"):
        render(run_report(), "markdwn")
