"""Quality against latency and against size, as inline SVG with the Pareto front."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from qplug.measure.metrics import Clock, label, number, size, style
from qplug.report.columns import clocks_used, value
from qplug.report.html.elements import tag
from qplug.results import BASELINE, Result
from qplug.run.awards import is_reference, quality_metric, size_metric

WIDTH, HEIGHT = 400, 280
LEFT, RIGHT, TOP, BOTTOM = 62, 380, 52, 222
# Rows with no error have no place on a logarithmic axis, and get a line of their own above it.
EXACT_Y = 20
AXIS_Y = BOTTOM + 16
EQUAL_PSNR = 100


@dataclass(frozen=True)
class Point:
    """`mark` is the row's number in the legend. `quality` is higher for better, and infinite for exact."""

    mark: int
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
    metric = quality_metric(results)
    if metric is None:
        return []
    bytes_name = size_metric(results)
    axes = [_latency_axis(clock, results) for clock in reversed(clocks_used(results))]
    axes.append((label(bytes_name), [value(result, bytes_name) for result in results], size))
    charts = []
    for title, costs, form in axes:
        points = [
            Point(mark, result.variant, cost, quality)
            for mark, (result, cost) in enumerate(zip(results, costs, strict=True), start=1)
            if cost and cost > 0 and (quality := _quality(result, metric)) is not None
        ]
        if len(points) > 1:
            charts.append(_chart(points, title, form, metric))
    if not charts:
        return []
    return [
        tag("p", "Up and left is better, and the scales are logarithmic."),
        tag("p", "Filled points are the Pareto front: nothing beats them on both axes."),
        tag("div", *charts, class_="charts"),
        tag("ol", *(tag("li", result.variant) for result in results), class_="legend"),
    ]


def _latency_axis(
    clock: Clock, results: Sequence[Result]
) -> tuple[str, list[float | None], Callable[[float], str]]:
    """Ratios where there are any: rows are timed in different processes, and only ratios cancel drift."""
    speedups = [value(result, clock.speedup) for result in results]
    if not any(speedups):
        return label(clock.time), [value(result, clock.time) for result in results], number
    costs = [
        1.0 if result.variant == BASELINE else speedup and 1 / speedup
        for result, speedup in zip(results, speedups, strict=True)
    ]
    return f"relative {clock.name} time", costs, number


def _quality(result: Result, metric: str) -> float | None:
    """Decibels as they are, and an error as its negative logarithm."""
    measured = value(result, metric)
    if is_reference(result):
        return math.inf
    if measured is None:
        return None
    if style(metric).better == "higher":
        return math.inf if measured == EQUAL_PSNR else measured
    return -math.log10(measured) if measured > 0 else math.inf


def _scale(values: Sequence[float], start: float, end: float) -> tuple[Callable[[float], float], list[float]]:
    """A map from the values' range to a range of pixels, and the values at which to put ticks."""
    low, high = min(values), max(values)
    if low == high:
        return (lambda _: (start + end) / 2), [low]
    ticks = [low + (high - low) * step / 3 for step in range(4)]
    return (lambda value: start + (end - start) * (value - low) / (high - low)), ticks


def _chart(points: Sequence[Point], title: str, form: Callable[[float], str], metric: str) -> Element:
    inexact = [point.quality for point in points if point.quality != math.inf]
    x_of, x_ticks = _scale([math.log(point.cost) for point in points], LEFT + 20, RIGHT - 12)
    y_of, y_ticks = _scale(inexact, BOTTOM, TOP) if inexact else (float, [])
    in_decibels = style(metric).better == "higher"

    def place(point: Point) -> tuple[float, float]:
        return x_of(math.log(point.cost)), EXACT_Y if point.quality == math.inf else y_of(point.quality)

    shapes = [tag("text", title, x=(LEFT + RIGHT) / 2, y=HEIGHT - 6, text_anchor="middle", class_="axis")]
    levels = [(y_of(tick), number(tick if in_decibels else 10**-tick)) for tick in y_ticks]
    for y, text in [(EXACT_Y, "exact"), *levels]:
        shapes.append(tag("line", x1=LEFT, x2=RIGHT, y1=y, y2=y))
        shapes.append(tag("text", text, x=LEFT - 6, y=y + 4, text_anchor="end"))
    for tick in x_ticks:
        shapes.append(tag("line", x1=x_of(tick), x2=x_of(tick), y1=EXACT_Y, y2=AXIS_Y))
        shapes.append(tag("text", form(math.exp(tick)), x=x_of(tick), y=AXIS_Y + 14, text_anchor="middle"))

    front = pareto_front(points)
    shapes.append(tag("polyline", points=" ".join("{:.1f},{:.1f}".format(*place(point)) for point in front)))
    # The front is drawn last, so that it stays visible where points overlap.
    for point in sorted(points, key=lambda point: point in front):
        x, y = place(point)
        marker = [tag("circle", cx=x, cy=y, r=10), tag("text", str(point.mark), x=x, y=y + 4)]
        kind = "point front" if point in front else "point"
        shapes.append(tag("g", tag("title", point.variant), *marker, class_=kind))
    caption = f"{label(metric)} against {title}"
    described = f"{caption}. On the front: {', '.join(point.variant for point in front)}"
    drawing = tag("svg", *shapes, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=described)
    return tag("figure", tag("figcaption", caption), drawing)
