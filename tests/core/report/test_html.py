import math
import os

import pytest
import sample_reports
from browser import Browser, find_chromium
from PIL import Image
from sample_reports import MARKUP, report_of, row

from qplug.report import write_reports
from qplug.run.tradeoff_charts import Point, pareto_front


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = find_chromium()
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def visit(browser, tmp_path):
    def visit(report, width=1400):
        write_reports(report, tmp_path)
        browser.open(tmp_path / "report.html", width)
        return browser

    return visit


@pytest.mark.parametrize("width", [360, 1400])
@pytest.mark.parametrize("make", sample_reports.ALL)
def test_pages_fit_the_window_and_fetch_nothing(visit, make, width):
    page = visit(make(), width)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert len(page.reported("Network.requestWillBeSent")) == 1
    assert page.reported("Log.entryAdded") == page.reported("Runtime.exceptionThrown") == []


def test_the_answer_leads_and_passes_over_damaged_output(visit):
    page = visit(sample_reports.tune_report())
    assert page.texts("h2")[:3] == ["The answer", "Results", "Quality against cost"]
    assert page.texts("article h3") == [
        "Tuned for least size with rel. error at most 0.005 · Most faithful",
        "Fastest (eager) · Fastest (device) · Smallest",
    ]
    assert page.texts(".winner") == ["tuned", "dense"]
    assert "900 MB of weights, 52% of the original" in page.texts("article li")
    assert "min_k=640 does better, but its output is badly damaged" in page.texts(".caveat")[0]
    assert page.texts("td.bar") == ["90%", "6%", "1%"]


def test_the_baseline_can_win(visit):
    page = visit(report_of(row("baseline", latency_ms=1.0), row("bnb", latency_ms=4.0, speedup=0.25)))
    assert page.texts(".winner") == ["baseline"]
    assert page.texts(".caveat") == ["no usable variant beats the baseline"]


def test_columns_sort_by_value_with_gaps_last(visit):
    sizes = {"a": 900_000_000, "b": 1_700_000_000, "d": 20_000}
    page = visit(report_of(row("c"), *(row(name, weight_bytes=size) for name, size in sizes.items())))
    click = "[...document.querySelectorAll('button')].find(button => button.textContent == {!r}).click()"
    for header, order in [("weights", "dabc"), ("weights", "badc"), ("variant", "abcd")]:
        page.evaluate(click.format(header))
        assert page.texts(".sortable td:first-child")[:4] == list(order)


def test_names_and_messages_stay_text(visit):
    page = visit(sample_reports.markup_report())
    assert page.evaluate("[document.images.length, document.scripts.length, document.links.length]") == [
        0,
        1,
        0,
    ]
    assert MARKUP in page.texts("td")
    assert MARKUP in page.texts(".winner")
    assert MARKUP in page.texts("svg title")


def test_the_front_is_drawn(visit):
    front = visit(sample_reports.run_report()).texts("figure:last-child .front title")
    assert front == ["baseline", "dense", "sparse:layers=linear:protect=false:min_k=640"]


def test_heat_maps_colour_wins_and_losses(visit):
    page = visit(sample_reports.linear_report())
    assert page.texts(".maps figcaption") == ["dense, device time, by M", "dense, eager time, by M"]
    assert page.texts(".maps figure:first-child .slower") == ["0.50x", "0.50x"]
    assert page.texts(".maps figure:first-child .faster") == ["8.00x", "8.00x"]


def test_images_of_this_run_are_embedded(visit, tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("bnb%3Akind%3Dnf4", "stale"):
        Image.new("RGB", (128, 64)).save(tmp_path / "images" / f"{name}.png")
    results = [row("bnb:kind=nf4", image_psnr_db=30.0), row("stale"), row("no-file", image_psnr_db=31.0)]
    page = visit(report_of(*results))
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [128]


def test_pareto_front():
    figures = [(1.0, math.inf), (0.5, 30), (0.5, 20), (0.7, 30), (0.2, 10), (2.0, 50)]
    points = [Point(mark, "", *figure) for mark, figure in enumerate(figures)]
    assert [point.mark for point in pareto_front(points)] == [4, 1, 0]
