"""Where a workload's calibration data comes from."""

from __future__ import annotations

from dataclasses import replace

from qplug.inputs.files import CALIBRATION_SEED_OFFSET
from qplug.inputs.redraw import redraw_inputs
from qplug.records import Calibration, Settings, Workload

_REDRAWN_BATCHES = 4
_RANDOM = "calibrated on random inputs, which lack the outliers of real ones; give real calibration data"


def calibration_for(workload: Workload, settings: Settings) -> Calibration:
    """Make the workload's own calibration data, or redraw its inputs. The model must be unchanged."""
    data = _redrawn(workload, settings) if workload.calibration is None else workload.calibration()
    return replace(data, warnings=(*data.warnings, _RANDOM)) if data.random else data


def _redrawn(workload: Workload, settings: Settings) -> Calibration:
    first = settings.seed + CALIBRATION_SEED_OFFSET
    seeds = range(first, first + (settings.calibration_samples or _REDRAWN_BATCHES))
    batches = [redraw_inputs(workload, seed) for seed in seeds]
    return Calibration(batches, "the workload's inputs under another seed", random=True)
