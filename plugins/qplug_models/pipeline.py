"""The workload of a diffusers pipeline: its denoiser, on inputs from the pipeline's own trajectories."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image, ImageOps

import qplug
from qplug_models.images import as_pixels, read_images

# The timed call is the second of a trajectory this short, so it lies near the middle of the noise schedule.
_SHORT_STEPS = 4
_PIXEL_BATCH = 4
_CALIBRATION_IMAGES = 32


def denoiser_of(pipeline: Any) -> Any:
    for role in ("unet", "transformer"):
        if getattr(pipeline, role, None) is not None:
            return getattr(pipeline, role)
    raise qplug.UsageError(
        f"{type(pipeline).__name__} has no unet or transformer; give its denoiser as file.py:function"
    )


def pipeline_workload(pipeline: Any, settings: qplug.Settings) -> qplug.Workload:
    denoiser = denoiser_of(pipeline).eval()
    makes_pixels = set(pipeline.components) == {"unet", "scheduler"}
    calibration = functools.partial(_trajectories, pipeline, settings)
    if makes_pixels and settings.calibration:
        count = settings.calibration_samples
        images = read_images(settings.calibration, count, _CALIBRATION_IMAGES, "--calibration-samples")
        calibration = functools.partial(_noised_images, pipeline, images, settings)

    batch = settings.batch or (_PIXEL_BATCH if makes_pixels else 1)
    short = dataclasses.replace(settings, samples=batch, steps=_SHORT_STEPS)
    sampled = qplug.sample_pipeline(pipeline, denoiser, short)
    call = sampled.calls[1]
    return qplug.Workload(
        denoiser,
        args=call if isinstance(call, tuple) else (),
        kwargs={} if isinstance(call, tuple) else call,
        task="diffusion",
        evaluation=_OnFirstUse(lambda: qplug.sample_pipeline(pipeline, denoiser, settings).calls),
        calibration=calibration,
        companions={"pipeline": pipeline},
        details={"batch": batch, "pipeline": type(pipeline).__name__},
        warnings=sampled.warnings,
    )


def _trajectories(pipeline: Any, settings: qplug.Settings) -> qplug.Calibration:
    samples = qplug.sample_pipeline(pipeline, denoiser_of(pipeline), settings, calibration=True)
    source = f"the pipeline's own trajectories: {len(samples.images)} images, {len(samples.calls)} steps"
    return qplug.Calibration(samples.calls, source, samples.warnings)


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
