"""Runs a model in Core ML itself, which only macOS has.

Core ML caches its work for a device under the compiled model's path. A package is compiled to a new path each
time, so its load is cold, as at an app's first launch. An `.mlmodelc` is loaded where it lies.
"""

from __future__ import annotations

import ctypes
import importlib
import platform
import statistics
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
from numpy.typing import NDArray

import qplug
from qplug_coreml.declared import read_declaration
from qplug_coreml.options import COMPILED_SUFFIX, ComputeUnits

Outputs = dict[str, NDArray[Any]]

TIMED_METRICS = ("load_s", "latency_ms", "latency_min_ms")
WARM_UP_CALLS = 3


@dataclass(frozen=True)
class Prediction:
    outputs: Outputs
    timings: tuple[qplug.Metric, ...] = ()


def why_unavailable(needed_macos: int = 0) -> str | None:
    """The reason that Core ML cannot run here, or `None` if it can."""
    release = platform.mac_ver()[0]
    if not release:
        return "Core ML runs only on macOS"
    if int(release.partition(".")[0]) < needed_macos:
        return f"these packages need macOS {needed_macos} or later, and this is {release}"
    try:
        importlib.import_module("coremltools.libcoremlpython")
    except ImportError as error:
        return f"coremltools cannot reach Core ML ({error}); install it from a wheel for this Python"
    return None


def predict(model: Path, inputs: Mapping[str, Any], units: ComputeUnits, repeats: int) -> Prediction:
    """Load a package or a compiled model, run it once for its outputs, and time `repeats` further calls."""
    stateful = read_declaration(model).stateful
    with tempfile.TemporaryDirectory() as folder:
        # Compiling is not timed, since an app ships the compiled model.
        compiled = str(model)
        if model.suffix != COMPILED_SUFFIX:
            compiled = ct.utils.compile_model(str(model), str(Path(folder, f"model{COMPILED_SUFFIX}")))
        start = time.perf_counter()
        loaded = ct.models.CompiledMLModel(compiled, ct.ComputeUnit[units.upper()])
        load_s = time.perf_counter() - start

        feed, state = dict(inputs), loaded.make_state() if stateful else None
        # Core ML lets go of the arrays later, on a thread without the GIL, and the process crashes if that
        # frees them. This reference is never given up; one in a global would be, as Python exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(feed))
        outputs = _numeric_outputs(loaded.predict(feed, state))
        if not repeats:
            return Prediction(outputs)
        times = []
        for _ in range(WARM_UP_CALLS + repeats):
            start = time.perf_counter()
            loaded.predict(feed, state)
            times.append((time.perf_counter() - start) * 1000)
    samples = tuple(times[WARM_UP_CALLS:])
    timings = (
        qplug.Metric("load_s", load_s, "s"),
        qplug.Metric("latency_ms", statistics.median(samples), "ms", samples=samples),
        qplug.Metric("latency_min_ms", min(samples), "ms"),
    )
    return Prediction(outputs, timings)


def _numeric_outputs(outputs: Mapping[str, Any]) -> Outputs:
    """Arrays, images, numbers and a classifier's probabilities as arrays. Labels are left out."""
    arrays = {
        name: np.array([value[key] for key in sorted(value)] if isinstance(value, dict) else value)
        for name, value in outputs.items()
    }
    return {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
