import itertools
import math
import os

import pytest
import sample_reports
from browser import Browser, find_chromium
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sample_reports import MARKUP, report_of, row

from qplug.report import write_reports
from qplug.report.html.axes import Axis
from qplug.run.tradeoff_charts import WIDTH, Point, pareto_front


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


@pytest.mark.parametrize("make", sample_reports.ALL)
def test_nothing_is_cut_off_at_1280_pixels(visit, make):
    hidden = "[...document.querySelectorAll('.scroll, pre')].map(box => box.scrollWidth - box.clientWidth)"
    assert not any(visit(make(), 1280).evaluate(hidden))


def test_the_answer_leads_and_passes_over_damaged_output(visit):
    page = visit(sample_reports.run_report())
    assert page.texts("h2")[:3] == ["The answer", "Results", "Quality against cost"]
    ship, avoid = page.texts(".advice p")
    assert ship.startswith("For speed and for size, ship dense:")
    assert "900 MB of weights (52% of the original)" in ship
    assert "min_k=640: the output is badly damaged" in avoid


def test_a_search_leads_with_its_choice(visit):
    page = visit(sample_reports.tune_report())
    (line,) = page.texts(".advice p")
    assert line.startswith("For the least size with rel. error at most 0.005, ship tuned")
    assert page.texts("td.bar") == ["90%", "6%", "1%"]


def test_the_baseline_can_win(visit):
    slow = row("bnb", latency_ms=4.0, speedup=0.25, rel_error=0.01)
    page = visit(report_of(row("baseline", latency_ms=1.0), slow))
    assert page.texts(".advice p") == ["Nothing beats the baseline, so keep the model as it is."]


def test_quality_comes_before_load_times_and_generations_stand_side_by_side(visit):
    report = sample_reports.language_report()
    page = visit(report, 1280)
    headers = page.texts("th")
    assert headers.index("speed-up") < headers.index("top-1 agreement") < headers.index("load s")
    assert page.texts(".ship pre") == [report.results[2].command]
    assert page.texts("article h3")[:2] == ["baseline", "dense"]
    assert page.texts("article pre")[:2] == ["Because.", f"{MARKUP}\n  by dense"]
    first, second, *_ = page.evaluate("[...document.querySelectorAll('article')].map(card => card.offsetTop)")
    assert first == second


def test_points_have_names_that_lie_apart_and_inside_their_chart(visit):
    page = visit(sample_reports.language_report(), 1280)
    boxes = "[...document.querySelectorAll('figure:last-child .point text')].map(text => text.getBBox())"
    corners = page.evaluate(f"{boxes}.map(box => [box.x, box.y, box.x + box.width, box.y + box.height])")
    assert len(corners) == 4
    assert all(left >= 0 and right <= WIDTH for left, _, right, _ in corners)
    for one, other in itertools.combinations(corners, 2):
        assert one[2] <= other[0] or other[2] <= one[0] or one[3] <= other[1] or other[3] <= one[1]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-9, 1e6), min_size=1, max_size=3), st.booleans())
def test_ticks_are_round_and_on_the_axis(values, logarithmic):
    axis = Axis(values, 0, 100, logarithmic=logarithmic)
    ticks = axis.ticks()
    assert 2 <= len(ticks) <= 7
    assert all(-1e-6 <= axis.place(value) <= 100 + 1e-6 for value in (*values, *ticks))
    power = 10.0 ** math.floor(math.log10(min(b - a for a, b in itertools.pairwise(ticks)) * 1.001))
    for tick in ticks:
        assert float(f"{tick:.1g}") == pytest.approx(tick) or tick / power == pytest.approx(
            round(tick / power)
        )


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
    assert MARKUP in page.texts(".ship p")[0]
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
    assert page.texts(".sheet span") == ["baseline", "bnb:kind=nf4"]


def test_pareto_front():
    figures = [(1.0, math.inf), (0.5, 30), (0.5, 20), (0.7, 30), (0.2, 10), (2.0, 50)]
    points = [Point(str(mark), *figure) for mark, figure in enumerate(figures)]
    assert [point.variant for point in pareto_front(points)] == ["4", "1", "0"]
