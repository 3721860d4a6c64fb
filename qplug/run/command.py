"""Spells the `qplug quantize` command that makes the very model that a row measured."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from qplug.records import Settings
from qplug.run.inspection import Candidate
from qplug.run.jobs import ModelSpec

_ONLY_FOR_MEASURING = ("out", "tasks", "task_samples")


def for_quantizing(model: ModelSpec, candidate: Candidate, measuring_flags: Sequence[str]) -> ModelSpec:
    """Give the model without the flags that `qplug quantize` would refuse.

    measuring_flags: the workload's. A backend that exports still needs them, for it traces the timed call.
    """
    return model.with_settings(
        dict.fromkeys([*_ONLY_FOR_MEASURING, *(() if candidate.exports else measuring_flags)])
    )


def quantize_command(
    model: ModelSpec, candidate: Candidate, cast: str | None, format: str | None = None
) -> str:
    """`cast` is the dtype that the model was given. `quantize` would keep the model's own, even on a CPU."""
    defaults = asdict(Settings())
    settings = {name: value for name, value in asdict(model.settings).items() if value != defaults[name]}
    flags = {
        "model": model.ref,
        "recipe" if candidate.recipe else "backend": candidate.name,
        "device": model.device,
        "dtype": cast,
        **settings,
        "export": format,
        "out": _folder_name(model.ref, candidate) + (f"-{format}" if format else ""),
    }
    words = ["qplug", "quantize"]
    for name, value in flags.items():
        if value is not None:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def _folder_name(ref: str | None, candidate: Candidate) -> str:
    model = Path((ref or "model").partition(":")[0]).name.removesuffix(".py").removesuffix(".safetensors")
    variant = Path(candidate.name).stem if candidate.recipe else candidate.name
    return re.sub(r"[^\w.]+", "-", f"{model}-{variant}").strip("-.")[:100]
