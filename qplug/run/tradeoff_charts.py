"""Quality against latency and against size, as inline SVG with the Pareto front."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from qplug.measure.judge import DAMAGE_LIMITS, deciding_quality
from qplug.measure.metrics import CLOCKS, Clock, label, style
from qplug.report.columns import name_of, value
from qplug.report.html.axes import Axis
from qplug.report.html.elements import tag
from qplug.results import BASELINE, Result
from qplug.run.ranking import is_reference, size_metric

WIDTH, HEIGHT = 560, 330
LEFT, RIGHT, TOP, BOTTOM = 56, 540, 48, 288
# Rows with no error have no place on a logarithmic axis, and get a line of their own above it.
EXACT_Y = 24
EQUAL_PSNR = 100
_ERRORS = ("kl", "rel_error")
# What the baseline would score against itself, where that is not 0.
_UNCHANGED = {
    **dict.fromkeys(("psnr_db", "image_psnr_db"), EQUAL_PSNR),
    **dict.fromkeys(("top1_agreement", "cosine", "neighbour_overlap", "box_map_to_baseline"), 1),
    "chrf_to_baseline": 100,
}
# The room that a name takes, which only a browser could measure.
LETTER_WIDTH, LINE_HEIGHT = 6.4, 14
NAME_GAP = 9

_Box = tuple[float, float, float]


@dataclass(frozen=True)
class Point:
    """`quality` is higher for better, and infinite for exact."""

    variant: str
    cost: float
    quality: float


def pareto_front(points: Sequence[Point]) -> list[Point]:
    """The points that no other beats on both cost and quality, cheapest first."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.cost, -point.quality)):
        if not front or point.quality > front[-1].quality:
            front.append(point)
    return front


def tradeoff_charts(all_results: Sequence[Result]) -> list[Element]:
    results = [result for result in all_results if result.status == "ok"]
    compressed = [result for result in results if not is_reference(result)]
    deciding = {each.name for result in compressed for each in deciding_quality(result)}
    metric = next((name for name in (*DAMAGE_LIMITS, *sorted(deciding)) if name in deciding), None)
    if metric is None:
        return []
    axes = [_latency_axis(clock, results) for clock in CLOCKS]
    charts = []
    for title, costs in [*axes, _size_axis(results)]:
        points = [
            Point(name_of(result), cost, quality)
            for result, cost in zip(results, costs, strict=True)
            if cost and cost > 0 and (quality := _quality(result, metric)) is not None
        ]
        if len(points) > 1:
            charts.append(_chart(points, title, metric))
    if not charts:
        return []
    return [
        tag("p", "Up and left is better. Costs and errors have logarithmic scales."),
        tag("p", "Filled points are the Pareto front: nothing beats them on both axes."),
        tag("div", *charts, class_="charts"),
    ]


def _latency_axis(clock: Clock, results: Sequence[Result]) -> tuple[str, list[float | None]]:
    """Ratios where there are any: rows are timed in different processes, and only ratios cancel drift."""
    speedups = [value(result, clock.speedup) for result in results]
    # Each runtime's ratios are over a baseline of its own.
    if not any(speedups) or len({result.runtime for result in results}) > 1:
        return label(clock.time), [value(result, clock.time) for result in results]
    costs = [
        1.0 if result.variant == BASELINE else speedup and 1 / speedup
        for result, speedup in zip(results, speedups, strict=True)
    ]
    return f"relative {clock.name} time", costs


def _size_axis(results: Sequence[Result]) -> tuple[str, list[float | None]]:
    name = size_metric(results)
    return f"{label(name)}, MB", [(value(result, name) or 0) / 1e6 for result in results]


def _quality(result: Result, metric: str) -> float | None:
    """Return the figure, negated where lower is better, or infinity for an exact output."""
    measured, sign = value(result, metric), 1 if style(metric).better == "higher" else -1
    if measured is None and is_reference(result):
        measured = _UNCHANGED.get(metric, 0)
    if measured is None:
        return None
    is_exact = measured <= 0 if metric in _ERRORS else "psnr" in metric and measured == EQUAL_PSNR
    return math.inf if is_exact else sign * measured


def _chart(points: Sequence[Point], title: str, metric: str) -> Element:
    is_error = style(metric).better != "higher"
    levels = {
        point: -point.quality if is_error else point.quality for point in points if point.quality < math.inf
    }
    across = Axis([point.cost for point in points], LEFT, RIGHT, logarithmic=True)
    ends = (TOP, BOTTOM) if is_error else (BOTTOM, TOP)
    up = Axis([*levels.values()] or [1], *ends, logarithmic=metric in _ERRORS)
    places = {
        point: (across.place(point.cost), up.place(levels[point]) if point in levels else EXACT_Y)
        for point in points
    }

    shapes = [tag("text", title, x=(LEFT + RIGHT) / 2, y=HEIGHT - 6, text_anchor="middle", class_="axis")]
    exact = [(EXACT_Y, "exact")] if len(levels) < len(points) else []
    for y, text in [*exact, *((up.place(tick), f"{tick:g}") for tick in up.ticks() if levels)]:
        shapes.append(tag("line", x1=LEFT, x2=RIGHT, y1=y, y2=y))
        shapes.append(tag("text", text, x=LEFT - 6, y=y + 4, text_anchor="end", class_="tick"))
    for tick in across.ticks():
        x = across.place(tick)
        shapes.append(tag("line", x1=x, x2=x, y1=EXACT_Y, y2=BOTTOM))
        shapes.append(tag("text", f"{tick:g}", x=x, y=BOTTOM + 16, text_anchor="middle", class_="tick"))

    front = pareto_front(points)
    shapes.append(tag("polyline", points=" ".join("{:.1f},{:.1f}".format(*places[point]) for point in front)))
    taken = [(x - NAME_GAP / 2, x + NAME_GAP / 2, y) for x, y in places.values()]
    # The front is drawn last, so that it stays visible where points overlap.
    for point in sorted(points, key=lambda point: point in front):
        shapes.append(_named_point(point.variant, *places[point], taken, point in front))
    caption = f"{label(metric)} against {title}"
    described = f"{caption}. On the front: {', '.join(point.variant for point in front)}"
    drawing = tag("svg", *shapes, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=described)
    return tag("figure", tag("figcaption", caption), drawing)


def _named_point(name: str, x: float, y: float, taken: list[_Box], is_on_front: bool) -> Element:
    """The name goes on the nearest line that is free. `taken` gains its left end, right end and height."""
    width = LETTER_WIDTH * len(name)
    left = max(LEFT, x + NAME_GAP if x + NAME_GAP + width <= WIDTH else x - NAME_GAP - width)
    heights = (y + LINE_HEIGHT * step for step in sorted(range(-20, 21), key=abs))
    free = (
        height
        for height in heights
        if LINE_HEIGHT / 2 < height < BOTTOM
        and not any(
            left < end and start < left + width and abs(height - at) < LINE_HEIGHT - 1
            for start, end, at in taken
        )
    )
    height = next(free, y)
    taken.append((left, left + width, height))
    is_before = left + width <= x
    end = left + width if is_before else left
    parts = [
        tag("title", name),
        tag("circle", cx=x, cy=y, r=5),
        tag("text", name, x=end, y=height + 4, text_anchor="end" if is_before else "start"),
    ]
    pointer = [tag("line", x1=x, y1=y, x2=max(left, min(x, left + width)), y2=height)] if height != y else []
    return tag("g", *pointer, *parts, class_="point front" if is_on_front else "point")
