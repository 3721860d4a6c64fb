"""Where a workload's calibration data comes from."""

from __future__ import annotations

from qplug.inputs.files import CALIBRATION_SEED_OFFSET
from qplug.inputs.redraw import inputs_are_noise, redraw_inputs
from qplug.records import Calibration, Settings, Workload

_REDRAWN_BATCHES = 4


class MoreNoise(Calibration):
    """Random inputs for a workload whose own are random too. Only these serve a variant that needs data."""


def calibration_for(workload: Workload, settings: Settings) -> Calibration:
    """Make the workload's own calibration data, or redraw its inputs. The model must be unchanged."""
    if workload.calibration is not None:
        return workload.calibration()
    first = settings.seed + CALIBRATION_SEED_OFFSET
    seeds = range(first, first + (settings.calibration_samples or _REDRAWN_BATCHES))
    batches = [redraw_inputs(workload, seed) for seed in seeds]
    kind = MoreNoise if inputs_are_noise(workload) else Calibration
    return kind(batches, "the workload's inputs under another seed", random=True)
