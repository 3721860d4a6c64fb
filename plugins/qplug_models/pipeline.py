"""The workload of a diffusers pipeline: the models to compress, on inputs from its own trajectories."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import nn

import qplug
from qplug_models.pixels import as_pixels
from qplug_models.source import DENOISERS

# The timed call is the second of a trajectory this short, so it lies near the middle of the noise schedule.
_SHORT_STEPS = 4
_PIXEL_BATCH = 4
_CALIBRATION_IMAGES = 32
_BORROWED = (
    "calibrated on the input images of --data, under other noise and prompts, which may flatter the variant; "
    "give other images as --calibration"
)


def denoiser_name(pipeline: Any) -> str:
    for name in DENOISERS:
        if getattr(pipeline, name, None) is not None:
            return name
    raise qplug.UsageError(
        f"{type(pipeline).__name__} has no unet or transformer; give its denoiser as file.py:function"
    )


def pipeline_workload(pipeline: Any, settings: qplug.Settings) -> qplug.Workload:
    names = _component_names(pipeline, settings.components)
    parts = {name: getattr(pipeline, name).eval() for name in names}
    model = parts[names[0]] if names == [denoiser_name(pipeline)] else qplug.Components(parts)
    makes_pixels = set(pipeline.components) == {"unet", "scheduler"}
    calibration = functools.partial(_trajectories, pipeline, model, settings)
    if makes_pixels and settings.calibration:
        images = [picture.image for picture in qplug.read_images(settings, calibration=True)]
        calibration = functools.partial(_noised_images, pipeline, images, settings)

    workload = qplug.Workload(
        model,
        task="diffusion",
        evaluation=_OnFirstUse(lambda: qplug.sample_pipeline(pipeline, model, settings).calls),
        calibration=calibration,
        companions={"pipeline": pipeline},
        details={"pipeline": type(pipeline).__name__, "components": ",".join(names)},
    )
    batch = settings.batch or (_PIXEL_BATCH if makes_pixels else 1)
    return _with_timed_call(workload, settings, batch) if settings.timed else workload


def _component_names(pipeline: Any, asked: str | None) -> list[str]:
    """The denoiser comes first, so that it is the model of the checkpoint."""
    denoiser = denoiser_name(pipeline)
    names = dict.fromkeys(name.strip() for name in (asked or denoiser).split(","))
    models = [name for name, part in pipeline.components.items() if isinstance(part, nn.Module)]
    for name in names:
        if name not in models:
            raise qplug.UsageError(
                f"--components: {type(pipeline).__name__} has no model {name!r}; "
                f"choose from {', '.join(models)}"
            )
    return sorted(names, key=lambda name: name != denoiser)


def _with_timed_call(workload: qplug.Workload, settings: qplug.Settings, batch: int) -> qplug.Workload:
    pipeline, model = workload.companions["pipeline"], workload.model
    accepted = inspect.signature(pipeline.__call__).parameters
    short = dataclasses.replace(settings, samples=batch, steps=_SHORT_STEPS)
    samples = qplug.sample_pipeline(pipeline, model, short)
    if not samples.calls:
        raise qplug.UsageError(
            f"{type(pipeline).__name__} never calls {workload.details['components']} in sampling, "
            "so there is nothing to measure; choose other --components"
        )
    if isinstance(model, qplug.Components):
        call = {
            name: _middle([each[name] for each in samples.calls if name in each]) for name in samples.calls[0]
        }
    else:
        call = _middle(samples.calls)

    count, height, width, _ = samples.images.shape
    drawn = {"height": height, "width": width} | (
        {"frames": count // batch} if "num_frames" in accepted else {}
    )
    warnings = samples.warnings + tuple(
        f"the pipeline changed --{name} {getattr(settings, name)} to {size}"
        for name, size in drawn.items()
        if getattr(settings, name) not in (None, size)
    )
    return dataclasses.replace(
        workload,
        args=call if isinstance(call, tuple) else (),
        kwargs={} if isinstance(call, tuple) else call,
        details={"batch": batch, **workload.details, **drawn},
        warnings=warnings,
    )


def _middle(calls: Sequence[Any]) -> Any:
    """Guidance may take two calls for a step, and a pipeline that starts from an image skips steps."""
    return calls[(len(calls) - 1) // 2]


def _trajectories(pipeline: Any, model: nn.Module, settings: qplug.Settings) -> qplug.Calibration:
    samples = qplug.sample_pipeline(pipeline, model, settings, calibration=True)
    source = f"the pipeline's own trajectories: {len(samples.images)} images, {len(samples.calls)} steps"
    is_borrowed = qplug.holds_images(settings.data) and not qplug.holds_images(settings.calibration)
    borrowed = (_BORROWED,) if is_borrowed and settings.timed else ()
    return qplug.Calibration(samples.calls, source, samples.warnings + borrowed)


def _noised_images(pipeline: Any, images: list[Image.Image], settings: qplug.Settings) -> qplug.Calibration:
    """The user's images as the denoiser meets them in training, spread evenly over the noise schedule."""
    from diffusers import DDPMScheduler

    unet, schedule = pipeline.unet, DDPMScheduler.from_config(pipeline.scheduler.config)
    size = unet.config.sample_size
    height, width = (size, size) if isinstance(size, int) else size
    fitted = [ImageOps.fit(image, (width, height)) for image in images]
    pixels = as_pixels(fitted, unet.config.in_channels)
    # A few images are each used at several timesteps.
    pixels = pixels[torch.arange(max(len(pixels), _CALIBRATION_IMAGES)) % len(pixels)]
    timesteps = torch.linspace(0, schedule.config.num_train_timesteps - 1, len(pixels)).long()
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(settings.seed + 1))
    noised = schedule.add_noise(pixels, noise, timesteps).to(unet.device, unet.dtype)
    batches = zip(noised.split(_PIXEL_BATCH), timesteps.to(unet.device).split(_PIXEL_BATCH), strict=True)
    return qplug.Calibration(
        list(batches), f"{len(images)} images of {settings.calibration}, noised to all timesteps"
    )


class _OnFirstUse(Sequence[Any]):
    """Batches that take a whole sampling run to make, and that most commands never ask for."""

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._batches = functools.cache(make)

    def __len__(self) -> int:
        return len(self._batches())

    def __getitem__(self, index: Any) -> Any:
        return self._batches()[index]
