"""Says which of the user's flags each built-in kind of model has no use for."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import replace

import qplug

_TEXT_TASKS = ("causal-lm", "classifier", "encoder", "encoder-decoder")
_PLAIN_TEXT = (".txt", ".md", ".rst")
_OWN_INPUTS = "give the model with its inputs as file.py:function"


class NoInputsError(qplug.UsageError):
    """qplug cannot make inputs for a model, which can be compressed all the same."""


def with_flag_use(workload: qplug.Workload, settings: qplug.Settings) -> qplug.Workload:
    """Fill in `unused_flags` and `measuring_flags` of a workload that this package has made."""
    unused = {name: reason for names, reason in _unused(workload, settings) for name in names.split()}
    return replace(workload, unused_flags=unused, measuring_flags=tuple(_measuring(workload, settings)))


def _unused(workload: qplug.Workload, settings: qplug.Settings) -> Iterator[tuple[str, str]]:
    """Yield the names of flags, joined by spaces, with their reason. A later reason replaces an earlier."""
    task, pipeline = workload.task, workload.companions.get("pipeline")
    if not any(map(_may_have_columns, (settings.data, settings.calibration))):
        yield "column", "neither --data nor --calibration names a file of records"
    if pipeline is not None:
        # Sampling refuses the sizes and the prompts that a pipeline does not take.
        if "max_sequence_length" not in inspect.signature(pipeline.__call__).parameters:
            yield "seq_len", "this pipeline has no length of prompts to set"
        return
    if not settings.data:
        yield "samples", "it counts the samples of --data"
    yield "prompt", "this is neither a pipeline nor a language model with its tokenizer"
    if task == "diffusion":
        yield "data calibration samples column steps components", "a model without its pipeline runs on noise"
        if "frames" not in workload.details:
            yield "frames", "this model makes no video"
        if "seq_len" not in workload.details:
            yield "seq_len", "this model reads no text"
        return
    yield "steps height width frames components", "this is no diffusion model"
    if task == "other":
        yield "batch seq_len data samples calibration_samples", f"this model has no inputs; {_OWN_INPUTS}"
    elif task not in _TEXT_TASKS and "decoder_input_ids" not in workload.kwargs:
        yield "seq_len", "this model has no length of text to set"
    if task == "speech":
        yield "column", "this model reads a folder of sound files"


def _may_have_columns(path: str | None) -> bool:
    return bool(path and not path.lower().endswith(_PLAIN_TEXT) and not qplug.holds_images(path))


def _measuring(workload: qplug.Workload, settings: qplug.Settings) -> Iterator[str]:
    yield "prompt"
    # Without data of its own, a workload is calibrated on inputs like the timed call's.
    if workload.calibration is not None:
        yield "batch"
    # `--calibration` is checked against `--data`, whose images a pipeline may also start from.
    starts_from_data = "pipeline" in workload.companions and qplug.holds_images(settings.data)
    if not (settings.calibration or starts_from_data):
        yield from ("data", "samples", "column")
