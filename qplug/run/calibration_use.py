"""Finds the variants that would ignore `--calibration`, before a model loads. This imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qplug.errors import UsageError
from qplug.records import Context, Skip
from qplug.run.inspection import AS_IT_IS, Candidate
from qplug.run.jobs import ModelSpec
from qplug.run.travel import may_read_any_data
from qplug.variants.recipe import read_recipe
from qplug.workers.dispatcher import Dispatcher
from qplug.workers.events import Send, Stage

# Without `--calibration` these serve only to measure, or to make data that such a variant never asks for.
_DATA_FLAGS = ("calibration", "calibration_samples", "data", "samples", "column")


@dataclass(frozen=True)
class AskCalibrationUse:
    variant: str
    device: str | None
    dtype: str | None


@dataclass(frozen=True)
class CalibrationUse:
    is_ignored: bool


def ignoring_calibration(workers: Dispatcher, model: ModelSpec, candidates: Sequence[Candidate]) -> set[str]:
    """Name the candidates that would ignore the `--calibration` given. Raises `UsageError` if all would."""
    if model.settings.calibration is None or may_read_any_data(model.ref):
        return set()

    def ignores(candidate: Candidate) -> bool:
        if candidate == AS_IT_IS:
            return True
        # A backend that exports gets the whole workload, and makes no plan that could tell.
        if candidate.status != "ok" or candidate.exports:
            return not candidate.needs_model
        variants = read_recipe(candidate.name).variants if candidate.recipe else [candidate.name]
        answers = (workers.ask(AskCalibrationUse(each, model.device, model.dtype)) for each in variants)
        return all(answer == CalibrationUse(is_ignored=True) for answer in answers)

    names = [candidate.name for candidate in candidates if ignores(candidate)]
    if len(names) == len(candidates):
        listed = "a model that is written as it is" if AS_IT_IS in candidates else ", ".join(names)
        reason = f"nothing is calibrated for {listed or 'a model that is measured as it is'}"
        raise UsageError(f"leave out --calibration, which would be ignored: {reason}")
    return set(names)


def without_calibration(model: ModelSpec) -> ModelSpec:
    """Give the model as `qplug quantize` takes it for a variant that ignores `--calibration`."""
    return model.with_settings(dict.fromkeys(_DATA_FLAGS))


def send_calibration_use(job: AskCalibrationUse, send: Send) -> None:
    send(Stage("planning the variant"))
    from qplug.compress.replace import plan_variant
    from qplug.run.workloads import choose_device, choose_dtype
    from qplug.variants.resolve import resolve_variant

    device, resolved = choose_device(job.device), resolve_variant(job.variant)
    planned = plan_variant(resolved, Context(device, choose_dtype(job.dtype, device), calibrated=True))
    # A variant that is skipped has a better reason to give.
    send(CalibrationUse(not (isinstance(planned, Skip) or planned.plan.statistics or resolved.core.recover)))
