"""The program that the commands' workers run, and the function that does each kind of job."""

from __future__ import annotations

import qplug.hf  # noqa: F401 (a pipeline saves and loads its further compressed models through it)
from qplug.bench.grid import Bench
from qplug.run.calibration_use import AskCalibrationUse
from qplug.run.devices import InspectDevice
from qplug.run.inspection import DescribeBackend, DescribeRuntime, InspectVariant, LoadPlugin
from qplug.run.jobs import FindModel, Measure, MeasureInRuntime, Prepare, Quantize, RoundExperts
from qplug.tune.job import Tune
from qplug.workers.serve import serve

WORK: dict[type, str] = {
    InspectVariant: "qplug.run.inspection:send_candidate",
    LoadPlugin: "qplug.run.inspection:try_loading",
    DescribeBackend: "qplug.run.inspection:send_description",
    DescribeRuntime: "qplug.run.inspection:send_runtime",
    InspectDevice: "qplug.run.devices:send_device",
    AskCalibrationUse: "qplug.run.calibration_use:send_calibration_use",
    FindModel: "qplug.run.devices:find_model",
    Prepare: "qplug.run.tasks:prepare",
    Measure: "qplug.run.tasks:measure",
    MeasureInRuntime: "qplug.run.runtime_rows:measure",
    Quantize: "qplug.run.quantizing:quantize_and_save",
    RoundExperts: "qplug.run.expert_rounding:round_experts",
    Bench: "qplug.bench.measure_grid:bench",
    Tune: "qplug.tune.search:search",
}

if __name__ == "__main__":
    serve(
        WORK, importing=(InspectVariant, LoadPlugin, DescribeBackend, DescribeRuntime, InspectDevice, Prepare)
    )
