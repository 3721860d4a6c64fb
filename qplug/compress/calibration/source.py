"""Where a workload's calibration data comes from."""

from __future__ import annotations

from qplug.inputs.files import CALIBRATION_SEED_OFFSET
from qplug.inputs.redraw import redraw_inputs
from qplug.records import Calibration, Settings, Workload

_REDRAWN_BATCHES = 4


def calibration_for(workload: Workload, settings: Settings) -> Calibration:
    """The workload's own calibration data, or its inputs under other seeds. Needs the model unchanged."""
    if workload.calibration is not None:
        return workload.calibration()
    first = settings.seed + CALIBRATION_SEED_OFFSET
    seeds = range(first, first + (settings.calibration_samples or _REDRAWN_BATCHES))
    return Calibration(
        [redraw_inputs(workload, seed) for seed in seeds],
        "the workload's inputs under another seed",
        ("calibrated on random inputs, which lack the outliers of real ones; give real calibration data",),
    )
