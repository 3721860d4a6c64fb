"""What the built-in metrics are called in a table, how they are printed, and which way is better."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from qplug.records import Metric


@dataclass(frozen=True)
class Clock:
    """One way of timing, and the names of its metrics."""

    name: str
    time: str
    speedup: str

    @property
    def baseline_time(self) -> str:
        """The baseline's time as it was taken in turns with a variant's, which the speed-up is over."""
        return f"baseline_{self.time}"


EAGER = Clock("eager", "latency_ms", "speedup")
DEVICE = Clock("device", "device_ms", "device_speedup")
DECODE = Clock("decode", "decode_step_ms", "decode_speedup")
CLOCKS = (EAGER, DEVICE, DECODE)

# The 95% interval's width, as a share of the value, beyond which a timing is called noisy.
NOISY_WIDTH = 0.2
# These are scored against the data's labels, and each has a paired `_change` from the baseline's.
LABELLED = ("accuracy", "spearman", "ndcg_at_10", "chrf", "wer")


def number(value: float) -> str:
    """At least three significant digits, with an exponent only for the very small and very large."""
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.2e}"
    # Rounding comes first, or 9.999 would be printed as 10.00.
    magnitude = math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:.{max(0, 2 - magnitude)}f}"


def ratio(value: float) -> str:
    return f"{value:.2f}x" if abs(value) >= 0.1 else f"{value:.2g}x"


def size(value: float) -> str:
    """Bytes in decimal units."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(value) >= 0.9995 * scale:
            return f"{number(value / scale)} {unit}"
    return f"{value:.0f} B"


def percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%" if abs(fraction) < 1 else f"{fraction:.0%}"


def _share(fraction: float) -> str:
    return f"{fraction:.1%}"


def _points(difference: float) -> str:
    return f"{100 * difference:+.1f} pt"


def _count(value: float) -> str:
    return str(int(value)) if float(value).is_integer() and abs(value) < 1e15 else number(value)


@dataclass(frozen=True)
class Style:
    """`group` keeps related columns together when a table is split to fit a terminal."""

    label: str
    group: Literal["speed", "size", "quality", "other"]
    format: Callable[[float], str] = number
    better: Literal["higher", "lower"] | None = "lower"
    shows_interval: bool = False


def _score(label: str, form: Callable[[float], str], better: Literal["higher", "lower"] = "higher") -> Style:
    return Style(label, "quality", form, better, shows_interval=True)


# In the order of a table's columns.
STYLES = {
    "latency_ms": Style("latency ms", "speed"),
    "latency_min_ms": Style("min latency ms", "speed"),
    "baseline_latency_ms": Style("baseline ms", "speed"),
    "speedup": Style("speed-up", "speed", ratio, "higher"),
    "device_ms": Style("device ms", "speed"),
    "baseline_device_ms": Style("baseline device ms", "speed"),
    "device_speedup": Style("device speed-up", "speed", ratio, "higher"),
    "host_us": Style("host µs", "speed"),
    "host_ratio": Style("host time ratio", "speed", ratio),
    "tops": Style("TOPS", "speed", better="higher"),
    "prompt_tokens_per_s": Style("prompt tokens/s", "speed", better="higher"),
    "decode_tokens_per_s": Style("decode tokens/s", "speed", better="higher"),
    "graphed_tokens_per_s": Style("graphed tokens/s", "speed", better="higher"),
    "decode_step_ms": Style("decode step ms", "speed"),
    "baseline_decode_step_ms": Style("baseline step ms", "speed"),
    "decode_speedup": Style("decode speed-up", "speed", ratio, "higher"),
    "first_token_ms": Style("first token ms", "speed"),
    "coverage": Style("coverage", "size", percent, "higher"),
    "weight_bytes": Style("weights", "size", size),
    "bits_per_weight": Style("bits per weight", "size"),
    "peak_memory_bytes": Style("peak memory", "size", size),
    "disk_bytes": Style("on disk", "size", size),
    "disk_ratio": Style("size ratio", "size"),
    "load_s": Style("load s", "size"),
    "quantize_s": Style("quantize s", "size"),
    "first_call_s": Style("first call s", "size"),
    "rel_error": Style("rel. error", "quality"),
    "psnr_db": Style("PSNR dB", "quality", "{:.1f}".format, "higher"),
    "nonfinite": Style("non-finite", "quality", _count),
    "perplexity": Style(
        "perplexity", "quality", lambda value: f"{value:.2f}" if value < 1e3 else number(value)
    ),
    "kl": Style("KL", "quality"),
    "top1_agreement": _score("top-1 agreement", _share),
    "cosine": _score("cosine", "{:.4f}".format),
    "neighbour_overlap": _score("neighbour overlap", _share),
    "output_match": _score("output match", _share),
    "chrf_to_baseline": _score("chrF to baseline", "{:.1f}".format),
    "wer_to_baseline": _score("WER to baseline", _share, "lower"),
    "box_map_to_baseline": _score("box mAP to baseline", "{:.3f}".format),
    "accuracy": _score("accuracy", _share),
    "accuracy_change": _score("accuracy change", _points),
    "spearman": _score("Spearman", "{:.3f}".format),
    "spearman_change": _score("Spearman change", "{:+.3f}".format),
    "ndcg_at_10": _score("nDCG@10", "{:.3f}".format),
    "ndcg_at_10_change": _score("nDCG@10 change", "{:+.3f}".format),
    "chrf": _score("chrF", "{:.1f}".format),
    "chrf_change": _score("chrF change", "{:+.1f}".format),
    "wer": _score("WER", _share, "lower"),
    "wer_change": _score("WER change", _points, "lower"),
    "trajectory_rel_error": Style("trajectory rel. error", "quality"),
    "trajectory_psnr_db": Style("trajectory PSNR dB", "quality", "{:.1f}".format, "higher"),
    "image_psnr_db": Style("image PSNR dB", "quality", "{:.1f}".format, "higher"),
}


def style(name: str, unit: str = "") -> Style:
    """A built-in metric's style, or a plain one for a plugin's. `accuracy:piqa` is one task's accuracy."""
    kind, _, task = name.partition(":")
    # qplug's own shares are fractions, so one in percent is a plugin's.
    if kind in STYLES and unit != "%":
        return replace(STYLES[kind], label=f"{STYLES[kind].label} on {task}") if task else STYLES[kind]
    return Style(f"{name} {unit}".strip(), "other", _count, None, shows_interval=True)


def label(name: str) -> str:
    return style(name).label


def _ratio_doubt(value: float, low: float, high: float) -> str:
    if low <= 1 <= high:
        return " (tie)"
    if high - low > NOISY_WIDTH * value:
        return f" ({low:.2f} to {high:.2f})"
    return f" ±{max(value - low, high - value):.2f}"


def show(metric: Metric, *, uncertainty: bool = True) -> str:
    """A metric as a cell. A speed-up has its uncertainty, which spares times their own."""
    appearance = style(metric.name, metric.unit)
    form = appearance.format
    text = form(metric.value)
    # Near its end a share's interval is lopsided, which a standard error would hide.
    is_bounded = appearance.shows_interval and appearance.group == "quality"
    if uncertainty and metric.stderr and not is_bounded:
        text += f" ±{metric.stderr:.2g}"
    elif uncertainty and metric.low is not None and metric.high is not None:
        if form is ratio:
            text += _ratio_doubt(metric.value, metric.low, metric.high)
        # One sample leaves every value possible, which needs no brackets.
        elif appearance.shows_interval and metric.count != 1:
            text += f" ({form(metric.low)} to {form(metric.high)})"
    return f"{text}*" if metric.simulated else text
