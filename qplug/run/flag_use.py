"""Refuses the flags that a command would otherwise pass over."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from qplug.errors import UsageError
from qplug.inputs.images import holds_images
from qplug.measure.environment import DISTRIBUTION
from qplug.records import Settings, Workload
from qplug.registry import METRICS, load_plugin
from qplug.run.decode_timing import can_decode

_ONLY_MEASURES = "it concerns what qplug run measures"
_NOT_CALIBRATION = f"{_ONLY_MEASURES}; data to calibrate on goes in --calibration"


def check_flags(workload: Workload, settings: Settings, metrics: Iterable[str]) -> tuple[str, ...]:
    """Raise `UsageError` for the flags that were given and would change nothing.

    Another package's plugin among the `metrics` may read any flag if it takes `settings`. The flags are then
    allowed, and a warning is returned for each.
    """
    read = set(_read_by_the_core(workload, settings))
    reasons = {name: reason for name, reason in workload.unused_flags.items() if name not in read}
    if not settings.timed:
        for name in workload.measuring_flags:
            reasons.setdefault(name, _NOT_CALIBRATION if name == "data" else _ONLY_MEASURES)
    idle = {
        f"--{name.replace('_', '-')}": reasons[name]
        for name in Settings.MODEL_FLAGS
        if name in reasons and getattr(settings, name) is not None
    }
    if idle and not any(map(_may_read_flags, metrics)):
        raise UsageError(f"leave out {', '.join(idle)}, which would be ignored: {next(iter(idle.values()))}")
    return tuple(f"{flag} reaches only metric plugins: {reason}" for flag, reason in idle.items())


def _read_by_the_core(workload: Workload, settings: Settings) -> Iterator[str]:
    """These serve a model whoever has built it."""
    if workload.calibration is None and (workload.args or workload.kwargs):
        yield "calibration_samples"
    if can_decode(workload) and "tokenizer" in workload.companions:
        yield "prompt"
    if "pipeline" in workload.companions:
        yield from ("steps", "prompt", "data", "samples")
        if settings.data and not holds_images(settings.data):
            yield "column"


def _may_read_flags(metric: str) -> bool:
    plugin = load_plugin(METRICS, metric)
    takes_settings = any("settings" in each.argnames for each in plugin.implementations("qplug_measure"))
    return takes_settings and plugin.package != DISTRIBUTION
