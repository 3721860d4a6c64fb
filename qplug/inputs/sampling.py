"""Samples a diffusers pipeline repeatably, and records what its denoiser is asked on the way."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qplug.errors import UsageError
from qplug.inputs.batches import as_batch, map_tensors, model_device
from qplug.inputs.files import CALIBRATION_SEED_OFFSET, SAME_DATA, TextSource
from qplug.records import Settings

_STEPS = 20
_IMAGES = 4
_EVALUATION_PROMPTS = (
    "a red fox asleep in fresh snow, photograph",
    "an old fisherman's face in window light, oil painting",
    "a busy street market at night in the rain",
    "a glass of water and three lemons on a white table",
)
_CALIBRATION_PROMPTS = (
    "a mountain lake at sunrise, wide view",
    "two children flying a kite, watercolour",
    "a steam engine's wheels, close up, black and white",
    "a bright kitchen full of plants, interior photograph",
)


@dataclass(frozen=True)
class Samples:
    """images: [N, H, W, C] FP32 from 0 to 1, on the CPU. calls: the denoiser's batch at each step.

    warnings: what was left out of the file of prompts.
    """

    images: Tensor
    calls: list[Any]
    warnings: tuple[str, ...] = ()


def sample_pipeline(
    pipeline: Any, denoiser: nn.Module, settings: Settings, *, calibration: bool = False
) -> Samples:
    """Sample with `denoiser` in the place of the pipeline's own. The pipeline is left as it was.

    Equal settings give equal noise and prompts. With `calibration`, they are ones that evaluation never uses.
    A sampler that adds noise at each step gives way to DDIM.
    """
    sampler = copy.copy(pipeline)
    setattr(sampler, "unet" if getattr(pipeline, "unet", None) is not None else "transformer", denoiser)
    sampler.scheduler = _repeatable_scheduler(pipeline.scheduler)
    if getattr(sampler, "safety_checker", None) is not None:
        # It blacks out images, and two black images would measure as a perfect match.
        sampler.safety_checker = None
    sampler.set_progress_bar_config(disable=True)

    calls: list[Any] = []
    device = model_device(denoiser)

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Schedulers keep timesteps on the CPU, and a CUDA graph cannot hold a copy from there.
        batch = as_batch(module, args, kwargs)
        calls.append(map_tensors(lambda tensor: tensor.to(device, copy=True), batch))

    # Drawn on the CPU, so that a seed gives the same noise on every device.
    generator = torch.Generator().manual_seed(settings.seed + CALIBRATION_SEED_OFFSET * calibration)
    subjects = _subjects(sampler, denoiser, settings, calibration, generator)
    with denoiser.register_forward_pre_hook(record, with_kwargs=True):
        output = sampler(
            **subjects, num_inference_steps=settings.steps or _STEPS, generator=generator, output_type="pt"
        )
    images = torch.as_tensor(output[0]).float().cpu()
    if images.ndim < 4:
        raise UsageError(f"{type(pipeline).__name__} makes no images; give its denoiser as file.py:function")
    # NumPy has no bfloat16, hence tensors. Older pipelines give arrays all the same, with channels last.
    if isinstance(output[0], Tensor):
        images = images.movedim(-3, -1)
    # The frames of a video count as images.
    return Samples(images.flatten(0, -4), calls, _prompt_warnings(settings, calibration))


def _repeatable_scheduler(scheduler: Any) -> Any:
    """A fresh scheduler. Noise added at each step would wash out the denoiser's errors."""
    from diffusers import DDIMScheduler

    config = scheduler.config
    kind = type(scheduler).__name__ + config.get("algorithm_type", "").upper()
    adds_noise = any(mark in kind for mark in ("DDPM", "Ancestral", "SDE"))
    if adds_noise and DDIMScheduler in scheduler.compatibles:
        # DDIM clips by default, which suits pixels and ruins latents.
        return DDIMScheduler.from_config(config, clip_sample=config.get("clip_sample", False))
    return type(scheduler).from_config(config)


def _subjects(
    pipeline: Any, denoiser: Any, settings: Settings, calibration: bool, generator: torch.Generator
) -> dict[str, Any]:
    """The arguments that tell a pipeline what to draw, and how many."""
    accepted = inspect.signature(pipeline.__call__).parameters
    count = settings.calibration_samples if calibration else settings.samples
    name = type(pipeline).__name__
    if "prompt" in accepted:
        return {"prompt": _calibration_prompts(settings) if calibration else _evaluation_prompts(settings)}
    if settings.prompt or settings.data or (calibration and settings.calibration):
        raise UsageError(f"{name} takes no prompts; leave out --prompt, --data and --calibration")
    if "class_labels" in accepted:
        labels = torch.randint(denoiser.config.num_embeds_ada_norm, (count or _IMAGES,), generator=generator)
        return {"class_labels": labels.tolist()}
    if "batch_size" in accepted:
        return {"batch_size": count or _IMAGES}
    raise UsageError(f"qplug cannot tell how to call {name}; give its denoiser as file.py:function")


def _evaluation_prompts(settings: Settings) -> list[str]:
    if settings.prompt and settings.data:
        raise UsageError("--prompt and --data both give prompts; leave one out")
    if settings.data:
        return _file_prompts(TextSource(settings.data, settings.column), settings.samples, "--samples")
    return _repeat((settings.prompt,) if settings.prompt else _EVALUATION_PROMPTS, settings.samples)


def _calibration_prompts(settings: Settings) -> list[str]:
    if not settings.calibration:
        return _repeat(_CALIBRATION_PROMPTS, settings.calibration_samples)
    source = TextSource(settings.calibration, settings.column, calibration=True)
    prompts = _file_prompts(source, settings.calibration_samples, "--calibration-samples")
    if settings.data and set(prompts) & set(_evaluation_prompts(settings)):
        raise UsageError(SAME_DATA)
    return prompts


def _file_prompts(source: TextSource, count: int | None, flag: str) -> list[str]:
    prompts = source.prompts(count or _IMAGES)
    if count and len(prompts) < count:
        raise UsageError(
            f"{source.name} has {len(prompts)} prompts, but {count} are needed; add some or lower {flag}"
        )
    return prompts


def _prompt_warnings(settings: Settings, calibration: bool) -> tuple[str, ...]:
    path = settings.calibration if calibration else settings.data
    if not path:
        return ()
    source = TextSource(path, settings.column, calibration=calibration)
    # The timed call takes one prompt, but its warnings must stand for the evaluation's too.
    source.prompts(max(_IMAGES, (settings.calibration_samples if calibration else settings.samples) or 0))
    return source.warnings


def _repeat(prompts: tuple[str, ...], count: int | None) -> list[str]:
    return [prompts[index % len(prompts)] for index in range(count or _IMAGES)]
