"""Gives a text model that cannot write its own calibration data random tokens instead."""

from __future__ import annotations

from dataclasses import replace

import qplug

_RANDOM_WINDOWS = 4


def with_random_calibration(workload: qplug.Workload, settings: qplug.Settings) -> qplug.Workload:
    """Unlike redrawn inputs, these depend on neither `--data` nor `--batch`, which only measure."""
    if workload.task not in ("classifier", "encoder", "encoder-decoder") or workload.calibration is not None:
        return workload
    count, first = settings.calibration_samples or _RANDOM_WINDOWS, settings.seed + 1

    def calibration() -> qplug.Calibration:
        draws = (qplug.Settings(seq_len=settings.seq_len, seed=first + index) for index in range(count))
        batches = [qplug.text_workload(workload.model, None, each).kwargs for each in draws]
        length = batches[0]["input_ids"].shape[1]
        return qplug.Calibration(batches, f"{count} x {length} random tokens", random=True)

    return replace(workload, calibration=calibration)
